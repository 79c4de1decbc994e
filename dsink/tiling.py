"""Index arithmetic: which tiles a matrix has, and which pairs a tile holds.

A *tile* is a rectangle of the matrix that one worker solves and stores at once. It is the unit of work and of resuming,
and is stored as one chunk of each Zarr array. If the matrix is *mirrored*, the tile's transpose is stored too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MAX_TILE = 4096
MAX_TILES = 4_000_000  # Resuming lists a file for each.


class Tile(NamedTuple):
    """A position in the grid of chunks."""

    row: int
    column: int


def tiles_in(mask: np.ndarray) -> Iterator[Tile]:
    """The tiles that are set in a mask over the grid, row by row."""
    for row in np.flatnonzero(mask.any(axis=1)).tolist():
        for column in np.flatnonzero(mask[row]).tolist():
            yield Tile(row, column)


@dataclass(frozen=True)
class Tiling:
    """A matrix cut into square tiles. A symmetric one is `mirrored`: tiles below its diagonal are only copied."""

    shape: tuple[int, int]
    size: int
    mirrored: bool
    whole_rows: bool = False  # A tile is then a band of rows, across every column.

    @property
    def sides(self) -> tuple[int, int]:
        """The height and the width of a tile that is not at the edge."""
        width = self.shape[1] if self.whole_rows else self.size
        return self.size, width

    @property
    def grid(self) -> tuple[int, int]:
        """The number of tiles down and across."""
        height, width = self.sides
        return math.ceil(self.shape[0] / height), math.ceil(self.shape[1] / width)

    @property
    def tile_count(self) -> int:
        down, across = self.grid
        return down * (down + 1) // 2 if self.mirrored else down * across

    @property
    def pair_count(self) -> int:
        rows, columns = self.shape
        return rows * (rows + 1) // 2 if self.mirrored else rows * columns

    def tiles_to_solve(self) -> np.ndarray:
        """A mask over the grid of the tiles that have a task, as opposed to being a transpose."""
        everything = np.ones(self.grid, bool)
        return np.triu(everything) if self.mirrored else everything

    def owner(self, tile: Tile) -> Tile:
        """The tile whose task writes this one."""
        return Tile(*sorted(tile)) if self.mirrored else tile

    def chunks_of(self, tile: Tile) -> list[Tile]:
        """The chunks that a tile's task writes: its own, and its mirror's if it has one."""
        if self.mirrored and tile.row != tile.column:
            return [tile, Tile(tile.column, tile.row)]
        return [tile]

    def extent(self, tile: Tile) -> tuple[slice, slice]:
        """The rows and the columns of the matrix that a tile covers."""
        rows, columns = (
            slice(index * side, min((index + 1) * side, length))
            for index, side, length in zip(tile, self.sides, self.shape, strict=True)
        )
        return rows, columns

    def tile_shape(self, tile: Tile) -> tuple[int, int]:
        rows, columns = self.extent(tile)
        return rows.stop - rows.start, columns.stop - columns.start

    def is_triangle(self, tile: Tile) -> bool:
        """Whether the tile is its own mirror, so that only its upper triangle is solved."""
        return self.mirrored and tile.row == tile.column

    def pairs(self, tile: Tile) -> np.ndarray:
        """A mask over the tile of the pairs to solve."""
        everything = np.ones(self.tile_shape(tile), bool)
        return np.triu(everything) if self.is_triangle(tile) else everything

    def pairs_in(self, tile: Tile) -> int:
        height, width = self.tile_shape(tile)
        return height * (height + 1) // 2 if self.is_triangle(tile) else height * width

    def plan_entries(self, row_sizes: np.ndarray, column_sizes: np.ndarray) -> np.ndarray:
        """Over the grid, about how many entries the plans of each tile have, if the samples have these sizes."""
        height, width = self.sides
        entries = np.outer(band_totals(row_sizes, height), band_totals(column_sizes, width))
        if self.mirrored:
            entries[np.diag_indices_from(entries)] *= (height + 1) / (2 * height)
        return entries

    def count_pairs(self, tiles: np.ndarray) -> int:
        """The number of pairs that the tiles in a mask over the grid solve."""
        heights, widths = (
            np.minimum(side, length - np.arange(0, length, side))
            for side, length in zip(self.sides, self.shape, strict=True)
        )
        count = sum(int(height) * int(widths[row].sum()) for height, row in zip(heights, tiles, strict=True))
        if self.mirrored:
            count -= int((heights * (heights - 1) // 2)[tiles.diagonal()].sum())
        return count


def band_totals(sizes: np.ndarray, side: int) -> np.ndarray:
    """The sum of the rows' `sizes` in each band of tiles."""
    return np.add.reduceat(sizes.astype(np.float64), np.arange(0, len(sizes), side))
