"""The metrics between points. Each answers for itself, and `METRICS` finds one by the name that a user gives.

A new metric need only define `blocks` and `ceiling`. Every other default is the one that is safe for any metric.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
from scipy.spatial.distance import cdist

from dsink.errors import InputError

PRODUCT_DIMENSIONS = 16  # From this many coordinates on, a matrix product is faster than taking differences.
SHORT_ROW = 32  # NumPy reduces shorter rows so slowly that a transposed copy pays.
CANCELLATION_SHARE = 1e-6  # A squared distance under this share of a squared length has lost its digits in a product.

# It gives the part of a block at some of its rows and columns, and is fastest if a band of columns comes together.
Blocks = Callable[[slice, slice], np.ndarray]


class Metric(ABC):
    """A cost between any two points. It is symmetric, but need not obey the triangle inequality."""

    name: str
    obeys_triangle_inequality = False
    is_sum_over_axes = False
    # If the cost is a norm of two points' difference raised to a power, these are the norm's order and that power.
    # Such a cost is convex, which gives it a closed form on a line and a bound from the means of two clouds.
    norm_and_power: tuple[int, int] | None = None
    # Compiled code knows only sqeuclidean, euclidean and cityblock. This is the one that gives the cost between
    # `embedded` points once it is multiplied by `factor`. If it is None, the host computes every block.
    compiled_as: str | None = None
    factor = 1.0

    def embedded(self, points: np.ndarray) -> np.ndarray:
        """The points as `blocks` and compiled code take them."""
        return points

    @abstractmethod
    def blocks(self, first: np.ndarray, points: np.ndarray, columns: np.ndarray) -> Blocks:
        """The cost from the embedded points `first` to `points[columns]`."""

    @abstractmethod
    def ceiling(self, points: np.ndarray) -> float:
        """A number that no cost between these points exceeds."""

    def faults(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Each reason why the metric may be undefined at a finite point, with a mask of those points."""
        return {}

    def first_undefined(self, points: np.ndarray) -> tuple[int, str] | None:
        """The first point at which the metric is undefined, and why."""
        is_finite = np.isfinite(points)
        faults = {} if is_finite.all() else {"has a coordinate that is NaN or infinite": ~is_finite.all(axis=1)}
        faults |= self.faults(points)
        return next(((int(bad.argmax()), fault) for fault, bad in faults.items() if bad.any()), None)


class _OfDifferences(Metric):
    """A metric that grows with each coordinate's difference, so that the corners of a box are furthest apart."""

    def ceiling(self, points: np.ndarray) -> float:
        if points.shape[1] < SHORT_ROW:
            points = np.asfortranarray(points)
        corners = points.min(axis=0, keepdims=True), points.max(axis=0, keepdims=True)
        return float(cdist(*corners, self.name)[0, 0])


class SquaredEuclidean(_OfDifferences):
    name = "sqeuclidean"
    is_sum_over_axes = True
    norm_and_power = 2, 2
    compiled_as = name

    def blocks(self, first: np.ndarray, points: np.ndarray, columns: np.ndarray) -> Blocks:
        return _squared_distances(first, points, columns)


class Euclidean(_OfDifferences):
    name = "euclidean"
    obeys_triangle_inequality = True
    norm_and_power = 2, 1
    compiled_as = name

    def blocks(self, first: np.ndarray, points: np.ndarray, columns: np.ndarray) -> Blocks:
        squared = _squared_distances(first, points, columns)

        def part(down: slice, across: slice) -> np.ndarray:
            squares = squared(down, across)
            return np.sqrt(squares, out=squares)

        return part


class Cityblock(_OfDifferences):
    name = "cityblock"
    obeys_triangle_inequality = True
    is_sum_over_axes = True
    norm_and_power = 1, 1
    compiled_as = name

    def blocks(self, first: np.ndarray, points: np.ndarray, columns: np.ndarray) -> Blocks:
        return lambda down, across: cdist(first[down], points[columns[across]], self.name)


class Cosine(Metric):
    """1 - cos is half the squared chord between two points of length 1."""

    name = "cosine"
    compiled_as = SquaredEuclidean.name
    factor = 1 / 2

    def embedded(self, points: np.ndarray) -> np.ndarray:
        points = points / np.abs(points).max(axis=1, keepdims=True)
        return points / np.linalg.norm(points, axis=1, keepdims=True)

    def blocks(self, first: np.ndarray, points: np.ndarray, columns: np.ndarray) -> Blocks:
        squared = _squared_distances(first, points, columns)

        def part(down: slice, across: slice) -> np.ndarray:
            squares = squared(down, across)
            return np.multiply(squares, self.factor, out=squares)

        return part

    def ceiling(self, points: np.ndarray) -> float:
        return 2.0

    def faults(self, points: np.ndarray) -> dict[str, np.ndarray]:
        return {"is all zeros, so it has no cosine distance": np.asarray(~points.any(axis=1))}


class Correlation(Cosine):
    name = "correlation"

    def embedded(self, points: np.ndarray) -> np.ndarray:
        return super().embedded(points - points.mean(axis=1, keepdims=True))

    def faults(self, points: np.ndarray) -> dict[str, np.ndarray]:
        return {"is constant, so it has no correlation distance": np.asarray((points == points[:, :1]).all(axis=1))}


METRICS: dict[str, Metric] = {
    metric.name: metric for metric in (Euclidean(), SquaredEuclidean(), Cityblock(), Cosine(), Correlation())
}


def metric_named(name: str, owner: str, choices: Iterable[str] = METRICS) -> Metric:
    """The metric of this name, if it is among the `choices` that its `owner` has."""
    names = list(choices)
    if name not in names:
        raise InputError(f"{owner} has no metric {name!r}; choose from {', '.join(names)}")
    return METRICS[name]


def _squared_distances(first: np.ndarray, points: np.ndarray, columns: np.ndarray) -> Blocks:
    """From `first` to `points[columns]`. Those are gathered a band at a time, so that they stay in the cache."""
    dimensions = first.shape[1]
    if dimensions < PRODUCT_DIMENSIONS:
        return lambda down, across: cdist(first[down], points[columns[across]], "sqeuclidean")
    centre = first.mean(axis=0)

    def extended(some: np.ndarray, norms: int) -> np.ndarray:
        """Two more coordinates make the product add the norms too, which saves reading the result twice more."""
        longer = np.empty((len(some), dimensions + 2))
        centred = np.subtract(some, centre, out=longer[:, :-2])
        longer[:, -2:] = 1
        longer[:, norms] = np.einsum("ij,ij->i", centred, centred)
        return longer

    @lru_cache(maxsize=1)
    def band(start: int | None, stop: int | None) -> tuple[np.ndarray, np.ndarray]:
        second = points[columns[start:stop]]
        return second, extended(second, -1)

    left = extended(first, -2)
    left[:, :-2] *= -2

    def part(down: slice, across: slice) -> np.ndarray:
        second, right = band(across.start, across.stop)
        squares = left[down] @ right.T
        # The product cancels where two points nearly coincide, so those entries are taken directly.
        close = np.flatnonzero(squares <= CANCELLATION_SHARE * left[down, -2:-1])
        for some in np.array_split(close, close.size * dimensions // 2**20 + 1):
            i, j = np.divmod(some, squares.shape[1])
            squares[i, j] = np.square(first[down][i] - second[j]).sum(axis=1)
        return squares

    return part
