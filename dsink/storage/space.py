"""How much of a disk a store takes, and refusing one that would not fit."""

import math

from rich import filesize

from dsink.errors import InputError
from dsink.samples.base import Collection
from dsink.storage.copying import NewInputs, input_chunk_count
from dsink.storage.files import Files
from dsink.storage.tiles import Tiles

METADATA_FILES = 16  # One for each array and group, and the summary.


def file_count(tiles: Tiles, new: NewInputs) -> int:
    """About how many files a job's store has, if no pair is flagged."""
    return tiles.chunk_count + tiles.tiling.tile_count + input_chunk_count(new) + METADATA_FILES


def input_bytes(new: NewInputs) -> int:
    """The most space that the copy of the inputs takes."""
    collections = sum(map(collection_bytes, new.problem.collections))
    extras = sum(8 * math.prod(array.shape) for array in new.arrays.values())
    return collections + extras + sum(array.nbytes for array in new.problem.spec.cost.arrays().values())


def collection_bytes(rows: Collection) -> int:
    """Each entry has a float64 weight, and either its point's float64 coordinates or its bin's int32 index."""
    place_bytes = 8 * rows.place_shape[0] if rows.place_shape else 4
    return (8 + place_bytes) * rows.stats.entries


def require_room(files: Files, subject: str, needed: float, replacing: bool = False) -> None:
    """Refuse a job that needs more bytes than are free, counting the present files as free if `replacing` them."""
    room = files.room(replacing=False)
    if replacing and needed > room:  # Sizing the present files walks all of them, so it is done only if it matters.
        room = files.room(replacing=True)
    if needed > room:
        raise InputError(
            f"{subject} needs {filesize.decimal(int(needed))} more at "
            f"{files.url}, and {filesize.decimal(int(room))} is free; make room, or use another disk"
        )
