"""The metrics between points. Each answers for itself, and `METRICS` finds one by the name that a user gives.

A new metric need only define `blocks` and `ceiling`. Every other default is the one that is safe for any metric.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from dsink.errors import InputError
from dsink.headings import geographic_axis
from dsink.labels import listed

EARTH_RADIUS_KM = 6371.0
PRODUCT_DIMENSIONS = 16  # From this many coordinates on, a matrix product is faster than taking differences.
SHORT_ROW = 32  # NumPy reduces shorter rows so slowly that a transposed copy pays.
# In each precision, a squared distance under this share of a squared length has lost too many digits in a product.
CANCELLATION_SHARES = {np.float64: 1e-6, np.float32: 0.5}
DIFFERENCE_ENTRIES = 2**15  # Those entries are taken from differences, with this many coordinates at a time.
MAX_CANCELLED_SHARE = 1 / 128  # A part with more such entries than this is found sooner by a product in float64.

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
    periods: tuple[tuple[int, float], ...] = ()  # Each coordinate that wraps round, by its number, with its period.

    def embedded(self, points: np.ndarray, overwrite: bool = False) -> np.ndarray:
        """The points as `blocks` and compiled code take them. With `overwrite`, their memory may be reused."""
        return points

    @abstractmethod
    def blocks(self, first: np.ndarray, points: np.ndarray, columns: np.ndarray) -> Blocks:
        """The cost from the embedded points `first` to `points[columns]`."""

    def single_blocks(self, first: np.ndarray, points: np.ndarray, columns: np.ndarray) -> Blocks:
        """The same for a caller that rounds them to float32. A cost may be off by a few such roundings."""
        return self.blocks(first, points, columns)

    @abstractmethod
    def ceiling(self, points: np.ndarray) -> float:
        """A number that no cost between these points exceeds. They may be embedded or not."""

    def require_features(self, count: int, names: Sequence[str] | None) -> None:  # noqa: B027
        """Refuse points with this many coordinates, and these names for them, if the metric needs others."""

    def faults(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Each reason why the metric may be undefined at a finite point, with a mask of those points."""
        return {}

    def first_undefined(self, points: np.ndarray) -> tuple[int, str] | None:
        """The first point at which the metric is undefined, and why."""
        is_finite = np.isfinite(points)
        faults = {} if is_finite.all() else {"has a coordinate that is NaN or infinite": ~is_finite.all(axis=1)}
        faults |= self.faults(points)
        return next(((int(bad.argmax()), fault) for fault, bad in faults.items() if bad.any()), None)


class _OfSquares(Metric):
    """A function of the squared distance between two embedded points."""

    @abstractmethod
    def from_squares(self, squares: np.ndarray) -> np.ndarray:
        """The costs, in the memory of these squared distances."""

    def blocks(self, first: np.ndarray, points: np.ndarray, columns: np.ndarray, dtype: Any = np.float64) -> Blocks:
        squared = _squared_distances(first, points, columns, dtype)
        return lambda down, across: self.from_squares(squared(down, across))

    def single_blocks(self, first: np.ndarray, points: np.ndarray, columns: np.ndarray) -> Blocks:
        return self.blocks(first, points, columns, np.float32)


class _OfDifferences(Metric):
    """A metric that grows with each coordinate's difference, so that the corners of a box are furthest apart."""

    def ceiling(self, points: np.ndarray) -> float:
        if points.shape[1] < SHORT_ROW:
            points = np.asfortranarray(points)
        corners = points.min(axis=0, keepdims=True), points.max(axis=0, keepdims=True)
        return float(cdist(*corners, self.name)[0, 0])


class SquaredEuclidean(_OfDifferences, _OfSquares):
    name = "sqeuclidean"
    is_sum_over_axes = True
    norm_and_power = 2, 2
    compiled_as = name

    def from_squares(self, squares: np.ndarray) -> np.ndarray:
        return squares


class Euclidean(_OfDifferences, _OfSquares):
    name = "euclidean"
    obeys_triangle_inequality = True
    norm_and_power = 2, 1
    compiled_as = name

    def from_squares(self, squares: np.ndarray) -> np.ndarray:
        return np.sqrt(squares, out=squares)


class Cityblock(_OfDifferences):
    name = "cityblock"
    obeys_triangle_inequality = True
    is_sum_over_axes = True
    norm_and_power = 1, 1
    compiled_as = name

    def blocks(self, first: np.ndarray, points: np.ndarray, columns: np.ndarray) -> Blocks:
        return lambda down, across: cdist(first[down], points[columns[across]], self.name)


class Cosine(_OfSquares):
    """1 - cos is half the squared chord between two points of length 1."""

    name = "cosine"
    compiled_as = SquaredEuclidean.name
    factor = 1 / 2

    def embedded(self, points: np.ndarray, overwrite: bool = False) -> np.ndarray:
        squared_lengths = np.einsum("ij,ij->i", points, points)
        if not _are_safe(squared_lengths, np.float64):
            points = points / np.abs(points).max(axis=1, keepdims=True)
            squared_lengths = np.einsum("ij,ij->i", points, points)
        return np.multiply(points, (1 / np.sqrt(squared_lengths))[:, None], out=points if overwrite else None)

    def from_squares(self, squares: np.ndarray) -> np.ndarray:
        return np.multiply(squares, self.factor, out=squares)

    def ceiling(self, points: np.ndarray) -> float:
        return 2.0

    def faults(self, points: np.ndarray) -> dict[str, np.ndarray]:
        return {"is all zeros, so it has no cosine distance": np.asarray(~points.any(axis=1))}


