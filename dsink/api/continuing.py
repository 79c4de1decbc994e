"""Going on with the job in a store: finishing it, or adding rows to it."""

from collections.abc import Sequence
from typing import Any

from dsink.api.inputs import collection
from dsink.api.options import DeviceName, Execution, Place
from dsink.api.results.matrix import Result
from dsink.api.results.neighbors import Neighbors
from dsink.api.results.pairs import Pairs
from dsink.api.run import running
from dsink.api.store import result_of
from dsink.errors import InputError, warn
from dsink.problem.limits import require_solvable
from dsink.problem.settings import Negatives, UnknownBins
from dsink.samples.base import Collection
from dsink.storage.extension import add_rows, fingerprint
from dsink.storage.files import files_at
from dsink.storage.lease import lease
from dsink.storage.restoring import replay_under_way, restore_from_extension
from dsink.storage.store import Store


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
    Result, Neighbors or Pairs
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
    execution = Execution(max_iter=max_iter, cluster=cluster, workers=workers, device=device, progress=progress)
    files = files_at(store)
    Store.open(files)  # This refuses a folder that is not a store, before the lease is written into it.
    with running(execution) as runner, lease(files) as token:
        return result_of(runner.finish(Store.open(files), token))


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

    Parameters
    ----------
    store
        The path or URL of the store.
    new
        The rows to add, in any form that `pairwise` takes. Bins with names are matched by name.
    max_iter, cluster, workers, device, progress
        How the job runs, as for `pairwise`.
    ids
        A label for each new row, if the store's rows have labels.
    negatives, unknown_bins
        What a negative value in the new rows means, and mass in a bin that the store lacks, as for `pairwise`.

    Returns
    -------
    Result or Neighbors
        The larger matrix or graph.

    Raises
    ------
    InputError
        The store holds neither, or is a search among given candidates, or the new rows do not fit its bins.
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
    execution = Execution(max_iter=max_iter, cluster=cluster, workers=workers, device=device, progress=progress)
    files = files_at(store)
    manifest = Store.open(files).manifest
    if manifest.kind == "pairs":
        raise InputError(f"{files.url} holds a list of pairs, which cannot be extended; give the new pairs to paired")
    if manifest.has_candidates:
        raise InputError(
            f"{files.url} ranks only given candidates, and new rows have none; search the larger collection instead"
        )
    with running(execution) as runner, lease(files) as token:
        extended = _with_rows(Store.open(files), collection(new, "new", ids, negatives, unknown_bins))
        result = result_of(runner.finish(extended, token))
    assert not isinstance(result, Pairs)
    return result


def _with_rows(store: Store, new: Collection) -> Store:
    """The store with the new rows among its inputs, unless an earlier call added them. Nothing is solved yet."""
    replay = replay_under_way(store)
    rows = (replay or store).inputs.labeled_cost().place(new)
    if replay:
        return restore_from_extension(store, replay, rows)
    spec = store.inputs.spec()
    require_solvable(spec, rows)
    if fingerprint(rows) in store.manifest.extensions:
        store.inputs.check()
        warn(f"these rows are already in {store.files.url}, and are not added again")
        return store
    if rows.ids is not None and "x_ids" not in store.manifest.hashes:
        warn(f"{store.files.url} numbers its rows, so the new ids are not kept")
    return add_rows(store, rows, spec)
