"""Two collections, the measure between their rows, and the tiles of their matrix."""

from dataclasses import dataclass
from typing import Any

from dsink.costs import Cost, Grid
from dsink.devices import require_memory
from dsink.errors import InputError
from dsink.labels import is_positional
from dsink.problem.labeled_cost import LabeledCost
from dsink.problem.settings import Settings, positive_count
from dsink.problem.spec import DistanceSpec
from dsink.samples.histograms import Histograms
from dsink.tiling import MAX_TILE, MAX_TILES, Tiling, default_tile

BYTES_PER_PLAN_ENTRY = 48  # the most that any solver holds for each entry of one pair's plan
ENTRIES_PER_AXIS_BIN = 100  # a bin of a separable grid takes as long as this many entries of a plan
MOST_BAND_ROWS = 512  # their bounds against a group of candidates are held at once


@dataclass(frozen=True)
class Problem:
    """One collection against itself, if `y` is None, or against another."""

    x: Histograms
    y: Histograms | None
    spec: DistanceSpec
    tiling: Tiling
    ground: LabeledCost
    k: int | None = None  # set if only each row's nearest are wanted

    @classmethod
    def of(
        cls, x: Histograms, y: Histograms | None, cost: Any, settings: Settings, tile: int | None, k: int | None = None
    ) -> "Problem":
        """Read and check everything, so that a problem that exists can be solved."""
        tile = positive_count(tile, "tile", MAX_TILE)
        ground = LabeledCost.of(x, y, cost)
        x, y = ground.place(x), None if y is None else ground.place(y)
        if y is not None:
            _refuse_unknown_order(x, y)
        other = x if y is None else y
        spec, shape = ground.spec(settings), (len(x), len(other))
        require_pair_memory(spec, x, other)
        spec.require_totals(x, y)
        has_slabs = not _is_solved_by_axes(spec.cost, spec.settings)
        size = tile or default_tile(shape, _work_per_pair(spec, x, other), has_slabs)
        tiling = Tiling(shape, size, mirrored=y is None and ground.cost.symmetric)
        if k is not None:
            tiling = _bands(tiling, k, tile, spec, itself=y is None)
        require_tile_count(tiling)
        return cls(x, y, spec, tiling, ground, k)


def _is_solved_by_axes(cost: Cost, settings: Settings) -> bool:
    return cost.is_separable and settings.has_reg and settings.unbalanced is None


def _work_per_pair(spec: DistanceSpec, x: Histograms, y: Histograms) -> float:
    if spec.settings.value == "emd" and spec.line:
        return ENTRIES_PER_AXIS_BIN * (x.survey.entries / len(x) + y.survey.entries / len(y))
    entries = x.survey.entries / len(x) * y.survey.entries / len(y)
    if _is_solved_by_axes(spec.cost, spec.settings):
        entries = min(entries, ENTRIES_PER_AXIS_BIN * spec.cost.bins)
    return entries * spec.effort


def _bands(squares: Tiling, k: int, tile: int | None, spec: DistanceSpec, itself: bool) -> Tiling:
    """The tiles of a neighbour search: each is some rows, with about as many pairs to solve as a square one."""
    candidates = squares.shape[1] - itself
    if k > candidates:
        raise InputError(f"k is {k:,}, but each row has only {candidates:,} others to choose from; use a smaller k")
    rows = MOST_BAND_ROWS if spec.settings.has_dual_bound else max(squares.size**2 // squares.shape[1], 16)
    return Tiling(squares.shape, tile or min(squares.size, rows), mirrored=False, whole_rows=True)


def require_pair_memory(spec: DistanceSpec, x: Histograms, y: Histograms) -> None:
    cost, n, m = spec.cost, x.survey.largest_support, y.survey.largest_support
    if not (spec.has_closed_form or _is_solved_by_axes(cost, spec.settings)):
        fix = "use coarser bins"
        if isinstance(cost, Grid) and len(cost.shape) > 1:
            fix += ", or the metric sqeuclidean or cityblock, whose balanced values with a reg need no such memory"
        require_memory(BYTES_PER_PLAN_ENTRY * n * m, f"a pair of rows with {n:,} and {m:,} filled bins", fix)


def require_tile_count(tiling: Tiling) -> None:
    if tiling.tile_count > MAX_TILES:
        raise InputError(
            f"a {tiling.shape[0]:,} x {tiling.shape[1]:,} matrix has {tiling.tile_count:,} tiles of {tiling.size}, "
            f"and the limit is {MAX_TILES:,}; use a larger tile"
        )


def _refuse_unknown_order(x: Histograms, y: Histograms) -> None:
    for named, other in ((x, y), (y, x)):
        if named.placement and not other.placement and is_positional(other.bin_names or ()):
            raise InputError(
                f"{named.name} and the cost name their bins in different orders, and {other.name} has no names, so it "
                f"could follow either; name the bins of {other.name} too"
            )
