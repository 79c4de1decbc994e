"""The choice of solvers on a GPU. Where two may be the faster, they are timed on the job's own rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from dsink.costs import SamplePoints
from dsink.devices import Device
from dsink.problem.settings import Dtype
from dsink.problem.spec import DistanceSpec
from dsink.solvers.base import PairBatch, Solver
from dsink.solvers.cuda.block_per_pair import BlockPerPairSolver
from dsink.solvers.cuda.dense.launch import TENSOR
from dsink.solvers.cuda.dense.solver import DenseSolver
from dsink.solvers.cuda.launch import ARRAYS
from dsink.solvers.cuda.pair.variants import LayoutName
from dsink.solvers.cuda.points import CudaPointSolver
from dsink.solvers.kernels import SeparableKernel
from dsink.solvers.race import least_sample, winner, wins_race
from dsink.solvers.selection.attempts import Attempt, Method, last_resort
from dsink.solvers.selection.cpu import cpu_attempts
from dsink.solvers.stopping import StoppingRule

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

# Strips would leave most threads idle on smaller samples, and no card has the shared memory for larger ones.
MIN_STRIP_POINTS = 256
MAX_STRIP_POINTS = 4096

BLOCK_LAYOUTS: dict[Method, LayoutName] = {"block_per_pair": "matrix", "grid": "grid", "tensor_grid": "tensor_grid"}


def gpu_attempts(
    spec: DistanceSpec, device: Device, batch: PairBatch, stop: StoppingRule, method: Method, dtypes: list[Dtype]
) -> list[Attempt]:
    last = _if_arrays_work(device, last_resort(spec, device))
    if method == "last_resort":
        return [last]
    if method in ("points", "point_strips"):
        first, *later = [CudaPointSolver(dtype, device, scaling) for scaling in (False, True) for dtype in dtypes]
        in_strips = [replace(first, layout="point_strips")] if method == "point_strips" else []
        return [(*in_strips, first), *((solver,) for solver in later), last]
    log_grid = BlockPerPairSolver("float64", device, "log_grid", by_scaling=True)
    scaling: list[Attempt] = [(log_grid,)]
    if not _is_faster_by_axes(batch):
        scaling = [(BlockPerPairSolver(dtype, device, by_scaling=True), log_grid) for dtype in dtypes]
    return [*(_fast_on_gpu(method, dtype, device, batch, stop) for dtype in dtypes), *scaling, last]


def block_solver(method: Method, dtype: Dtype, device: Device) -> BlockPerPairSolver | None:
    """The solver of a method that gives each pair of histograms a block. Tensor cores take only float32."""
    if method == "tensor_grid" and dtype != "float32":
        method = "grid"
    return BlockPerPairSolver(dtype, device, BLOCK_LAYOUTS[method]) if method in BLOCK_LAYOUTS else None


def _fast_on_gpu(
    method: Method, dtype: Dtype, device: Device, batch: PairBatch, stop: StoppingRule
) -> Iterator[Solver]:
    """The solver of a method, and after it those for the pairs that it does not accept."""
    if method != "batched":
        yield block_solver(method, dtype, device) or BlockPerPairSolver(dtype, device)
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


def cpu_attempts_after_gpu(spec: DistanceSpec, batch: PairBatch) -> list[Attempt]:
    """Few pairs get this far, so the method need only be one that can hold them."""
    method: Method = "grid" if _is_faster_by_axes(batch) else "slab"
    return cpu_attempts(spec, "points" if isinstance(spec.cost, SamplePoints) else method, ["float64"])


def fastest_on_gpu(batch: PairBatch, device: Device, stop: StoppingRule, dtype: Dtype) -> Method:
    """The method that suits the batch's rows, whichever of their pairs it has.

    A block for each pair suits rows so sparse that a batch's products would mostly multiply zeros. The methods
    for a grid, and those for large clouds, are timed once for a job.
    """
    cost = batch.geometry.cost
    if isinstance(cost, SamplePoints):
        return _fastest_on_clouds(cost.origin or cost, batch, device, stop, dtype)
    if _is_faster_by_axes(batch):
        if cost.bins > MAX_BLOCK_GRID_BINS:
            return "batched"
        on_grid: dict[Method, Solver] = {
            "grid": BlockPerPairSolver(dtype, device, "grid"),
            "tensor_grid": BlockPerPairSolver(dtype, device, "tensor_grid"),
            "batched": DenseSolver(dtype, device),
        }
        return _fastest_of(on_grid, batch.geometry, batch, stop, device) or "batched"
    n, m = _mean_sizes(batch)
    targets = batch.targets
    filled_share = m / device.cached(targets, "bins in use", lambda: np.count_nonzero(np.bincount(targets.indices)))
    most = BLOCK_FILLED_SHARE if n * m <= NEAR_PLAN_ENTRIES else STREAMED_FILLED_SHARE
    return "block_per_pair" if filled_share < most or n * m <= SMALL_PLAN_ENTRIES else "batched"


def _fastest_on_clouds(job: object, batch: PairBatch, device: Device, stop: StoppingRule, dtype: Dtype) -> Method:
    """A pair of large clouds takes long, so the race waits until the job has had as many pairs as the race will.

    The count also makes the card keep its pool of memory from one batch to the next, for as long as the `job` lives.
    """
    counts: Counter[str] = device.cached(job, "counts", Counter)
    if not MIN_STRIP_POINTS <= _mean_sizes(batch)[0] <= MAX_STRIP_POINTS:
        return "points"
    counts["pairs"] += batch.size
    if counts["pairs"] < least_sample(device):
        return "points"
    solvers: dict[Method, Solver] = {
        "points": CudaPointSolver(dtype, device),
        "point_strips": CudaPointSolver(dtype, device, layout="point_strips"),
    }
    return _fastest_of(solvers, job, batch, stop, device) or "points"


def _fastest_of(
    solvers: dict[Method, Solver], owner: object, batch: PairBatch, stop: StoppingRule, device: Device
) -> Method | None:
    """Which of the solvers that can take the batch is the fastest. The answer is kept for as long as `owner` lives."""
    able = {method: solver for method, solver in solvers.items() if solver.accepts(batch.take(slice(1)), stop).all()}
    if len(able) < 2:
        return next(iter(able), None)
    return device.cached(
        owner, tuple(solver.name for solver in able.values()), partial(winner, able, batch, stop, device)
    )


def _mean_sizes(batch: PairBatch) -> tuple[float, float]:
    """The mean support of all the batch's sources, and of all its targets."""
    return batch.sources.nnz / batch.sources.shape[0], batch.targets.nnz / batch.targets.shape[0]


def _is_faster_by_axes(batch: PairBatch) -> bool:
    return SeparableKernel.is_faster(batch.geometry.cost, *_mean_sizes(batch))
