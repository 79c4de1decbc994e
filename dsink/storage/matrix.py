"""The tiles of a matrix store: each is one square chunk of `distances` and of `flags`, and perhaps its mirror."""

from typing import NamedTuple

import numpy as np

from dsink.problem.flags import Flag
from dsink.storage.records import PairList, Record, Tiles, TileStats, Work
from dsink.tiling import Tile


class Contents(NamedTuple):
    """A solved tile of a matrix."""

    distances: np.ndarray
    flags: np.ndarray
    errors: np.ndarray  # An `ERROR_ENTRY` for each pair that did not converge.


class MatrixTiles(Tiles[Contents]):
    """Reads and writes the tiles of a matrix."""

    dimensions = ("row", "column")

    @property
    def array_shape(self) -> tuple[int, int]:
        return self.manifest.shape

    @property
    def chunk_shape(self) -> tuple[int, int]:
        return self.tiling.size, self.tiling.size

    def write(self, tile: Tile, contents: Contents, work: Work) -> Record:
        """Store a tile. Of one on the diagonal of a mirrored matrix, only the upper triangle is used."""
        max_iter = self.manifest.max_iter
        earlier = self.record(tile, whole=False)
        if earlier and earlier.shape != self.tiling.tile_shape(tile):
            # The tile has grown. Its old part is unchanged, so the old record holds until the new one replaces it,
            # and pairs in that part which did not converge have had only the old limit.
            max_iter = min(max_iter, earlier.stats.max_iter or max_iter)
        else:
            self.revoke(tile)

        solved = self.tiling.pairs(tile)
        checksums = self._write_errors(tile, contents.errors)
        for name, values in (("distances", contents.distances), ("flags", contents.flags)):
            if self.tiling.is_triangle(tile):
                values = np.where(solved, values, values.T)
            for chunk in self.tiling.chunks_of(tile):
                checksums |= self._write_chunk(name, chunk, values if chunk == tile else values.T)
        stats = TileStats.of(contents.distances[solved], contents.flags[solved], contents.errors["error"], max_iter)
        return self._write_record(tile, checksums, stats, work, earlier)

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
