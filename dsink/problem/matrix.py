"""Two collections, the distance between their rows, and the tiles of their matrix."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from dsink.costs import Cost, Grid, Matrix
from dsink.devices import require_memory
from dsink.errors import InputError, warn
from dsink.labels import is_positional
from dsink.problem.candidates import checked_candidates
from dsink.problem.flags import MAX_PLAN_ENTRIES
from dsink.problem.formulation import KLBounded
from dsink.problem.labeled_cost import LabeledCost
from dsink.problem.labeled_metric import LabeledMetric
from dsink.problem.neighborhood import Neighborhood
from dsink.problem.pairs import KEPT_LIST_ENTRIES, ListedPairs
from dsink.problem.settings import Settings, positive_count
from dsink.problem.spec import DistanceSpec
from dsink.samples.base import Collection
from dsink.samples.clouds import CloudCollection
from dsink.samples.histograms import Histograms
from dsink.samples.loaded import LoadedRows
from dsink.tiling import (
    MAX_TILE,
    MAX_TILE_PAIRS,
    MAX_TILES,
    Tiling,
    default_cloud_tile,
    default_list_tile,
    default_tile,
)

BYTES_PER_PLAN_ENTRY = 48  # A solver that holds a pair's whole plan needs about this much for each entry.
GRIDS_PER_PAIR = 64  # A solver that works axis by axis holds about this many arrays as large as the grid.
GRIDS_PER_BOUND = 8  # Finding the bound of a row takes about this many.
ENTRIES_PER_AXIS_BIN = 100  # A bin of a separable grid, or of a line, takes as long as this many entries of a plan.
ENTRIES_PER_PAIR = 5000  # However small a pair is, it takes as long as this many entries of a plan.
ENTRIES_PER_SECOND = 1e9  # For one core, at the default settings.
CLOUD_ENTRIES_PER_SECOND = 1e8
MAX_SEARCH_TILE_ROWS = 512  # A tile's lower bounds against a group of candidates are all held at once.
MIN_SEARCH_TILE_ROWS = 64  # Fewer would not repay a solver's set-up.
MIN_SEARCH_TILES = 8


@dataclass(frozen=True)
class Problem:
    """One collection against itself, if `y` is None, or against another."""

    x: Collection
    y: Collection | None
    spec: DistanceSpec
    tiling: Tiling
    labeled_cost: LabeledCost
    wanted: Neighborhood | None = None  # This is set if only each row's nearest are wanted.
    candidates: sparse.csr_array | None = None  # A mask of the only pairs that a search ranks.
    pairs: ListedPairs | None = None  # This is set if only these are wanted. The tiling is then that of the list.

    @classmethod
    def of(
        cls,
        x: Collection,
        y: Collection | None,
        cost: Any,
        settings: Settings,
        tile: int | None,
        wanted: Neighborhood | None = None,
        candidates: Any = None,
    ) -> "Problem":
        """Read and check every input, so that a bad one is refused before a store is made."""
        tile = positive_count(tile, "tile", MAX_TILE)
        labeled_cost, x, y = placed_on_cost(x, y, cost)
        targets = x if y is None else y
        spec = labeled_cost.spec(settings)
        _require_cost_memory(spec.cost)
        require_solvable(spec, x, y)

        shape = len(x), len(targets)
        size = tile or tile_for(spec, row_sizes(x), row_sizes(targets))
        tiling = Tiling(shape, size, mirrored=y is None and labeled_cost.cost.symmetric)
        if candidates is not None:
            candidates = checked_candidates(candidates, shape, against_itself=y is None)
            if wanted == Neighborhood():
                wanted = Neighborhood(int(np.diff(candidates.indptr).max()))
        if wanted is not None:
            wanted.require_candidates(shape[1] - (y is None))
            tiling = _search_tiling(tiling, tile, spec, row_sizes(targets).mean())
        require_tile_count(tiling)
        return cls(x, y, spec, tiling, labeled_cost, wanted, candidates)

    @classmethod
    def of_pairs(
        cls, x: Collection, y: Collection | None, cost: Any, settings: Settings, tile: int | None, pairs: ListedPairs
    ) -> "Problem":
        """As `of`, for a list of pairs."""
        tile = positive_count(tile, "tile", MAX_TILE_PAIRS)
        count = len(pairs)
        labeled_cost, x, y = placed_on_cost(x, y, cost)
        spec = labeled_cost.spec(settings)
        require_solvable(spec, x, y)
        tiling = Tiling((count, 1), tile or _list_tile_for(spec, x, y, count), mirrored=False)
        require_tile_count(tiling)
        return cls(x, y, spec, tiling, labeled_cost, pairs=pairs)

    @property
    def shape(self) -> tuple[int, int]:
        """That of the whole matrix, whichever of its pairs are wanted."""
        return len(self.x), len(self.y or self.x)

    @property
    def bins(self) -> int:
        """The number of the cost's bins, or of the features of clouds."""
        return self.x.place_shape[0] if self.spec.is_between_clouds else self.spec.cost.bins

    @property
    def pair_seconds(self) -> float:
        return pair_seconds(self.spec, self.x, self.x if self.y is None else self.y)


