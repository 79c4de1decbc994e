"""The tiles of a neighbour store: each holds the nearest rows for a band of queries.

Lists within a radius may be of any length. Their arrays are as wide as the longest could be, and a tile has only as
many chunks, its *pieces*, as its own longest list needs. Zarr reads the rest as unfilled.
"""

import math
from typing import NamedTuple

import msgspec
import numpy as np
import zarr
from zarr.codecs import Crc32cCodec

from dsink.errors import StoreError
from dsink.problem.flags import Flag
from dsink.problem.neighborhood import NeighborLists, SolvedPairs
from dsink.storage.files import Batch
from dsink.storage.records import PairList, Record, TileStats, error_entries
from dsink.storage.tiles import ArrayFormat, Tiles
from dsink.tiling import FIRST_HALF, Tile

FAILURES = "work/failures"
HALVES = "work/halves"
PIECE_WIDTH = 32
PAIR_ENTRY = np.dtype([("rows", "<u4"), ("columns", "<u4"), ("values", "<f8"), ("flags", "u1"), ("errors", "<f8")])


class Found(NamedTuple):
    """A searched band of queries."""

    lists: NeighborLists
    failures: np.ndarray  # The row within the tile, the column and the flag of each pair that could not be solved.
    solved: int  # The number of pairs that no bound ruled out.
    marginal_errors: np.ndarray  # For each row of `failures`, how far the pair was from converging, or NaN.


class Half(msgspec.Struct, frozen=True):
    """What the first half of a band's search leaves for the second halves. The fields are keys on disk."""

    entries: bytes  # A PAIR_ENTRY for each of the band's neighbours so far, and for each pair that another band needs.
    covered: list[tuple[int, int]]  # The ranges of rows that need not look at this band.
    earlier: int  # How many rows the store had when this band was searched before an extension, or 0.
    solved: int
    max_iter: int

    @staticmethod
    def encode(pairs: SolvedPairs) -> bytes:
        return np.rec.fromarrays([*pairs], PAIR_ENTRY).tobytes()

    @property
    def pairs(self) -> SolvedPairs:
        entries = np.frombuffer(self.entries, PAIR_ENTRY)
        rows, columns = (entries[name].astype(np.int64) for name in ("rows", "columns"))
        return SolvedPairs(rows, columns, entries["values"], entries["flags"], entries["errors"])


