"""Searching for nearest neighbours."""

from collections.abc import Sequence
from typing import Any

from dsink.api.job import Job
from dsink.api.new_jobs import all_arguments, search_kind, with_arguments_of
from dsink.api.options import DeviceName, Place
from dsink.api.results.neighbors import Neighbors
from dsink.api.run import compute, launch
from dsink.problem.settings import Dtype, Negatives, UnknownBins, Value


def neighbors(
    x: Any,
    y: Any = None,
    *,
    cost: Any = None,
    ids: Sequence[Any] | None = None,
    y_ids: Sequence[Any] | None = None,
    negatives: Negatives = "error",
    unknown_bins: UnknownBins = "error",
    out: Place | None = None,
    value: Value = "divergence",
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
    k: int | None = None,
    radius: float | None = None,
    candidates: Any = None,
) -> Neighbors:
    """Each row's k nearest, or all within a radius, among the rows of y or else among the other rows of x.

    The answer is the one that the full matrix of `pairwise` would give, up to ties within its accuracy. Lower bounds
    rule out most pairs without solving them. Calling this again with the same `out` resumes the job.

    Parameters
    ----------
    x, y, cost, ids, y_ids, negatives, unknown_bins
        The inputs, as for `pairwise`.
    out, overwrite
        The store, as for `pairwise`.
    value
        As for `pairwise`, but `"divergence"` unless given, since it puts each row nearest to itself.
    reg, lam, alpha, unbalanced, extra_mass, tol, iterations, dtype
        What is computed, as for `pairwise`.
    tile
        How many rows of x are searched, stored and resumed as a unit. Without it, this is chosen from the data.
    max_iter, cluster, workers, device, progress
        How the job runs, as for `pairwise`.
    k
        How many neighbours each row gets. With `radius` or `candidates`, the most that it gets.
    radius
        The largest value, in the cost's units, at which a row is a neighbour.
    candidates
        Rank only these pairs, which makes the answer approximate: rows x c positions, with -1 for none, or a sparse
        graph, or the path of either. Without k and `radius`, all of them are listed.

    Returns
    -------
    Neighbors
        The positions of each row's neighbours and their distances, nearest first.

    Raises
    ------
    InputError
        An input or an argument cannot be used, there are fewer than k rows to choose from, or `out` holds a
        different job. No work was started.
    StoreError
        The store cannot be written. It is a `BusyError` if another run is writing it.
    JobError
        The job stopped before its last tile. The finished tiles are kept.

    Examples
    --------
    >>> import dsink
    >>> rows = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    >>> found = dsink.neighbors(rows, k=1, cost=dsink.Grid(4))
    >>> found.indices.tolist()
    [[1], [0], [1]]
    >>> found.distances.round(2).tolist()
    [[1.0], [1.0], [2.0]]
    >>> dsink.neighbors(rows, radius=1.5, cost=dsink.Grid(4)).indices.tolist()
    [[1], [0], [-1]]

    References
    ----------
    Feydy, J., Séjourné, T., Vialard, F.-X., Amari, S., Trouvé, A. and Peyré, G. (2019). Interpolating between
    optimal transport and MMD using Sinkhorn divergences. AISTATS 22, 2681-2690.
    """
    return compute(Neighbors, search_kind, locals())


@with_arguments_of(neighbors)
def submit_neighbors(x: Any, y: Any = None, **options: Any) -> Job:
    """Start `neighbors` in the background, as `submit` starts `pairwise`.

    Parameters
    ----------
    x, y, **options
        The arguments of `neighbors`, of which `out` must be given. `progress` is accepted so that a call can be
        submitted as it is, and `Job.result` shows the progress.

    Returns
    -------
    Job
        A handle with which to follow, wait for or cancel the job. Its result is a `Neighbors`.

    Raises
    ------
    InputError
        An input or an argument cannot be used, or `out` is missing or holds a different job.
    StoreError
        The store cannot be written. It is a `BusyError` if another run is writing it.

    Examples
    --------
    >>> import dsink
    >>> rows = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    >>> job = dsink.submit_neighbors(rows, k=1, cost=dsink.Grid(4), out="nearest.zarr", workers=1)
    >>> job.result().indices.tolist()
    [[1], [0], [1]]
    """
    return Job(launch(search_kind, all_arguments(submit_neighbors, x, y, **options)))
