"""The choice of solvers on a GPU. Where two may be the faster, they are timed on the job's own rows."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from dsink.costs import SamplePoints
from dsink.devices import Gpu
from dsink.problem.settings import Dtype
from dsink.problem.spec import DistanceSpec
from dsink.solvers.base import PairBatch, Solver
from dsink.solvers.cuda.block_per_pair import BlockPerPairSolver
from dsink.solvers.cuda.dense.products import MAX_FUSED_PLACES
from dsink.solvers.cuda.dense.solver import DenseSolver
from dsink.solvers.cuda.dense.stage import ProductMethod
from dsink.solvers.cuda.launch import ARRAYS
from dsink.solvers.cuda.pair.variants import LayoutName
from dsink.solvers.cuda.points import CudaPointSolver
from dsink.solvers.kernels import SeparableKernel
from dsink.solvers.point_forms import has_form
from dsink.solvers.race import least_sample, sample_size, winner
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
MIN_TENSOR_FILLED_SHARE = 1 / 16  # Targets that fill less of the bins than this, as documents do, share too few.
MIN_SHARED_FILLED_SHARE = 1 / 3  # Sources that fill more than this may share one K,
MAX_TRIMMED_SHARE = 0.8  # and those that fill less than this may gain from their own rows of it.
MIN_PAIRS_PER_SOURCE = 32  # Those rows need this many pairs for each row of the sources,
MIN_TRIMMED_PAIRS = 2**22  # and the rows need this many pairs in all for a race to time more than the launches.

# Strips would leave most threads idle on smaller samples, and no card has the shared memory for larger ones.
MIN_STRIP_POINTS = 256
MAX_STRIP_POINTS = 4096

BLOCK_LAYOUTS: dict[Method, LayoutName] = {"block_per_pair": "matrix", "grid": "grid", "tensor_grid": "tensor_grid"}
DENSE_METHODS: dict[Method, ProductMethod] = {
    "batched": "fine",
    "dense_tf32": "coarse",
    "trimmed_tf32": "trimmed",
    "fused_tf32": "fused",
}


def gpu_attempts(
    spec: DistanceSpec, device: Gpu, batch: PairBatch, stop: StoppingRule, method: Method, dtypes: list[Dtype]
) -> list[Attempt]:
    last = _if_arrays_work(device, last_resort(spec, device))
    if method == "last_resort":
        return [last]
    if method in ("points", "point_strips"):
        first, *later = [
            CudaPointSolver(dtype, device, scaling=scaling) for scaling in (False, True) for dtype in dtypes
        ]
        in_strips = [replace(first, layout="point_strips")] if method == "point_strips" else []
        return [(*in_strips, first), *((solver,) for solver in later), last]
    log_grid = BlockPerPairSolver("float64", device, "log_grid", scaling=True)
    scaling: list[Attempt] = [(log_grid,)]
    if not _is_faster_by_axes(batch):
        scaling = [(BlockPerPairSolver(dtype, device, scaling=True), log_grid) for dtype in dtypes]
    on_tensor_cores: list[Attempt] = []
    if DENSE_METHODS.get(method, "fine") != "fine":
        on_tensor_cores = [(DenseSolver(dtypes[0], device, DENSE_METHODS[method]),)]
        method = _plain_method(batch, device)
    return [*on_tensor_cores, *(_fast_on_gpu(method, dtype, device, batch) for dtype in dtypes), *scaling, last]


def histogram_solver(method: Method, dtype: Dtype, device: Gpu) -> BlockPerPairSolver | DenseSolver | None:
    """The solver of a method for histograms. A grid in float64 has no use for tensor cores."""
    if method in DENSE_METHODS:
        return DenseSolver(dtype, device, DENSE_METHODS[method])
    if method == "tensor_grid" and dtype != "float32":
        method = "grid"
    return BlockPerPairSolver(dtype, device, BLOCK_LAYOUTS[method]) if method in BLOCK_LAYOUTS else None


def _fast_on_gpu(method: Method, dtype: Dtype, device: Gpu, batch: PairBatch) -> Iterator[Solver]:
    """The solver of a method, and after it one of the other kind, for the pairs that it does not accept."""
    yield histogram_solver(method, dtype, device) or BlockPerPairSolver(dtype, device)
    if method == "batched":
        yield BlockPerPairSolver(dtype, device, "grid" if _is_faster_by_axes(batch) else "matrix")
    else:
        yield DenseSolver(dtype, device)


def _if_arrays_work(device: Gpu, solver: Solver) -> Iterator[Solver]:
    if ARRAYS in device.kernels:
        yield solver


def cpu_attempts_after_gpu(spec: DistanceSpec, batch: PairBatch) -> list[Attempt]:
    """Few pairs get this far, so the method need only be one that can hold them."""
    method: Method = "grid" if _is_faster_by_axes(batch) else "slab"
    return cpu_attempts(spec, "points" if has_form(spec.cost) else method, ["float64"])


def fastest_on_gpu(batch: PairBatch, pair_count: int, device: Gpu, stop: StoppingRule, dtype: Dtype) -> Method:
    """The method that suits the batch's rows, if this many of their pairs are to be solved.

    The methods for a grid, those for large clouds and those on tensor cores are timed once for a job.
    """
    cost = batch.geometry.cost
    if isinstance(cost, SamplePoints) and has_form(cost):
        return _fastest_on_clouds(cost.origin or cost, batch, device, stop, dtype)
    methods: list[Method]
    if not _is_faster_by_axes(batch):
        has_room = stop.relative > 0  # The rule for self terms leaves none for the rounding of tensor cores.
        methods = [_plain_method(batch, device), *(_tensor_methods(batch, pair_count) if has_room else ())]
    elif cost.bins <= MAX_BLOCK_GRID_BINS:
        methods = ["grid", "tensor_grid", "batched"] if dtype == "float32" else ["grid", "batched"]
    else:
        methods = ["batched"]
    if len(methods) == 1:
        return methods[0]
    solvers = {method: solver for method in methods if (solver := histogram_solver(method, dtype, device))}
    count = sample_size(batch, pair_count, device)
    return _fastest_of(solvers, batch.geometry, batch, count, stop, device) or methods[0]


def _plain_method(batch: PairBatch, device: Gpu) -> Method:
    """A block for each pair suits rows so sparse that a batch's float32 products would mostly multiply zeros."""
    n, m = _mean_sizes(batch)
    targets = batch.targets
    filled_share = m / device.cached(targets, "bins in use", lambda: np.count_nonzero(np.bincount(targets.indices)))
    most = BLOCK_FILLED_SHARE if n * m <= NEAR_PLAN_ENTRIES else STREAMED_FILLED_SHARE
    return "block_per_pair" if filled_share < most or n * m <= SMALL_PLAN_ENTRIES else "batched"


