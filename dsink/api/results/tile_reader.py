"""Reading any part of a store's array from the tiles that hold it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dsink.devices import require_memory
from dsink.errors import IncompleteError
from dsink.storage.tiles import Tiles
from dsink.tiling import Tile


class TileReader:
    """Reads one array. If it is `partial`, a value that is not solved yet is NaN, and otherwise it is an error."""

    def __init__(self, tiles: Tiles[Any], partial: bool, array: str = "distances") -> None:
        self._tiles = tiles
        self._partial = partial
        self._array = array
        self.tiling = tiles.tiling
        self.dtype = tiles.layouts[array].dtype

    def tile(self, tile: Tile, needed: tuple[int, int] = (1, 1)) -> np.ndarray:
        """A tile's values, with NaN where they are unsolved.

        A tile at the edge of a matrix that is being extended has only its old rows and columns solved. Unless the
        reader is partial, this raises if the solved part has fewer rows or columns than `needed`.
        """
        shape = self.tiling.tile_shape(tile)
        try:
            solved = self._tiles.read(self._array, tile, whole=False)
        except IncompleteError:
            solved = np.empty((0, 0), self.dtype)
        if solved.shape == shape:
            return solved
        height, width = solved.shape
        if not self._partial and (height < needed[0] or width < needed[1]):
            raise self._tiles.why_unfinished(tile)
        values = np.full(shape, np.nan, self.dtype)
        values[:height, :width] = solved
        return values

    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The value of each of `rows` against each of `columns`. Each tile is read once."""
        block = allocate((len(rows), len(columns)), self.dtype)
        size = self.tiling.size
        column_groups = list(_grouped(columns // size))
        for tile_row, i in _grouped(rows // size):
            for tile_column, j in column_groups:
                rows_in_tile = rows[i] % size
                columns_in_tile = columns[j] % size
                needed = (rows_in_tile.max() + 1, columns_in_tile.max() + 1)
                tile = self.tile(Tile(tile_row, tile_column), needed)
                block[np.ix_(i, j)] = tile.take(rows_in_tile, axis=0).take(columns_in_tile, axis=1)
        return block

    def entries(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The value at each `(rows[k], columns[k])`, in their common shape. Each tile is read once."""
        values = allocate(rows.shape, self.dtype)
        tiles_across = self.tiling.grid[1]
        tile_rows, rows_in_tile = np.divmod(rows.ravel(), self.tiling.size)
        tile_columns, columns_in_tile = np.divmod(columns.ravel(), self.tiling.size)
        for tile_number, which in _grouped(tile_rows * tiles_across + tile_columns):
            i = rows_in_tile[which]
            j = columns_in_tile[which]
            tile = self.tile(Tile(*divmod(tile_number, tiles_across)), (i.max() + 1, j.max() + 1))
            values.flat[which] = tile[i, j]
        return values

    def column(self, places: slice) -> np.ndarray:
        """Some whole tiles of an array that has one axis."""
        size = self.tiling.size
        tiles = (Tile(start // size, 0) for start in range(places.start, places.stop, size))
        return np.concatenate([self.tile(tile)[:, 0] for tile in tiles])


def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array for a matrix's values. Raises `InputError` if it does not fit in memory."""
    what = f"an array of {' x '.join(f'{length:,}' for length in shape)} values"
    require_memory(math.prod(shape) * dtype.itemsize, what, "read it in slices, or through to_dask()")
    return np.empty(shape, dtype)


def _grouped(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct label, and where it occurs."""
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)
