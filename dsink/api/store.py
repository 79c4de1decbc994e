"""Looking at a store without solving."""

from typing import TYPE_CHECKING, Any

from dsink.api.options import Place
from dsink.api.results.matrix import Result
from dsink.api.results.neighbors import Neighbors
from dsink.errors import BusyError, StoreError
from dsink.problem.settings import positive_count
from dsink.storage.files import files_at
from dsink.storage.lease import lease, live_holder
from dsink.storage.manifest import read_manifest
from dsink.storage.progress import Status, current_status
from dsink.storage.store import Store
from dsink.tiling import Tile

if TYPE_CHECKING:
    from dsink.runtime.verify import Verification


def open(store: Place, *, partial: bool = False) -> Result | Any:
    """The `Result` or `Neighbors` in a store. With `partial`, unsolved tiles read as NaN instead of raising."""
    return result_of(Store.open(files_at(store)), partial)


def result_of(store: Store, partial: bool = False) -> Result | Neighbors:
    return (Result if store.manifest.k is None else Neighbors)(store, partial)


def status(store: Place) -> Status:
    """How far the job in a store is, even if its inputs are still being copied."""
    files = files_at(store)
    manifest = read_manifest(files)
    if manifest is not None:
        return current_status(Store(files, manifest).tiles)
    if live_holder(files):
        return Status("running", 0, 0, 0, 0, 0)
    return Status("incomplete", 0, 0, 0, 0, 0, error="the run stopped while copying its inputs; repeat that run")


def verify(store: Place, *, sample: int = 100) -> "Verification":
    """Check the inputs and every finished tile against their checksums, and solve `sample` pairs again in float64.

    Damaged tiles are marked as unfinished, so that `resume` repairs them. A sound store is only read.
    """
    from dsink.runtime.verify import audit  # Opening a store and following a job do not need the solvers.

    files = files_at(store)
    opened = Store.open(files)
    if live_holder(files):
        raise BusyError(f"{files.url} is being written; verify it when that run has ended")
    found, ledger = audit(opened, sample and (positive_count(sample, "sample") or 0))
    if found.damaged:
        try:
            with lease(files):
                if Store.open(files).manifest != opened.manifest:
                    raise BusyError(f"{files.url} changed while it was being verified; verify it again")
                for tile in found.damaged:
                    opened.tiles.discard(Tile(*tile))
                ledger.reconcile().save()
        except StoreError as error:
            raise type(error)(f"{len(found.damaged):,} tiles are damaged, and could not be marked: {error}") from None
    return found