class NeighborTiles(Tiles[Found | Half]):
    """Reads and writes the tiles of a neighbour search."""

    dimensions = ("row", "neighbor")

    @property
    def layouts(self) -> dict[str, ArrayFormat]:
        return super().layouts | {"indices": ArrayFormat(np.dtype("<i8"), -1)}

    @property
    def array_names(self) -> list[str]:
        return [*self.layouts, "counts"] if self._has_pieces else [*self.layouts]

    @property
    def array_shape(self) -> tuple[int, int]:
        rows, columns = self.manifest.shape
        return rows, min(self.manifest.k or columns, columns) if self._has_pieces else self.chunk_shape[1]

    @property
    def chunk_shape(self) -> tuple[int, int]:
        k = self.manifest.k or PIECE_WIDTH
        return self.tiling.size, min(k, PIECE_WIDTH) if self._has_pieces else k

    @property
    def _has_pieces(self) -> bool:
        return self.manifest.radius is not None

    def create_arrays(self, root: zarr.Group) -> None:
        super().create_arrays(root)
        if self._has_pieces:
            root.create_array(
                "counts",
                shape=self.array_shape[:1],
                chunks=self.chunk_shape[:1],
                dtype="<i8",
                compressors=[Crc32cCodec()],
                dimension_names=self.dimensions[:1],
            )

    def _write_files(
        self, batch: Batch, tile: Tile, contents: Found | Half, max_iter: int
    ) -> tuple[dict[str, int], TileStats]:
        """The `flags` of a row's first piece all hold the highest flag of its failed pairs, since any might be near."""
        if isinstance(contents, Half):
            data = np.frombuffer(msgspec.msgpack.encode(contents), np.uint8)
            return self._write_checked(batch, _half_key(tile), data), TileStats()
        lists = contents.lists
        height, width = self.chunk_shape
        rows, columns, codes = contents.failures.T
        flags = np.zeros((len(lists.counts), width), np.uint8)
        np.maximum.at(flags, rows, codes[:, None].astype(np.uint8))

        checksums = self._write_errors(batch, tile, error_entries(rows, columns, contents.marginal_errors))
        checksums |= self._write_chunk(batch, "flags", tile, flags)
        pieces = self._count_pieces(lists.longest)
        arrays = {"distances": lists.padded_distances(pieces * width), "indices": lists.padded_indices(pieces * width)}
        for name, values in arrays.items():
            for piece, part in enumerate(np.hsplit(values, pieces)):
                checksums |= self._write_chunk(batch, name, Tile(tile.row, piece), part)
        failures = np.ascontiguousarray(contents.failures, "<i8")
        checksums |= self._write_checked(batch, _failures_key(tile), failures if len(failures) else None)
        stats = TileStats.of(lists.distances, codes, contents.marginal_errors, max_iter, contents.solved)
        if not self._has_pieces:
            return checksums, stats
        counts = np.pad(lists.counts, (0, height - len(lists.counts))).astype("<i8")
        checksums |= self._write_checked(batch, f"counts/c/{tile.row}", counts)
        for key in {key for name in arrays for key in self._keys_in(f"{name}/c/{tile.row}")} - checksums.keys():
            batch.delete(key)  # An earlier try had longer lists.
        return checksums, msgspec.structs.replace(stats, longest=lists.longest)

    def half(self, band: int) -> Half:
        tile = Tile(band, FIRST_HALF)
        return self._half_of(tile, self.require_record(tile))

    def lists(self, tile: Tile) -> NeighborLists:
        record = self.require_record(tile)
        if record.shape[1] > self.tiling.shape[1]:
            raise StoreError(f"{self.files.url} was extended after it was opened; open it again")
        return self._lists_of(tile, record)

    def earlier_pairs(self, tile: Tile, record: Record) -> SolvedPairs:
        """The neighbours and the failed pairs that a record from before an extension covers."""
        first_row = record.extent[0]
        rows, columns, flags = failed = self._failed_of(tile, record)
        failures = np.column_stack([rows - first_row, columns, flags])
        return SolvedPairs.joined(
            [
                SolvedPairs.of(self._lists_of(tile, record), first_row),
                SolvedPairs.of_failures(failures, self.marginal_errors(tile, failed), first_row),
            ]
        )

    def failed(self, tile: Tile) -> PairList:
        return self._failed_of(tile, self.require_record(tile))

    def entries(self, tile: Tile) -> PairList:
        if tile.column == FIRST_HALF:
            pairs = self.half(tile.row).pairs
            pairs = pairs.take(pairs.flags == Flag.OK)
        else:
            pairs = SolvedPairs.of(self.lists(tile), self.tiling.extent(tile)[0].start)
        return PairList(pairs.rows, pairs.columns, pairs.values)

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
        if self.tiling.halves:
            whole[:, FIRST_HALF] = self._listed_in(HALVES)[:, 0]
        return whole

    def check(self, tile: Tile) -> None:
        record = self.require_record(tile, whole=False)
        for key, checksum in record.checksums.items():
            self._read_checked(key, checksum)
        if tile.column != FIRST_HALF:
            self.read("flags", tile, whole=False)

    def discard(self, tile: Tile) -> None:
        self.revoke(tile)
        keys = [_half_key(tile)]
        if tile.column != FIRST_HALF:
            keys = [key for name in self.layouts for key in self._keys_in(f"{name}/c/{tile.row}")]
            keys.append(f"counts/c/{tile.row}")
        for key in keys:
            self._folder.delete(key)

    def _count_pieces(self, longest: int) -> int:
        return max(math.ceil(longest / self.chunk_shape[1]), 1)

    def _keys_in(self, folder: str) -> list[str]:
        return [f"{folder}/{key}" for key, _ in self._folder.sizes(folder)]

    def _half_of(self, tile: Tile, record: Record) -> Half:
        key = _half_key(tile)
        return msgspec.msgpack.decode(self._read_checked(key, record.checksums[key]), type=Half)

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

    def _failed_of(self, tile: Tile, record: Record) -> PairList:
        key = _failures_key(tile)
        data = self._read_checked(key, record.checksums.get(key)) if record.stats.flagged else b""
        rows, columns, flags = np.frombuffer(data, "<i8").reshape(-1, 3).T
        return PairList(rows + record.extent[0], columns, flags)


def _failures_key(tile: Tile) -> str:
    return f"{FAILURES}/{tile.row}"


def _half_key(tile: Tile) -> str:
    return f"{HALVES}/{tile.row}"
