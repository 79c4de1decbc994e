"""The builds of pair.cu. Each is compiled and self-tested only when a job first needs it."""

from typing import Any, Literal, NamedTuple

import numpy as np

from dsink.costs import Cost
from dsink.devices import Gpu
from dsink.problem.settings import Dtype
from dsink.solvers import point_forms, stopping
from dsink.solvers.acceleration import anderson, preconditioner, scale_search, scaling
from dsink.solvers.cuda.launch import MAX_THREADS, PAIR, WARP, constants_of, kernel_on, round_up
from dsink.solvers.newton.unbalanced_value import MAX_UNDERFLOW_GAP

MIN_BLOCKS = 2  # On a multiprocessor, so that one computes while the other waits at a barrier or for memory.
SOURCE_ARRAYS = 11 + 2 * anderson.HISTORY + preconditioner.MODES  # Of `State` in state.cuh.
LOG_OF_ZERO = -1e30  # It is finite, so that a difference of two is not NaN.
CANCELLED_RUNS = 2**30  # A launch stops once this many runs seem to have been taken.
MATRIX_BITS = 54  # A grid's matrices are multiplied by 2 to this power. grid_kernel.cuh says why.
MAX_TENSOR_AXIS = 256  # The sums along a longer axis would be rounded by more than the stopping rule allows.
STRIP_POINTS = 16  # A strip of strip_kernel.cuh has this many target points.
STORE_ARRAYS = STRIP_POINTS + 2  # The store of a strip has this many numbers for a source point.

# Those that the CPU's solvers share. This call fails if two of the modules have a name in common.
METHOD_CONSTANTS = dict(
    **constants_of(stopping),
    **constants_of(anderson),
    **constants_of(preconditioner),
    **constants_of(scaling),
    **constants_of(point_forms),
    **scale_search.CONSTANTS,
)

LayoutName = Literal["matrix", "grid", "tensor_grid", "log_grid", "points", "point_strips"]
Loop = Literal["balanced", "unbalanced", "fixed", "scaling", "bounded"]

STRUCTS: dict[LayoutName, str] = {
    "matrix": "MatrixKernel",
    "grid": "GridKernel",
    "tensor_grid": "TensorGridKernel",
    "log_grid": "LogGridKernel",
    "points": "PointKernel",
    "point_strips": "StripKernel",
}

# The name of the solver for each layout, without and with epsilon scaling.
NAMES: dict[tuple[LayoutName, bool], str] = {
    ("matrix", False): "block_per_pair",
    ("matrix", True): "epsilon_scaling",
    ("grid", False): "grid",
    ("tensor_grid", False): "tensor_grid",
    ("log_grid", True): "log_grid",
    ("points", False): "points",
    ("points", True): "points_scaling",
    ("point_strips", False): "point_strips",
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
        return self.layout in ("points", "point_strips")

    @property
    def can_scale(self) -> bool:
        """Whether it can do epsilon scaling. On points, it does so if it is given no start."""
        return self.loop == "scaling" or (self.is_on_points and self.loop != "fixed")

    @property
    def has_second_order(self) -> bool:
        return self == ("matrix", "balanced", "float32")

    @property
    def has_short_modes(self) -> bool:
        """Whether the preconditioner reads a copy of its modes in 16 bits."""
        return self.layout in ("grid", "tensor_grid") and self.dtype == "float32"

    def suits(self, cost: Cost, device: Gpu) -> bool:
        """Whether the layout can hold this cost, on this device."""
        if self.is_on_points:
            return point_forms.has_form(cost)
        lengths = cost.axis_lengths
        if self.layout == "tensor_grid":
            return device.card.has_tf32 and len(lengths) == 2 and max(lengths) <= MAX_TENSOR_AXIS
        return self.layout == "matrix" or bool(lengths)

    @property
    def fills_shared_memory(self) -> bool:
        """Whether a block can use any shared memory that it is given, as it can if it stores K."""
        return not self.is_on_points

    @property
    def max_threads(self) -> int:
        """On a multiprocessor. More would leave a thread too few registers."""
        if self.layout == "tensor_grid":
            return 512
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
            "SCALING": int(self.loop in ("scaling", "bounded")),
            "BOUNDED": int(self.loop == "bounded"),
            "SECOND_ORDER": int(self.has_second_order),
            "IN_PARTS": 0,
            "POINTS": int(self.is_on_points),
            "HAS_SHORT_MODES": int(self.has_short_modes),
            "MATRIX_BITS": MATRIX_BITS,
            "STRIP_POINTS": STRIP_POINTS,
            "STORE_ARRAYS": STORE_ARRAYS,
            "PAIR_THREADS": self.max_threads,
            "FIXED_SHARED_BYTES": self.fixed_shared_bytes,
            "SOURCE_ARRAYS": SOURCE_ARRAYS,
            "CANCELLED_RUNS": CANCELLED_RUNS,
            "LOG_OF_ZERO": LOG_OF_ZERO,
            "MAX_UNDERFLOW_GAP": MAX_UNDERFLOW_GAP,
            **METHOD_CONSTANTS,
        }

    def compiled_on(self, device: Gpu) -> Any:
        return kernel_on(device, PAIR, "solve_pairs", self.dtype, **self.constants())


_LOOPS: dict[LayoutName, tuple[Loop, ...]] = {
    "matrix": ("balanced", "unbalanced", "fixed", "scaling", "bounded"),
    "grid": ("balanced", "unbalanced", "fixed"),
    "points": ("balanced", "unbalanced", "fixed"),
}
_DTYPES: tuple[Dtype, ...] = ("float32", "float64")

VARIANTS = (
    *(Variant(layout, loop, dtype) for layout, loops in _LOOPS.items() for loop in loops for dtype in _DTYPES),
    Variant("log_grid", "scaling", "float64"),
    *(Variant(layout, loop, "float32") for layout in ("tensor_grid", "point_strips") for loop in _LOOPS["grid"][:2]),
)
