"""How much of a disk a store takes, and refusing one that would not fit."""

import math
from typing import assert_never

from rich import filesize

from dsink.errors import InputError
from dsink.problem.problem import Problem
from dsink.samples.base import Collection
from dsink.storage.copying import input_chunk_count
from dsink.storage.files import Files
from dsink.storage.manifest import (
    Manifest,
)
from dsink.storage.neighbors import PAIR_ENTRY, PIECE_WIDTH

FILE_BYTES = 4096  # What a file system spends on a small file.
METADATA_FILES = 16  # One for each array and group, and the summary.


def disk_bytes(manifest: Manifest, list_length: int = 0) -> int:
    """The space that all of a job's chunks and records take. `list_length` is that of a search within a radius."""
    tiling = manifest.tiling
    value_bytes = 4 if manifest.settings.dtype == "float32" else 8
    match manifest.kind:
        case "matrix":
            row_bytes = tiling.size * value_bytes
        case "neighbors":
            length = manifest.k if manifest.k and manifest.radius is None else max(list_length, PIECE_WIDTH)
            row_bytes = length * (value_bytes + 8)  # Each neighbour also has an int64 index.
            row_bytes += length * PAIR_ENTRY.itemsize * manifest.halves
        case "pairs":
            row_bytes = value_bytes
        case "index":
            return 0
        case unknown:
            assert_never(unknown)
    return math.prod(tiling.grid) * (tiling.size * row_bytes + FILE_BYTES) + tiling.tile_count * FILE_BYTES


def file_count(problem: Problem) -> int:
    """About how many files a job's store has, if no pair is flagged."""
    tiling = problem.tiling
    chunks = math.prod(tiling.grid) + tiling.grid[0] * (problem.wanted is not None)  # A search has its indices too.
    return chunks + tiling.tile_count + input_chunk_count(problem) + METADATA_FILES


def input_bytes(problem: Problem) -> int:
    """The most space that the copy of the inputs takes."""
    collections = sum(collection_bytes(rows) for rows in (problem.x, problem.y) if rows is not None)
    if problem.candidates is not None:
        collections += 8 * problem.candidates.nnz
    pairs = 16 * len(problem.pairs or ())
    return collections + pairs + sum(array.nbytes for array in problem.spec.cost.arrays().values())


def collection_bytes(rows: Collection) -> int:
    """Each entry has a float64 weight, and either its point's float64 coordinates or its bin's int32 index."""
    place_bytes = 8 * rows.place_shape[0] if rows.place_shape else 4
    return (8 + place_bytes) * rows.stats.entries


def room_for(files: Files, needed: float, replacing: bool = True) -> float:
    """The bytes that are free, counting the present files as free if `replacing` them."""
    free = files.room(replacing=False)
    # Sizing the present files walks all of them, so it is done only if it could matter.
    return free if needed <= free else files.room(replacing)


def require_room(files: Files, manifest: Manifest, needed: float, replacing: bool = False) -> None:
    """Refuse a job that needs more bytes than are free, counting the present files as free if `replacing` them."""
    room = room_for(files, needed, replacing)
    if needed > room:
        raise InputError(
            f"{manifest.subject} needs {filesize.decimal(int(needed))} more at "
            f"{files.url}, and {filesize.decimal(int(room))} is free; make room, or use another disk"
        )
