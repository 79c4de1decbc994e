"""Costs under which mass is best moved in order: bins on a line, and a convex cost of the distance."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dsink.costs.base import Cost
from dsink.costs.grid import Grid
from dsink.costs.matrix import Matrix
from dsink.costs.points import Points
from dsink.costs.pooled import PooledPoints

MAX_COST_MEDIANS = 1e8  # With costs above this many medians, the rounding of a cumulative mass could show in a value.
SLACK_MEDIANS = 1e-6  # A matrix may differ by this many medians from one that is exactly of this kind.


class Line(NamedTuple):
    """Bins that lie on a line."""

    order: np.ndarray  # The bins, from one end to the other.
    between: Callable[[np.ndarray, np.ndarray], np.ndarray]  # It gives M at sources and targets, entry by entry.


def line_of(cost: Cost, median: float) -> Line | None:
    """The line of a cost of this kind, or None for any other cost."""
    if cost.has_infinite or cost.ceiling() > MAX_COST_MEDIANS * median:
        return None
    if isinstance(cost, Matrix):
        values = cost.values
        if not _is_monge(values, SLACK_MEDIANS * median):
            return None
        return Line(np.arange(cost.bins), lambda i, j: values[i, j])
    if not isinstance(cost, Grid | Points) or not cost.definition.norm_and_power:
        return None
    if isinstance(cost, PooledPoints) and cost.dimensions > 1:
        return None  # The points that are not pooled may lie off the line.
    if isinstance(cost, Grid) and (max(cost.shape) < cost.bins or cost.periods):
        return None
    points = cost.coordinates - cost.coordinates[0]
    farthest = points[np.einsum("ij,ij->i", points, points).argmax()]
    direction = farthest / (np.linalg.norm(farthest) or 1)  # The points of a tile's samples may all coincide.
    along = points @ direction
    if np.abs(points - np.outer(along, direction)).max() > 1e-15 * np.abs(cost.coordinates).max() * len(direction):
        return None
    norm, power = cost.definition.norm_and_power
    if norm != 2:  # The direction has length 1 in that norm.
        along *= np.linalg.norm(direction, norm)
    return Line(np.argsort(along, kind="stable"), lambda i, j: np.abs(along[i] - along[j]) ** power)


def _is_monge(values: np.ndarray, slack: float) -> bool:
    """Whether uncrossing two moves never costs more, as with any convex cost of sorted positions."""
    excess = 0.0
    for start in range(0, len(values) - 1, 256):
        excess += np.maximum(np.diff(np.diff(values[start : start + 257], axis=0), axis=1), 0).sum()
        if excess > slack:
            return False
    return True
