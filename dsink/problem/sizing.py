"""The work of a pair, reckoned from the rows' sizes, and the default tile that follows for each kind of job."""

import math

import numpy as np

from dsink.devices import require_memory
from dsink.problem.pairs import KEPT_LIST_ENTRIES
from dsink.problem.spec import DistanceSpec
from dsink.samples.base import Collection
from dsink.samples.clouds import CloudCollection
from dsink.samples.loaded import LoadedRows
from dsink.tiling import (
    Tiling,
    default_cloud_tile,
    default_list_tile,
    default_tile,
)

GRIDS_PER_BOUND = 8  # Finding the bound of a row takes about this many.
ENTRIES_PER_AXIS_BIN = 100  # A bin of a separable grid, or of a line, takes as long as this many entries of a plan.
ENTRIES_PER_PAIR = 5000  # However small a pair is, it takes as long as this many entries of a plan.
ENTRIES_PER_SECOND = 1e9  # For one core, at the default settings.
CLOUD_ENTRIES_PER_SECOND = 1e8
MAX_SEARCH_TILE_ROWS = 512  # A tile's lower bounds against a group of candidates are all held at once.
MIN_SEARCH_TILE_ROWS = 64  # Fewer would not repay a solver's set-up.
MIN_SEARCH_TILES = 8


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


def list_tile_for(spec: DistanceSpec, x: Collection, y: Collection | None, count: int) -> int:
    numbers_per_entry = math.prod(x.place_shape)
    entries_per_pair = numbers_per_entry * (row_sizes(x).mean() + row_sizes(y or x).mean())
    collections = [x] if y is None else [x, y]
    are_kept = numbers_per_entry * sum(rows.stats.entries for rows in collections) <= KEPT_LIST_ENTRIES
    unkept_rows = 0 if are_kept or spec.is_between_clouds else sum(map(len, collections))
    return default_list_tile(count, pair_seconds(spec, x, y or x), entries_per_pair, unkept_rows)


def row_sizes(rows: Collection) -> np.ndarray:
    """Each cloud's number of points. Of histograms' filled bins only the mean matters, so each is given that."""
    if isinstance(rows, CloudCollection | LoadedRows) and rows.place_shape:
        return rows.sizes
    return np.broadcast_to(max(rows.stats.entries / len(rows), 1), len(rows))


def _work_per_pair(spec: DistanceSpec, x_support: float, y_support: float) -> float:
    """The time of a typical pair, as the number of plan entries that would take as long at the default settings."""
    if spec.is_exact_on_line:
        return ENTRIES_PER_AXIS_BIN * (x_support + y_support)
    entries = x_support * y_support
    if spec.is_solved_by_axes:
        entries = min(entries, ENTRIES_PER_AXIS_BIN * spec.cost.bins)
    return entries * spec.relative_time


def search_tiling(squares: Tiling, tile: int | None, spec: DistanceSpec, support: float) -> Tiling:
    """The tiles of a neighbour search. Each is some whole rows."""
    rows, columns = squares.shape
    if spec.is_between_clouds:  # They share no set-up, so a band has about as many pairs as a square tile.
        height = max(squares.size**2 // columns, 1)
    else:
        height = min(max(-(-rows // MIN_SEARCH_TILES), MIN_SEARCH_TILE_ROWS), MAX_SEARCH_TILE_ROWS)
    height = min(squares.size, height)
    if rows > 2 * height:  # A multiple of four bands keeps two or four workers busy to the end.
        height = math.ceil(rows / (4 * math.ceil(rows / height / 4)))
    height = tile or height
    if spec.has_dual_bound and spec.cost.is_separable and support**2 > ENTRIES_PER_AXIS_BIN * spec.cost.bins:
        held = min(height, rows)  # The bound of each of these well-filled rows has two float32 for every bin.
        what = f"bounding {held:,} rows on a grid of {spec.cost.bins:,} bins"
        require_memory(
            8 * (held + GRIDS_PER_BOUND) * spec.cost.bins, what, "use a smaller tile or grid", on_worker=True
        )
    return Tiling(squares.shape, height, mirrored=False, whole_rows=True, halves=squares.mirrored)
