"""What every estimator's `fit` keeps, so that later rows are measured exactly as the training rows were."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dsink.api.inputs import collection, read_cost
from dsink.api.options import as_keywords
from dsink.problem.labeled_cost import COST
from dsink.problem.matrix import Problem
from dsink.problem.settings import Settings
from dsink.readers import Table


class TrainedRows(TransformerMixin, BaseEstimator):
    """A transformer with one output for each training row. A subclass has `cost` and the settings as parameters."""

    cost: Any

    def _freeze(self, x: Any) -> None:
        """Copy the rows, and fix the cost, its bins and reg."""
        given = Settings(**{name: getattr(self, name, default) for name, default in vars(Settings()).items()})
        self._settings, rows = Settings.within(given), collection(x, "x")
        problem = Problem.of(rows, None, read_cost(self.cost), self._settings, None)
        ground = problem.ground
        self._ground = ground if ground.owner == COST else replace(ground, owner="the training rows")
        copy = sparse.vstack([block for _, block in rows.raw_blocks()], "csr")
        self._rows, self._ids = Table(copy, None, rows.bin_names), rows.ids
        self.reg_, self.n_samples_fit_, self.n_features_in_ = problem.spec.settings.reg, len(rows), rows.bins

    def _frozen(self, x: Any = None) -> dict[str, Any]:
        """The arguments of a job from `x` to the training rows, or among those."""
        check_is_fitted(self)
        sides = {"x": self._rows} if x is None else {"x": x, "y": self._rows}
        return {**sides, "cost": self._ground, **as_keywords(self._settings)}

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The ids of the training rows."""
        check_is_fitted(self)
        return np.array(self._ids or [f"row{place}" for place in range(self.n_samples_fit_)], object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = tags.input_tags.positive_only = True
        tags.transformer_tags.preserves_dtype = []
        return tags
