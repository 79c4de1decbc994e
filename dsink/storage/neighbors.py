"""The tiles of a neighbour store: each holds the nearest rows for a band of queries."""

from typing import NamedTuple

import numpy as np

from dsink.problem.neighborhood import NeighborLists
from dsink.storage.files import Batch
from dsink.storage.records import Layout, PairList, Tiles, TileStats, error_entries
from dsink.tiling import Tile

FAILURES = "work/failures"


class Found(NamedTuple):
    """A searched band of queries."""

    indices: np.ndarray  # Queries x k, with -1 where fewer than k pairs could be solved.
    distances: np.ndarray  # NaN where the index is -1.
    failures: np.ndarray  # The row within the tile, the column and the flag of each pair that could not be solved.
    solved: int  # The number of pairs that no bound ruled out.
    marginal_errors: np.ndarray  # For each row of `failures`, how far the pair was from converging, or NaN.


class NeighborTiles(Tiles[Found]):
    """Reads and writes the tiles of a neighbour search."""

    dimensions = ("row", "neighbor")

    @property
    def layouts(self) -> dict[str, Layout]:
        return super().layouts | {"indices": Layout(np.dtype("<i8"), -1)}

    @property
    def array_shape(self) -> tuple[int, int]:
        return self.manifest.shape[0], self.chunk_shape[1]

    @property
    def chunk_shape(self) -> tuple[int, int]:
        assert self.manifest.k is not None
        return self.tiling.size, self.manifest.k

    def _write_files(
        self, batch: Batch, tile: Tile, contents: Found, max_iter: int
    ) -> tuple[dict[str, int], TileStats]:
        """A row's `flags` all hold the highest flag of its failed pairs, since any might be near."""
        rows, columns, codes = contents.failures.T
        flags = np.zeros(contents.indices.shape, np.uint8)
        np.maximum.at(flags, rows, codes[:, None].astype(np.uint8))

        checksums = self._write_errors(batch, tile, error_entries(rows, columns, contents.marginal_errors))
        for name, values in (("distances", contents.distances), ("indices", contents.indices), ("flags", flags)):
            checksums |= self._write_chunk(batch, name, tile, values)
        failures = np.ascontiguousarray(contents.failures, "<i8")
        checksums |= self._write_checked(batch, _failures_key(tile), failures if len(failures) else None)
        return checksums, TileStats.of(contents.distances, codes, contents.marginal_errors, max_iter, contents.solved)

    def failed(self, tile: Tile) -> PairList:
        record = self.require_record(tile)
        key = _failures_key(tile)
        data = self._read_checked(key, record.checksums.get(key)) if record.stats.flagged else b""
        rows, columns, flags = np.frombuffer(data, "<i8").reshape(-1, 3).T
        return PairList(rows + self.tiling.extent(tile)[0].start, columns, flags)

    def lists(self, tile: Tile) -> NeighborLists:
        return NeighborLists.of_padded(self.read("indices", tile), self.read("distances", tile))

    def entries(self, tile: Tile) -> PairList:
        indices = self.read("indices", tile)
        filled = indices >= 0
        rows = np.nonzero(filled)[0] + self.tiling.extent(tile)[0].start
        return PairList(rows, indices[filled], self.read("distances", tile)[filled])

    def with_all_files(self, stats: dict[Tile, TileStats]) -> np.ndarray:
        flagged = self._mask_of(tile for tile in stats if stats[tile].flagged)
        return super().with_all_files(stats) & (~flagged | self._listed_in(FAILURES))

    def check(self, tile: Tile) -> None:
        super().check(tile)
        self.failed(tile)


def _failures_key(tile: Tile) -> str:
    return f"{FAILURES}/{tile.row}"
