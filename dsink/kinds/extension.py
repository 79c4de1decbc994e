"""Adding rows to a job of any kind. Until the new manifest is published, the store is the old one."""

from dsink.errors import InputError, warn
from dsink.kinds import kind_of
from dsink.labels import are_missing
from dsink.problem.limits import require_solvable, require_tile_count
from dsink.samples.base import Collection
from dsink.storage.extension import append_inputs, grown, rows_new_to, was_added
from dsink.storage.mending import mend
from dsink.storage.space import collection_bytes, require_room
from dsink.storage.store import Store
from dsink.tiling import MAX_TILE


def require_room_for(store: Store, count: int) -> None:
    """Refuse so many rows that the store could not take them even if they included all of its own."""
    old = store.manifest
    shape = (count, count) if old.against_itself else (count, old.shape[1])
    least = store.with_manifest(old.replace(shape=shape, tile=MAX_TILE)).tiles
    require_tile_count(least.tiling)
    rows, columns = least.array_shape
    # The array of a search within a radius is far wider than what it stores.
    require_room(store.files, least.subject, min(4 * rows * columns, least.disk_bytes()), replacing=True)


def with_rows(store: Store, rows: Collection) -> Store:
    """The store with those of `rows` that it lacks, and the tiles that they touch unfinished. Needs the lease."""
    require_solvable(store.inputs.spec(), rows)
    store.inputs.check()
    is_repeat = was_added(store, rows)
    if is_repeat and len(rows) == 1 and are_missing(rows.ids) and store.tile_progress().is_finished:
        raise InputError(
            f"this row is already in {store.files.url}, which is finished; if it is a new observation that equals an "
            "earlier one, give it an id"
        )
    added = None if is_repeat else rows_new_to(store, rows)
    if added is None:
        warn(f"these rows are already in {store.files.url}, and are not added again")
        return store
    return _add_rows(mend(store), added)


def _add_rows(store: Store, rows: Collection) -> Store:
    if not store.tile_progress().is_finished:
        raise InputError(f"{store.files.url} is not finished; run `dsink resume` on it before adding other rows")
    kind = kind_of(store)
    manifest = kind.extended(store, grown(store.manifest, rows), rows)
    tiles = store.with_manifest(manifest).tiles
    require_tile_count(tiles.tiling)
    needed = tiles.disk_bytes() - store.tiles.disk_bytes() + collection_bytes(rows)
    if manifest.staged:
        needed += store.with_manifest(store.manifest.replace(tile=manifest.tile)).tiles.disk_bytes()
    require_room(store.files, tiles.subject, needed)
    if manifest.staged:
        kind.stage(store, manifest.tile)
    return append_inputs(store, rows, manifest)
