"""The choice of solvers on a CPU.

It depends only on the batch, never on a timing, so a result's bits do not depend on how busy a machine is.
`solvers/cpu/__init__.py` defines a slab, and `slab_x4` solves four pairs on one at a time, each in a *slot*.
"""

from itertools import chain

import numpy as np

from dsink.costs import SamplePoints
from dsink.devices import CPU
from dsink.problem.settings import Dtype
from dsink.problem.spec import DistanceSpec
from dsink.solvers.base import PairBatch
from dsink.solvers.cpu.batched import OWN_BATCH_PAIRS, BatchedSolver
from dsink.solvers.cpu.epsilon_scaling import EpsilonScalingSolver, LogGridSolver
from dsink.solvers.cpu.grid import GridSolver
from dsink.solvers.cpu.heavy_tails import HeavyTailSolver
from dsink.solvers.cpu.loops.grid_kernel import row_stride
from dsink.solvers.cpu.loops.simd import LANES
from dsink.solvers.cpu.points import PointSolver
from dsink.solvers.cpu.slab import SlabSolver
from dsink.solvers.point_forms import has_form
from dsink.solvers.rows import filled_bins
from dsink.solvers.selection.attempts import Attempt, Method, last_resort

SLOTS = 4  # Of "slab_x4".

# The time of one iteration on a CPU, in nanoseconds, as fitted on one AVX2 core. Only the ratios matter.
SLAB_NS_PER_ENTRY = 0.085
SLAB_NS_PER_UNCACHED_ENTRY = 0.12
X4_NS_PER_ENTRY = 0.4 / LANES  # Four slots are bound by arithmetic and not by the cache, so wider vectors halve this.
X4_NS_PER_UNCACHED_ENTRY = 0.1
X4_NS_PER_BIN = 0.5
BATCHED_NS_PER_ENTRY = 0.055
BATCHED_NS_PER_BIN = 3.0
BATCHED_NS_PER_CALL = 50_000  # Its iterations are driven from Python. The pairs of a batch share this.
GRID_NS_PER_AXIS_ENTRY = 0.055
GRID_NS_PER_BIN = 4.0
SLAB_FILL_NS_PER_ENTRY = 1.2  # This is paid once for a source, and is divided among its pairs' iterations.
TYPICAL_ITERATIONS = 8
CACHED_PLAN_ENTRIES = 100_000  # The kernel of a pair up to this size stays in the second-level cache.
CACHED_SLAB_ENTRIES = 1_200_000  # On a larger slab, four slots are bound by memory.

MIN_TURNED_PAIRS = 1000  # A smaller batch would not repay the second estimate.
MAX_TURNED_SHARE = 0.95  # Of the time that the pairs should take as they were given.

# With a higher cost than this, in units of reg, pairs are slow or fail. A slab is then the better choice on a CPU,
# since it has the preconditioner, and stops trying where pair after pair fails. Self terms stay easy in a batch, which
# starts them from their symmetric potentials.
MAX_BATCHED_COST = 200


def cpu_attempts(spec: DistanceSpec, method: Method, dtypes: list[Dtype]) -> list[Attempt]:
    attempts = []
    if method != "last_resort":
        attempts = [_fast_on_cpu(method, dtype) for dtype in dtypes]
        if method == "points":  # On heavy tails, the plain iteration would stall in float64 as it did in float32.
            attempts[1:] = [(HeavyTailSolver(), *chain(*attempts[1:]))]
        attempts += _scaling_attempts(method, dtypes)
    return [*attempts, (last_resort(spec, CPU),)]


def _fast_on_cpu(method: Method, dtype: Dtype) -> Attempt:
    """The solver of a method, and after it those for the pairs that it does not accept."""
    match method:
        case "slab":
            return SlabSolver(dtype), GridSolver(dtype)
        case "slab_x4":
            return SlabSolver(dtype, SLOTS), SlabSolver(dtype), GridSolver(dtype)
        case "grid":
            return (GridSolver(dtype),)
        case "points":
            return (PointSolver(dtype),)
        case _:
            return BatchedSolver(dtype), SlabSolver(dtype), GridSolver(dtype)


