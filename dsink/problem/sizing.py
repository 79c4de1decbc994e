"""The work of a pair, reckoned from the rows' sizes, and the default tile of a matrix that follows from it."""

import math

import numpy as np

from dsink.costs.pooled import PooledPoints
from dsink.problem.spec import DistanceSpec
from dsink.samples.base import Collection
from dsink.samples.clouds import CloudCollection
from dsink.samples.loaded import LoadedRows
from dsink.tiling import MAX_TILE, band_totals

ENTRIES_PER_AXIS_BIN = 100  # A bin of a separable grid, or of a line, takes as long as this many entries of a plan.
ENTRIES_PER_PAIR = 5000  # However small a pair is, it takes as long as this many entries of a plan.
ENTRIES_PER_SECOND = 1e9  # For one core, at the default settings.
CLOUD_ENTRIES_PER_SECOND = 1e8
# Each pair of clouds has its own costs. Computing them takes this share of its time at the default settings, or more.
COST_TIME = 0.2
COST_TIME_PER_FEATURE = 0.01
MAX_TILES_ACROSS = 350  # By default. A mirrored matrix then has 184,000 chunks and records.

# The heaviest tile of clouds has at most one part in CLOUD_TILES of the matrix's work, within these limits. They are in
# entries of plans, and are about one second and five seconds of a slow core. With less, the light tiles of samples
# that differ in size would take longer to set up and store than to solve.
CLOUD_TILES = 100
MIN_CLOUD_TILE_WORK = 1e8
MAX_CLOUD_TILE_WORK = 5e8


def pair_seconds(spec: DistanceSpec, x: Collection, y: Collection) -> float:
    """Roughly how long one core takes for a typical pair. This is reckoned from the sizes, and not timed."""
    work = _work_per_pair(spec, row_sizes(x).mean(), row_sizes(y).mean())
    rate = CLOUD_ENTRIES_PER_SECOND if spec.is_between_clouds else ENTRIES_PER_SECOND
    return float(work / rate + spec.relative_time * ENTRIES_PER_PAIR / ENTRIES_PER_SECOND)


def tile_for(spec: DistanceSpec, x_sizes: np.ndarray, y_sizes: np.ndarray) -> int:
    """The default tile of a matrix whose two collections have these `row_sizes`."""
    work_per_pair = _work_per_pair(spec, x_sizes.mean(), y_sizes.mean())
    if spec.is_between_clouds:
        return default_cloud_tile(x_sizes, y_sizes, work_per_pair)
    return default_tile((len(x_sizes), len(y_sizes)), work_per_pair, not spec.is_solved_by_axes)


def default_tile(shape: tuple[int, int], work_per_pair: float, has_slabs: bool) -> int:
    """A size that gives the workers tiles to share, each some seconds of one core's work at most.

    `work_per_pair` is the size of a typical plan, times how much harder it is than at the default settings. The
    choice must not depend on the machine or the cluster, because the bits of a result depend on the tile size.
    """
    side = math.sqrt(shape[0] * shape[1])
    across = 5
    if has_slabs:
        # Solvers that first copy a source's rows of the kernel, its *slab*, need about 64 targets to repay that.
        across = min(max(round(side / 64), 3), 5)
    largest = min(math.sqrt(1e10 / work_per_pair), 1024)
    size = min(math.ceil(side / across), power_of_two_below(max(largest, 1)))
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
    return min(size, max(power_of_two_below(2 * max(len(row_sizes), len(column_sizes))), 16))


def power_of_two_below(number: float) -> int:
    return 2 ** int(math.log2(number))


def row_sizes(rows: Collection) -> np.ndarray:
    """Each cloud's number of points. Of histograms' filled bins only the mean matters, so each is given that."""
    if isinstance(rows, CloudCollection | LoadedRows) and rows.place_shape:
        return rows.sizes
    entries = rows.block.weights.nnz if isinstance(rows, LoadedRows) else rows.stats.entries
    return np.broadcast_to(max(entries / len(rows), 1), len(rows))


def largest_support(rows: Collection) -> int:
    """The most filled bins or points in any row. Rows in memory are checked already, so they need not be hashed."""
    return int(rows.sizes.max()) if isinstance(rows, LoadedRows) else rows.stats.largest_support


def _work_per_pair(spec: DistanceSpec, x_support: float, y_support: float) -> float:
    """The time of a typical pair, as the number of plan entries that would take as long at the default settings."""
    if spec.is_exact_on_line:
        return ENTRIES_PER_AXIS_BIN * (x_support + y_support)
    entries = x_support * y_support
    if isinstance(spec.cost, PooledPoints):
        return entries * max(spec.relative_time, COST_TIME + COST_TIME_PER_FEATURE * spec.cost.dimensions)
    if spec.is_solved_by_axes:
        entries = min(entries, ENTRIES_PER_AXIS_BIN * spec.cost.bins)
    return entries * spec.relative_time
