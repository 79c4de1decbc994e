"""The tiles of a neighbour store: each holds the nearest rows for a band of queries.

Lists within a radius may be of any length. Their arrays are as wide as the longest could be, and a tile has only as
many chunks, its *pieces*, as its own longest list needs. Zarr reads the rest as unfilled.
"""

import math
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zarr

from dsink.errors import StoreError
from dsink.kinds.neighbors.candidates import CANDIDATES, INDICES, INDPTR
from dsink.outcomes import PlacedValues
from dsink.problem.flags import Flag
from dsink.problem.neighborhood import Neighborhood, NeighborLists
from dsink.storage.files import Batch
from dsink.storage.manifest import Manifest
from dsink.storage.records import Record, TileStats
from dsink.storage.tiles import ArrayFormat, Tiles
from dsink.tiling import Tile, Tiling

FAILURES = "work/failures"
PIECE_WIDTH = 32

# Up to format 2, a band was searched in two halves, and the first left its pairs in this folder.
HALVES = "work/halves"
HALF_ENTRY = np.dtype([("rows", "<u4"), ("columns", "<u4"), ("values", "<f8"), ("flags", "u1"), ("errors", "<f8")])


class Found(NamedTuple):
    """A searched band of queries, whose rows are counted from its first."""

    lists: NeighborLists
    failures: PlacedValues  # The pairs that could not be solved.
    solved: int  # The number of pairs that no bound ruled out.


