"""Joining a matrix's tiles into larger ones, when an extension has made them too small for it.

The joined tiles need the keys that the old ones have, so they are first written to a staging folder. A manifest that
is `staged` then sends readers there while the old files are replaced. At every moment, the manifest names a whole copy.
"""

from dsink.kinds.matrix.tiles import MatrixTiles
from dsink.outcomes import PairValues, total_stats
from dsink.storage.records import STAGING, Solved, Work
from dsink.storage.store import Store
from dsink.tiling import Tile, Tiling, tiles_in


def stage_joined_tiles(store: Store, tile: int) -> None:
    """Copy a finished matrix to the staging folder, in tiles whose side is a multiple of its own."""
    store.files.delete_folder(STAGING)
    store.files.write(f"{STAGING}/begun", b"")  # This syncs the folder's own name, which writes inside it do not.
    progress = store.tile_progress()
    progress.save()  # The summary then names its tile, which one of format 1 does not.
    # Pairs that did not converge keep the lowest limit that any of them has had, so that no retry is missed.
    limits = [stats.max_iter for stats in progress.stats.values() if stats.max_iter]
    manifest = store.manifest.replace(tile=tile, staged=True, max_iter=min(limits, default=store.manifest.max_iter))
    staged = MatrixTiles(store.files, manifest)
    old = MatrixTiles(store.files, store.manifest)
    for place in tiles_in(staged.tiling.tiles_to_solve()):
        staged.write([_joined(old, staged.tiling, place)])


def _joined(old: MatrixTiles, tiling: Tiling, tile: Tile) -> Solved:
    """A tile of `tiling`, from the old tiles inside it. Its work is the sum of theirs."""
    ratio = tiling.size // old.tiling.size
    shape = tiling.tile_shape(tile)
    contents = PairValues.blank(shape, old.layouts["distances"].dtype)
    records = []
    inside = Tiling(shape, old.tiling.size, mirrored=tiling.is_triangle(tile))
    for place in tiles_in(inside.tiles_to_solve()):
        part = Tile(tile.row * ratio + place.row, tile.column * ratio + place.column)
        contents = contents.enter(inside.extent(place), old.contents(part))
        records.append(old.require_record(part))
    seconds = sum(record.seconds for record in records)
    solvers = total_stats([record.solvers for record in records])
    return Solved(tile, contents, Work(records[-1].device, records[-1].worker, seconds, solvers))
