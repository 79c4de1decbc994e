"""Reading and writing a tile's files and its record. Every kind of store builds on this.

Chunks are encoded here, as Zarr's `bytes` and `crc32c` codecs define them, because a record needs their checksums
and must not be written until they are on the disk.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import google_crc32c
import msgspec
import numpy as np
import zarr
from zarr.codecs import Crc32cCodec

from dsink.errors import DamagedStoreError, IncompleteError, StoreError
from dsink.outcomes import PlacedValues, total_stats
from dsink.problem.flags import Flag
from dsink.storage.files import Batch, Files, files_at
from dsink.storage.inputs import Inputs
from dsink.storage.manifest import Manifest, read_manifest
from dsink.storage.records import ERROR_ENTRY, MARGINAL_ERRORS, RECORDS, STAGING, Record, Solved, TileStats
from dsink.tiling import Tile, Tiling

TILE_IN_KEY = re.compile(r"(\d+)(?:[./](\d+))?(?:-\d+x\d+)?")  # Its row and its column, as each folder names them.
TRANSPOSED_ROWS = 128  # This many rows are transposed at a time.
FILE_BYTES = 4096  # What a file system spends on a small file.
TileContents = TypeVar("TileContents")


class ArrayFormat(NamedTuple):
    """The type of an array's entries, and what an unwritten entry reads as."""

    dtype: np.dtype
    fill: Any


def _record_key(tile: Tile) -> str:
    return f"{RECORDS}/{tile.row}.{tile.column}"


def _errors_key(tile: Tile, shape: tuple[int, int]) -> str:
    """The shape is in the name so that a tile which grows leaves its old record's file intact."""
    return f"{MARGINAL_ERRORS}/{tile.row}.{tile.column}-{shape[0]}x{shape[1]}"


def _copy(values: np.ndarray, target: np.ndarray) -> None:
    """Copy a matrix, and do so up to five times as fast as NumPy if it is a transposed view.

    Where a row's length is a power of two, a column's entries compete for the same few lines of the CPU's cache. So
    bands of rows go through a buffer whose rows are a little longer.
    """
    if not values.flags.f_contiguous:
        target[...] = values
        return
    original = values.T
    height, width = original.shape
    buffer = np.empty((TRANSPOSED_ROWS, width + 16), values.dtype)
    for start in range(0, height, TRANSPOSED_ROWS):
        band = buffer[: height - start, :width]
        band[...] = original[start : start + TRANSPOSED_ROWS]
        target[:, start : start + TRANSPOSED_ROWS] = band.T


