"""The builds of pair.cu. Each is compiled and self-tested only when a job first needs it."""

from typing import Any, Literal, NamedTuple

import numpy as np

from dsink.devices import Device
from dsink.problem.settings import Dtype
from dsink.solvers import point_forms
from dsink.solvers.acceleration import anderson, preconditioner, scaling
from dsink.solvers.cuda.launch import MAX_THREADS, PAIR, WARP, kernel_on, round_up
from dsink.solvers.newton.unbalanced_value import MAX_UNDERFLOW_GAP
from dsink.solvers.stopping import MIN_RATIO, RATIO_MARGIN

MIN_BLOCKS = 2  # On a multiprocessor, so that one computes while the other waits at a barrier or for memory.
SOURCE_ARRAYS = 11 + 2 * anderson.HISTORY + preconditioner.MODES  # Of `State` in state.cuh.
LOG_OF_ZERO = -1e30  # It is finite, so that a difference of two is not NaN.
CANCELLED_RUNS = 2**30  # A launch stops once this many runs seem to have been taken.

LayoutName = Literal["matrix", "grid", "log_grid", "points"]
Loop = Literal["balanced", "unbalanced", "fixed", "scaling"]

STRUCTS: dict[LayoutName, str] = {
    "matrix": "MatrixKernel",
    "grid": "GridKernel",
    "log_grid": "LogGridKernel",
    "points": "PointKernel",
}

# The name of the solver for each layout, without and with epsilon scaling.
NAMES: dict[tuple[LayoutName, bool], str] = {
    ("matrix", False): "block_per_pair",
    ("matrix", True): "epsilon_scaling",
    ("grid", False): "grid",
    ("log_grid", True): "log_grid",
}


class Variant(NamedTuple):
    layout: LayoutName
    loop: Loop
    dtype: Dtype

    @property
    def name(self) -> str:
        """Its name in `Device.kernels`."""
        return "/".join([PAIR, *self])

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def is_on_points(self) -> bool:
        return self.layout == "points"

    @property
    def fills_shared_memory(self) -> bool:
        """Whether a block can use any shared memory that it is given, as it can if it stores K."""
        return self.layout != "points"

    @property
    def max_threads(self) -> int:
        """On a multiprocessor. More would leave a thread too few registers."""
        return 384 if (self.layout, self.dtype) == ("matrix", "float32") else 256

    def block_threads(self, places: int) -> int:
        """For pairs that could keep this many threads busy. A large grid or cloud has a multiprocessor to itself."""
        is_alone = self.layout != "matrix" and places >= MIN_BLOCKS * self.max_threads
        return min(round_up(places, WARP), self.max_threads // (1 if is_alone else MIN_BLOCKS))

    @property
    def fixed_shared_bytes(self) -> int:
        """What the sums over a block, and the preconditioner's matrices, take of a block's shared memory."""
        return 2 * (MAX_THREADS // WARP + preconditioner.MODES) * preconditioner.MODES * self.itemsize

    def constants(self) -> dict[str, Any]:
        return {
            "KERNEL": STRUCTS[self.layout],
            "UNBALANCED": int(self.loop == "unbalanced"),
            "FIXED": int(self.loop == "fixed"),
            "SCALING": int(self.loop == "scaling"),
            "POINTS": int(self.is_on_points),
            "PAIR_THREADS": self.max_threads,
            "FIXED_SHARED_BYTES": self.fixed_shared_bytes,
            "SOURCE_ARRAYS": SOURCE_ARRAYS,
            "CANCELLED_RUNS": CANCELLED_RUNS,
            "LOG_OF_ZERO": LOG_OF_ZERO,
            "MODES": preconditioner.MODES,
            "DAMPING": preconditioner.DAMPING,
            "MIN_SQUARED_LENGTH": preconditioner.MIN_SQUARED_LENGTH,
            "PROBE_MOVE": preconditioner.PROBE_MOVE,
            "MODE_TRIES": preconditioner.MODE_TRIES,
            "MIN_PAIRS": preconditioner.MIN_PAIRS,
            "LONG_CORRECTION": anderson.LONG_CORRECTION,
            "SHORTENED_SHARE": anderson.SHORTENED_SHARE,
            "FIRST_COST": scaling.FIRST_COST,
            "SCALE_FACTOR": scaling.SCALE_FACTOR,
            "STEP_MAX_ITER": scaling.STEP_MAX_ITER,
            "ABSORPTIONS": scaling.ABSORPTIONS,
            "SQUARES": point_forms.SQUARES,
            "ROOT_OF_SQUARES": point_forms.ROOT_OF_SQUARES,
            "ABSOLUTES": point_forms.ABSOLUTES,
            "PRODUCTS": point_forms.PRODUCTS,
            "MIN_RATIO": MIN_RATIO,
            "RATIO_MARGIN": RATIO_MARGIN,
            "MAX_UNDERFLOW_GAP": MAX_UNDERFLOW_GAP,
        }

    def compiled_on(self, device: Device) -> Any:
        return kernel_on(device, PAIR, "solve_pairs", self.dtype, **self.constants())


_LOOPS: dict[LayoutName, tuple[Loop, ...]] = {
    "matrix": ("balanced", "unbalanced", "fixed", "scaling"),
    "grid": ("balanced", "unbalanced"),
    "points": ("balanced", "unbalanced", "fixed"),  # The first two also do epsilon scaling, if they have no start.
}
_DTYPES: tuple[Dtype, ...] = ("float32", "float64")

VARIANTS = (
    *(Variant(layout, loop, dtype) for layout, loops in _LOOPS.items() for loop in loops for dtype in _DTYPES),
    Variant("log_grid", "scaling", "float64"),
)
