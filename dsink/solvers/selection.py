"""Which solvers a batch goes to, and in what order.

On a CPU the choice depends only on the batch, never on a timing, so a result's bits do not depend on how busy a machine
is. `cpu/__init__.py` defines a slab, and `slab_x4` solves four pairs on one at a time, each in a *slot*.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal, assert_never

import numpy as np

from dsink.costs import SamplePoints
from dsink.devices import CPU, Device
from dsink.problem.formulation import Balanced, Exact, Independent, KLBounded, Unbalanced
from dsink.problem.settings import Dtype
from dsink.problem.spec import DistanceSpec
from dsink.solvers.array.log_domain import LogDomainSolver
from dsink.solvers.base import PairBatch, PlanSolver, Solver
from dsink.solvers.cpu.batched import OWN_BATCH_PAIRS, BatchedSolver
from dsink.solvers.cpu.epsilon_scaling import EpsilonScalingSolver, LogGridSolver
from dsink.solvers.cpu.grid import GridSolver
from dsink.solvers.cpu.loops.grid_kernel import row_stride
from dsink.solvers.cpu.points import PointSolver
from dsink.solvers.cpu.slab import SlabSolver
from dsink.solvers.cuda.block_per_pair import BlockPerPairSolver
from dsink.solvers.cuda.dense.launch import TENSOR
from dsink.solvers.cuda.dense.solver import DenseSolver
from dsink.solvers.cuda.launch import ARRAYS
from dsink.solvers.cuda.points import CudaPointSolver
from dsink.solvers.exact.independence import IndependenceSolver
from dsink.solvers.exact.line import LineSolver
from dsink.solvers.exact.simplex import SimplexSolver
from dsink.solvers.kernels import SeparableKernel
from dsink.solvers.newton.balanced import BalancedNewton
from dsink.solvers.newton.kl_bounded import KLBoundedNewton
from dsink.solvers.newton.solver import NewtonSolver
from dsink.solvers.newton.unbalanced import UnbalancedNewton
from dsink.solvers.race import wins_race
from dsink.solvers.rectangle import RectangleBatch, RectangleSolver
from dsink.solvers.stopping import Precision, StoppingRule

# One try at each pair. The pair goes to the first of these solvers that accepts it, and to no other.
# On a GPU it is a generator, so that a solver is compiled and self-tested only once a pair needs it.
Attempt = Iterable[Solver]

# The ways to begin a balanced batch. "last_resort" skips every faster solver.
Method = Literal["slab", "slab_x4", "grid", "points", "batched", "block_per_pair", "last_resort"]

SLOTS = 4  # Of "slab_x4".

# The time of one iteration on a CPU, in nanoseconds, as fitted on one AVX2 core. Only the ratios matter.
SLAB_NS_PER_ENTRY = 0.085
SLAB_NS_PER_UNCACHED_ENTRY = 0.12
X4_NS_PER_ENTRY = 0.05  # This allows for the iterations that its warm starts save.
X4_NS_PER_BIN = 0.5
BATCHED_NS_PER_ENTRY = 0.055
BATCHED_NS_PER_BIN = 3.0
GRID_NS_PER_AXIS_ENTRY = 0.055
GRID_NS_PER_BIN = 4.0
SLAB_FILL_NS_PER_ENTRY = 1.2  # This is paid once for a source, and is divided among its pairs' iterations.
TYPICAL_ITERATIONS = 8
CACHED_PLAN_ENTRIES = 100_000  # The kernel of a pair up to this size stays in the second-level cache.
CACHED_SLAB_ENTRIES = 1_200_000  # On a larger slab, four slots run at half the speed.

# With a higher cost than this, in units of reg, pairs are slow or fail. A slab is then the better choice on a CPU,
# since it has the preconditioner, and stops trying where pair after pair fails.
MAX_BATCHED_COST = 200

# A block for each pair reads a K of its own, where a batch shares one. It is still faster if the rows fill less than
# this share of their bins. The share is smaller for a K that is too large to stay near the multiprocessor.
BLOCK_FILLED_SHARE = 2 / 3
STREAMED_FILLED_SHARE = 1 / 6
NEAR_PLAN_ENTRIES = 2**17
SMALL_PLAN_ENTRIES = 64 * 64  # Up to this size, a block for each pair is the faster even on dense rows.
MAX_BLOCK_GRID_BINS = 2**16  # A larger grid is too much work for one multiprocessor.

# Tensor cores save too little on smaller rows, or on fewer pairs, to be worth timing.
MIN_TENSOR_PLAN_ENTRIES = 2**16
MIN_TENSOR_PAIRS = 512


def select_solvers(
    spec: DistanceSpec, device: Device, batch: PairBatch, stop: StoppingRule, method: Method | None = None
) -> list[Attempt]:
    """The attempts to make, in order: the fastest solver in float32, then in float64, then ever more robust ones.

    A GPU's attempts are followed by the CPU's, so that no pair is flagged there which a CPU would solve.
    """
    if not isinstance(batch.formulation, Balanced | Unbalanced):
        return [(last_resort(spec, device if ARRAYS in device.kernels else CPU),)]
    dtypes = _dtypes(spec, stop)
    if not device.is_host:
        method = method or fastest_on_gpu(batch, device, stop, dtypes[0])
        return [*_gpu_attempts(spec, device, batch, stop, method, dtypes), *_cpu_attempts_after_gpu(spec, batch)]
    return _cpu_attempts(spec, method or fastest_on_cpu(batch), dtypes)


def rectangle_solver(
    spec: DistanceSpec, device: Device, batch: RectangleBatch, stop: StoppingRule, method: Method | None = None
) -> RectangleSolver | None:
    """The first solver of a rectangle, if it can take the rectangle whole."""
    if isinstance(spec.formulation, Independent) and not spec.cost.has_infinite:
        return IndependenceSolver(device)
    if device.is_host or not isinstance(spec.formulation, Balanced | Unbalanced):
        return None
    dtype = _dtypes(spec, stop)[0]
    method = method or fastest_on_gpu(batch.corner, device, stop, dtype)
    solver = BlockPerPairSolver(dtype, device, "grid" if method == "grid" else "matrix")
    return solver if method in ("block_per_pair", "grid") and solver.accepts_rectangle(batch, stop) else None


def last_resort(spec: DistanceSpec, device: Device) -> PlanSolver:
    """The most robust solver of a formulation. A pair that it does not finish is flagged."""
    match spec.formulation:
        case Balanced(iterations=None):
            return NewtonSolver(BalancedNewton, device)
        case Balanced():
            return LogDomainSolver(device)
        case Unbalanced():
            return NewtonSolver(UnbalancedNewton, device)
        case KLBounded():
            return NewtonSolver(KLBoundedNewton, device)
        case Independent():
            return IndependenceSolver(device)
        case Exact():
            spec.require_packages()
            return LineSolver(spec.line) if spec.line else SimplexSolver()
        case _:
            assert_never(spec.formulation)


def _dtypes(spec: DistanceSpec, stop: StoppingRule) -> list[Dtype]:
    """The precisions to try, in order."""
    is_single_enough = stop.max_marginal_error > 2 * Precision.of("float32").rounding
    return ["float32", "float64"] if spec.settings.dtype == "float32" and is_single_enough else ["float64"]


def _cpu_attempts(spec: DistanceSpec, method: Method, dtypes: list[Dtype]) -> list[Attempt]:
    attempts = []
    if method != "last_resort":
        attempts = [*(_fast_on_cpu(method, dtype) for dtype in dtypes), *_scaling_attempts(method, dtypes)]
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


def _gpu_attempts(
    spec: DistanceSpec, device: Device, batch: PairBatch, stop: StoppingRule, method: Method, dtypes: list[Dtype]
) -> list[Attempt]:
    last = _if_arrays_work(device, last_resort(spec, device))
    if method == "last_resort":
        return [last]
    if method == "points":
        solvers = [CudaPointSolver(dtype, device, scaling) for scaling in (False, True) for dtype in dtypes]
        return [*((solver,) for solver in solvers), last]
    log_grid = BlockPerPairSolver("float64", device, "log_grid", by_scaling=True)
    scaling: list[Attempt] = [(log_grid,)]
    if not _is_faster_by_axes(batch):
        scaling = [(BlockPerPairSolver(dtype, device, by_scaling=True), log_grid) for dtype in dtypes]
    return [*(_fast_on_gpu(method, dtype, device, batch, stop) for dtype in dtypes), *scaling, last]


def _fast_on_gpu(
    method: Method, dtype: Dtype, device: Device, batch: PairBatch, stop: StoppingRule
) -> Iterator[Solver]:
    """As `_fast_on_cpu`."""
    if method != "batched":
        yield BlockPerPairSolver(dtype, device, "grid" if method == "grid" else "matrix")
    dense = _dense_solver(dtype, device, batch, stop)
    yield dense
    if method == "batched" and not dense.is_trusted(batch):
        yield BlockPerPairSolver(dtype, device, "grid" if _is_faster_by_axes(batch) else "matrix")


def _dense_solver(dtype: Dtype, device: Device, batch: PairBatch, stop: StoppingRule) -> DenseSolver:
    """It uses tensor cores only if they pass their self-test, and then make this job's pairs faster on this card."""
    plain = DenseSolver(dtype, device)
    n, m = _mean_sizes(batch)
    is_large = n * m >= MIN_TENSOR_PLAN_ENTRIES and batch.size >= MIN_TENSOR_PAIRS and not _is_faster_by_axes(batch)
    is_suited = is_large and dtype == "float32" and not stop.fixed_iterations
    if not (is_suited and plain.accepts(batch.take(slice(1)), stop).all() and TENSOR in device.kernels):
        return plain
    on_tensor_cores = DenseSolver(dtype, device, tensor_cores=True)
    race = partial(wins_race, on_tensor_cores, plain, batch, stop, device)
    return on_tensor_cores if device.cached(batch.geometry, ("faster on tensor cores", stop), race) else plain


