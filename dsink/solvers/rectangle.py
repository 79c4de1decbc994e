"""The interface of a solver that takes a rectangle of pairs whole, with no list of them."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from dsink.problem.settings import Dtype
from dsink.solvers.base import CheckCancelled, PairBatch, Solver
from dsink.solvers.pair_sets import PairRectangle
from dsink.solvers.stopping import StoppingRule

T = TypeVar("T")


class Finishing(NamedTuple):
    """How a solver's value becomes the job's: it is raised to `least`, loses its offset, and is multiplied by reg."""

    dtype: Dtype = "float64"
    least: float = -np.inf
    small: float = -np.inf  # A divergence that ends at or below this may be noise. Other values leave it unset.


class RectangleBatch(NamedTuple):
    """A rectangle with no mask, as a solver takes it. A pair's offset is its source's plus its target's."""

    corner: PairBatch  # Its first pair, which has the rows, the geometry and the formulation.
    rectangle: PairRectangle
    source_offset: np.ndarray
    target_offset: np.ndarray
    finishing: Finishing = Finishing()


class RectangleSolution(NamedTuple):
    """A rectangle's finished values. The counts are over the wanted pairs, and the others' values are not NaN."""

    values: np.ndarray  # In the job's precision and in the cost's units. A pair that was not solved has NaN.
    mirror: np.ndarray | None = None  # A contiguous copy of their transpose, if the device has made one.
    iterations: int = 0  # Of the pairs that were solved.
    unsolved: int = 0
    doubtful: int = 0  # The number of `small` values, off a triangle's diagonal.


class Started(NamedTuple, Generic[T]):
    """Work that a GPU may be doing meanwhile. One of these two must be called."""

    finish: Callable[[CheckCancelled], T]
    abandon: Callable[[], None] = lambda: None


class RectangleSolver(Solver, Protocol):
    """A solver that also takes a rectangle. The pairs that it leaves go to the rest of the chain as a list."""

    def start(
        self, batch: RectangleBatch, stop: StoppingRule, check_cancelled: CheckCancelled
    ) -> Started[RectangleSolution]:
        """Begin to solve the rectangle, without waiting for the device. On a GPU it ends in `finish_rectangle`."""
