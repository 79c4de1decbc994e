"""A tile's chunks, and the completion record that vouches for them.

Chunks are encoded here, as Zarr's `bytes` and `crc32c` codecs define them, because a record needs their
checksums and must not be written until they are on the disk.
"""

from typing import Any, NamedTuple

import google_crc32c
import msgspec
import numpy as np
import zarr
from zarr.codecs import Crc32cCodec

from dsink.errors import DamagedStoreError, IncompleteError, StoreError
from dsink.problem.flags import Flag
from dsink.storage.files import Files
from dsink.storage.manifest import Manifest, read_manifest
from dsink.tiling import Tile

RECORDS = "work/tiles"


class TileStats(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the shape of a tile does not say about its pairs."""

    flagged: dict[int, int] = {}  # how many have each flag
    negative: int = 0
    max_iter: int = 0  # the limit under which pairs did not converge, if any did not
    solved: int = 0  # in a neighbour search, how many no bound ruled out

    @classmethod
    def of(cls, values: np.ndarray, flags: np.ndarray, max_iter: int, solved: int = 0) -> "TileStats":
        counts = np.bincount(flags[flags > 0], minlength=len(Flag))
        flagged = {code: int(count) for code, count in enumerate(counts) if count}
        return cls(flagged, int(np.count_nonzero(values < 0)), max_iter if counts[Flag.NOT_CONVERGED] else 0, solved)

    def worth_retrying(self, max_iter: int) -> bool:
        return 0 < self.max_iter < max_iter


class Record(msgspec.Struct, frozen=True):
    job_id: str
    extent: tuple[int, int, int, int]  # the first row, the end of the rows, and the same for columns
    checksums: dict[str, int]  # by key, of every file written
    findings: TileStats
    device: str
    path: str

    @property
    def shape(self) -> tuple[int, int]:
        return self.extent[1] - self.extent[0], self.extent[3] - self.extent[2]


class Contents(NamedTuple):
    distances: np.ndarray
    flags: np.ndarray


class Layout(NamedTuple):
    dtype: np.dtype
    fill: Any


def chunk_key(array: str, tile: Tile) -> str:
    return f"{array}/c/{tile.row}/{tile.column}"


def _record_key(tile: Tile) -> str:
    return f"{RECORDS}/{tile.row}.{tile.column}"


class Tiles:
    """The tiles of a matrix."""

    dimensions = ("row", "column")

    def __init__(self, files: Files, manifest: Manifest) -> None:
        self.files, self.manifest, self.tiling = files, manifest, manifest.tiling

    @property
    def layouts(self) -> dict[str, Layout]:
        """Of each array that has a chunk for each tile."""
        values = np.dtype(self.manifest.settings.dtype).newbyteorder("<")
        return {"distances": Layout(values, np.nan), "flags": Layout(np.dtype("u1"), 0)}

    @property
    def array_shape(self) -> tuple[int, int]:
        return self.manifest.shape

    @property
    def chunk_shape(self) -> tuple[int, int]:
        return self.tiling.size, self.tiling.size

    def create_arrays(self, root: zarr.Group) -> None:
        for name, (dtype, fill) in self.layouts.items():
            root.create_array(
                name,
                shape=self.array_shape,
                chunks=self.chunk_shape,
                dtype=dtype,
                fill_value=fill,
                compressors=[Crc32cCodec()],
                dimension_names=self.dimensions,
                attributes={"meanings": {str(flag.value): flag.reason for flag in Flag}} if name == "flags" else {},
            )

    def placements(self, tile: Tile) -> list[Tile]:
        """The chunks that a tile's task writes: its own, and its mirror's if it has one."""
        return [tile, Tile(tile.column, tile.row)] if self.tiling.mirrored and tile.row != tile.column else [tile]

    def record(self, tile: Tile, whole: bool = True) -> Record | None:
        """The proof that this job finished `tile`; unless `whole`, also of the part that it had before an extension."""
        try:
            record = msgspec.json.decode(self.files.read(_record_key(tile)) or b"", type=Record)
        except msgspec.DecodeError:
            return None
        (rows, columns), (top, bottom, left, right) = self.tiling.extent(tile), record.extent
        ours = (record.job_id, top, left) == (self.manifest.job_id, rows.start, columns.start)
        return record if ours and (not whole or (bottom >= rows.stop and right >= columns.stop)) else None

    def revoke(self, tile: Tile) -> None:
        self.files.delete(_record_key(tile))

    def discard(self, tile: Tile) -> None:
        """Remove a damaged tile, so that readers without dsink see NaN there too."""
        self.revoke(tile)
        for array in self.layouts:
            for place in self.placements(tile):
                self.files.delete(chunk_key(array, place))

    def write(self, tile: Tile, contents: Contents, device: str, path: str, max_iter: int) -> Record:
        """Store a tile. Of one on the diagonal of a mirrored matrix, only the upper triangle is used."""
        earlier = self.record(tile, whole=False)
        if earlier and earlier.shape != self.tiling.tile_shape(tile):
            # The tile has grown. Its old part is unchanged, so the old record holds until the new one replaces it.
            max_iter = min(max_iter, earlier.findings.max_iter or max_iter)
        else:
            self.revoke(tile)
        checksums: dict[str, int] = {}
        counted = contents
        if self.tiling.is_triangle(tile):
            solved = self.tiling.pairs(tile)
            counted = Contents(*(values[solved] for values in contents))
            contents = Contents(*(np.where(solved, values, values.T) for values in contents))
        for name, values in contents._asdict().items():
            for place, oriented in zip(self.placements(tile), (values, values.T), strict=False):
                checksums |= self._write_chunk(name, place, oriented)
        return self._write_record(tile, checksums, TileStats.of(*counted, max_iter), device, path)

    def _encode(self, array: str, values: np.ndarray) -> bytes | None:
        """None for a chunk of flags with none set, which is not stored."""
        if array == "flags" and not values.any():
            return None
        chunk = np.full(self.chunk_shape, self.layouts[array].fill, self.layouts[array].dtype)
        chunk[: values.shape[0], : values.shape[1]] = values
        return chunk.tobytes()

    def _write_chunk(self, array: str, tile: Tile, values: np.ndarray) -> dict[str, int]:
        return self._write_checked(chunk_key(array, tile), self._encode(array, values))

    def _write_checked(self, key: str, data: bytes | None) -> dict[str, int]:
        if data is None:
            self.files.delete(key)
            return {}
        checksum = google_crc32c.value(data)
        self.files.write(key, data + checksum.to_bytes(4, "little"))
        return {key: checksum}

    def _write_record(
        self, tile: Tile, checksums: dict[str, int], findings: TileStats, device: str, path: str
    ) -> Record:
        rows, columns = self.tiling.extent(tile)
        extent = rows.start, rows.stop, columns.start, columns.stop
        record = Record(self.manifest.job_id, extent, checksums, findings, device, path)
        self.files.write(_record_key(tile), msgspec.json.encode(record))
        return record

    def read(self, array: str, tile: Tile, whole: bool = True) -> np.ndarray:
        """A chunk, only ever as its record describes it. Unless `whole`, perhaps just its part before an extension."""
        record, key = self._require_record(tile, whole), chunk_key(array, tile)
        height, width = record.shape if tile == self.tiling.owner(tile) else record.shape[::-1]
        if array == "flags" and not record.findings.flagged and self.files.read(key) is None:
            chunk = np.zeros(self.chunk_shape, np.uint8)
        else:
            data = self._read_checked(key)
            if len(data) != self.layouts[array].dtype.itemsize * self.chunk_shape[0] * self.chunk_shape[1]:
                raise self._damage(key, "has the wrong size")
            chunk = np.frombuffer(data, self.layouts[array].dtype).reshape(self.chunk_shape)
            # An extension may have filled the rest of the chunk, and not yet replaced the record.
            recorded = data if (height, width) == self.chunk_shape else self._encode(array, chunk[:height, :width])
            if (recorded and google_crc32c.value(recorded)) != record.checksums.get(key):
                raise self._damage(key, "is not the one that was written")
        most = self.tiling.tile_shape(tile)
        return chunk[: min(height, most[0]), : min(width, most[1])]

    def failed(self, tile: Tile) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, the column and the flag of each flagged pair that the tile solved."""
        flags, (rows, columns) = self.read("flags", tile), self.tiling.extent(tile)
        i, j = np.nonzero(flags * self.tiling.pairs(tile))
        return rows.start + i, columns.start + j, flags[i, j]

    def entries(self, tile: Tile) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, the column and the value of each pair that the tile solved and did not flag."""
        rows, columns = self.tiling.extent(tile)
        i, j = np.nonzero(self.tiling.pairs(tile) & (self.read("flags", tile) == Flag.OK))
        return rows.start + i, columns.start + j, self.read("distances", tile)[i, j]

    def check(self, tile: Tile) -> None:
        """Raise unless all that the tile's record vouches for is intact."""
        for array in self.layouts:
            for place in self.placements(tile):
                self.read(array, place, whole=False)

    def _read_checked(self, key: str, expected: int | None = None) -> bytes:
        data = self.files.read(key)
        if data is None:
            raise self._damage(key, "is missing")
        checksum = google_crc32c.value(body := data[:-4])
        if checksum != int.from_bytes(data[-4:], "little") or expected not in (None, checksum):
            raise self._damage(key, "fails its checksum")
        return body

    def _damage(self, key: str, fault: str) -> DamagedStoreError:
        return DamagedStoreError(
            f"chunk {key} of {self.files.url} {fault}; "
            "`dsink verify` marks the damaged tiles, and `dsink resume` then solves them again"
        )

    def _require_record(self, tile: Tile, whole: bool = True) -> Record:
        record = self.record(self.tiling.owner(tile), whole)
        if record is None:
            raise self.why_unfinished(tile)
        return record

    def why_unfinished(self, tile: Tile) -> StoreError:
        current = read_manifest(self.files)
        if current is None or current.job_id != self.manifest.job_id:
            return StoreError(f"{self.files.url} was overwritten by another job after it was opened; open it again")
        rows, columns = self.tiling.extent(tile)
        return IncompleteError(
            f"rows {rows.start}:{rows.stop}, columns {columns.start}:{columns.stop} of {self.files.url} are not solved "
            "yet; finish the job with `dsink resume`, or open it with partial=True to read NaN there"
        )