class Tiles(ABC, Generic[TileContents]):
    """The tiles of one store. A subclass for each kind of store says what a tile holds."""

    dimensions: tuple[str, ...]  # Of the arrays in Zarr. With only one, the second axis has length 1 and is left out.
    folders: ClassVar[Sequence[str]] = ()  # Those that only this kind writes.
    extra_inputs: ClassVar[Mapping[str, Sequence[str]]] = {}  # The paths of the arrays behind each further hash.

    def __init__(self, files: Files, manifest: Manifest) -> None:
        self.files = files
        self.manifest = manifest
        self.tiling = self.tiling_of(manifest)
        self._folder = files_at(f"{files.url}/{STAGING}") if manifest.staged else files
        self._folder.retries = files.retries

    @staticmethod
    @abstractmethod
    def tiling_of(manifest: Manifest) -> Tiling: ...

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.files, self.manifest, self.extra_inputs)

    @property
    def options(self) -> dict[str, Any]:
        """What a status shows of the kind's own settings. Every status has the key `k`."""
        return {"k": None}

    @property
    def subject(self) -> str:
        """What the store holds, for a message."""
        return f"the {self.manifest.shape[0]:,} x {self.manifest.shape[1]:,} matrix"

    @property
    def layouts(self) -> dict[str, ArrayFormat]:
        """The layout of each array that has a chunk for each tile, by the array's name."""
        values = np.dtype(self.manifest.settings.dtype).newbyteorder("<")
        return {"distances": ArrayFormat(values, np.nan), "flags": ArrayFormat(np.dtype("u1"), 0)}

    @property
    def array_names(self) -> list[str]:
        return [*self.layouts]

    @property
    @abstractmethod
    def array_shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def chunk_shape(self) -> tuple[int, int]: ...

    @property
    def tile_bytes(self) -> int:
        """The memory that a solved tile takes."""
        return math.prod(self.chunk_shape) * sum(layout.dtype.itemsize for layout in self.layouts.values())

    @property
    def chunk_count(self) -> int:
        """How many chunks the finished job has, if no pair is flagged."""
        return math.prod(self.tiling.grid) * (len(self.array_names) - 1)

    def disk_bytes(self) -> int:
        """The space that all of the job's chunks and records take."""
        chunk_bytes = self.tile_bytes - math.prod(self.chunk_shape)  # Flags are stored only where there are any.
        return math.prod(self.tiling.grid) * chunk_bytes + (self.chunk_count + self.tiling.tile_count) * FILE_BYTES

    def relative_work(self) -> np.ndarray | None:
        """Each tile's work, over the grid. Those of clouds may differ a thousandfold, and others count as equal."""
        if not self.manifest.holds_clouds:
            return None
        return self.tiling.plan_entries(self.inputs.sizes("x"), self.inputs.sizes("y"))

    @abstractmethod
    def _write_files(
        self, batch: Batch, tile: Tile, contents: TileContents, max_iter: int
    ) -> tuple[dict[str, int], TileStats]:
        """Write all of a tile but its record. Returns the files' checksums, and the tile's stats under `max_iter`."""

    @abstractmethod
    def pairs(self, tile: Tile, flagged: bool) -> PlacedValues:
        """The tile's pairs that are `flagged`, or else those that have a stored value, by their rows in x and in y."""

    def create_arrays(self, root: zarr.Group) -> None:
        root.require_group("work")
        for name, layout in self.layouts.items():
            self._create_array(root, name, layout, self.dimensions)

    def _create_array(self, root: zarr.Group, name: str, layout: ArrayFormat, dimensions: tuple[str, ...]) -> None:
        root.create_array(
            name,
            shape=self.array_shape[: len(dimensions)],
            chunks=self.chunk_shape[: len(dimensions)],
            dtype=layout.dtype,
            fill_value=layout.fill,
            compressors=[Crc32cCodec()],
            dimension_names=dimensions,
            attributes={"meanings": {str(flag.value): flag.reason for flag in Flag}} if name == "flags" else {},
        )

    def write(self, group: list[Solved]) -> dict[Tile, Record]:
        """Store some tiles. The files of all reach the disk together, and then their records do."""
        earlier = {solved.tile: self.record(solved.tile, whole=False) for solved in group}
        retried = {tile for tile, record in earlier.items() if record and record.shape == self.tiling.tile_shape(tile)}
        records = self._write_together([solved for solved in group if solved.tile not in retried], earlier)
        for solved in group:
            if solved.tile in retried:
                # The tile is unfinished while its chunks are replaced, so only one at a time is put at that risk.
                self.revoke(solved.tile)
                records |= self._write_together([solved], earlier)
        return records

    def record(self, tile: Tile, whole: bool = True) -> Record | None:
        """This job's record of `tile`. With `whole=False`, also one that covers only its part before an extension."""
        try:
            record = msgspec.json.decode(self._folder.read(_record_key(tile)) or b"", type=Record)
        except msgspec.DecodeError:
            return None
        rows, columns = self.tiling.extent(tile)
        top, bottom, left, right = record.extent
        if (record.job_id, top, left) != (self.manifest.job_id, rows.start, columns.start):
            return None
        if whole and (bottom < rows.stop or right < columns.stop):
            return None
        return record

    def require_record(self, tile: Tile, whole: bool = True) -> Record:
        """The record that covers a chunk, which may be its mirror's. Raises if there is none."""
        record = self.record(self.tiling.owner(tile), whole)
        if record is None:
            raise self.why_unfinished(tile)
        return record

    def listed(self) -> np.ndarray:
        """A mask over the grid of the tiles that have a record's file."""
        return self._listed_in(RECORDS) & self.tiling.tiles_to_solve()

    def with_all_files(self, stats: dict[Tile, TileStats]) -> np.ndarray:
        """A mask of the tiles that have every file which their `stats` call for, and no chunk that is cut short."""
        flagged = self._mask_of(tile for tile in stats if stats[tile].flagged)
        unconverged = self._mask_of(tile for tile in stats if stats[tile].marginal_error_range)
        whole = ~unconverged | self._listed_in(MARGINAL_ERRORS)
        for array, (dtype, _) in self.layouts.items():
            stored = self._listed_in(f"{array}/c", dtype.itemsize * math.prod(self.chunk_shape) + 4)
            if self.tiling.mirrored:
                stored &= stored.T
            whole &= stored | ~flagged if array == "flags" else stored
        return whole

    def _listed_in(self, folder: str, least_bytes: int = 1) -> np.ndarray:
        """A mask of the tiles that have a file in `folder`. A copy that was stopped may have left one empty."""
        matches = (TILE_IN_KEY.fullmatch(key) for key, size in self._folder.sizes(folder) if size >= least_bytes)
        return self._mask_of((int(match[1]), int(match[2] or 0)) for match in matches if match)

    def _mask_of(self, tiles: Iterable[tuple[int, int]]) -> np.ndarray:
        mask = np.zeros(self.tiling.grid, bool)
        down, across = mask.shape
        for row, column in tiles:
            if row < down and column < across:
                mask[row, column] = True
        return mask

    def read(self, array: str, tile: Tile, whole: bool = True) -> np.ndarray:
        """A chunk, checked against its record. With `whole=False`, perhaps only its part before an extension."""
        record = self.require_record(tile, whole)
        key = self._chunk_key(array, tile)
        dtype = self.layouts[array].dtype
        height, width = record.shape if tile == self.tiling.owner(tile) else record.shape[::-1]
        if array == "flags" and not record.stats.flagged and self._folder.read(key) is None:
            chunk = np.zeros(self.chunk_shape, dtype)
        else:
            data = self._read_checked(key)
            if len(data) != dtype.itemsize * self.chunk_shape[0] * self.chunk_shape[1]:
                raise self._damage(key, "has the wrong size")
            chunk = np.frombuffer(data, dtype).reshape(self.chunk_shape)
            # An extension may have filled the rest of the chunk, and not yet replaced the record.
            recorded = data if (height, width) == self.chunk_shape else self._encode(array, chunk[:height, :width])
            checksum = None if recorded is None else google_crc32c.value(recorded)
            if checksum != record.checksums.get(key):
                raise self._damage(key, "is not the one that was written")
        # A reader that opened the store before an extension sees only the rows and columns that it knows of.
        known_height, known_width = self.tiling.tile_shape(tile)
        return chunk[: min(height, known_height), : min(width, known_width)]

    def _read_errors(self, tile: Tile) -> np.ndarray:
        """An `ERROR_ENTRY` for each pair of the tile that did not converge, if its record lists them."""
        record = self.require_record(tile, whole=False)
        key = _errors_key(tile, record.shape)
        data = self._read_checked(key, record.checksums[key]) if key in record.checksums else b""
        return np.frombuffer(data, ERROR_ENTRY)

    def _marginal_errors(self, tile: Tile, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The marginal error of the pair at each of these places in the tile, or NaN if it has none."""
        stored = self._read_errors(tile)
        width = self.tiling.sides[1]
        wanted = rows * width + columns
        present = stored["row"].astype(np.int64) * width + stored["column"]
        _, in_pairs, in_stored = np.intersect1d(wanted, present, return_indices=True)
        errors = np.full(len(wanted), np.nan)
        errors[in_pairs] = stored["error"][in_stored]
        return errors

    def check(self, tile: Tile) -> None:
        """Raise unless every file that the tile's record lists is intact."""
        for array in self.layouts:
            for chunk in self.tiling.chunks_of(tile):
                self.read(array, chunk, whole=False)
        self._read_errors(tile)

    def revoke(self, *tiles: Tile) -> None:
        """Make tiles unfinished, by deleting their records."""
        with self._folder.batch() as batch:
            for tile in tiles:
                batch.delete(_record_key(tile))

    def discard(self, tile: Tile) -> None:
        """Remove a damaged tile and its chunks, so that readers without dsink see NaN there too."""
        self.revoke(tile)
        for array in self.layouts:
            for chunk in self.tiling.chunks_of(tile):
                self._folder.delete(self._chunk_key(array, chunk))

    def copy_files(self, tile: Tile, batch: Batch) -> None:
        """Write a tile's files and its record to `batch` as they are, so that any damage can still be found."""
        record = self.record(tile, whole=False)
        for key in [*record.checksums, _record_key(tile)] if record else []:
            data = self._folder.read(key)
            if data is not None:
                batch.write(key, data)

    def describe(self, tile: Tile) -> str:
        """Which pairs a tile has, for a message."""
        rows, columns = self.tiling.extent(tile)
        return f"rows {rows.start}:{rows.stop}, columns {columns.start}:{columns.stop}"

    def why_unfinished(self, tile: Tile) -> StoreError:
        """The error for a read of a tile that has no record."""
        current = read_manifest(self.files)
        if current is None or current.job_id != self.manifest.job_id:
            return StoreError(f"{self.files.url} was overwritten by another job after it was opened; open it again")
        return IncompleteError(
            f"{self.describe(tile)} of {self.files.url} are not solved yet; "
            "finish the job with `dsink resume`, or open it with partial=True to read NaN there"
        )

    def _chunk_key(self, array: str, tile: Tile) -> str:
        return "/".join([array, "c", *map(str, tile[: len(self.dimensions)])])

    def _encode(self, array: str, values: np.ndarray) -> np.ndarray | None:
        """A whole chunk as it is stored, or None for a chunk of flags with none set, which is not stored."""
        dtype, fill = self.layouts[array]
        if array == "flags" and not np.count_nonzero(values):
            return None
        if values.shape == self.chunk_shape and values.flags.c_contiguous:
            return values.astype(dtype, copy=False)
        whole = values.shape == self.chunk_shape
        chunk = np.empty(self.chunk_shape, dtype) if whole else np.full(self.chunk_shape, fill, dtype)
        _copy(values, chunk[: values.shape[0], : values.shape[1]])
        return chunk

    def _write_chunk(self, batch: Batch, array: str, tile: Tile, values: np.ndarray) -> dict[str, int]:
        return self._write_checked(batch, self._chunk_key(array, tile), self._encode(array, values))

    def _write_errors(self, batch: Batch, tile: Tile, failed: PlacedValues) -> dict[str, int]:
        """The `failed` pairs are placed within the tile."""
        known = failed.take(~np.isnan(failed.marginal_errors))
        if not len(known.rows):
            return {}
        entries = np.rec.fromarrays([known.rows, known.columns, known.marginal_errors], ERROR_ENTRY)
        key = _errors_key(tile, self.tiling.tile_shape(tile))
        return self._write_checked(batch, key, np.ascontiguousarray(entries).view(np.uint8))

    def _write_checked(self, batch: Batch, key: str, data: np.ndarray | None) -> dict[str, int]:
        """Write `data` followed by its checksum, or delete the file if it is None. Returns the record's entry."""
        if data is None:
            batch.delete(key)
            return {}
        checksum = google_crc32c.value(data)
        batch.write(key, data.data, checksum.to_bytes(4, "little"))
        return {key: checksum}

    def _write_together(self, group: list[Solved], earlier: dict[Tile, Record | None]) -> dict[Tile, Record]:
        """`earlier` has each tile's record from before a retry or an extension."""
        with self._folder.batch() as batch:
            records = {solved.tile: self._write_tile(batch, solved, earlier[solved.tile]) for solved in group}
        with self._folder.batch() as batch:
            for tile, record in records.items():
                batch.write(_record_key(tile), msgspec.json.encode(record))
        for tile, record in records.items():
            before = earlier[tile]
            if before and _errors_key(tile, before.shape) not in record.checksums:
                self._folder.delete(_errors_key(tile, before.shape))
        return records

    def _write_tile(self, batch: Batch, solved: Solved, earlier: Record | None) -> Record:
        """Write a tile's files, and return the record that is to follow them."""
        tile, contents, work = solved
        max_iter = self.manifest.max_iter
        if earlier and earlier.shape != self.tiling.tile_shape(tile):
            # The tile has grown. Its old part is unchanged, so the old record holds until the new one replaces it,
            # and pairs in that part which did not converge have had only the old limit.
            max_iter = min(max_iter, earlier.stats.max_iter or max_iter)
        checksums, stats = self._write_files(batch, tile, contents, max_iter)
        rows, columns = self.tiling.extent(tile)
        solvers = total_stats([earlier.solvers if earlier else {}, work.solvers])
        return Record(
            job_id=self.manifest.job_id,
            extent=(rows.start, rows.stop, columns.start, columns.stop),
            checksums=checksums,
            stats=stats,
            device=work.device,
            worker=work.worker,
            seconds=work.seconds + (earlier.seconds if earlier else 0.0),
            solvers=solvers,
        )

    def _read_checked(self, key: str, expected: int | None = None) -> bytes:
        """A file without its last four bytes, which must be its checksum and equal `expected` if that is given."""
        data = self._folder.read(key)
        if data is None:
            raise self._damage(key, "is missing")
        body = data[:-4]
        checksum = google_crc32c.value(body)
        if checksum != int.from_bytes(data[-4:], "little") or expected not in (None, checksum):
            raise self._damage(key, "fails its checksum")
        return body

    def _damage(self, key: str, fault: str) -> DamagedStoreError:
        return DamagedStoreError(
            f"chunk {key} of {self.files.url} {fault}; "
            "`dsink verify` marks the damaged tiles, and `dsink resume` then solves them again"
        )
