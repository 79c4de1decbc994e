"""Going on with the job in a store: finishing it, or adding rows to it."""

from collections.abc import Sequence
from typing import Any

from dsink.api.inputs import collection
from dsink.api.options import DeviceName, Place
from dsink.api.results.matrix import Result
from dsink.api.results.neighbors import Neighbors
from dsink.api.run import running
from dsink.api.store import result_of
from dsink.errors import InputError
from dsink.kinds import kind_of, open_store
from dsink.kinds.extension import require_room_for, with_rows
from dsink.problem.settings import Negatives, UnknownBins
from dsink.storage.files import files_at
from dsink.storage.lease import lease
from dsink.storage.restoring import replay_under_way, restore_from_extension


def resume(
    store: Place,
    *,
    max_iter: int | None = None,
    cluster: Any = None,
    workers: int | None = None,
    device: DeviceName = "auto",
    progress: bool | None = None,
) -> Result | Any:
    """Finish the job in a store, from what the store holds. No finished tile is solved again.

    Parameters
    ----------
    store
        The store's path or URL.
    max_iter
        Without it, the limit that the job had. A larger number retries the pairs that did not converge.
    cluster, workers, device, progress
        How the job runs, as for `pairwise`. They need not be what the job started with.

    Returns
    -------
    Result, Neighbors, Pairs or PermutationTest
        What the call that started the job would have returned.

    Raises
    ------
    InputError
        There is no dsink store at `store`, or an argument cannot be used.
    StoreError
        The store cannot be written. It is a `BusyError` if another run is writing it.
    JobError
        The job stopped before its last tile. The finished tiles are kept.

    Examples
    --------
    >>> import dsink
    >>> _ = dsink.pairwise([[1, 0, 0], [0, 0, 1]], cost=dsink.Grid(3), out="line.zarr")
    >>> dsink.resume("line.zarr").status().state
    'complete'
    """
    arguments = locals()
    files = files_at(store)
    open_store(files)  # This refuses a folder that is not a store, before the lease is written into it.
    with running(arguments) as runner, lease(files) as token:
        return result_of(runner.finish(open_store(files), token))


def extend(
    store: Place,
    new: Any,
    *,
    max_iter: int | None = None,
    cluster: Any = None,
    workers: int | None = None,
    device: DeviceName = "auto",
    progress: bool | None = None,
    ids: Sequence[Any] | None = None,
    negatives: Negatives = "error",
    unknown_bins: UnknownBins = "error",
) -> Result | Neighbors:
    """Add rows to a finished matrix or graph of neighbours, and solve only new pairs, with its cost and reg.

    A collection against itself gains rows and columns, and one against a second collection gains rows. The old
    values of a matrix stay as they are, even if this is stopped. The same call again, or `resume`, then finishes the
    work, and adds nothing twice. In a graph, a new row may displace one of an old row's neighbours.

    A row whose id and content are in the store is skipped, so `new` may be the grown collection. Samples of points
    are subsampled and transformed as the store's were.

    Parameters
    ----------
    store
        The path or URL of the store.
    new
        The rows to add, in any form that `pairwise` takes. Bins with names are matched by name.
    max_iter, cluster, workers, device, progress
        How the job runs, as for `pairwise`.
    ids
        A label for each new row. Without it, the rows' own names.
    negatives, unknown_bins
        What a negative value in the new rows means, and mass in a bin that the store lacks, as for `pairwise`.

    Returns
    -------
    Result or Neighbors
        The larger matrix or graph.

    Raises
    ------
    InputError
        The store holds neither, or is a search among given candidates, the new rows do not fit its bins, or one
        has the id of another row.
    StoreError
        The store cannot be written. It is a `BusyError` if another run is writing it.
    JobError
        The job stopped before its last tile. The finished tiles are kept.

    Examples
    --------
    >>> import dsink
    >>> _ = dsink.pairwise([[1, 0, 0], [0, 0, 1]], cost=dsink.Grid(3), out="line.zarr")
    >>> dsink.extend("line.zarr", [[0, 1, 0]])[2].round(2)
    array([1., 1., 0.], dtype=float32)
    """
    arguments = locals()
    files = files_at(store)
    opened = open_store(files)
    if reason := kind_of(opened).why_not_extensible(opened):
        raise InputError(f"{files.url} {reason}")
    with running(arguments) as runner, lease(files) as token:
        opened = open_store(files)
        replay = replay_under_way(opened)
        cost = (replay or opened).inputs.labeled_cost()
        given = collection(new, "new", ids, negatives, unknown_bins, cost.names)
        require_room_for(opened, len(given))
        rows = cost.place(given)
        extended = restore_from_extension(opened, replay, rows) if replay else with_rows(opened, rows)
        return result_of(runner.finish(extended, token))
