"""The cost between the cells of a regular grid."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from dsink.costs.base import Cost
from dsink.costs.median import streamed_median
from dsink.costs.metrics import metric_named
from dsink.costs.on_device import Embedding
from dsink.errors import InputError

HELD_BINS = 2**20  # A larger grid finds the coordinates of only the bins that are asked for.
MAX_EMBEDDED_BINS = 2**24  # The blocks of a larger grid are computed on the host, even for a GPU.
MEDIAN_SAMPLE = 2**18


class Grid(Cost):
    """Bins on a regular grid, in C order: the pixels of an image, or the channels of a spectrum.

    Parameters
    ----------
    shape
        The number of bins along each axis.
    metric
        `euclidean`, `sqeuclidean` or `cityblock`.
    spacing
        The distance between neighbouring bins: one number, or one for each axis.
    periodic
        Whether the last bin of an axis lies beside its first, as for hue, a wind's direction or the time of day: True
        for every axis, or one flag for each.

    Raises
    ------
    InputError
        If the shape or the spacing is not positive, or the metric is unknown.

    Examples
    --------
    >>> import dsink
    >>> dsink.distance([1, 0, 0], [0, 0, 1], cost=dsink.Grid(3, spacing=2.5), value="emd")
    5.0
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        metric: str = "euclidean",
        spacing: float | Sequence[float] = 1,
        periodic: bool | Sequence[bool] = False,
    ) -> None:
        try:
            self.shape = tuple(operator.index(length) for length in np.atleast_1d(shape))
        except (TypeError, ValueError):
            self.shape = ()
        if not self.shape or min(self.shape) < 1:
            raise InputError(f"a grid's shape must be positive whole numbers, such as (28, 28), not {shape!r}")
        try:
            self.spacing = tuple(np.broadcast_to(np.asarray(spacing, float), len(self.shape)).tolist())
        except (TypeError, ValueError):
            self.spacing = ()
        if not self.spacing or not all(0 < step < math.inf for step in self.spacing):
            raise InputError(f"a grid's spacing must be a positive number, or one an axis, not {spacing!r}")
        flags = np.ravel(np.asarray(periodic, object)).tolist()
        if len(flags) not in (1, len(self.shape)) or not all(isinstance(flag, bool | np.bool_) for flag in flags):
            raise InputError(f"a grid's periodic must be True or False, or one of those an axis, not {periodic!r}")
        self.periodic = tuple(np.broadcast_to(flags, len(self.shape)).tolist())
        self.periods = {axis: self.shape[axis] * self.spacing[axis] for axis in np.flatnonzero(self.periodic).tolist()}
        # An angle is undefined at the grid's origin, so cosine and correlation would give NaN.
        self.definition = metric_named(metric, "Grid", ("euclidean", "sqeuclidean", "cityblock"))
        self.metric = metric
        self.bins = math.prod(self.shape)
        self.is_metric = self.definition.obeys_triangle_inequality
        self.axis_lengths = self.shape if self.definition.is_sum_over_axes and len(self.shape) > 1 else ()
        self.is_separable = bool(self.axis_lengths) and 4 * max(self.shape) <= self.bins and self.bins > 2048

    def __repr__(self) -> str:
        periodic = f", periodic={self.periodic}" if self.periods else ""
        return f"Grid({self.shape}, metric={self.metric!r}, spacing={self.spacing}{periodic})"

    @cached_property
    def coordinates(self) -> np.ndarray:
        return self.points_at(np.arange(self.bins))

    def points_at(self, bins: np.ndarray) -> np.ndarray:
        return np.stack(np.unravel_index(bins, self.shape), axis=1) * np.array(self.spacing)

    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        first, second = (
            self.points_at(bins) if self.bins > HELD_BINS else self.coordinates[bins] for bins in (rows, columns)
        )
        if not self.periods:
            return cdist(first, second, self.metric)
        assert self.definition.norm_and_power
        norm, power = self.definition.norm_and_power
        total = np.zeros((len(rows), len(columns)))
        for axis in range(len(self.shape)):
            total += self._along(axis, first[:, axis], second[:, axis]) ** norm
        return total ** (power / norm)

    def _along(self, axis: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The distances between positions on one axis, the shorter way round if it has two."""
        distances = np.abs(first[:, None] - second)
        return np.minimum(distances, self.periods[axis] - distances) if axis in self.periods else distances

    def embedding(self) -> Embedding | None:
        return None if self.periods or self.bins > MAX_EMBEDDED_BINS else Embedding(self.coordinates, self.metric)

    def axis_costs(self) -> list[np.ndarray] | None:
        if not self.definition.is_sum_over_axes:
            return None
        assert self.definition.norm_and_power
        _, power = self.definition.norm_and_power
        positions = (step * np.arange(length) for length, step in zip(self.shape, self.spacing, strict=True))
        return [self._along(axis, along, along) ** power for axis, along in enumerate(positions)]

    def median(self) -> float:
        return self._median

    @cached_property
    def _median(self) -> float:
        """The distance from the first bin to another is that of every pair of bins with the same offsets."""
        first_bin = np.array([0])

        def distances_and_counts() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for start in range(0, self.bins, HELD_BINS):
                bins = np.arange(start, min(start + HELD_BINS, self.bins))
                counts = np.ones(len(bins), np.int64)
                for offset, length in zip(np.unravel_index(bins, self.shape), self.shape, strict=True):
                    # Along an axis of n bins, an offset of k > 0 occurs 2 (n - k) times, and 0 occurs n times.
                    counts *= np.where(offset > 0, 2 * (length - offset), length)
                yield self.block(first_bin, bins)[0], counts

        sample = np.empty(0)
        if self.bins > HELD_BINS:
            rng = np.random.default_rng(0)
            pairs = (rng.integers(length, size=(2, MEDIAN_SAMPLE)) for length in self.shape)
            offsets = [np.abs(sources - targets) for sources, targets in pairs]
            sample = self.block(first_bin, np.ravel_multi_index(offsets, self.shape))[0]
        return streamed_median([distances_and_counts], sample)

    def ceiling(self) -> float:
        farthest = [
            length // 2 if wraps else length - 1 for length, wraps in zip(self.shape, self.periodic, strict=True)
        ]
        return float(self.block(np.array([0]), np.atleast_1d(np.ravel_multi_index(farthest, self.shape)))[0, 0])

    def description(self) -> dict[str, Any]:
        plain = {"kind": "grid", "shape": [*self.shape], "metric": self.metric, "spacing": [*self.spacing]}
        return plain | {"periodic": [*self.periodic]} if self.periods else plain
