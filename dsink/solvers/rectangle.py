"""Pairs given as two ranges of rows. Where pairs are solved by the million, a list of them would take longer."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from scipy import sparse

from dsink.problem.settings import Dtype
from dsink.solvers.base import CheckCancelled, PairBatch, Solver
from dsink.solvers.stopping import StoppingRule

EVERY_ROW = slice(0, None)

T = TypeVar("T")
Places = tuple[np.ndarray, np.ndarray]  # Rows and columns within a rectangle.


class Rectangle(NamedTuple):
    """Each of some consecutive rows of `sources` against each of some consecutive rows of `targets`."""

    sources: sparse.csr_array
    targets: sparse.csr_array
    rows: slice
    columns: slice
    is_triangle: bool = False  # Whether its diagonal has each row against itself, and no pair below that is wanted.
    only: np.ndarray | None = None  # A mask of the pairs that are wanted, if there is no such pattern.
    is_mirrored: bool = False  # Whether its transpose will be stored too.

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    @property
    def size(self) -> int:
        height, width = self.shape
        if self.only is not None:
            return int(np.count_nonzero(self.only))
        return height * width - self.is_triangle * height * (height - 1) // 2

    def wanted(self, among: np.ndarray | None = None, band: slice = EVERY_ROW) -> Places:
        """The places of the wanted pairs in a `band` of the rectangle's rows, or of those that are set in `among`."""
        mask = (np.broadcast_to(True, self.shape) if among is None else among)[band]
        if self.only is not None:
            mask = mask & self.only[band]
        if self.is_triangle:
            mask = np.triu(mask, band.start)
        row, column = np.divmod(np.flatnonzero(mask), self.shape[1])  # This is faster than `nonzero` on a matrix.
        return row + band.start, column


class Finishing(NamedTuple):
    """How a solver's value becomes the job's: it is raised to `least`, loses its offset, and is multiplied by reg."""

    dtype: Dtype = "float64"
    least: float = -np.inf
    small: float = -np.inf  # A divergence that ends at or below this may be noise. Other values leave it unset.


class RectangleBatch(NamedTuple):
    """A rectangle with no mask, as a solver takes it. A pair's offset is its source's plus its target's."""

    corner: PairBatch  # Its first pair, which has the geometry and the formulation.
    rectangle: Rectangle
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

    def enter(self, places: Places, values: np.ndarray) -> None:
        """Replace some values, in the mirror too."""
        self.values[places] = values
        if self.mirror is not None:
            self.mirror.T[places] = values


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
