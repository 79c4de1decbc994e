"""Index arithmetic: which tiles a matrix has, and which pairs a tile holds.

A *tile* is a rectangle of the matrix that one worker solves and stores at once. It is the unit of work and of resuming,
and is stored as one chunk of each Zarr array. If the matrix is *mirrored*, the tile's transpose is stored too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

FIRST_HALF = 1  # The column of the grid that has the first halves of a search.

MAX_TILE = 4096
MAX_TILE_PAIRS = 2**20  # Of a list of pairs, which is a matrix of one column.
MAX_TILES = 4_000_000  # Resuming lists a file for each.
MAX_TILES_ACROSS = 350  # By default. A mirrored matrix then has 184,000 chunks and records.

# The heaviest tile of clouds has at most one part in CLOUD_TILES of the matrix's work, within these limits. They are in
# entries of plans, and are about one second and five seconds of a slow core. With less, the light tiles of samples
# that differ in size would take longer to set up and store than to solve.
CLOUD_TILES = 100
MIN_CLOUD_TILE_WORK = 1e8
MAX_CLOUD_TILE_WORK = 5e8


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
    halves: bool = False  # Each band then has two tiles. The one in the column FIRST_HALF prepares for the other.

    @property
    def sides(self) -> tuple[int, int]:
        """The height and the width of a tile that is not at the edge."""
        width = self.shape[1] if self.whole_rows else self.size
        return self.size, width

    @property
    def grid(self) -> tuple[int, int]:
        """The number of tiles down and across."""
        height, width = self.sides
        return math.ceil(self.shape[0] / height), 2 if self.halves else math.ceil(self.shape[1] / width)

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

    def waiting_tiles(self) -> np.ndarray:
        """A mask over the grid of the tiles that can begin only when all the others are finished."""
        return np.broadcast_to(self.halves & (np.arange(self.grid[1]) != FIRST_HALF), self.grid)

    def owned_bands(self, band: int) -> np.ndarray:
        """A mask of the bands that a band's first half looks at: itself, and the half that follows it, in a circle."""
        count = self.grid[0]
        others = np.arange(count)
        steps = (others - band) % count
        return (2 * steps < count) | ((2 * steps == count) & (band < others))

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
        place = (tile.row, 0) if self.whole_rows else tile
        rows, columns = (
            slice(index * side, min((index + 1) * side, length))
            for index, side, length in zip(place, self.sides, self.shape, strict=True)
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
        if self.halves:
            return height * int(self._half_widths[tile.column])
        return height * (height + 1) // 2 if self.is_triangle(tile) else height * width

    def plan_entries(self, row_sizes: np.ndarray, column_sizes: np.ndarray) -> np.ndarray:
        """Over the grid, about how many entries the plans of each tile have, if the samples have these sizes."""
        height, width = self.sides
        entries = np.outer(band_totals(row_sizes, height), band_totals(column_sizes, width))
        if self.mirrored:
            entries[np.diag_indices_from(entries)] *= (height + 1) / (2 * height)
        return np.broadcast_to(entries, self.grid)

    def count_pairs(self, tiles: np.ndarray) -> int:
        """The number of pairs that the tiles in a mask over the grid solve."""
        heights, widths = (
            np.minimum(side, length - np.arange(0, length, side))
            for side, length in zip(self.sides, self.shape, strict=True)
        )
        widths = self._half_widths if self.halves else widths
        count = sum(int(height) * int(widths[row].sum()) for height, row in zip(heights, tiles, strict=True))
        if self.mirrored:
            count -= int((heights * (heights - 1) // 2)[tiles.diagonal()].sum())
        return count

    @property
    def _half_widths(self) -> np.ndarray:
        return np.array([self.shape[1] - self.shape[1] // 2, self.shape[1] // 2])


def default_tile(shape: tuple[int, int], work_per_pair: float, has_slabs: bool) -> int:
    """A size that gives the workers tiles to share, each some seconds of one core's work at most.

    `work_per_pair` is the size of a typical plan, times how much harder it is than at the default settings. The
    choice must not depend on the machine or the cluster, because the bits of a result depend on the tile size.
    """
    side = math.sqrt(shape[0] * shape[1])
    across = 5
    if has_slabs:
        # Solvers that gather a source's part of the kernel, its slab, need about 64 targets to repay that work.
        across = min(max(round(side / 64), 3), 5)
    largest = min(math.sqrt(1e10 / work_per_pair), 1024)
    size = min(math.ceil(side / across), _power_of_two_below(max(largest, 1)))
    # Smaller tiles than this would make too many files. The second term is for a matrix that is one tile wide.
    smallest = 16 * math.ceil(max(side / MAX_TILES_ACROSS, max(shape) / 65_536) / 16)
    return min(max(size, smallest), MAX_TILE)


def default_cloud_tile(row_sizes: np.ndarray, column_sizes: np.ndarray, work_per_pair: float) -> int:
    """As `default_tile`, for samples with these numbers of points.

    One pair may take seconds, and another a thousandth of that, so it is the heaviest tile that must be small.
    """
    side = math.sqrt(len(row_sizes) * len(column_sizes))
    work_per_entry = work_per_pair / (row_sizes.mean() * column_sizes.mean())
    total = work_per_pair * side**2
    limit = min(max(total / CLOUD_TILES, MIN_CLOUD_TILE_WORK), MAX_CLOUD_TILE_WORK)
    size = 256
    while size > max(side / 512, 1):  # Smaller tiles would make too many files.
        if work_per_entry * band_totals(row_sizes, size).max() * band_totals(column_sizes, size).max() <= limit:
            break
        size //= 2
    return min(size, max(_power_of_two_below(2 * max(len(row_sizes), len(column_sizes))), 16))


def default_list_tile(count: int, pair_seconds: float, entries_per_pair: float, unkept_rows: int) -> int:
    """As `default_tile`, for a list of `count` pairs, each of which has rows with so many entries between them.

    `unkept_rows` counts the collections' rows if a worker cannot keep them all, and so may read all for each tile.
    """
    # Some seconds at most, and 100 MB of rows. The third term allows for pairs that share no row, and so are slow.
    size = min(2 / pair_seconds, 2**23 / entries_per_pair, max(count / 2048, 8192))
    size = min(max(size, unkept_rows / 16), max(count / 16, min(size, 0.01 / pair_seconds)))
    size = max(size, count / 50_000, 1)  # Smaller tiles would make too many files.
    return min(_power_of_two_below(size), MAX_TILE_PAIRS, count)


def band_totals(sizes: np.ndarray, side: int) -> np.ndarray:
    """The sum of the rows' `sizes` in each band of tiles."""
    return np.add.reduceat(sizes.astype(np.float64), np.arange(0, len(sizes), side))


def _power_of_two_below(number: float) -> int:
    return 2 ** int(math.log2(number))
