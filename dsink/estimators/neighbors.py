"""Histograms in, and the sparse graph of their nearest training rows out."""

from typing import Any, Self

from scipy import sparse

from dsink.api.neighbors import neighbors
from dsink.api.options import DeviceName
from dsink.estimators.base import TrainingRowsTransformer
from dsink.problem.settings import Dtype, Negatives, UnknownBins, Value, positive_count


class SinkhornNeighbors(TrainingRowsTransformer):
    """scikit-learn's `KNeighborsTransformer` in its `distance` mode, under a Sinkhorn distance.

    It goes before an estimator with `metric="precomputed"`, or into `scanpy.pp.neighbors(transformer=...)`.
    Each row gets `n_neighbors + 1` entries, of which the first in `fit_transform` is the row itself, at 0.

    Parameters
    ----------
    cost, negatives, unknown_bins, value, reg, lam, alpha, unbalanced, extra_mass, tol, iterations, dtype
        As for `dsink.neighbors`. `Features` is measured on the training rows.
    max_iter, workers, device, progress
        How its jobs run, as for `dsink.pairwise`.
    n_neighbors
        How many neighbours each training row gets, apart from itself.

    Attributes
    ----------
    index_
        The `dsink.Index` of the training rows. It answers a `transform` of a few rows, in the calling process.
    reg_
        The regularisation, in the cost's units.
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
    >>> from dsink.estimators import SinkhornNeighbors
    >>> rows = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    >>> graph = SinkhornNeighbors(dsink.Grid(4), n_neighbors=1).fit_transform(rows)
    >>> graph.toarray().round(2)
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 2., 0.]], dtype=float32)
    """

    def __init__(
        self,
        cost: Any = None,
        *,
        n_neighbors: int = 5,
        value: Value = "divergence",
        reg: float | None = None,
        lam: float | None = None,
        alpha: float | None = None,
        unbalanced: float | None = None,
        extra_mass: float | None = None,
        tol: float | None = None,
        iterations: int | None = None,
        dtype: Dtype = "float32",
        max_iter: int | None = None,
        workers: int | None = None,
        device: DeviceName = "auto",
        progress: bool | None = None,
        negatives: Negatives = "error",
        unknown_bins: UnknownBins = "error",
    ) -> None:
        self.cost = cost
        self.n_neighbors = n_neighbors
        self.value = value
        self.reg = reg
        self.lam = lam
        self.alpha = alpha
        self.unbalanced = unbalanced
        self.extra_mass = extra_mass
        self.tol = tol
        self.iterations = iterations
        self.dtype = dtype
        self.max_iter = max_iter
        self.workers = workers
        self.device = device
        self.progress = progress
        self.negatives = negatives
        self.unknown_bins = unknown_bins

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep the training rows, and fix the cost, its bins and reg. Nothing is solved.

        Parameters
        ----------
        X
            The training histograms, in any form that `dsink.pairwise` takes. Or a `dsink.Index`, whose cost and
            settings are then used.
        y
            Ignored.

        Returns
        -------
        SinkhornNeighbors
            This estimator.
        """
        positive_count(self.n_neighbors, "n_neighbors")
        self._keep_training_rows(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> sparse.csr_matrix:
        """Fit, and find each training row's nearest among the others.

        Parameters
        ----------
        X
            The training histograms, in any form that `dsink.pairwise` takes. Or a `dsink.Index`, whose cost and
            settings are then used.
        y
            Ignored.

        Returns
        -------
        scipy.sparse.csr_matrix
            A square graph. Each row holds itself at distance 0, and then its `n_neighbors` nearest.
        """
        self.fit(X)
        return self._run(neighbors, **self._job_arguments(), k=self.n_neighbors).to_sparse()

    def transform(self, X: Any) -> sparse.csr_matrix:
        """Find the training rows that are nearest to each new row.

        Parameters
        ----------
        X
            Histograms on the training rows' bins. Bins with names are matched by name. Or `dsink.Clouds`.

        Returns
        -------
        scipy.sparse.csr_matrix
            A column for each training row. Each row holds the distances to its `n_neighbors + 1` nearest.
        """
        rows = self._new_rows(X)
        if self._suits_index(rows):
            return self.index_.query(rows, self.n_neighbors + 1).to_sparse()
        return self._run(neighbors, **self._job_arguments(rows), k=self.n_neighbors + 1).to_sparse()