def _tensor_methods(batch: PairBatch, pair_count: int) -> Iterator[Method]:
    """The methods on tensor cores that may beat the plain one."""
    n, m = _mean_sizes(batch)
    bins = batch.geometry.cost.bins
    if n * m <= SMALL_PLAN_ENTRIES or m < MIN_TENSOR_FILLED_SHARE * bins or batch.geometry.cost.is_separable:
        return
    if n >= MIN_SHARED_FILLED_SHARE * bins and n * m >= MIN_TENSOR_PLAN_ENTRIES and pair_count >= MIN_TENSOR_PAIRS:
        yield "dense_tf32"
    sources = batch.sources.shape[0]
    if pair_count >= MIN_PAIRS_PER_SOURCE * sources and sources * batch.targets.shape[0] >= MIN_TRIMMED_PAIRS:
        if n <= MAX_TRIMMED_SHARE * bins:
            yield "trimmed_tf32"
        if n <= MAX_FUSED_PLACES:
            yield "fused_tf32"


def _fastest_on_clouds(job: object, batch: PairBatch, device: Gpu, stop: StoppingRule, dtype: Dtype) -> Method:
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
    return _fastest_of(solvers, job, batch, least_sample(device), stop, device) or "points"


def _fastest_of(
    solvers: Mapping[Method, Solver], owner: object, batch: PairBatch, count: int, stop: StoppingRule, device: Gpu
) -> Method | None:
    """Which of the solvers that can take the batch is the fastest on `count` pairs.

    For as long as `owner` lives, the answer serves every batch that would have no larger race.
    """
    able = {method: solver for method, solver in solvers.items() if solver.accepts(batch.take(slice(1)), stop).all()}
    if len(able) < 2:
        return next(iter(able), None)
    names = tuple(solver.name for solver in able.values())
    winners: dict[int, Method] = device.cached(owner, names, dict)
    if count > max(winners, default=0):
        # The card's other thread waits for this race, and so does not slow it.
        winners[count] = device.cached(owner, (names, count), partial(winner, able, batch, count, stop))
    return winners[max(winners)]


def _mean_sizes(batch: PairBatch) -> tuple[float, float]:
    """The mean support of all the batch's sources, and of all its targets."""
    return batch.sources.nnz / batch.sources.shape[0], batch.targets.nnz / batch.targets.shape[0]


def _is_faster_by_axes(batch: PairBatch) -> bool:
    return SeparableKernel.is_faster(batch.geometry.cost, *_mean_sizes(batch))
