"""Which pairs of two sets of rows are wanted: a rectangle of them, or a list."""

from typing import NamedTuple

import numpy as np

from dsink.solvers.base import SearchHints

EVERY_ROW = slice(0, None)

Places = tuple[np.ndarray, np.ndarray]  # Rows and columns within a rectangle.


class PairList(NamedTuple):
    """Pair k moves row `source[k]` of x to row `target[k]` of y. The pairs may come in any order."""

    source: np.ndarray
    target: np.ndarray
    hints: SearchHints | None = None


class PairRectangle(NamedTuple):
    """Each of some consecutive rows of x against each of some consecutive rows of y.

    Where pairs are solved by the million, making a list of them would take longer than solving them.
    """

    rows: slice
    columns: slice
    is_triangle: bool = False  # Whether its diagonal has each row against itself, and no pair below that is wanted.
    only: np.ndarray | None = None  # A mask of the pairs that are wanted, if there is no such pattern.
    is_mirrored: bool = False  # Whether its transpose will be stored too.

    @classmethod
    def whole(cls, height: int, width: int) -> "PairRectangle":
        return cls(slice(0, height), slice(0, width))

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

    def listed(self, places: Places) -> PairList:
        """The pairs at some places of the rectangle."""
        return PairList(places[0] + self.rows.start, places[1] + self.columns.start)


PairSet = PairRectangle | PairList
