"""What every estimator's `fit` keeps, so that later rows are measured exactly as the training rows were."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dsink.api.index import Index, contents_of
from dsink.api.inputs import collection
from dsink.api.options import Execution, as_keywords
from dsink.api.run import UnsharedFolderError
from dsink.errors import InputError, warn
from dsink.problem.cluster_tables import Local
from dsink.problem.settings import Negatives, Settings, UnknownBins
from dsink.problem.sizing import pair_seconds
from dsink.samples.base import Collection

T = TypeVar("T")

EXECUTION_PARAMETERS = ("max_iter", "workers", "device", "progress")
MAX_INDEX_SECONDS = 1.0  # More of one core's work than this repays the start of a job.


class TrainingRowsTransformer(TransformerMixin, BaseEstimator):
    """A transformer with one output for each training row.

    A subclass's parameters are those below, the fields of `Settings`, and the names in `EXECUTION_PARAMETERS`.
    """

    cost: Any
    negatives: Negatives
    unknown_bins: UnknownBins
    max_iter: int | None

    def _keep_training_rows(self, x: Any) -> None:
        """Copy the rows into an index, which fixes the cost, its bins and reg."""
        if isinstance(x, Index):
            self._settings = self._settings_of(x)
            self.index_ = x._snapshot()
        else:
            self._settings = Settings.among(vars(self))
            leniency = self.negatives, self.unknown_bins
            owner = "the training rows"
            self.index_ = Index(contents_of(x, None, self.cost, self._settings, self.max_iter, *leniency, owner))
        contents = self.index_._contents
        self.reg_ = self.index_.reg
        self.n_samples_fit_ = len(self.index_)
        self.n_features_in_ = math.prod(contents.labeled_cost.shape)

    def _settings_of(self, index: Index) -> Settings:
        """The settings with which an index was built. A parameter that is not at its default must agree with them."""
        resolved = index._contents.spec.settings
        defaults = type(self)()
        for name, setting in vars(resolved).items():
            if getattr(self, name) not in (setting, getattr(defaults, name)):
                raise InputError(f"{name} is {getattr(self, name)!r} here, and {setting!r} in the index; leave it out")
        return replace(resolved, reg=None) if resolved.lam else resolved

    def _new_rows(self, x: Any) -> Collection:
        check_is_fitted(self)
        return collection(x, "x", None, self.negatives, self.unknown_bins, self.index_._contents.labeled_cost.names)

    def _suits_index(self, rows: Collection) -> bool:
        """Whether these rows are so few that the index, in this process, is done with them sooner than a job."""
        contents = self.index_._contents
        execution = Execution.among(vars(self))
        if execution.device == "gpu" or execution.max_iter not in (None, contents.max_iter):
            return False
        seconds = len(rows) * len(contents.rows) * pair_seconds(contents.spec, contents.rows, contents.rows)
        return len(rows) == 1 or seconds <= MAX_INDEX_SECONDS

    def _job_arguments(self, rows: Collection | None = None) -> dict[str, Any]:
        """The arguments of a job from `rows` to the training rows, or without them among the training rows."""
        contents = self.index_._contents
        training = contents.rows
        collections = {"x": training} if rows is None else {"x": rows, "y": training}
        execution = {name: getattr(self, name) for name in EXECUTION_PARAMETERS}
        execution["max_iter"] = self.max_iter or contents.max_iter
        return {**collections, "cost": contents.labeled_cost, **as_keywords(self._settings), **execution}

    def _run(self, job: Callable[..., T], **arguments: Any) -> T:
        """Run a job that keeps no store: on the active Dask client if its workers can take one, or else here."""
        try:
            return job(**arguments)
        except UnsharedFolderError:
            warn(
                "the workers of the Dask client cannot write to this machine's temporary folder, so the estimator "
                "solves here; to use them, set TMPDIR to a folder that they share"
            )
        return job(**arguments, cluster=Local())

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
        rows = self.index_._contents.rows
        return np.array(rows.ids or [f"row{position}" for position in range(len(rows))], object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = True
        tags.input_tags.positive_only = self.negatives != "clip"
        tags.transformer_tags.preserves_dtype = []
        return tags
