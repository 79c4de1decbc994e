"""Computing a matrix of distances."""

from collections.abc import Sequence
from typing import Any

from dsink.api.job import Job
from dsink.api.new_jobs import all_arguments, matrix_kind, with_arguments_of
from dsink.api.options import DeviceName, Place
from dsink.api.results.matrix import Result
from dsink.api.run import compute, launch
from dsink.problem.settings import Dtype, Negatives, UnknownBins, Value


def pairwise(
    x: Any,
    y: Any = None,
    *,
    cost: Any = None,
    ids: Sequence[Any] | None = None,
    y_ids: Sequence[Any] | None = None,
    negatives: Negatives = "error",
    unknown_bins: UnknownBins = "error",
    out: Place | None = None,
    value: Value | None = None,
    reg: float | None = None,
    lam: float | None = None,
    alpha: float | None = None,
    unbalanced: float | None = None,
    extra_mass: float | None = None,
    tol: float | None = None,
    iterations: int | None = None,
    dtype: Dtype = "float32",
    overwrite: bool = False,
    tile: int | None = None,
    max_iter: int | None = None,
    cluster: Any = None,
    workers: int | None = None,
    device: DeviceName = "auto",
    progress: bool | None = None,
) -> Result:
    """The Sinkhorn distance from every row of x to every row of y, or of x.

    Let M be the cost, and a and b two rows scaled to sum 1. Their plan P is the matrix with row sums a and column
    sums b that minimises `<P, M> + reg * KL(P | a x b)`, and the default value is its transport cost, `<P, M>`.

    Each value is within `1e-3 * |true| + 1e-4 * median(M)` of the converged one. A pair that cannot be brought
    there is flagged: its value is NaN, and the reason is recorded. The matrix is written to a store, a Zarr folder
    that also holds the inputs. Calling this again with the same `out` resumes the job.

    Parameters
    ----------
    x
        One histogram a row: a NumPy, SciPy sparse, pandas, Dask or Zarr array, an AnnData, a DataArray or a path.
        Or `Clouds`, whose samples are then the rows. Rows are scaled to sum 1, unless `unbalanced` or `extra_mass`
        is given.
    y
        A second collection on the same bins. Bins are matched by name, or by position if neither has names.
        Without it, x is compared with itself.
    cost
        The cost of moving a unit of mass from each of the d bins to each other: a d x d array or its path, a
        `Grid`, `Points` or `Features`. A stack of 2-D images needs none, and gets the Euclidean distance between
        its pixels. For `Clouds` it is the name of a metric, as for `Points`, and is `"sqeuclidean"` unless given, or
        `"euclidean"` under `"energy"`. A DataArray of images needs none, since its coordinates place its cells.
    ids
        A label for each row of x. Without it, the rows' own names if they have any.
    y_ids
        A label for each row of y.
    negatives
        `"error"` refuses a negative value in x or y. `"clip"` takes it as 0, which suits spectra with a noisy
        baseline. The store holds the clipped rows.
    unknown_bins
        `"error"` refuses mass in a bin that the cost lacks, such as a word with no vector. `"ignore"` drops that
        mass, with one warning. Each pair of a row that is left with no mass is flagged.
    out
        The store's path, or an s3:// URL. Without it the store is temporary, and is removed with the result.
    value
        `"sinkhorn"` is `<P, M>`, and `"objective"` adds `reg * KL(P | a x b)`. `"divergence"` is the objective
        less the mean of each row's objective against itself, so it is 0 between equal rows. `"emd"` is the exact
        distance, `"independence"` is the cost of the plan `a x b`, and `"energy"` is `2 a'Mb - a'Ma - b'Mb`;
        these three have no regularisation. Without it, `"sinkhorn"`, or with `unbalanced` `"divergence"`.
    reg
        The entropic regularisation, in the cost's units. Give at most one of `reg`, `lam` and `alpha`.
    lam
        Sets reg to the cost's median divided by this. Larger is nearer the exact distance, and slower. It is 9
        if neither `reg` nor `alpha` is given.
    alpha
        A bound on `KL(P | a x b)`, in nats, in place of reg, as Cuturi (2013) defines the distance. 0 gives
        `"independence"`, and a large bound gives `"emd"`. For `"sinkhorn"` only.
    unbalanced
        Keep the rows' masses, and let the plan's marginals differ from the rows, at this price, in the cost's
        units, times the KL divergence between each marginal and its row. The transport cost alone is then no
        dissimilarity. Unless `reg` or `lam` is given, reg is at most a third of this.
    extra_mass
        For `"emd"`, keep the rows' masses: move all of the smaller row, and charge this, in the cost's units, for each
        unit by which the totals differ.
    tol
        A bound on each plan's L1 marginal error, on top of the accuracy that is always kept.
    iterations
        Run exactly this many plain Sinkhorn iterations, as Cuturi (2013) does, with no promise of accuracy.
    dtype
        The precision in which values are stored, and in which solving starts.
    overwrite
        Replace the dsink store at `out`, instead of resuming it.
    tile
        The side of a tile: the square of pairs that is solved, stored and resumed as a unit. Without it, the side
        is chosen from the data.
    max_iter
        A limit on the iterations of each solver on one pair; 10,000 for a new job. A larger number on a
        finished store retries the pairs that did not converge.
    cluster
        A Dask Client or cluster, a scheduler's address, or a dict like a job file's `cluster` table. Without it,
        the active Client, or else workers that dsink starts as threads of this process.
    workers
        How many workers dsink starts. Without it, one for each GPU, or else for each core.
    device
        Where each worker solves. `"auto"` uses a GPU if the worker has one, unless the job is very small.
    progress
        Whether to show progress. Without it, a job that lasts more than a few seconds shows it.

    Returns
    -------
    Result
        The matrix, with a row for each row of x and a column for each row of y. It is read from the store as it
        is indexed.

    Raises
    ------
    InputError
        An input or an argument cannot be used, or `out` holds a different job. No work was started.
    StoreError
        The store cannot be written. It is a `BusyError` if another run is writing it.
    JobError
        The job stopped before its last tile. The finished tiles are kept.

    Warns
    -----
    DsinkWarning
        Some pairs are flagged, or some divergences are negative.

    Examples
    --------
    Three histograms on a line of three bins. The first two have all their mass in bins that are 2 apart.

    >>> import dsink
    >>> rows = [[1, 0, 0], [0, 0, 1], [1, 0, 1]]
    >>> result = dsink.pairwise(rows, cost=dsink.Grid(3), out="line.zarr")
    >>> result.to_numpy().round(2)
    array([[0., 2., 1.],
           [2., 0., 1.],
           [1., 1., 0.]], dtype=float32)

    References
    ----------
    Cuturi, M. (2013). Sinkhorn distances: Lightspeed computation of optimal transport. Advances in Neural
    Information Processing Systems 26, 2292-2300. arXiv:1306.0895.

    Feydy, J., Séjourné, T., Vialard, F.-X., Amari, S., Trouvé, A. and Peyré, G. (2019). Interpolating between
    optimal transport and MMD using Sinkhorn divergences. AISTATS 22, 2681-2690.

    Chizat, L., Peyré, G., Schmitzer, B. and Vialard, F.-X. (2016). Scaling algorithms for unbalanced transport
    problems. arXiv:1607.05816.
    """
    return compute(Result, matrix_kind, locals())


@with_arguments_of(pairwise)
def submit(x: Any, y: Any = None, **options: Any) -> Job:
    """Start `pairwise` in the background, and return once the inputs are in the store.

    The job goes on when this process ends, and when any or all of the workers die. Its driver, which hands tiles to
    the workers, runs on the scheduler's machine of a running cluster, and otherwise in a new process on this one.

    Parameters
    ----------
    x, y, **options
        The arguments of `pairwise`, of which `out` must be given. `progress` is accepted so that a call can be
        submitted as it is, and `Job.result` shows the progress.

    Returns
    -------
    Job
        A handle with which to follow, wait for or cancel the job.

    Raises
    ------
    InputError
        An input or an argument cannot be used, or `out` is missing or holds a different job.
    StoreError
        The store cannot be written. It is a `BusyError` if another run is writing it.

    Examples
    --------
    >>> import dsink
    >>> job = dsink.submit([[1, 0, 0], [0, 0, 1]], cost=dsink.Grid(3), out="line.zarr", workers=1)
    >>> print(job.result()[0, 1].round(2))
    2.0
    """
    return Job(launch(matrix_kind, all_arguments(submit, x, y, **options)))
