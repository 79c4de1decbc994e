"""Histograms in, and their distances to the training rows out, or a kernel of those distances."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from dsink.analysis.kernels import Kernel
from dsink.api.options import DeviceName, Place
from dsink.api.pairwise import pairwise
from dsink.errors import BusyError, without_warnings
from dsink.estimators.base import TrainingRowsTransformer
from dsink.problem.settings import Dtype, Negatives, UnknownBins, Value, one_of
from dsink.samples.base import Collection

Output = Literal["distance", "kernel"]


class SinkhornTransformer(TrainingRowsTransformer):
    """Sinkhorn distances to the training rows, or their kernel, as a step of a scikit-learn pipeline.

    It goes before an estimator with `metric="precomputed"` or `kernel="precomputed"`.

    `fit` keeps the training rows, and fixes the cost, its bins and reg. `transform` gives one row for each
    histogram, and one column for each training row. Jobs run on the active Dask client, if there is one.

    Parameters
    ----------
    cost, negatives, unknown_bins, value, reg, lam, alpha, unbalanced, extra_mass, tol, iterations, dtype
        As for `dsink.pairwise`. `Features` is measured on the training rows.
    max_iter, workers, device, progress
        How its jobs run, as for `dsink.pairwise`.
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
    index_
        The `dsink.Index` of the training rows. It answers a `transform` of a few rows, in the calling process.
    reg_
        The regularisation, in the cost's units.
    kernel_
        The `dsink.Kernel` learnt from the training rows, or None.
    n_samples_fit_
        The number of training rows.
    n_features_in_
        The number of bins, or of the features of `dsink.Clouds`.

    Notes
    -----
    A pickled estimator loads only in the version of dsink that saved it. To keep a fitted one across versions, call
    `index_.save(path)`, and later fit a new one to `dsink.Index.open(path)`.

    Examples
    --------
    >>> import dsink
    >>> from dsink.estimators import SinkhornTransformer
    >>> from sklearn.neighbors import KNeighborsClassifier
    >>> from sklearn.pipeline import make_pipeline
    >>> classifier = KNeighborsClassifier(1, metric="precomputed")
    >>> model = make_pipeline(SinkhornTransformer(dsink.Grid(4)), classifier)
    >>> model = model.fit([[1, 0, 0, 0], [0, 0, 0, 1]], ["left", "right"])
    >>> model.predict([[0, 0, 1, 0]]).tolist()
    ['right']

    References
    ----------
    Cuturi, M. (2013). Sinkhorn distances: Lightspeed computation of optimal transport. Advances in Neural
    Information Processing Systems 26, 2292-2300. arXiv:1306.0895.
    """

    kernel_: Kernel | None

    def __init__(
        self,
        cost: Any = None,
        *,
        value: Value | None = None,
        reg: float | None = None,
        lam: float | None = None,
        alpha: float | None = None,
        unbalanced: float | None = None,
        extra_mass: float | None = None,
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
        negatives: Negatives = "error",
        unknown_bins: UnknownBins = "error",
    ) -> None:
        self.cost = cost
        self.value = value
        self.reg = reg
        self.lam = lam
        self.alpha = alpha
        self.unbalanced = unbalanced
        self.extra_mass = extra_mass
        self.tol = tol
        self.iterations = iterations
        self.dtype = dtype
        self.output = output
        self.t = t
        self.quantile = quantile
        self.repair = repair
        self.cache = cache
        self.max_iter = max_iter
        self.workers = workers
        self.device = device
        self.progress = progress
        self.negatives = negatives
        self.unknown_bins = unknown_bins

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep the training rows, and fix the cost, its bins and reg. Only for a kernel are any pairs solved.

        Parameters
        ----------
        X
            The training histograms, in any form that `dsink.pairwise` takes. Or a `dsink.Index`, whose cost and
            settings are then used.
        y
            Ignored.

        Returns
        -------
        SinkhornTransformer
            This estimator.
        """
        self._fit(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and compare the training rows with each other. Under a symmetric cost, each pair is solved once.

        Parameters
        ----------
        X
            The training histograms, in any form that `dsink.pairwise` takes. Or a `dsink.Index`, whose cost and
            settings are then used.
        y
            Ignored.

        Returns
        -------
        numpy.ndarray
            The square matrix of distances, or the training kernel.
        """
        distances = self._fit(X)
        return self.kernel_.gram(distances) if self.kernel_ else self._distances()

    def transform(self, X: Any) -> np.ndarray:
        """Compare new rows with the training rows.

        Parameters
        ----------
        X
            Histograms on the training rows' bins. Bins with names are matched by name. Or `dsink.Clouds`.

        Returns
        -------
        numpy.ndarray
            The distances or the kernel, with a row for each row of X and a column for each training row.
        """
        rows = self._new_rows(X)
        distances = (
            self.index_.distances(rows) if self.cache is None and self._suits_index(rows) else self._distances(rows)
        )
        return self.kernel_.apply(distances) if self.kernel_ else distances

    def _fit(self, x: Any) -> np.ndarray | None:
        """Fit, and return the training distances if the kernel needed them."""
        if one_of(self.output, "output", Output) == "distance":
            self._keep_training_rows(x)
            self.kernel_ = None
            return None
        options: dict[str, Any] = {"t": self.t, "quantile": self.quantile, "repair": self.repair}
        Kernel.fit(1 - np.eye(2), **options)  # A fit to two rows refuses bad options before any pair is solved.
        self._keep_training_rows(x)
        distances = self._distances()
        self.kernel_ = Kernel.fit(distances, **options)
        return distances

    def _distances(self, rows: Collection | None = None) -> np.ndarray:
        """A job's matrix from `rows` to the training rows, or without them among the training rows."""
        job = self._job_arguments(rows)
        if self.cache is not None:
            # If a parallel search is writing the same store, this one solves the matrix without the cache.
            with suppress(BusyError):
                return pairwise(**job, out=Path(self.cache, f"{self._cache_key(job)}.zarr")).to_numpy()
        return self._run(pairwise, **job).to_numpy()

    def _cache_key(self, job: dict[str, Any]) -> str:
        """The name of a job's store. Settings that are not given are left out, so that a new one changes no name."""
        with without_warnings():  # The job will give them.
            sides = [job["cost"].place(job[side]) for side in ("x", "y") if side in job]
            contents = [(rows.stats.digest, rows.ids and [*rows.ids]) for rows in sides]
        given = {name: setting for name, setting in vars(self._settings).items() if setting is not None}
        description = json.dumps([contents, job["cost"].digest, given], sort_keys=True)
        return hashlib.sha256(description.encode()).hexdigest()[:32]
