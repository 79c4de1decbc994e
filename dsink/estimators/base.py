"""What every estimator's `fit` keeps, so that later rows are measured exactly as the training rows were."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dsink.api.inputs import collection, copy_of, read_cost
from dsink.api.options import as_keywords
from dsink.problem.labeled_cost import COST
from dsink.problem.matrix import Problem
from dsink.problem.settings import Negatives, Settings, UnknownBins
from dsink.samples.histograms import Histograms

EXECUTION_PARAMETERS = ("max_iter", "workers", "device", "progress")


class TrainingRowsTransformer(TransformerMixin, BaseEstimator):
    """A transformer with one output for each training row.

    A subclass's parameters are those below, the fields of `Settings`, and the names in `EXECUTION_PARAMETERS`.
    """

    cost: Any
    negatives: Negatives
    unknown_bins: UnknownBins

    def _keep_training_rows(self, x: Any) -> None:
        """Copy the rows, and fix the cost, its bins and reg."""
        given = Settings(**{name: getattr(self, name, default) for name, default in vars(Settings()).items()})
        self._settings = Settings.within(given)
        rows = collection(x, "x", negatives=self.negatives, unknown_bins=self.unknown_bins)
        problem = Problem.of(rows, None, read_cost(self.cost, rows), self._settings, None)
        self._labeled_cost = problem.labeled_cost
        if self._labeled_cost.owner != COST:  # The bins are those of x, and later messages must not call it that.
            self._labeled_cost = replace(self._labeled_cost, owner="the training rows")
        self._rows = copy_of(rows)
        self._ids = rows.ids
        self.reg_ = problem.spec.settings.reg
        self.n_samples_fit_ = len(rows)
        self.n_features_in_ = rows.bins if isinstance(rows, Histograms) else problem.bins

    def _job_arguments(self, x: Any = None) -> dict[str, Any]:
        """The arguments of a job from `x` to the training rows, or without `x` among the training rows."""
        check_is_fitted(self)
        collections = {"x": self._rows} if x is None else {"x": x, "y": self._rows}
        execution = {name: getattr(self, name) for name in EXECUTION_PARAMETERS}
        inputs = {
            **collections,
            "cost": self._labeled_cost,
            "negatives": self.negatives,
            "unknown_bins": self.unknown_bins,
        }
        return {**inputs, **as_keywords(self._settings), **execution}

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The name of each output column.

        Parameters
        ----------
        input_features
            Ignored.

        Returns
        -------
        numpy.ndarray
            The ids of the training rows, or `row0`, `row1` and so on if they have none.
        """
        check_is_fitted(self)
        return np.array(self._ids or [f"row{position}" for position in range(self.n_samples_fit_)], object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        tags.input_tags.positive_only = self.negatives != "clip"
        tags.transformer_tags.preserves_dtype = []
        return tags