def _if_arrays_work(device: Device, solver: Solver) -> Iterator[Solver]:
    if ARRAYS in device.kernels:
        yield solver


def _cpu_attempts_after_gpu(spec: DistanceSpec, batch: PairBatch) -> list[Attempt]:
    """Few pairs get this far, so the method need only be one that can hold them."""
    method: Method = "grid" if _is_faster_by_axes(batch) else "slab"
    return _cpu_attempts(spec, "points" if isinstance(spec.cost, SamplePoints) else method, ["float64"])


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
    cost = batch.geometry.cost
    if isinstance(cost, SamplePoints):
        return "points"
    n, m = (float(sizes.mean()) for sizes in batch.support_sizes())
    all_n, all_m = (len(bins) for bins in batch.used_bins())
    pairs_per_source = batch.size / np.count_nonzero(np.bincount(batch.source))
    fill_ns = SLAB_FILL_NS_PER_ENTRY * n * min(all_m, m * pairs_per_source) / (TYPICAL_ITERATIONS * pairs_per_source)

    slab_ns_per_entry = SLAB_NS_PER_ENTRY if n * m <= CACHED_PLAN_ENTRIES else SLAB_NS_PER_UNCACHED_ENTRY
    x4_ns_per_entry = X4_NS_PER_ENTRY if n * all_m <= CACHED_SLAB_ENTRIES else 2 * X4_NS_PER_ENTRY
    idle_slots = 1 + (SLOTS - 1) / pairs_per_source  # Slots fall idle as a source's pairs run out.
    batched_n = n if pairs_per_source >= OWN_BATCH_PAIRS else all_n
    nanoseconds: dict[Method, float] = {
        "slab": n * m * slab_ns_per_entry + fill_ns,
        "slab_x4": n * _bins_of_four_targets(batch) * idle_slots * x4_ns_per_entry + X4_NS_PER_BIN * all_m + fill_ns,
    }
    if isinstance(batch.formulation, Balanced) and cost.ceiling() <= MAX_BATCHED_COST * batch.geometry.reg:
        nanoseconds["batched"] = BATCHED_NS_PER_ENTRY * batched_n * all_m + BATCHED_NS_PER_BIN * (batched_n + all_m)
    if cost.axis_lengths:
        padded_lengths = sum(map(row_stride, cost.axis_lengths))
        nanoseconds["grid"] = cost.bins * (GRID_NS_PER_AXIS_ENTRY * padded_lengths + GRID_NS_PER_BIN)
    return min(nanoseconds, key=nanoseconds.__getitem__)


