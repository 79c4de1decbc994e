"""Joining a matrix's tiles into larger ones, when an extension has made them too small for it.

The joined tiles need the keys that the old ones have, so they are first written to a staging folder. A manifest that
is `staged` then sends readers there while the old files are replaced. At every moment, the manifest names a whole copy.
"""

import numpy as np

from dsink.problem.solver_stats import total_stats
from dsink.storage.manifest import drop_consolidated_metadata, write_manifest
from dsink.storage.matrix import Contents
from dsink.storage.metadata import fit_metadata
from dsink.storage.records import MARGINAL_ERRORS, RECORDS, STAGING, Solved, Work
from dsink.storage.store import Store
from dsink.storage.tiles import Tiles
from dsink.tiling import Tile, Tiling, tiles_in


def stage_joined_tiles(store: Store, size: int) -> None:
    """Copy a finished matrix to the staging folder, in tiles of `size`, which is a multiple of its own tile."""
    store.files.delete_folder(STAGING)
    store.files.write(f"{STAGING}/begun", b"")  # This syncs the folder's own name, which writes inside it do not.
    progress = store.tile_progress()
    progress.save()  # The summary then names its tile, which that of dsink 0.1.0 does not.
    # Pairs that did not converge keep the lowest limit that any of them has had, so that no retry is missed.
    limits = [stats.max_iter for stats in progress.stats.values() if stats.max_iter]
    manifest = store.manifest.replace(tile=size, staged=True, max_iter=min(limits, default=store.manifest.max_iter))
    staged = Store(store.files, manifest).tiles
    for tile in tiles_in(staged.tiling.tiles_to_solve()):
        staged.write([_joined(store.tiles, staged.tiling, tile)])


def _joined(old: Tiles, tiling: Tiling, tile: Tile) -> Solved:
    """A tile of `tiling`, from the old tiles inside it. Its work is the sum of theirs."""
    ratio = tiling.size // old.tiling.size
    shape = tiling.tile_shape(tile)
    arrays = {name: np.full(shape, fill, dtype) for name, (dtype, fill) in old.layouts.items()}
    errors = []
    records = []
    inside = Tiling(shape, old.tiling.size, mirrored=tiling.is_triangle(tile))
    for place in tiles_in(inside.tiles_to_solve()):
        part = Tile(tile.row * ratio + place.row, tile.column * ratio + place.column)
        rows, columns = inside.extent(place)
        for name, values in arrays.items():
            values[rows, columns] = old.read(name, part)
        part_errors = old.read_errors(part).copy()
        part_errors["row"] += rows.start
        part_errors["column"] += columns.start
        errors.append(part_errors)
        records.append(old.require_record(part))
    seconds = sum(record.seconds for record in records)
    solvers = total_stats([record.solvers for record in records])
    contents = Contents(arrays["distances"], arrays["flags"], np.concatenate(errors))
    return Solved(tile, contents, Work(records[-1].device, records[-1].worker, seconds, solvers))


def move_into_place(store: Store) -> Store:
    """Replace the old tiles with the staged ones. After a kill this can be begun again. Needs the lease."""
    files = store.files
    drop_consolidated_metadata(files)
    files.delete_folder(RECORDS)
    files.delete_folder(MARGINAL_ERRORS)
    for name in store.tiles.layouts:
        # The old chunks go first, so that plain Zarr reads the fill value meanwhile, and never a misplaced one.
        files.delete_folder(f"{name}/c")
    fit_metadata(store.tiles)
    with files.batch() as batch:
        for tile in tiles_in(store.tiles.listed()):
            store.tiles.copy_files(tile, batch)
    manifest = store.manifest.replace(staged=False)
    write_manifest(files, manifest)
    return Store(files, manifest)
