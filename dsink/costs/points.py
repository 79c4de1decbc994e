"""The cost between bins that have coordinates."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from dsink.arrays import kept_array
from dsink.costs.base import Cost, Piece, checked_metric, places
from dsink.costs.median import Parts, streamed_median
from dsink.costs.on_device import Embedding
from dsink.doubts import OUTER, doubtful_features, outer, sums_and_means
from dsink.errors import InputError
from dsink.headings import is_summary
from dsink.labels import BinNames, are_missing, as_text, row_labels, shortened

EXACT_MEDIAN_POINTS = 16_384  # The median of more points is taken over this many of them.
MEDIAN_COORDINATES = 2**22  # The median prepares points with this many coordinates in all at one time.
PRODUCT_DIMENSIONS = 16  # From this many coordinates on, a matrix product is faster than taking differences.
SHORT_ROW = 32  # NumPy reduces shorter rows so slowly that a transposed copy pays.
CANCELLATION_SHARE = 1e-6  # A squared distance under this share of a squared length has lost its digits in a product.


class Points(Cost):
    """Bins at given positions: peaks on an axis, or words in an embedding.

    Parameters
    ----------
    coordinates
        d x k, one row for each bin. A flat array puts the bins on a line. The index of a DataFrame or
        Series names the bins, and the histograms' bins are then matched by name.
    metric
        `euclidean`, `sqeuclidean`, `cityblock`, `cosine` or `correlation`, as in SciPy.

    Raises
    ------
    InputError
        If a coordinate is not finite, a table has a column such as ids that may be no coordinate, or the metric is
        unknown or is undefined at some point.

    Examples
    --------
    >>> import dsink
    >>> points = dsink.Points([[0, 0], [3, 4], [0, 1]])
    >>> dsink.distance([1, 0, 0], [0, 1, 0], cost=points, value="emd")
    5.0
    """

    def __init__(self, coordinates: Any, metric: str = "euclidean") -> None:
        self.metric = checked_metric(metric, "Points")
        points = kept_array(coordinates, "the points' coordinates")
        points = points[:, None] if points.ndim == 1 else points
        if points.ndim != 2 or 0 in points.shape:
            raise InputError(f"the points' coordinates have shape {points.shape}; give one row for each bin")
        if undefined := undefined_points(points, metric):
            point, fault = undefined
            raise InputError(f"point {point} {fault}; correct it, or drop that bin")
        _refuse_doubts(points, coordinates)
        self.coordinates = points
        names = row_labels(coordinates)
        self.names = None if names is None else BinNames(names)
        if hasattr(coordinates, "column_names"):
            self.access = coordinates.origin.access
        self.is_metric = metric in ("euclidean", "cityblock")
        self.bins = len(points)

    def __repr__(self) -> str:
        return f"Points(<{self.bins} x {self.coordinates.shape[1]}>, metric={self.metric!r})"

    @cached_property
    def embedded(self) -> np.ndarray:
        """Points whose plain differences give the metric: 1 - cos is half the squared chord."""
        points = self.coordinates
        if self.metric == "correlation":
            points = points - points.mean(axis=1, keepdims=True)
        if self.metric in ("cosine", "correlation"):
            points = points / np.abs(points).max(axis=1, keepdims=True)
            points = points / np.linalg.norm(points, axis=1, keepdims=True)
        return points

    def scale_for(self, reg: float) -> float:
        """The factor on `embedded` after which its plain distances, or their squares, are the costs over reg."""
        if self.is_metric:
            return 1 / reg
        return (reg if self.metric == "sqeuclidean" else 2 * reg) ** -0.5

    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self._between(rows, columns)(slice(None), slice(None))

    def embedding(self) -> Embedding:
        if self.metric in ("cosine", "correlation"):
            return Embedding(self.embedded, "sqeuclidean", 1 / 2)
        return Embedding(self.embedded, self.metric)

    def pieces(self, rows: np.ndarray, columns: np.ndarray) -> Iterator[Piece]:
        part = self._between(rows, columns)
        return ((place, part(*place)) for place in places(len(rows), len(columns)))

    def _between(self, rows: np.ndarray, columns: np.ndarray) -> Callable[[slice, slice], np.ndarray]:
        """A function that gives any part of a block. It is fastest if the parts of a band of columns come together."""
        points = self.embedded
        first = points[rows]
        if self.metric == "cityblock":
            return lambda down, across: cdist(first[down], points[columns[across]], "cityblock")
        squared = _squared_distances(first, points, columns)

        def part(down: slice, across: slice) -> np.ndarray:
            squares = squared(down, across)
            if self.metric == "euclidean":
                np.sqrt(squares, out=squares)
            elif self.metric != "sqeuclidean":
                squares /= 2
            return squares

        return part

    def median(self) -> float:
        return self._median

    @cached_property
    def _median(self) -> float:
        count = min(self.bins, EXACT_MEDIAN_POINTS)
        chosen = np.arange(count) * self.bins // count  # This even spacing is part of the definition of lam.

        def parts() -> Parts:
            bands = np.array_split(chosen, -(-count * self.coordinates.shape[1] // MEDIAN_COORDINATES))
            for first, second in combinations_with_replacement(filter(len, bands), 2):
                part = self._between(first, second)
                for down, across in places(len(first), len(second)):
                    # The cost is symmetric, so a piece above the diagonal also stands for its mirror image.
                    if first is not second or down.start < across.start:
                        yield part(down, across), 2
                    elif down == across:
                        yield part(down, across), 1

        draws = np.random.default_rng(0).choice(chosen, (count // 64, 2, 32))
        return streamed_median(parts, np.ravel([self.block(*draw) for draw in draws]))

    def ceiling(self) -> float:
        return self._ceiling

    @cached_property
    def _ceiling(self) -> float:
        points = self.coordinates
        if points.shape[1] < SHORT_ROW:
            points = np.asfortranarray(points)
        corners = points.min(axis=0, keepdims=True), points.max(axis=0, keepdims=True)
        return 2.0 if self.metric in ("cosine", "correlation") else float(cdist(*corners, self.metric)[0, 0])

    def description(self) -> dict[str, Any]:
        return {"kind": "points", "metric": self.metric}

    def arrays(self) -> dict[str, np.ndarray]:
        return {"coordinates": self.coordinates}


def _squared_distances(
    first: np.ndarray, points: np.ndarray, columns: np.ndarray
) -> Callable[[slice, slice], np.ndarray]:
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


def _refuse_doubts(points: np.ndarray, given: Any) -> None:
    """Refuse what in a table may be no point or no coordinate. A plain array, or a user's choice, is not judged."""
    rows = (row_labels(given) if hasattr(given, "iloc") else None) or []
    if headed := [at for at in outer(len(rows)) if is_summary(rows[at])]:
        for at, reason in sums_and_means(points, (headed, ()))[0].items():
            if at in headed:
                raise InputError(f'of the points, row "{shortened(rows[at])}" {reason}; drop it')
    names = as_text(given.columns) if hasattr(given, "columns") else getattr(given, "column_names", None)
    if are_missing(names) or (hasattr(given, "column_names") and given.origin.are_bins_chosen):
        return
    assert names is not None
    if found := doubtful_features(names, [points]):
        findings = "; ".join(
            f'column "{shortened(names[at])}" {reason}' for at, reason in sorted(found.items())[:OUTER]
        )
        kept = [name for at, name in enumerate(names) if at not in found] or names
        raise InputError(
            f"of the points, {findings}. Choose the coordinates, as in Points(dsink.read(table, role='points', "
            f"columns={kept!r})), or columns=':' for all"
        )


def undefined_points(points: np.ndarray, metric: str) -> tuple[int, str] | None:
    """The first point at which the metric is undefined, and why."""
    is_finite = np.isfinite(points)
    faults = {} if is_finite.all() else {"has a coordinate that is NaN or infinite": ~is_finite.all(axis=1)}
    if metric == "cosine":
        faults["is all zeros, so it has no cosine distance"] = ~points.any(axis=1)
    if metric == "correlation":
        faults["is constant, so it has no correlation distance"] = (points == points[:, :1]).all(axis=1)
    return next(((int(bad.argmax()), fault) for fault, bad in faults.items() if bad.any()), None)
