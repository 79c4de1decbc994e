"""The cost between the cells of a regular grid."""

import math
import operator
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from dsink.costs.base import Cost, checked_metric
from dsink.costs.median import weighted_median
from dsink.costs.on_device import Embedding
from dsink.errors import InputError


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
        self, shape: int | Sequence[int], metric: str = "euclidean", spacing: float | Sequence[float] = 1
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
        # An angle is undefined at the grid's origin, so cosine and correlation would give NaN.
        self.metric = checked_metric(metric, "Grid", ("euclidean", "sqeuclidean", "cityblock"))
        self.bins = math.prod(self.shape)
        self.is_metric = metric != "sqeuclidean"
        self.axis_lengths = self.shape if metric != "euclidean" and len(self.shape) > 1 else ()
        self.is_separable = bool(self.axis_lengths) and 4 * max(self.shape) <= self.bins and self.bins > 2048

    def __repr__(self) -> str:
        return f"Grid({self.shape}, metric={self.metric!r}, spacing={self.spacing})"

    @cached_property
    def coordinates(self) -> np.ndarray:
        return np.indices(self.shape).reshape(len(self.shape), -1).T * np.array(self.spacing)

    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return cdist(self.coordinates[rows], self.coordinates[columns], self.metric)

    def embedding(self) -> Embedding:
        return Embedding(self.coordinates, self.metric)

    def axis_costs(self) -> list[np.ndarray] | None:
        if self.metric == "euclidean":
            return None
        axes = (step * np.arange(length)[:, None] for length, step in zip(self.shape, self.spacing, strict=True))
        return [cdist(axis, axis, self.metric) for axis in axes]

    def median(self) -> float:
        return self._median

    @cached_property
    def _median(self) -> float:
        # Along an axis of n bins, an offset of k > 0 occurs 2 (n - k) times, and 0 occurs n times.
        per_axis = [np.r_[length, 2 * np.arange(length - 1, 0, -1)] for length in self.shape]
        counts = reduce(np.multiply.outer, per_axis).ravel()
        return weighted_median(self.block(np.array([0]), np.arange(self.bins))[0], counts)

    def ceiling(self) -> float:
        return float(self.block(np.array([0]), np.array([self.bins - 1]))[0, 0])

    def description(self) -> dict[str, Any]:
        return {"kind": "grid", "shape": [*self.shape], "metric": self.metric, "spacing": [*self.spacing]}
