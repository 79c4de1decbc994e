"""Computing the values of a list of pairs."""

from collections.abc import Sequence
from typing import Any

from dsink.api.job import Job
from dsink.api.new_jobs import all_arguments, list_kind, with_arguments_of
from dsink.api.options import DeviceName, Place
from dsink.api.results.pairs import Pairs
from dsink.api.run import compute, launch
from dsink.problem.settings import Dtype, Negatives, PairsAre, UnknownBins, Value


def paired(
    x: Any,
    y: Any = None,
    *,
    pairs: Any = None,
    pairs_are: PairsAre | None = None,
    pairs_header: int | str | None = None,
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
) -> Pairs:
    """The values that `pairwise` would give at some places of its matrix, without solving the others.

    The list is copied into the store, from which each worker reads its own part, so it may be larger than memory.
    Calling this again with the same `out` resumes the job.

    Parameters
    ----------
    x, y, cost, ids, y_ids, negatives, unknown_bins
        The inputs, as for `pairwise`.
    pairs
        M x 2 positions or ids, in any order: a row of x, and a row of y or else of x. Give an array, a sequence of
        pairs, a DataFrame, or the path of a table or an array. Without it, each row of x meets the row of y that has
        its id, or if they share no id, the row in its position.
    pairs_are
        `"ids"` or `"positions"`, for a list of numbers that could be either.
    pairs_header
        The number, from 1, of the line that heads a list in a text file, or `"none"`, where that is in doubt.
    out, overwrite
        The store, as for `pairwise`.
    value, reg, lam, alpha, unbalanced, extra_mass, tol, iterations, dtype
        What is computed, as for `pairwise`.
    tile
        How many pairs are solved, stored and resumed as a unit. Without it, this is chosen from the data.
    max_iter, cluster, workers, device, progress
        How the job runs, as for `pairwise`.

    Returns
    -------
    Pairs
        The value of each pair, in the list's order.

    Raises
    ------
    InputError
        An input or an argument cannot be used, a pair names no row, or `out` holds a different job. No work was
        started.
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
    >>> import dsink
    >>> before = [[1, 0, 0], [0, 1, 0]]
    >>> after = [[0, 0, 1], [0, 0, 1]]
    >>> dsink.paired(before, after, cost=dsink.Grid(3)).values.round(2)
    array([2., 1.], dtype=float32)
    """
    return compute(Pairs, list_kind, locals())


@with_arguments_of(paired)
def submit_paired(x: Any, y: Any = None, **options: Any) -> Job:
    """Start `paired` in the background, as `submit` starts `pairwise`.

    Parameters
    ----------
    x, y, **options
        The arguments of `paired`, of which `out` must be given. `progress` is accepted so that a call can be
        submitted as it is, and `Job.result` shows the progress.

    Returns
    -------
    Job
        A handle with which to follow, wait for or cancel the job. Its result is a `Pairs`.

    Raises
    ------
    InputError
        An input or an argument cannot be used, or `out` is missing or holds a different job.
    StoreError
        The store cannot be written. It is a `BusyError` if another run is writing it.

    Examples
    --------
    >>> import dsink
    >>> job = dsink.submit_paired([[1, 0, 0]], [[0, 0, 1]], cost=dsink.Grid(3), out="pairs.zarr", workers=1)
    >>> job.result().values.round(2)
    array([2.], dtype=float32)
    """
    return Job(launch(list_kind, all_arguments(submit_paired, x, y, **options)))
