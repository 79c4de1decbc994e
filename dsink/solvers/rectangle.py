"""Pairs given as two ranges of rows. Where pairs are solved by the million, a list of them would take longer."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from scipy import sparse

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
    is_triangle: bool = False  # Whether only the pairs on and above its diagonal are wanted.
    only: np.ndarray | None = None  # A mask of the pairs that are wanted, if there is no such pattern.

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


class RectangleBatch(NamedTuple):
    """A rectangle with no mask, as a solver takes it. A pair's offset is its source's plus its target's."""

    corner: PairBatch  # Its first pair, which has the geometry and the formulation.
    rectangle: Rectangle
    source_offset: np.ndarray
    target_offset: np.ndarray


class RectangleSolution(NamedTuple):
    """Two arrays of the rectangle's shape. A pair that is not wanted has 0 iterations, and a value that is not NaN."""

    values: np.ndarray  # In float64 and in units of reg. A pair that was not solved has NaN.
    n_iter: np.ndarray | None  # It is None if the solver does not iterate.


class Started(NamedTuple, Generic[T]):
    """Work that a GPU may be doing meanwhile. One of these two must be called."""

    finish: Callable[[CheckCancelled], T]
    abandon: Callable[[], None] = lambda: None


class RectangleSolver(Solver, Protocol):
    """A solver that also takes a rectangle. The pairs that it leaves go to the rest of the chain as a list."""

    def start(
        self, batch: RectangleBatch, stop: StoppingRule, check_cancelled: CheckCancelled
    ) -> Started[RectangleSolution]:
        """Begin to solve the rectangle, without waiting for the device."""
