"""How dense.cu is compiled and called."""

from functools import cache, partial
from typing import Any, NamedTuple, get_args

import numpy as np

from dsink.devices import Array, Gpu
from dsink.problem.settings import Dtype
from dsink.solvers.acceleration.anderson import HISTORY
from dsink.solvers.acceleration.preconditioner import MODES
from dsink.solvers.cuda.launch import DENSE, ROW_THREADS, kernel_on, row_threads
from dsink.solvers.cuda.pair.variants import Variant

# A pair's status may also be one of these, beside those of stopping.py.
PAUSED = 4  # Coarse products have taken it as far as they can.
ABSENT = 5  # This place of a run has no pair.

# The sizes of what a pair and a source keep on the card, which the CUDA source checks.
STATE_FIELDS = 6 + 2 * HISTORY
PROGRESS_NUMBERS = 72
MODE_ROWS = 3 + MODES
TARGET_SUMS = 4

# A pair is done with coarse products once its marginal error is under NOISY_ERROR, which is about what the rounding of
# u and v leaves. It is also done if that error is under COARSE_ERROR, and has not halved in COARSE_PATIENCE iterations.
NOISY_ERROR = 2**-12
COARSE_ERROR = 2**-10
COARSE_PATIENCE = 3

CONSTANTS = {
    "IN_PARTS": 1,
    "DENSE_THREADS": ROW_THREADS,
    "DENSE_BLOCKS": 2,  # Asking for only this many at once lets a card give a thread all the registers that it needs.
    "PAUSED": PAUSED,
    "ABSENT": ABSENT,
    "STATE_FIELDS": STATE_FIELDS,
    "PROGRESS_NUMBERS": PROGRESS_NUMBERS,
    "MODE_ROWS": MODE_ROWS,
    "NOISY_ERROR": NOISY_ERROR,
    "COARSE_ERROR": COARSE_ERROR,
    "COARSE_PATIENCE": COARSE_PATIENCE,
}


class Build(NamedTuple):
    """One of the builds of dense.cu. Each is compiled and self-tested only when a job first needs it."""

    dtype: Dtype
    is_unbalanced: bool

    @property
    def name(self) -> str:
        """Its name in `Device.kernels`."""
        return f"{DENSE}/{self.like_pair.loop}/{self.dtype}"

    @property
    def like_pair(self) -> Variant:
        """The build of pair.cu whose step and stopping rule it has."""
        return Variant("matrix", "unbalanced" if self.is_unbalanced else "balanced", self.dtype)

    def constants(self) -> dict[str, Any]:
        return self.like_pair.constants() | CONSTANTS


BUILDS = tuple(Build(dtype, is_unbalanced) for is_unbalanced in (False, True) for dtype in get_args(Dtype))


class Launcher:
    """Runs the CUDA kernels of one build on one card, and makes arrays of that build's precision."""

    def __init__(self, device: Gpu, build: Build) -> None:
        self.device = device
        self.dtype = np.dtype(build.dtype)
        self.unread = self.empty(1)  # A CUDA kernel needs some array even where it reads none.
        self._shared_bytes = build.like_pair.fixed_shared_bytes
        self._function = cache(partial(kernel_on, device, DENSE, dtype=build.dtype, **build.constants()))

    def __call__(self, name: str, blocks: int, bins: int, *arguments: Any) -> None:
        """Each block shares out this many bins."""
        self._function(name)((blocks,), (row_threads(bins),), self.passed(*arguments), shared_mem=self._shared_bytes)

    def passed(self, *arguments: Any) -> tuple[Any, ...]:
        """The arguments as a CUDA kernel takes them: Python's integers as an `int`, and its floats as a `real`."""
        kinds: dict[type, Any] = {bool: np.int32, int: np.int32, float: self.dtype.type}
        return tuple(kinds[type(given)](given) if type(given) in kinds else given for given in arguments)

    def optional(self, array: Array | None) -> tuple[Array, bool]:
        """An array that may be missing, and whether it is there."""
        return self.unread if array is None else array, array is not None

    def empty(self, *shape: int) -> Array:
        return self.device.xp.empty(shape, dtype=self.dtype)

    def integers(self, *shape: int) -> Array:
        return self.device.xp.empty(shape, dtype="int32")

    def upload(self, array: np.ndarray) -> Array:
        """Whole numbers become int32, and others take the build's precision."""
        return self.device.upload(array.astype(np.int32 if array.dtype.kind in "iu" else self.dtype, copy=False))
