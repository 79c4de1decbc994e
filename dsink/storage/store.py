"""Opening a store, and creating one so that a kill at any moment leaves it usable."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, assert_never

import zarr
from rich import filesize
from zarr.storage import WrapperStore

from dsink.errors import IncompleteError, InputError
from dsink.problem.matrix import Problem
from dsink.samples.base import Collection
from dsink.storage.files import Files
from dsink.storage.inputs import AXES, Inputs, input_chunk_count, write_inputs
from dsink.storage.manifest import (
    ROOT,
    Manifest,
    drop_consolidated_metadata,
    read_manifest,
    unfinished_root,
    write_manifest,
)
from dsink.storage.matrix import MatrixTiles
from dsink.storage.neighbors import FAILURES, HALVES, PAIR_ENTRY, PIECE_WIDTH, NeighborTiles
from dsink.storage.pairs import PairTiles
from dsink.storage.progress import LOGS, SUMMARY, TileProgress
from dsink.storage.records import MARGINAL_ERRORS, RECORDS, STAGING, Tiles

INPUT_KEYS = ("inputs", *AXES.values())
REPLAY = "work/replay"  # Where damaged inputs are made again.
INDEX = "index"  # The group of what an index has prepared for its rows.
RESULT_KEYS = ("distances", "flags", "indices", "counts")
JOB_KEYS = (RECORDS, FAILURES, HALVES, MARGINAL_ERRORS, STAGING, REPLAY, LOGS, INDEX, *RESULT_KEYS, *INPUT_KEYS)
FILE_BYTES = 4096  # What a file system spends on a small file.
METADATA_FILES = 16  # One for each array and group, and the summary.


class Store:
    """One job in a store, as its manifest stood when it was opened."""

    def __init__(self, files: Files, manifest: Manifest) -> None:
        self.files = files
        self.manifest = manifest
        self.inputs = Inputs(files, manifest)

    @classmethod
    def open(cls, files: Files) -> "Store":
        """The job in a store. This refuses an index, which is no job."""
        manifest = published_manifest(files)
        if manifest.kind == "index":
            raise _holds_no_job(files)
        return cls(files, manifest)

    @cached_property
    def tiles(self) -> Tiles[Any]:
        return _tiles_of(self.files, self.manifest)

    def current(self) -> "Store":
        """The same rows of the same job, in the tiles that they have now. An extension may have joined those."""
        known = self.manifest
        now = read_manifest(self.files)
        if now is None or now.job_id != known.job_id or (now.tile, now.staged) == (known.tile, known.staged):
            return self
        return Store(self.files, known.replace(tile=now.tile, staged=now.staged))

    def with_max_iter(self, max_iter: int | None) -> "Store":
        """Record a new limit, so that later runs keep to it. Needs the lease."""
        if max_iter in (None, self.manifest.max_iter):
            return self
        manifest = self.manifest.replace(max_iter=max_iter)
        write_manifest(self.files, manifest)
        return Store(self.files, manifest)

    def tile_progress(self) -> TileProgress:
        """Which tiles are finished, according to their records."""
        return TileProgress.cached(self.tiles).reconcile()


def published_manifest(files: Files) -> Manifest:
    """The manifest of a store whose creation has finished."""
    manifest = read_manifest(files)
    if manifest is None:
        raise IncompleteError(
            f"the inputs have not all been copied into {files.url}; "
            "if the run that began it has stopped, repeat that run"
        )
    return manifest


def _holds_no_job(files: Files) -> InputError:
    return InputError(f"{files.url} holds an index, and no job; use `dsink query` or dsink.Index.open on it")


def _tiles_of(files: Files, manifest: Manifest) -> Tiles[Any]:
    match manifest.kind:
        case "matrix":
            return MatrixTiles(files, manifest)
        case "neighbors":
            return NeighborTiles(files, manifest)
        case "pairs":
            return PairTiles(files, manifest)
        case "index":
            raise _holds_no_job(files)
        case unknown:
            assert_never(unknown)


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


def require_room(files: Files, manifest: Manifest, needed: float, replacing: bool = False) -> None:
    """Refuse a job that needs more bytes than are free, counting the present files as free if `replacing` them."""
    if needed <= files.room(replacing=False):
        return  # Sizing the present files walks all of them, so it is done only if it could matter.
    room = files.room(replacing)
    if needed > room:
        raise InputError(
            f"{manifest.subject} needs {filesize.decimal(int(needed))} more at "
            f"{files.url}, and {filesize.decimal(int(room))} is free; make room, or use another disk"
        )


def create(
    files: Files, problem: Problem, manifest: Manifest, create_arrays: Callable[[Any], None] | None = None
) -> Store:
    """Replace whatever the store holds with a new job.

    The manifest is withdrawn first and published last, so a store in between is never taken for a job.
    A store with no tiles gives `create_arrays`, which is called with the root group.
    """
    files.write(ROOT, unfinished_root())
    files.delete(SUMMARY)
    for key in JOB_KEYS:
        files.delete_folder(key)
    with writing(files) as root:
        (create_arrays or Store(files, manifest).tiles.create_arrays)(root)
        write_inputs(root, problem)
    write_manifest(files, manifest)
    return Store(files, manifest)


@contextmanager
def writing(files: Files, in_place: bool = False) -> Iterator[Any]:
    """The root group, to write to. All that is written is on the disk when the block ends.

    Use `in_place` to change files that a published manifest relies on. Each is then synced before it replaces the
    old one, so that a power cut leaves one or the other.
    """
    drop_consolidated_metadata(files)
    store = files.zarr_store(read_only=False)
    with files.reporting("write to"):
        yield zarr.open_group(_SyncedStore(store, files) if in_place else store, mode="r+")
    if not in_place:
        files.sync()


class _SyncedStore(WrapperStore):
    """A Zarr store whose writes go through `Files`, and so are atomic and durable."""

    def __init__(self, store: Any, files: Files) -> None:
        super().__init__(store)
        self._files = files

    async def set(self, key: str, value: Any) -> None:
        await asyncio.to_thread(self._files.write, key, value.to_bytes())