def pair_seconds(spec: DistanceSpec, x: Collection, y: Collection) -> float:
    """Roughly how long one core takes for a typical pair. This is reckoned from the sizes, and not timed."""
    work = _work_per_pair(spec, row_sizes(x).mean(), row_sizes(y).mean())
    rate = CLOUD_ENTRIES_PER_SECOND if spec.is_between_clouds else ENTRIES_PER_SECOND
    return float(work / rate + spec.relative_time * ENTRIES_PER_PAIR / ENTRIES_PER_SECOND)


def placed_on_cost(x: Collection, y: Collection | None, cost: Any) -> tuple[LabeledCost, Collection, Collection | None]:
    """The cost that the user gave, and both collections on its bins."""
    labeled_cost = _labeled(cost, x, y)
    x = labeled_cost.place(x)
    y = None if y is None else labeled_cost.place(y)
    if isinstance(x, Histograms) and isinstance(y, Histograms):
        _refuse_unknown_order(x, y)
    return labeled_cost, x, y


def require_solvable(spec: DistanceSpec, x: Collection, y: Collection | None = None) -> None:
    """Refuse rows whose pairs cannot fit in memory, or whose values could not be stored."""
    _require_pair_memory(spec, x, x if y is None else y)
    spec.require_totals(x, y)


def _labeled(cost: Any, x: Collection, y: Collection | None) -> LabeledCost:
    if isinstance(cost, LabeledCost):
        return cost
    if isinstance(x, CloudCollection):
        return LabeledMetric.of_clouds(x, y, cost)
    assert isinstance(x, Histograms)
    return LabeledCost.of(x, y, cost)


def _require_cost_memory(cost: Cost) -> None:
    """Refuse a job whose workers have no room to read the cost from the store."""
    size = sum(array.nbytes for array in cost.arrays().values())
    fix = "use Grid or Points" if isinstance(cost, Matrix) else "keep fewer bins"
    require_memory(size, f"a worker's copy of the cost on {cost.bins:,} bins", fix, on_worker=True)


def _require_pair_memory(spec: DistanceSpec, x: Collection, y: Collection) -> None:
    """Refuse a job whose largest pair cannot fit in memory."""
    cost = spec.cost
    n = x.stats.largest_support
    m = y.stats.largest_support
    if spec.is_solved_by_axes and n * m > MAX_PLAN_ENTRIES:
        needed = GRIDS_PER_PAIR * np.dtype(spec.settings.dtype).itemsize * cost.bins
        needed += BYTES_PER_PLAN_ENTRY * sum(length**2 for length in cost.axis_lengths)
        require_memory(needed, f"a pair on the whole grid of {cost.bins:,} bins", "use coarser bins", on_worker=True)
    if not spec.needs_whole_plan:
        return
    places = "points" if spec.is_between_clouds else "filled bins"
    shrink = "give max_points (--max-points)" if spec.is_between_clouds else "use coarser bins"
    fix = shrink
    if isinstance(spec.cost, Grid) and len(spec.cost.shape) > 1:
        fix += ", or the metric sqeuclidean or cityblock, whose balanced values with a reg need no such memory"
    what = f"a pair of rows with {n:,} and {m:,} {places}"
    require_memory(BYTES_PER_PLAN_ENTRY * n * m, what, fix, on_worker=True)
    if isinstance(spec.formulation, KLBounded) and n * m > MAX_PLAN_ENTRIES:
        warn(
            f"with alpha, a pair will be flagged if the product of its rows' {places} exceeds {MAX_PLAN_ENTRIES:,}, "
            f"and these rows have up to {n:,} and {m:,}; {shrink}, or give lam instead"
        )


def require_tile_count(tiling: Tiling) -> None:
    if tiling.tile_count > MAX_TILES:
        raise InputError(
            f"a {tiling.shape[0]:,} x {tiling.shape[1]:,} matrix has {tiling.tile_count:,} tiles of {tiling.size}, "
            f"and the limit is {MAX_TILES:,}; use a larger tile"
        )


def tile_for(spec: DistanceSpec, x_sizes: np.ndarray, y_sizes: np.ndarray) -> int:
    """The default tile of a matrix whose two collections have these `row_sizes`."""
    work_per_pair = _work_per_pair(spec, x_sizes.mean(), y_sizes.mean())
    if spec.is_between_clouds:
        return default_cloud_tile(x_sizes, y_sizes, work_per_pair)
    return default_tile((len(x_sizes), len(y_sizes)), work_per_pair, not spec.is_solved_by_axes)


def _list_tile_for(spec: DistanceSpec, x: Collection, y: Collection | None, count: int) -> int:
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


def _search_tiling(squares: Tiling, tile: int | None, spec: DistanceSpec, support: float) -> Tiling:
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


def _refuse_unknown_order(x: Histograms, y: Histograms) -> None:
    for named, other in ((x, y), (y, x)):
        if named.placement and not other.placement and is_positional(other.bin_names or ()):
            raise InputError(
                f"{named.name} and the cost name their bins in different orders, and {other.name} has no names, so it "
                f"could follow either; name the bins of {other.name} too"
            )
