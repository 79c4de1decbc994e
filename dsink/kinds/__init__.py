"""The kinds of job. Each has a folder, and the rest of dsink finds it here by the name in a store's manifest."""

from dsink.kinds.base import JobKind
from dsink.kinds.matrix.kind import WholeMatrix
from dsink.kinds.neighbors.kind import NeighborSearch
from dsink.kinds.pairs.kind import ListOfPairs
from dsink.kinds.permutations.kind import Permutations
from dsink.storage.files import Files
from dsink.storage.store import Store

KINDS: dict[str, type[JobKind]] = {kind.name: kind for kind in (WholeMatrix, NeighborSearch, ListOfPairs, Permutations)}
TILES = {name: kind.tiles for name, kind in KINDS.items()}


def open_store(files: Files) -> Store:
    """The job in a store. This refuses an index, which is no job."""
    store = Store.open(files, TILES)
    _ = store.tiles
    return store


def kind_of(store: Store) -> type[JobKind]:
    return KINDS[store.manifest.kind]
