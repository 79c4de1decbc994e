"""Which rows count as a row's neighbours, and the lists that a search finds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dsink.errors import InputError
from dsink.outcomes import PairValues, PlacedValues
from dsink.problem.settings import number_from_zero, positive_count

MAX_BAND_ROWS = 512  # The lower bounds of a band of queries against a group of candidates are all held at once.


class Neighborhood(NamedTuple):
    """A row's k nearest, or every row within the radius, or with both the k nearest of those within it."""

    k: int | None = None
    radius: float | None = None

    @classmethod
    def of(cls, k: Any, radius: Any) -> "Neighborhood":
        """The arguments as a user gave them, checked."""
        if k is None and radius is None:
            raise InputError("k must be given, or radius, to say which rows are neighbours; for all, use pairwise")
        return cls(positive_count(k, "k"), number_from_zero(radius, "radius", "; it is in the cost's units"))

    def require_candidates(self, count: int) -> None:
        """Refuse a k that `count` rows cannot fill. With a radius, k is only a limit."""
        if self.k is not None and self.radius is None and self.k > count:
            raise InputError(f"k is {self.k:,}, but each row has only {count:,} others to choose from; use a smaller k")

    def __str__(self) -> str:
        nearest = "all" if self.k is None else f"{self.k:,} nearest"
        return nearest if self.radius is None else f"{nearest} within {self.radius:g}"


class NeighborLists(NamedTuple):
    """Each row's neighbours, nearest first, laid out as the rows of a CSR matrix are."""

    counts: np.ndarray  # The length of each row's list.
    indices: np.ndarray
    distances: np.ndarray

    @classmethod
    def of_padded(cls, indices: np.ndarray, distances: np.ndarray) -> "NeighborLists":
        is_filled = indices >= 0
        return cls(np.count_nonzero(is_filled, axis=1), indices[is_filled], distances[is_filled])

    @classmethod
    def empty(cls, rows: int, dtype: Any) -> "NeighborLists":
        return cls(np.zeros(rows, np.int64), np.empty(0, np.int64), np.empty(0, dtype))

    @classmethod
    def joined(cls, parts: Sequence["NeighborLists"]) -> "NeighborLists":
        """The rows of `parts`, one after another."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def rows(self) -> np.ndarray:
        """The row in whose list each entry is."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @property
    def ranks(self) -> np.ndarray:
        """Each entry's place in its list, from 0."""
        return np.arange(len(self.indices)) - np.repeat(np.cumsum(self.counts) - self.counts, self.counts)

    @property
    def longest(self) -> int:
        return int(self.counts.max(initial=0))

    def placed(self) -> PlacedValues:
        """Each row with each of its neighbours."""
        return PlacedValues.of(self.rows, self.indices, PairValues.unflagged(self.distances))

    def padded_indices(self, width: int) -> np.ndarray:
        return self._padded(self.indices, width, -1)

    def padded_distances(self, width: int) -> np.ndarray:
        return self._padded(self.distances, width, np.nan)

    def _padded(self, entries: np.ndarray, width: int, fill: float) -> np.ndarray:
        padded = np.full((len(self.counts), width), fill, entries.dtype)
        padded[np.arange(width) < self.counts[:, None]] = entries
        return padded
