"""Which solvers a batch goes to, and in what order."""

from collections.abc import Iterator
from functools import partial

from dsink.devices import CPU, Device, Gpu
from dsink.problem.formulation import Independent, KLBounded
from dsink.problem.settings import Dtype
from dsink.problem.spec import DistanceSpec
from dsink.solvers.base import PairBatch, Solver
from dsink.solvers.cpu.bounded import BoundedSolver
from dsink.solvers.cpu.mean_costs import MeanCostSolver
from dsink.solvers.cuda.block_per_pair import BlockPerPairSolver
from dsink.solvers.cuda.launch import ARRAYS
from dsink.solvers.exact.independence import IndependenceSolver
from dsink.solvers.rectangle import RectangleBatch, RectangleSolver
from dsink.solvers.selection.attempts import Attempt, Method, last_resort
from dsink.solvers.selection.cpu import cpu_attempts, fastest_on_cpu
from dsink.solvers.selection.gpu import cpu_attempts_after_gpu, fastest_on_gpu, gpu_attempts, histogram_solver
from dsink.solvers.stopping import Precision, StoppingRule

__all__ = ["Attempt", "Method", "has_rectangle_solvers", "last_resort", "rectangle_solver", "select_solvers"]


def select_solvers(
    spec: DistanceSpec, device: Device, batch: PairBatch, stop: StoppingRule, method: Method | None = None
) -> list[Attempt]:
    """The attempts to make, in order: the fastest solver in float32, then in float64, then ever more robust ones.

    A GPU's attempts are followed by the CPU's, so that no pair is flagged there which a CPU would solve.
    """
    dtypes = _dtypes(spec, stop)
    if not batch.formulation.has_fixed_reg:
        fast: list[Attempt] = []
        if isinstance(batch.formulation, Independent) and device.is_host and method != "last_resort":
            fast = [(MeanCostSolver(),)]
        if isinstance(batch.formulation, KLBounded) and method != "last_resort":
            make = partial(BlockPerPairSolver, device=device) if isinstance(device, Gpu) else BoundedSolver
            fast = [(make(dtype),) for dtype in dtypes]
        return [*fast, _last_on(device, spec)]
    if isinstance(device, Gpu):
        method = method or fastest_on_gpu(batch, batch.size, device, stop, dtypes[0])
        return [*gpu_attempts(spec, device, batch, stop, method, dtypes), *cpu_attempts_after_gpu(spec, batch)]
    return cpu_attempts(spec, method or fastest_on_cpu(batch), dtypes)


def has_rectangle_solvers(spec: DistanceSpec, device: Device) -> bool:
    """Whether any solver may take a rectangle whole. A CPU takes lists, unless the value is one matrix product."""
    if isinstance(spec.formulation, Independent):
        return not spec.cost.has_infinite and not (device.is_host and spec.is_between_clouds)
    return not device.is_host and spec.formulation.has_fixed_reg


def rectangle_solver(
    spec: DistanceSpec, device: Device, batch: RectangleBatch, stop: StoppingRule, method: Method | None = None
) -> RectangleSolver | None:
    """The first solver of a rectangle, if it can take the rectangle whole. The job `has_rectangle_solvers`."""
    if isinstance(spec.formulation, Independent):
        return IndependenceSolver(device)
    assert isinstance(device, Gpu)
    dtype = _dtypes(spec, stop)[0]
    method = method or fastest_on_gpu(batch.corner, batch.rectangle.size, device, stop, dtype)
    solver = histogram_solver(method, dtype, device)
    return solver if solver and solver.accepts_rectangle(batch, stop) else None


def _last_on(device: Device, spec: DistanceSpec) -> Iterator[Solver]:
    """It is a generator, so that a card's array operations are tested only once a pair needs them."""
    yield last_resort(spec, device if ARRAYS in device.kernels else CPU)


def _dtypes(spec: DistanceSpec, stop: StoppingRule) -> list[Dtype]:
    """The precisions to try, in order."""
    is_single_enough = stop.max_marginal_error > 2 * Precision.of("float32").rounding
    return ["float32", "float64"] if spec.settings.dtype == "float32" and is_single_enough else ["float64"]