def _scaling_attempts(method: Method, dtypes: list[Dtype]) -> list[Attempt]:
    """Epsilon scaling: on a slab, or axis by axis where that was the faster or a slab would be too large."""
    if method == "grid":
        return [(LogGridSolver(),)]
    if method == "points":
        return [(PointSolver(dtype, scaling=True),) for dtype in dtypes]
    in_float32: list[Attempt] = [(EpsilonScalingSolver("float32"),)] if "float32" in dtypes else []
    return [*in_float32, (EpsilonScalingSolver("float64"), LogGridSolver())]


def fastest_on_cpu(batch: PairBatch) -> Method:
    """The method in which one iteration of a typical pair should take the least time."""
    if has_form(batch.geometry.cost):
        return "points"
    nanoseconds = _nanoseconds(batch)
    return min(nanoseconds, key=nanoseconds.__getitem__)


def turned_if_faster(batch: PairBatch) -> PairBatch | None:
    """The same pairs with sources and targets exchanged, if that gives the same values sooner. They are not sorted.

    Slots waste work on the empty bins of a target, but not on those of a source. So the sparser row is the better
    source, unless that leaves each source few pairs. Among one set of rows, each pair is turned or not by itself.
    """
    cost = batch.geometry.cost
    is_symmetric = cost.symmetric and batch.formulation.is_converged_balanced
    if not is_symmetric or batch.size < MIN_TURNED_PAIRS or batch.hints or isinstance(cost, SamplePoints):
        return None
    turned = batch._replace(sources=batch.targets, targets=batch.sources, source=batch.target, target=batch.source)
    if batch.sources is batch.targets:
        is_turned = np.greater(*batch.support_sizes())
        source, target = np.where(is_turned, (batch.target, batch.source), (batch.source, batch.target))
        turned = batch._replace(source=source, target=target)
    is_faster = min(_nanoseconds(turned).values()) < MAX_TURNED_SHARE * min(_nanoseconds(batch).values())
    return turned if is_faster else None


def _nanoseconds(batch: PairBatch) -> dict[Method, float]:
    """How long one iteration of a typical pair should take, in each method that suits the batch."""
    cost = batch.geometry.cost
    n, m = (float(sizes.mean()) for sizes in batch.support_sizes())
    all_n, all_m = (len(bins) for bins in batch.used_bins())
    pairs_per_source = batch.size / np.count_nonzero(np.bincount(batch.source))
    fill_ns = SLAB_FILL_NS_PER_ENTRY * n * min(all_m, m * pairs_per_source) / (TYPICAL_ITERATIONS * pairs_per_source)

    slab_ns_per_entry = SLAB_NS_PER_ENTRY if n * m <= CACHED_PLAN_ENTRIES else SLAB_NS_PER_UNCACHED_ENTRY
    x4_ns_per_entry = X4_NS_PER_ENTRY if n * all_m <= CACHED_SLAB_ENTRIES else X4_NS_PER_UNCACHED_ENTRY
    idle_slots = 1 + (SLOTS - 1) / pairs_per_source  # Slots fall idle as a source's pairs run out.
    batched_n = n if pairs_per_source >= OWN_BATCH_PAIRS else all_n
    nanoseconds: dict[Method, float] = {
        "slab": n * m * slab_ns_per_entry + fill_ns,
        "slab_x4": n * _bins_of_four_targets(batch) * idle_slots * x4_ns_per_entry + X4_NS_PER_BIN * all_m + fill_ns,
    }
    is_easy = cost.ceiling() <= MAX_BATCHED_COST * batch.geometry.reg or (cost.symmetric and batch.are_self_terms())
    if batch.formulation.is_converged_balanced and is_easy:
        nanoseconds["batched"] = BATCHED_NS_PER_ENTRY * batched_n * all_m + BATCHED_NS_PER_BIN * (batched_n + all_m)
        nanoseconds["batched"] += BATCHED_NS_PER_CALL / batch.size
    if cost.axis_lengths:
        padded_lengths = sum(map(row_stride, cost.axis_lengths))
        nanoseconds["grid"] = cost.bins * (GRID_NS_PER_AXIS_ENTRY * padded_lengths + GRID_NS_PER_BIN)
    return nanoseconds


def _bins_of_four_targets(batch: PairBatch) -> float:
    """How many bins four of the targets, drawn at random, fill between them on average."""
    rows_with_mass = np.bincount(filled_bins(batch.targets, batch.target))
    chance_of_mass = rows_with_mass[rows_with_mass > 0] / np.count_nonzero(np.bincount(batch.target))
    return float((1 - (1 - chance_of_mass) ** SLOTS).sum())
