"""How dense.cu is compiled and called."""

from functools import cache, partial
from typing import Any, NamedTuple, get_args

import numpy as np

from dsink.devices import Array, Device
from dsink.problem.settings import Dtype
from dsink.solvers.acceleration.anderson import HISTORY
from dsink.solvers.acceleration.preconditioner import MODES
from dsink.solvers.cuda.launch import DENSE, ROW_THREADS, kernel_on, row_threads
from dsink.solvers.cuda.pair.variants import Variant

TENSOR = "tensor"  # In `Device.kernels`, this stands for cuBLAS's products in TF32.

# A pair's status may also be one of these, beside those of stopping.py.
PAUSED = 3  # Coarse products have taken it as far as they can.
SOLVED = 4

# The sizes of what a pair and a source keep on the card, which the CUDA source checks.
STATE_FIELDS = 6 + 2 * HISTORY
PROGRESS_WORDS = 64
MODE_ROWS = 3 + MODES

COARSE_ROUNDING = 2**-14  # The noise in a dual from coarse products, which is a mean of many rounded terms.
COARSE_ERROR = 2**-10  # A smaller marginal error may be their rounding.
COARSE_PATIENCE = 4  # Such an error must halve in this many iterations, or the pair is done with coarse products.
FASTEST_RATE = 0.1  # No iteration is expected to cut the error to a smaller share than this.

CONSTANTS = {
    "DENSE_THREADS": ROW_THREADS,
    "PAUSED": PAUSED,
    "SOLVED": SOLVED,
    "STATE_FIELDS": STATE_FIELDS,
    "PROGRESS_WORDS": PROGRESS_WORDS,
    "MODE_ROWS": MODE_ROWS,
    "COARSE_ROUNDING": COARSE_ROUNDING,
    "COARSE_ERROR": COARSE_ERROR,
    "COARSE_PATIENCE": COARSE_PATIENCE,
    "FASTEST_RATE": FASTEST_RATE,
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

    def __init__(self, device: Device, build: Build) -> None:
        self.device = device
        self.dtype = np.dtype(build.dtype)
        self._shared_bytes = build.like_pair.fixed_shared_bytes
        self._function = cache(partial(kernel_on, device, DENSE, dtype=build.dtype, **build.constants()))

    def __call__(self, name: str, blocks: int, bins: int, *arguments: Any) -> None:
        """Each block shares out this many bins. A Python integer is passed as an `int`."""
        arguments = tuple(np.int32(given) if isinstance(given, int) else given for given in arguments)
        self._function(name)((blocks,), (row_threads(bins),), arguments, shared_mem=self._shared_bytes)

    def empty(self, *shape: int) -> Array:
        return self.device.xp.empty(shape, dtype=self.dtype)

    def upload(self, array: np.ndarray) -> Array:
        return self.device.upload(array.astype(self.dtype, copy=False))
