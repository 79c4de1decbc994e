"""The tiles of a list of pairs. Its values are a matrix of one column, which Zarr sees as an array with one axis."""

from functools import cached_property

import numpy as np

from dsink.storage.inputs import Inputs
from dsink.storage.matrix import MatrixTiles
from dsink.storage.records import PairList
from dsink.tiling import Tile


class PairTiles(MatrixTiles):
    """Reads and writes runs of consecutive pairs of the list."""

    dimensions = ("pair",)

    @property
    def array_shape(self) -> tuple[int, int]:
        return self.tiling.shape

    @property
    def chunk_shape(self) -> tuple[int, int]:
        return self.tiling.size, 1

    def describe(self, tile: Tile) -> str:
        places, _ = self.tiling.extent(tile)
        return f"pairs {places.start}:{places.stop}"

    def failed(self, tile: Tile) -> PairList:
        return self._by_rows(tile, super().failed(tile))

    def entries(self, tile: Tile) -> PairList:
        return self._by_rows(tile, super().entries(tile))

    def marginal_errors(self, tile: Tile, pairs: PairList) -> np.ndarray:
        """The errors are stored by their places in the list, where the same two rows may occur twice."""
        return super().marginal_errors(tile, super().failed(tile))

    def _by_rows(self, tile: Tile, placed: PairList) -> PairList:
        """Pairs that are given by their places in the list, by their rows in x and in y."""
        places, _ = self.tiling.extent(tile)
        rows, columns = self._inputs.pairs(places)[placed.rows - places.start].T
        return PairList(rows, columns, placed.data)

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs(self.files, self.manifest)