class Correlation(Cosine):
    name = "correlation"

    def embedded(self, points: np.ndarray, overwrite: bool = False) -> np.ndarray:
        centred = np.subtract(points, points.mean(axis=1, keepdims=True), out=points if overwrite else None)
        return super().embedded(centred, overwrite=True)

    def faults(self, points: np.ndarray) -> dict[str, np.ndarray]:
        return {"is constant, so it has no correlation distance": np.asarray((points == points[:, :1]).all(axis=1))}


class Haversine(Metric):
    """Kilometres along the Earth's surface, between points that are a latitude and a longitude in degrees."""

    name = "haversine"
    obeys_triangle_inequality = True
    periods = ((1, 360.0),)

    def embedded(self, points: np.ndarray, overwrite: bool = False) -> np.ndarray:
        latitude, longitude = np.radians(points.T)
        across = np.cos(latitude)
        return np.column_stack([across * np.cos(longitude), across * np.sin(longitude), np.sin(latitude)])

    def blocks(self, first: np.ndarray, points: np.ndarray, columns: np.ndarray) -> Blocks:
        def part(down: slice, across: slice) -> np.ndarray:
            chords = cdist(first[down], points[columns[across]])
            return 2 * EARTH_RADIUS_KM * np.arcsin(np.minimum(chords / 2, 1))

        return part

    def ceiling(self, points: np.ndarray) -> float:
        return np.pi * EARTH_RADIUS_KM

    def require_features(self, count: int, names: Sequence[str] | None) -> None:
        if count != 2:
            raise InputError(f"haversine needs two coordinates, a latitude and a longitude in degrees, and has {count}")
        if names and (geographic_axis(names[0]) == "longitude" or geographic_axis(names[1]) == "latitude"):
            raise InputError(
                f"haversine takes the latitude first, and has {listed(names)}; choose them the other way round"
            )

    def faults(self, points: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "has a latitude, its first coordinate, beyond 90 degrees": np.abs(points[:, 0]) > 90,
            "has a longitude beyond 720 degrees": np.abs(points[:, 1]) > 720,
        }


METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (Euclidean(), SquaredEuclidean(), Cityblock(), Cosine(), Correlation(), Haversine())
}


def metric_named(name: str, owner: str, choices: Iterable[str] = METRICS) -> Metric:
    """The metric of this name, if it is among the `choices` that its `owner` has."""
    names = list(choices)
    if name not in names:
        raise InputError(f"{owner} has no metric {name!r}; choose from {', '.join(names)}")
    return METRICS[name]


def _are_safe(squared_lengths: np.ndarray, dtype: Any) -> bool:
    """Whether these are so far within the range of a precision that no term of theirs overflowed or was lost."""
    limit = np.sqrt(np.finfo(dtype).max)
    return bool(((squared_lengths > 1 / limit) & (squared_lengths < limit)).all())


def _squared_distances(first: np.ndarray, points: np.ndarray, columns: np.ndarray, dtype: Any) -> Blocks:
    """From `first` to `points[columns]`. Those are gathered a band at a time, so that they stay in the cache.

    A part is in float32 only if `dtype` allows it and its points suit it.
    """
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

    def by_precision(longer: np.ndarray, norms: int) -> dict[Any, np.ndarray]:
        is_single = dtype is np.float32 and _are_safe(longer[:, norms], np.float32)
        return {np.float64: longer} | ({np.float32: longer.astype(np.float32)} if is_single else {})

    @lru_cache(maxsize=1)
    def band(start: int | None, stop: int | None) -> tuple[np.ndarray, dict[Any, np.ndarray]]:
        second = points[columns[start:stop]]
        return second, by_precision(extended(second, -1), -1)

    left = extended(first, -2)
    left[:, :-2] *= -2
    lefts = by_precision(left, -2)

    def product(down: slice, rights: dict[Any, np.ndarray], precision: Any) -> tuple[np.ndarray, np.ndarray]:
        """The squared distances, and the places of those that cancelled because two points are close."""
        some = lefts[precision][down]
        squares = some @ rights[precision].T
        return squares, np.flatnonzero(squares <= CANCELLATION_SHARES[precision] * some[:, -2:-1])

    def part(down: slice, across: slice) -> np.ndarray:
        second, rights = band(across.start, across.stop)
        is_single = np.float32 in lefts and np.float32 in rights
        squares, close = product(down, rights, np.float32 if is_single else np.float64)
        if is_single and len(close) > MAX_CANCELLED_SHARE * squares.size:
            del lefts[np.float32]  # The other parts are likely to be no better.
            squares, close = product(down, rights, np.float64)
        step = DIFFERENCE_ENTRIES // dimensions + 1
        for start in range(0, len(close), step):
            i, j = np.divmod(close[start : start + step], squares.shape[1])
            differences = first[down][i] - second[j]
            squares[i, j] = np.einsum("ij,ij->i", differences, differences)
        return squares

    return part
