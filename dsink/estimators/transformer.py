"""Histograms in, and their distances to the training rows out, or the paper's kernel."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

import joblib
import numpy as np

from dsink.analysis.kernels import Kernel
from dsink.api.inputs import collection
from dsink.api.options import DeviceName, Place
from dsink.api.pairwise import pairwise
from dsink.errors import BusyError
from dsink.estimators.base import TrainedRows
from dsink.problem.settings import Dtype, Value, one_of

Output = Literal["distance", "kernel"]


class SinkhornTransformer(TrainedRows):
    """The step before an estimator with `metric="precomputed"` or `kernel="precomputed"`.

    `fit` keeps the training rows, and fixes the cost, its bins and reg. `transform` gives one row for each
    histogram, and one column for each training row. Jobs run on the active Dask client, if there is one.

    Parameters
    ----------
    cost, value, reg, lam, alpha, unbalanced, tol, iterations, dtype, max_iter, workers, device, progress
        As for `dsink.pairwise`. `Features` is measured on the training rows.
    output
        `kernel` gives `exp(-distance / t)`. Only `fit_transform` adds the diagonal term that makes it
        positive definite.
    t, quantile, repair
        As for `dsink.Kernel.fit`.
    cache
        A folder in which each matrix is kept as a store. A search then solves a fold once, whatever the number
        of values of C or of `quantile`, and an interrupted search resumes.

    Attributes
    ----------
    reg_
        The absolute regularisation.
    kernel_
        The `dsink.Kernel` learnt from the training rows, or None.
    """

    def __init__(
        self,
        cost: Any = None,
        *,
        value: Value = "sinkhorn",
        reg: float | None = None,
        lam: float | None = None,
        alpha: float | None = None,
        unbalanced: float | None = None,
        tol: float | None = None,
        iterations: int | None = None,
        dtype: Dtype = "float32",
        output: Output = "distance",
        t: float | None = None,
        quantile: float | None = None,
        repair: bool = True,
        cache: Place | None = None,
        max_iter: int | None = None,
        workers: int | None = None,
        device: DeviceName = "auto",
        progress: bool | None = None,
    ) -> None:
        self.cost, self.value, self.reg, self.lam, self.alpha = cost, value, reg, lam, alpha
        self.unbalanced, self.tol, self.iterations, self.dtype = unbalanced, tol, iterations, dtype
        self.output, self.t, self.quantile, self.repair, self.cache = output, t, quantile, repair, cache
        self.max_iter, self.workers, self.device, self.progress = max_iter, workers, device, progress

    def fit(self, X: Any, y: Any = None) -> Self:
        """Only a kernel needs the training distances, so for distances this solves nothing."""
        self._fit(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """The training rows against themselves. One triangle is solved."""
        distances = self._fit(X)
        return self.kernel_.gram(distances) if self.kernel_ else self._distances()

    def transform(self, X: Any) -> np.ndarray:
        distances = self._distances(X)
        return self.kernel_.apply(distances) if self.kernel_ else distances

    def _fit(self, x: Any) -> np.ndarray | None:
        options: dict[str, Any] = {"t": self.t, "quantile": self.quantile, "repair": self.repair}
        wants_kernel = one_of(self.output, "output", Output) == "kernel"
        if wants_kernel:
            Kernel.fit(1 - np.eye(2), **options)  # refuses bad options before the long part
        self._freeze(x)
        distances = self._distances() if wants_kernel else None
        self.kernel_ = Kernel.fit(distances, **options) if wants_kernel else None
        return distances

    def _distances(self, x: Any = None) -> np.ndarray:
        job = self._frozen(x)
        job |= {name: getattr(self, name) for name in ("max_iter", "workers", "device", "progress")}
        if self.cache is not None:
            with suppress(BusyError):  # a parallel search is solving the same fold, so this one does without
                return pairwise(**job, out=Path(self.cache, f"{self._fingerprint(job)}.zarr")).to_numpy()
        return pairwise(**job).to_numpy()

    def _fingerprint(self, job: dict[str, Any]) -> str:
        sides = [self._ground.place(collection(job[side], side)) for side in ("x", "y") if side in job]
        return joblib.hash(
            ([(rows.survey.digest, rows.ids) for rows in sides], self._ground.cost.digest(), repr(self._settings))
        )
