"""Adding rows to a job. Until the new manifest is published, the store is the old one whatever else was written."""

import hashlib

import numpy as np

from dsink.errors import InputError
from dsink.labels import are_missing
from dsink.problem.limits import require_tile_count
from dsink.problem.sizing import row_sizes, tile_for
from dsink.problem.spec import DistanceSpec
from dsink.samples.additions import SomeRows, new_rows
from dsink.samples.base import Collection
from dsink.storage.copying import append_rows, write_axis
from dsink.storage.inputs import AXES, Inputs
from dsink.storage.joining import stage_joined_tiles
from dsink.storage.manifest import Manifest, ids_digest, write_manifest
from dsink.storage.mending import mend
from dsink.storage.metadata import read_metadata
from dsink.storage.space import collection_bytes, disk_bytes, require_room
from dsink.storage.store import Store, writing
from dsink.tiling import MAX_TILE, MAX_TILES

QUICKLY_COPIED_PAIRS = 2**28


def fingerprint(rows: Collection) -> str:
    """A hash of the rows and their ids, by which the manifest remembers an extension."""
    ids = rows.ids and ids_digest([*rows.ids])
    return hashlib.sha256(f"{rows.stats.digest} {ids}".encode()).hexdigest()


def was_added(store: Store, rows: Collection) -> bool:
    """Whether an earlier extension added exactly these rows. It may have numbered them on from the old ones."""
    extensions = store.manifest.extensions
    count = store.manifest.shape[0]
    if are_missing(rows.ids) and store.inputs.has_ids("x") and len(rows) < count:
        numbered = SomeRows(rows, np.ones(len(rows), bool), [*map(str, range(count - len(rows), count))])
        return fingerprint(numbered) in extensions
    return fingerprint(rows) in extensions


def require_room_for(store: Store, count: int) -> None:
    """Refuse so many rows that the store could not take them even if they included all of its own."""
    old = store.manifest
    shape = (count, count) if old.against_itself else (count, old.shape[1])
    least = old.replace(shape=shape, tile=MAX_TILE)
    require_tile_count(least.tiling)
    require_room(store.files, least, 4 * count * (shape[1] if old.kind == "matrix" else 1), replacing=True)


def rows_new_to(store: Store, rows: Collection) -> Collection | None:
    """Those of `rows` that the store lacks, or None if it has them all."""
    inputs = store.inputs
    ids = inputs.ids("x").tolist() if inputs.has_ids("x") else None
    return new_rows(rows, store.manifest.shape[0], ids, lambda: inputs.blocks("x"), store.files.url)


def add_rows(store: Store, rows: Collection, spec: DistanceSpec) -> Store:
    """The store with `rows` after those of x, and the tiles that they touch unfinished. Needs the lease.

    The store's inputs must have been checked.
    """
    store = mend(store)
    old = store.manifest
    files = store.files
    if store.tile_progress().done.sum() < old.tiling.tile_count:
        raise InputError(f"{files.url} is not finished; run `dsink resume` on it before adding other rows")
    manifest = grown(old, rows)
    tile = old.tile
    if old.kind == "neighbors":
        manifest = manifest.replace(halves=old.against_itself and spec.cost.symmetric)
    else:
        x_sizes = np.concatenate([store.inputs.sizes("x"), row_sizes(rows)])
        y_sizes = x_sizes if old.against_itself else store.inputs.sizes("y")
        tile = _grown_tile(old, manifest, tile_for(spec, x_sizes, y_sizes))
    if tile != old.tile:
        manifest = manifest.replace(tile=tile, tile_given=False, staged=True)
    require_tile_count(manifest.tiling)
    needed = disk_bytes(manifest) - disk_bytes(old) + collection_bytes(rows)
    if manifest.staged:
        needed += disk_bytes(old.replace(tile=tile))
    require_room(files, manifest, needed)
    if manifest.staged:
        stage_joined_tiles(store, tile)
    return append_inputs(store, rows, manifest)


def grown(old: Manifest, rows: Collection) -> Manifest:
    """The manifest with `rows` after those of x, except that its hashes are still the old ones."""
    count = old.shape[0] + len(rows)
    shape = (count, count) if old.against_itself else (count, old.shape[1])
    return old.replace(
        shape=shape,
        extensions=[*old.extensions, fingerprint(rows)],
        has_empty_rows=old.has_empty_rows or rows.stats.has_empty_rows,
    )


def append_inputs(store: Store, rows: Collection, manifest: Manifest, keeps_ids: bool = True) -> Store:
    """Write `rows` and their ids after those of x, and then publish the `grown` manifest with its new hashes.

    If only the new rows have ids, the old ones get their positions as ids.
    """
    old = store.manifest
    files = store.files
    count = manifest.shape[0]
    hashes = dict(old.hashes)
    ids = [*map(str, store.inputs.ids("x")), *rows.ids] if rows.ids and keeps_ids else None
    if ids:
        hashes["x_ids"] = ids_digest(ids)
    labels = np.array(ids, "T") if ids else np.arange(count)
    damaged = store.inputs.sides_with_damaged_positions()
    files.restrict(rows.access)
    with writing(files, in_place=True) as root:
        append_rows(root["inputs/x"], old.shape[0], rows)
        for side in ("x", "y") if old.against_itself else ("x",):
            axis = AXES[side]
            if side not in damaged and bool(ids) == store.inputs.has_ids("x"):
                root[axis].resize((count,))
                root[axis][old.shape[0] :] = labels[old.shape[0] :]
            else:  # The axis holds positions, which follow from the manifest, so a kill here loses nothing.
                notes = read_metadata(files, axis).get("attributes", {})
                files.delete_folder(axis)
                write_axis(root, side, count, ids)
                root[axis].attrs.update(notes)
    hashes["x"] = Inputs(files, manifest).digest("x")
    manifest = manifest.replace(hashes=hashes)
    write_manifest(files, manifest)
    return Store(files, manifest)


def _grown_tile(old: Manifest, extended: Manifest, default: int) -> int:
    """The tile of an extended store: the old one, or its largest multiple within a fresh job's `default`."""
    old_pairs = old.tiling.pair_count
    repays_copying = old_pairs <= max(QUICKLY_COPIED_PAIRS, extended.tiling.pair_count - old_pairs)
    if (repays_copying and not old.tile_given) or extended.tiling.tile_count > MAX_TILES:
        return old.tile * max(default // old.tile, 1)
    return old.tile
