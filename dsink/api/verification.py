"""Finding damage in a store, and marking it for repair."""

from dsink.api.options import Place
from dsink.errors import BusyError, StoreError
from dsink.problem.settings import positive_count
from dsink.runtime.verify import Verification, audit
from dsink.storage.files import files_at
from dsink.storage.lease import lease, live_holder
from dsink.storage.store import Store
from dsink.tiling import Tile


def verify(store: Place, *, sample: int = 100) -> Verification:
    """Check the inputs and every finished tile against their checksums, and solve `sample` pairs again in float64.

    Damaged tiles are marked as unfinished, so that `resume` repairs them. A sound store is only read.
    """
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
