"""What solvers and stores need from a ground cost."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from dsink.access import PUBLIC, Access
from dsink.costs.on_device import Embedding

PIECE_SIDE = 512

Piece = tuple[tuple[slice, slice], np.ndarray]  # A place in a block, and the entries that belong there.


class Cost(ABC):
    """A d x d cost M that need never exist as a whole. Sources are on its rows."""

    bins: int
    symmetric: bool = True
    has_infinite: bool = False
    max_diagonal: float = 0.0  # The most that it costs for mass to stay in its bin.
    is_metric: bool = False  # Whether M is known to obey the triangle inequality, with zeros on its diagonal.
    axis_lengths: tuple[int, ...] = ()  # A grid's shape, if it has several axes and M is a sum of one cost for each.
    is_separable: bool = False  # Whether M is such a sum on a grid so large that a whole plan is not held in memory.
    shares_bins: bool = True  # Whether many rows use the same bins, so that computing all of M once can pay.
    names: list[str] | None = None  # The bins' names, if the cost was given with any.
    coordinate_names: list[str] | None = None  # Those of the axes along which the bins lie, likewise.
    access: Access = PUBLIC  # Who may read the file that the cost came from.

    @abstractmethod
    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """A new float64 array holding M at these rows and columns."""

    @abstractmethod
    def median(self) -> float:
        """The median of the finite entries, or of the positive ones if that is 0, or 0 if none is."""

    @abstractmethod
    def ceiling(self) -> float:
        """A number that no finite entry exceeds."""

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """The kind and the settings, as JSON values."""

    def embedding(self) -> Embedding | None:
        """The cost as distances between points, if it is that. A GPU then computes its blocks."""
        return None

    def pieces(self, rows: np.ndarray, columns: np.ndarray, dtype: Any = np.float64) -> Iterator[Piece]:
        """A large block, in pieces that fit in the cache. They are about as accurate as `dtype` is, or more so."""
        for down, across in places(len(rows), len(columns)):
            yield (down, across), self.block(rows[down], columns[across])

    def identity(self, bins: np.ndarray) -> bytes:
        """Bytes that two lists of bins share only if either list could stand for the other."""
        return bins.astype(np.int64).tobytes()

    def axis_costs(self) -> list[np.ndarray] | None:
        """If M is a sum of one symmetric cost for each axis of a grid, those costs."""
        return None

    def arrays(self) -> dict[str, np.ndarray]:
        """The constructor's arguments that are too large for the description."""
        return {}

    def digest(self) -> str:
        """A hash of all that defines the cost."""
        digest = hashlib.sha256(json.dumps(self.description(), sort_keys=True).encode())
        for array in self.arrays().values():
            digest.update(repr(array.shape).encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def places(height: int, width: int) -> Iterator[tuple[slice, slice]]:
    """Where each piece of a block lies, one band of columns after another."""
    for left, top in product(range(0, width, PIECE_SIDE), range(0, height, PIECE_SIDE)):
        yield slice(top, top + PIECE_SIDE), slice(left, left + PIECE_SIDE)
