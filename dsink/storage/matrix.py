"""The tiles of a matrix store: each is one square chunk of `distances` and of `flags`, and perhaps its mirror."""

from typing import NamedTuple

import numpy as np

from dsink.problem.flags import Flag
from dsink.storage.files import Batch
from dsink.storage.records import PairList, TileStats
from dsink.storage.tiles import Tiles
from dsink.tiling import Tile


class Contents(NamedTuple):
    """A solved tile of a matrix."""

    distances: np.ndarray
    flags: np.ndarray
    errors: np.ndarray  # An `ERROR_ENTRY` for each pair that did not converge.
    mirror: np.ndarray | None = None  # A contiguous copy of the distances' transpose, which saves making one.


class MatrixTiles(Tiles[Contents]):
    """Reads and writes the tiles of a matrix."""

    dimensions: tuple[str, ...] = ("row", "column")

    @property
    def array_shape(self) -> tuple[int, int]:
        return self.manifest.shape

    @property
    def chunk_shape(self) -> tuple[int, int]:
        return self.tiling.size, self.tiling.size

    def _write_files(
        self, batch: Batch, tile: Tile, contents: Contents, max_iter: int
    ) -> tuple[dict[str, int], TileStats]:
        """Of a tile on the diagonal of a mirrored matrix, only the upper triangle is used."""
        distances, flags, errors, mirror = contents
        if mirror is None:
            mirror = distances.T
        if self.tiling.is_triangle(tile):
            solved = self.tiling.pairs(tile)
            stats = TileStats.of(distances[solved], flags[solved], errors["error"], max_iter)
            distances = np.where(solved, distances, mirror)
            flags = np.where(solved, flags, flags.T) if stats.flagged else flags
        else:
            distances = np.ascontiguousarray(distances)  # Counting is faster on the copy, which is then in the cache.
            stats = TileStats.of(distances, flags, errors["error"], max_iter)
        if not stats.flagged:
            flags = flags[:0, :0]  # No chunk is stored for these, and they need not be searched again.

        checksums = self._write_errors(batch, tile, errors)
        for name, values, mirrored in (("distances", distances, mirror), ("flags", flags, flags.T)):
            for chunk in self.tiling.chunks_of(tile):
                checksums |= self._write_chunk(batch, name, chunk, values if chunk == tile else mirrored)
        return checksums, stats

    def failed(self, tile: Tile) -> PairList:
        flags = self.read("flags", tile)
        return self._select(tile, flags != Flag.OK, flags)

    def entries(self, tile: Tile) -> PairList:
        return self._select(tile, self.read("flags", tile) == Flag.OK, self.read("distances", tile))

    def _select(self, tile: Tile, mask: np.ndarray, chunk: np.ndarray) -> PairList:
        """The entries of `chunk` under `mask`, leaving out those that only mirror another."""
        rows, columns = self.tiling.extent(tile)
        i, j = np.nonzero(mask & self.tiling.pairs(tile))
        return PairList(rows.start + i, columns.start + j, chunk[i, j])