class NeighborTiles(Tiles[Found]):
    """Reads and writes the tiles of a neighbour search."""

    dimensions = ("row", "neighbor")
    folders = ("indices", "counts", FAILURES, HALVES)
    extra_inputs = MappingProxyType({CANDIDATES: [INDPTR, INDICES]})

    @staticmethod
    def tiling_of(manifest: Manifest) -> Tiling:
        return Tiling(manifest.shape, manifest.tile, mirrored=False, whole_rows=True)

    @cached_property
    def wanted(self) -> Neighborhood:
        return Neighborhood(self.manifest.option("k", int | None), self.manifest.option("radius", float | None))

    @property
    def options(self) -> dict[str, Any]:
        return self.wanted._asdict() if self._has_pieces else {"k": self.wanted.k}

    @property
    def layouts(self) -> dict[str, ArrayFormat]:
        return super().layouts | {"indices": ArrayFormat(np.dtype("<i8"), -1)}

    @property
    def array_names(self) -> list[str]:
        return [*self.layouts, "counts"] if self._has_pieces else [*self.layouts]

    @property
    def array_shape(self) -> tuple[int, int]:
        rows, columns = self.manifest.shape
        return rows, min(self.wanted.k or columns, columns) if self._has_pieces else self.chunk_shape[1]

    @property
    def chunk_shape(self) -> tuple[int, int]:
        k = self.wanted.k or PIECE_WIDTH
        return self.tiling.size, min(k, PIECE_WIDTH) if self._has_pieces else k

    @property
    def _has_pieces(self) -> bool:
        return self.wanted.radius is not None

    def disk_bytes(self, list_length: int = 0) -> int:
        """`list_length` is that of the longest list within a radius."""
        further_pieces = self._count_pieces(list_length) - 1 if self._has_pieces else 0
        return super().disk_bytes() + further_pieces * self.tiling.tile_count * self.tile_bytes

    def create_arrays(self, root: zarr.Group) -> None:
        super().create_arrays(root)
        if self._has_pieces:
            self._create_array(root, "counts", ArrayFormat(np.dtype("<i8"), 0), self.dimensions[:1])

    def _write_files(
        self, batch: Batch, tile: Tile, contents: Found, max_iter: int
    ) -> tuple[dict[str, int], TileStats]:
        """The `flags` of a row's first piece all hold the highest flag of its failed pairs, since any might be near."""
        lists = contents.lists
        height, width = self.chunk_shape
        failed = contents.failures
        flags = np.zeros((len(lists.counts), width), np.uint8)
        np.maximum.at(flags, failed.rows, failed.flags[:, None])

        checksums = self._write_errors(batch, tile, failed)
        checksums |= self._write_chunk(batch, "flags", tile, flags)
        pieces = self._count_pieces(lists.longest)
        arrays = {"distances": lists.padded_distances(pieces * width), "indices": lists.padded_indices(pieces * width)}
        for name, values in arrays.items():
            for piece, part in enumerate(np.hsplit(values, pieces)):
                checksums |= self._write_chunk(batch, name, Tile(tile.row, piece), part)
        failures = np.column_stack([failed.rows, failed.columns, failed.flags]).astype("<i8")
        checksums |= self._write_checked(batch, _failures_key(tile), failures if len(failures) else None)
        stats = TileStats.of(lists.distances, failed, max_iter, contents.solved)
        if not self._has_pieces:
            return checksums, stats
        counts = np.pad(lists.counts, (0, height - len(lists.counts))).astype("<i8")
        checksums |= self._write_checked(batch, f"counts/c/{tile.row}", counts)
        for key in {key for name in arrays for key in self._keys_in(f"{name}/c/{tile.row}")} - checksums.keys():
            batch.delete(key)  # An earlier try had longer lists.
        return checksums, msgspec.structs.replace(stats, longest=lists.longest)

    def first_half(self, tile: Tile) -> PlacedValues:
        """The band's pairs that a store of an earlier format has from the first half of its search."""
        key = f"{HALVES}/{tile.row}"
        if not self.manifest.options.get("halves") or self._folder.read(key) is None:
            return PlacedValues.joined([])
        entries = np.frombuffer(msgspec.msgpack.decode(self._read_checked(key))["entries"], HALF_ENTRY)
        entries = entries[(entries["rows"] // self.tiling.size == tile.row) & (entries["flags"] == Flag.OK)]
        rows, columns = (entries[name].astype(np.int64) for name in ("rows", "columns"))
        return PlacedValues(rows, columns, entries["values"], entries["flags"], entries["errors"])

    def lists(self, tile: Tile) -> NeighborLists:
        record = self.require_record(tile)
        if record.shape[1] > self.tiling.shape[1]:
            raise StoreError(f"{self.files.url} was extended after it was opened; open it again")
        return self._lists_of(tile, record)

    def earlier_pairs(self, tile: Tile, record: Record) -> PlacedValues:
        """The neighbours and the failed pairs that a record from before an extension covers."""
        pairs = PlacedValues.joined([self._lists_of(tile, record).placed(), self._failed_of(tile, record)])
        return pairs.moved(record.extent[0])

    def pairs(self, tile: Tile, flagged: bool) -> PlacedValues:
        pairs = self._failed_of(tile, self.require_record(tile)) if flagged else self.lists(tile).placed()
        return pairs.moved(self.tiling.extent(tile)[0].start)

    def with_all_files(self, stats: dict[Tile, TileStats]) -> np.ndarray:
        flagged = self._mask_of(tile for tile in stats if stats[tile].flagged)
        whole = super().with_all_files(stats) & (~flagged | self._listed_in(FAILURES))
        if self._has_pieces:
            whole &= self._listed_in("counts/c")
            for name in ("distances", "indices"):
                keys = set(self._keys_in(f"{name}/c"))
                for tile in stats:
                    pieces = range(self._count_pieces(stats[tile].longest))
                    whole[tile] &= keys >= {f"{name}/c/{tile.row}/{at}" for at in pieces}
        return whole

    def check(self, tile: Tile) -> None:
        record = self.require_record(tile, whole=False)
        for key, checksum in record.checksums.items():
            self._read_checked(key, checksum)
        flags = self._chunk_key("flags", tile)
        if flags not in record.checksums and self._folder.read(flags) is not None:
            raise self._damage(flags, "is not the one that was written")

    def discard(self, tile: Tile) -> None:
        self.revoke(tile)
        keys = [key for name in self.layouts for key in self._keys_in(f"{name}/c/{tile.row}")]
        for key in [*keys, f"counts/c/{tile.row}"]:
            self._folder.delete(key)

    def _count_pieces(self, longest: int) -> int:
        return max(math.ceil(longest / self.chunk_shape[1]), 1)

    def _keys_in(self, folder: str) -> list[str]:
        return [f"{folder}/{key}" for key, _ in self._folder.sizes(folder)]

    def _lists_of(self, tile: Tile, record: Record) -> NeighborLists:
        height = min(record.shape[0], self.tiling.tile_shape(tile)[0])

        def piece(name: str, at: int) -> np.ndarray:
            key = f"{name}/c/{tile.row}/{at}"
            data = self._read_checked(key, record.checksums[key])
            return np.frombuffer(data, self.layouts[name].dtype).reshape(self.chunk_shape)[:height]

        pieces = range(self._count_pieces(record.stats.longest))
        return NeighborLists.of_padded(
            *(np.hstack([piece(name, at) for at in pieces]) for name in ("indices", "distances"))
        )

    def _failed_of(self, tile: Tile, record: Record) -> PlacedValues:
        key = _failures_key(tile)
        data = self._read_checked(key, record.checksums.get(key)) if record.stats.flagged else b""
        rows, columns, flags = np.frombuffer(data, "<i8").reshape(-1, 3).T
        errors = self._marginal_errors(tile, rows, columns)
        return PlacedValues(rows, columns, np.full(len(rows), np.nan), flags.astype(np.uint8), errors)


def _failures_key(tile: Tile) -> str:
    return f"{FAILURES}/{tile.row}"
