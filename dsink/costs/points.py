"""The cost between bins that have coordinates."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from dsink.arrays import kept_array
from dsink.costs.base import PIECE_SIDE, Cost, Piece, places
from dsink.costs.median import Parts, median_of, streamed_median
from dsink.costs.metrics import metric_named
from dsink.costs.on_device import Embedding
from dsink.doubts import OUTER, doubtful_features, outer, sums_and_means
from dsink.errors import InputError
from dsink.headings import is_summary
from dsink.labels import BinNames, are_missing, as_text, row_labels, shortened

EXACT_MEDIAN_POINTS = 16_384  # The median of more points is taken over this many of them.


class Points(Cost):
    """Bins at given positions: peaks on an axis, or words in an embedding.

    Parameters
    ----------
    coordinates
        d x k, one row for each bin. A flat array puts the bins on a line. The index of a DataFrame or
        Series names the bins, and the histograms' bins are then matched by name.
    metric
        `euclidean`, `sqeuclidean`, `cityblock`, `cosine` or `correlation`, as in SciPy. Or `haversine`, which takes a
        latitude and a longitude in degrees, and gives kilometres on a sphere of the Earth's size.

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
        self.definition = metric_named(metric, "Points")
        self.metric = metric
        points = kept_array(coordinates, "the points' coordinates")
        points = points[:, None] if points.ndim == 1 else points
        if points.ndim != 2 or 0 in points.shape:
            raise InputError(f"the points' coordinates have shape {points.shape}; give one row for each bin")
        names = (
            as_text(coordinates.columns)
            if hasattr(coordinates, "columns")
            else getattr(coordinates, "column_names", None)
        )
        self.coordinate_names = None if are_missing(names) else as_text(names or ())
        self.definition.require_features(points.shape[1], self.coordinate_names)
        if undefined := self.definition.first_undefined(points):
            point, fault = undefined
            raise InputError(f"point {point} {fault}; correct it, or drop that bin")
        _refuse_doubts(points, coordinates, self.coordinate_names)
        self.coordinates = points
        labels = row_labels(coordinates)
        self.names = None if labels is None else BinNames(labels)
        if hasattr(coordinates, "column_names"):
            self.access = coordinates.origin.access
        self.is_metric = self.definition.obeys_triangle_inequality
        self.bins, self.dimensions = points.shape

    def __repr__(self) -> str:
        return f"Points(<{self.bins} x {self.dimensions}>, metric={self.metric!r})"

    @cached_property
    def embedded(self) -> np.ndarray:
        return self.definition.embedded(self.coordinates)

    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.definition.blocks(self.embedded[rows], self.embedded, columns)(slice(None), slice(None))

    def embedding(self) -> Embedding | None:
        compiled_as = self.definition.compiled_as
        return Embedding(self.embedded, compiled_as, self.definition.factor) if compiled_as else None

    def pieces(self, rows: np.ndarray, columns: np.ndarray, dtype: Any = np.float64) -> Iterator[Piece]:
        blocks = self.definition.single_blocks if np.dtype(dtype) == np.float32 else self.definition.blocks
        part = blocks(self.embedded[rows], self.embedded, columns)
        return ((place, part(*place)) for place in places(len(rows), len(columns)))

    def median(self) -> float:
        return self._median

    @cached_property
    def _median(self) -> float:
        count = min(self.bins, EXACT_MEDIAN_POINTS)
        chosen = np.arange(count) * self.bins // count  # This even spacing is part of the definition of lam.

        if count <= PIECE_SIDE:
            return median_of(self.block(chosen, chosen))
        bands = np.array_split(chosen, -(-count // PIECE_SIDE))

        def band_parts(number: int) -> Parts:
            """The cost is symmetric, so a piece beside the diagonal also stands for its mirror image."""
            columns = np.concatenate(bands[: number + 1])
            part = self.definition.blocks(self.embedded[bands[number]], self.embedded, columns)
            edges = np.cumsum([0, *map(len, bands[: number + 1])]).tolist()
            for start, stop in pairwise(edges):
                yield part(slice(None), slice(start, stop)), 1 if stop == len(columns) else 2

        draws = np.random.default_rng(0).choice(chosen, (count // 64, 2, 32))
        readers = [partial(band_parts, number) for number in reversed(range(len(bands)))]
        return streamed_median(readers, np.ravel([self.block(*draw) for draw in draws]))

    def ceiling(self) -> float:
        return self._ceiling

    @cached_property
    def _ceiling(self) -> float:
        return self.definition.ceiling(self.coordinates)

    def description(self) -> dict[str, Any]:
        return {"kind": "points", "metric": self.metric}

    def arrays(self) -> dict[str, np.ndarray]:
        return {"coordinates": self.coordinates}


def _refuse_doubts(points: np.ndarray, given: Any, names: list[str] | None) -> None:
    """Refuse what in a table may be no point or no coordinate. A plain array, or a user's choice, is not judged."""
    rows = (row_labels(given) if hasattr(given, "iloc") else None) or []
    if headed := [at for at in outer(len(rows)) if is_summary(rows[at])]:
        for at, reason in sums_and_means(points, (headed, ()))[0].items():
            if at in headed:
                raise InputError(f'of the points, row "{shortened(rows[at])}" {reason}; drop it')
    if names is None or (hasattr(given, "column_names") and given.origin.are_bins_chosen):
        return
    if found := doubtful_features(names, [points]):
        findings = "; ".join(
            f'column "{shortened(names[at])}" {reason}' for at, reason in sorted(found.items())[:OUTER]
        )
        kept = [name for at, name in enumerate(names) if at not in found] or names
        raise InputError(
            f"of the points, {findings}. Choose the coordinates, as in Points(dsink.read(table, role='points', "
            f"columns={kept!r})), or columns=':' for all"
        )
