"""What the array solvers need from the place where their arrays live."""

from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

Array = Any  # An array of NumPy or of CuPy.
T = TypeVar("T")


@dataclass(frozen=True)
class Device:
    """The host. A subclass gives the array solvers another namespace."""

    name: str = "cpu"
    iterations_per_read: int = 1  # A solver reads back which pairs have stopped after this many iterations.
    kernels: Container[str] = frozenset()  # Those that may be used. Asking for one may compile and self-test it.

    @property
    def xp(self) -> Any:
        """The module whose arrays live here: NumPy or CuPy."""
        return np

    @property
    def is_host(self) -> bool:
        return self.xp is np

    @property
    def batch_bytes(self) -> int:
        """The working memory of one batch of pairs."""
        return 64 * 2**20

    def upload(self, array: np.ndarray) -> Array:
        return array

    def download(self, array: Array) -> np.ndarray:
        return array

    def multiply(self, left: Array, right: Array, add_to: Array | None = None, coarse: bool = False) -> Array:
        """A matrix times a matrix or a stack, or a stack times a stack. It is added to `add_to`, if that is given.

        A `coarse` product in float32 may keep only 11 bits of each factor, which lets a GPU use its tensor cores.
        """
        return left @ right if add_to is None else np.add(add_to, left @ right, out=add_to)

    def run(self, work: Callable[[], T], wait: bool = True) -> T:
        """Do some `work` that uses this device's arrays. A GPU that is full repeats it.

        Unless it is told not to `wait`, a GPU has finished all that the work queued when this returns.
        """
        return work()

    def cached(self, owner: object, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returns. A GPU keeps it for as long as `owner` lives, since uploads are slow."""
        return make()


CPU = Device()