def fastest_on_gpu(batch: PairBatch, device: Device, stop: StoppingRule, dtype: Dtype) -> Method:
    """The method that suits the batch's rows, whichever of their pairs it has.

    A block for each pair suits rows so sparse that a batch's products would mostly multiply zeros. On a grid, it is
    timed against the batch once for a job.
    """
    if isinstance(batch.geometry.cost, SamplePoints):
        return "points"
    if _is_faster_by_axes(batch):
        on_grid = BlockPerPairSolver(dtype, device, "grid")
        if batch.geometry.cost.bins > MAX_BLOCK_GRID_BINS or not on_grid.accepts(batch.take(slice(1)), stop).all():
            return "batched"
        in_batch = DenseSolver(dtype, device)
        if not in_batch.accepts(batch.take(slice(1)), stop).all():
            return "grid"
        race = partial(wins_race, on_grid, in_batch, batch, stop, device)
        return "grid" if device.cached(batch.geometry, ("faster on the grid", dtype), race) else "batched"
    n, m = _mean_sizes(batch)
    targets = batch.targets
    filled_share = m / device.cached(targets, "bins in use", lambda: np.count_nonzero(np.bincount(targets.indices)))
    most = BLOCK_FILLED_SHARE if n * m <= NEAR_PLAN_ENTRIES else STREAMED_FILLED_SHARE
    return "block_per_pair" if filled_share < most or n * m <= SMALL_PLAN_ENTRIES else "batched"


def _mean_sizes(batch: PairBatch) -> tuple[float, float]:
    """The mean support of all the batch's sources, and of all its targets."""
    return batch.sources.nnz / batch.sources.shape[0], batch.targets.nnz / batch.targets.shape[0]


def _is_faster_by_axes(batch: PairBatch) -> bool:
    return SeparableKernel.is_faster(batch.geometry.cost, *_mean_sizes(batch))


def _bins_of_four_targets(batch: PairBatch) -> float:
    """How many bins four of the targets, drawn at random, fill between them on average."""
    targets = batch.targets[np.flatnonzero(np.bincount(batch.target))]
    chance_of_mass = np.bincount(targets.indices) / targets.shape[0]
    return float((1 - (1 - chance_of_mass) ** SLOTS).sum())
