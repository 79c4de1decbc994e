"""The tiles of a matrix store: each is one square chunk of `distances` and of `flags`, and perhaps its mirror."""

from contextlib import suppress

import numpy as np

from dsink.errors import DamagedStoreError
from dsink.outcomes import PairValues, PlacedValues
from dsink.problem.flags import Flag
from dsink.storage.files import Batch
from dsink.storage.manifest import Manifest
from dsink.storage.records import TileStats
from dsink.storage.tiles import Tiles
from dsink.tiling import Tile, Tiling


class MatrixTiles(Tiles[PairValues]):
    """Reads and writes the tiles of a matrix."""

    dimensions: tuple[str, ...] = ("row", "column")

    @staticmethod
    def tiling_of(manifest: Manifest) -> Tiling:
        return Tiling(manifest.shape, manifest.tile, manifest.mirrored)

    @property
    def array_shape(self) -> tuple[int, int]:
        return self.tiling.shape

    @property
    def chunk_shape(self) -> tuple[int, int]:
        return self.tiling.size, self.tiling.size if len(self.dimensions) == 2 else 1

    def _write_files(
        self, batch: Batch, tile: Tile, contents: PairValues, max_iter: int
    ) -> tuple[dict[str, int], TileStats]:
        """Of a tile on the diagonal of a mirrored matrix, only the upper triangle is used."""
        distances = np.ascontiguousarray(contents.values)  # Counting is faster on the copy, which is then in the cache.
        mirror = contents.values.T if contents.mirror is None else contents.mirror
        flags = contents.flags
        failed = _selected(contents, self.tiling.pairs(tile) & (flags != Flag.OK)) if flags.any() else None
        failed = failed or PlacedValues.joined([])
        if self.tiling.is_triangle(tile):
            solved = self.tiling.pairs(tile)
            stats = TileStats.of(distances[solved], failed, max_iter)
            distances = np.where(solved, distances, mirror)
            flags = np.where(solved, flags, flags.T) if stats.flagged else flags
        else:
            stats = TileStats.of(distances, failed, max_iter)
        if not stats.flagged:
            flags = flags[:0, :0]  # No chunk is stored for these, and they need not be searched again.

        checksums = self._write_errors(batch, tile, failed)
        for name, values, mirrored in (("distances", distances, mirror), ("flags", flags, flags.T)):
            for chunk in self.tiling.chunks_of(tile):
                checksums |= self._write_chunk(batch, name, chunk, values if chunk == tile else mirrored)
        return checksums, stats

    def contents(self, tile: Tile, whole: bool = True) -> PairValues:
        """What was written. With `whole=False`, perhaps only the tile's part from before an extension."""
        found = PairValues.unflagged(self.read("distances", tile, whole))
        found = found._replace(flags=self.read("flags", tile, whole))
        if not found.flags.any():
            return found
        places = np.nonzero(found.flags)
        errors = np.full(found.flags.shape, np.nan)
        errors[places] = self._marginal_errors(tile, *places)
        return found._replace(marginal_errors=errors)

    def known(self, tile: Tile, is_retry: bool) -> tuple[PairValues, np.ndarray]:
        """What a tile has from a first try or from before an extension, and a mask of the pairs that are left."""
        unsolved = self.tiling.pairs(tile)
        known = PairValues.blank(unsolved.shape, self.layouts["distances"].dtype)
        if self.record(tile, whole=False):
            with suppress(DamagedStoreError):  # The whole tile is then solved again.
                old = self.contents(tile, whole=False)
                corner = np.s_[: old.flags.shape[0], : old.flags.shape[1]]
                known = known.enter(corner, old)
                unsolved[corner] &= is_retry & (old.flags == Flag.NOT_CONVERGED)
        return known, unsolved

    def pairs(self, tile: Tile, flagged: bool) -> PlacedValues:
        """Pairs that only mirror another are left out."""
        found = self.contents(tile)
        rows, columns = self.tiling.extent(tile)
        wanted = self.tiling.pairs(tile) & ((found.flags != Flag.OK) == flagged)
        return _selected(found, wanted).moved(rows.start, columns.start)


def _selected(contents: PairValues, mask: np.ndarray) -> PlacedValues:
    rows, columns = np.nonzero(mask)
    return PlacedValues.of(rows, columns, contents.take(mask))
