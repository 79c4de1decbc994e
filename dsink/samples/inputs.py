"""Where a job's rows are read from while it is solved: from its store, or from memory."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from dsink.samples.rows import Rows


class JobInputs(Protocol):
    """The two *sides* of a job, "x" and "y". If x is compared with itself, y is x."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def against_itself(self) -> bool: ...

    def rows(self, side: str, which: slice) -> Rows:
        """Consecutive rows of one side."""

    def entries_per_row(self, side: str) -> float:
        """The mean number of a row's filled bins, or of a cloud's coordinates."""

    def integers(self, path: str, which: slice) -> np.ndarray:
        """Consecutive entries of an array that the job's kind adds to the inputs."""


class HeldInputs(NamedTuple):
    """`JobInputs` in memory."""

    x: Rows
    y: Rows | None = None
    arrays: Mapping[str, np.ndarray] = {}

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.x), len(self.y or self.x)

    @property
    def against_itself(self) -> bool:
        return self.y is None

    def rows(self, side: str, which: slice) -> Rows:
        rows = self._all_of(side)
        return rows if which == slice(0, len(rows)) else rows.take(which)

    def entries_per_row(self, side: str) -> float:
        rows = self._all_of(side)
        numbers_per_entry = rows.points[0].shape[1] if rows.points else 1
        return max(numbers_per_entry * rows.weights.nnz / len(rows), 1)

    def integers(self, path: str, which: slice) -> np.ndarray:
        return self.arrays[path][which]

    def _all_of(self, side: str) -> Rows:
        return self.x if side == "x" else self.y or self.x
