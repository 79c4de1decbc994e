"""Opening a store, asking how far its job is, and checking it for damage."""

from typing import Any

from dsink.api.options import Place
from dsink.api.results.base import StoredResult
from dsink.api.results.matrix import Result
from dsink.api.results.neighbors import Neighbors
from dsink.api.results.pairs import Pairs
from dsink.api.results.permutations import PermutationTest
from dsink.errors import BusyError, StoreError
from dsink.kinds import TILES, kind_of, open_store
from dsink.kinds.base import JobKind
from dsink.kinds.matrix.kind import WholeMatrix
from dsink.kinds.neighbors.kind import NeighborSearch
from dsink.kinds.pairs.kind import ListOfPairs
from dsink.kinds.permutations.kind import Permutations
from dsink.problem.settings import positive_count
from dsink.runtime.verify import Verification, discard_damage, find_damage
from dsink.storage.files import Files, files_at
from dsink.storage.index import read_index
from dsink.storage.lease import lease, live_holder
from dsink.storage.manifest import read_manifest
from dsink.storage.progress import Status, current_status
from dsink.storage.store import Store


def open(store: Place, *, partial: bool = False) -> Result | Any:
    """Open the result in a store. Values are read from the disk only when they are asked for.

    Parameters
    ----------
    store
        The store's path or URL.
    partial
        Read the pairs that are not solved yet as NaN. Without it, reading one raises `IncompleteError`.

    Returns
    -------
    Result, Neighbors, Pairs or PermutationTest
        What the call that started the job would have returned.

    Raises
    ------
    InputError
        There is no dsink store at `store`, or it needs a later dsink.
    IncompleteError
        The job's inputs have not all been copied into the store.

    Examples
    --------
    >>> import dsink
    >>> _ = dsink.pairwise([[1, 0], [0, 1]], cost=[[0, 3], [3, 0]], out="opened.zarr", workers=1)
    >>> round(float(dsink.open("opened.zarr")[0, 1]), 2)
    3.0
    """
    return result_of(open_store(files_at(store)), partial)


def result_of(store: Store, partial: bool = False) -> Any:
    """The result class that suits the store's kind."""
    results: dict[type[JobKind], type[StoredResult]]
    results = {WholeMatrix: Result, NeighborSearch: Neighbors, ListOfPairs: Pairs, Permutations: PermutationTest}
    return results[kind_of(store)](store, partial)


def status(store: Place) -> Status:
    """Say how far the job in a store is, and where its time went. This only reads, on any machine.

    Parameters
    ----------
    store
        The store's path or URL.

    Returns
    -------
    Status
        Its counts are all 0 while the inputs are still being copied.

    Raises
    ------
    InputError
        There is no dsink store at `store`, or it needs a later dsink.

    Examples
    --------
    >>> import dsink
    >>> result = dsink.pairwise([[1, 0], [0, 1]], cost=[[0, 3], [3, 0]], workers=1)
    >>> dsink.status(result.path).state
    'complete'
    """
    return status_of(files_at(store))


def status_of(files: Files) -> Status:
    manifest = read_manifest(files, TILES)
    if manifest is not None:
        return current_status(Store(files, manifest, TILES).tiles)
    if live_holder(files):
        return Status("running", 0, 0, 0, 0, 0)
    return Status("incomplete", 0, 0, 0, 0, 0, error="the run stopped while copying its inputs; repeat that run")


def verify(store: Place, *, sample: int = 100) -> Verification:
    """Check the inputs and every finished tile against their checksums, and solve some pairs again in float64.

    Damaged tiles are marked as unfinished, so that `resume` repairs them. A sound store is only read. An
    `Index` has no tiles, so only its checksums are checked.

    Parameters
    ----------
    store
        The store's path or URL.
    sample
        How many random pairs to solve again. With 0, only the checksums are checked.

    Returns
    -------
    Verification
        Its `ok` says whether the store was sound.

    Raises
    ------
    BusyError
        A run is writing to the store.
    DamagedStoreError
        The store's copy of the inputs is damaged. Repeating the original run, and any extensions, restores it.

    Examples
    --------
    >>> import dsink
    >>> result = dsink.pairwise([[1, 0], [0, 1]], cost=[[0, 3], [3, 0]], workers=1)
    >>> dsink.verify(result.path, sample=2).ok
    True
    """
    files = files_at(store)
    opened = Store.open(files, TILES)
    if opened.is_index:
        read_index(opened)
        return Verification(0, 0, 0, 0.0, {})
    if live_holder(files):
        raise BusyError(f"{files.url} is being written; verify it when that run has ended")
    if sample:
        positive_count(sample, "sample")
    found = find_damage(opened, sample)
    if found.damaged:
        try:
            with lease(files):
                if open_store(files).manifest != opened.manifest:
                    raise BusyError(f"{files.url} changed while it was being verified; verify it again")
                discard_damage(opened, found)
        except StoreError as error:
            raise type(error)(f"{len(found.damaged):,} tiles are damaged, and could not be marked: {error}") from None
    return found
