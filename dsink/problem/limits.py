"""Refusing a job that is too large, before any work starts."""

import numpy as np

from dsink.costs import Cost, Grid, Matrix
from dsink.devices import require_memory
from dsink.errors import InputError
from dsink.problem.flags import MAX_PLAN_ENTRIES
from dsink.problem.formulation import KLBounded
from dsink.problem.sizing import largest_support
from dsink.problem.spec import DistanceSpec
from dsink.samples.base import Collection
from dsink.tiling import MAX_TILE, MAX_TILES, Tiling

BYTES_PER_PLAN_ENTRY = 48  # A solver that holds a pair's whole plan needs about this much for each entry.
GRIDS_PER_PAIR = 64  # A solver that works axis by axis holds about this many arrays as large as the grid.


def require_solvable(spec: DistanceSpec, x: Collection, y: Collection | None = None) -> None:
    """Refuse rows whose pairs cannot fit in memory, or whose values could not be stored."""
    _require_pair_memory(spec, x, x if y is None else y)
    _require_totals(spec, x, y)


def require_cost_memory(cost: Cost) -> None:
    """Refuse a job whose workers have no room to read the cost from the store."""
    size = sum(array.nbytes for array in cost.arrays().values())
    fix = "use Grid or Points" if isinstance(cost, Matrix) else "keep fewer bins"
    require_memory(size, f"a worker's copy of the cost on {cost.bins:,} bins", fix, on_worker=True)


def _require_pair_memory(spec: DistanceSpec, x: Collection, y: Collection) -> None:
    """Refuse a job whose largest pair cannot fit in memory."""
    cost = spec.cost
    n = largest_support(x)
    m = largest_support(y)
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
        raise InputError(
            f"with alpha, the product of two rows' {places} may be at most {MAX_PLAN_ENTRIES:,}, "
            f"and these rows have up to {n:,} and {m:,}; {shrink}, or give lam instead"
        )


def _require_totals(spec: DistanceSpec, *collections: Collection | None) -> None:
    """Refuse a row whose mass would give values that the store cannot hold."""
    if not spec.formulation.keeps_totals:
        return
    limits = np.finfo(spec.settings.dtype)
    highest_price = max(spec.cost.ceiling(), spec.reg, spec.settings.unbalanced or 0, spec.settings.extra_mass or 0, 1)
    # A plan's mass lies between a row's total and the square of that.
    least = float(limits.tiny) * 1e6 / min(spec.median, 1)
    most = (float(limits.max) / 1e3 / highest_price) ** 0.5
    for rows in collections:
        if rows is None:
            continue
        totals = np.concatenate([block.totals for block in rows.blocks()])
        bad = np.flatnonzero(((totals > 0) & (totals < least)) | (totals > most))
        if len(bad):
            raise InputError(
                f"{rows.describe_row(int(bad[0]))} sums to {totals[bad[0]]:g}, which gives values that "
                f"{spec.settings.dtype} cannot hold; divide every row by one number, such as the mean total"
            )


def require_tile_count(tiling: Tiling) -> None:
    if tiling.tile_count > MAX_TILES:
        fix = "use a larger tile" if tiling.size < MAX_TILE else "split the job, or search for neighbours"
        raise InputError(
            f"a {tiling.shape[0]:,} x {tiling.shape[1]:,} matrix has {tiling.tile_count:,} tiles of {tiling.size}, "
            f"and the limit is {MAX_TILES:,}; {fix}"
        )
