"""Where a cost's bins lie, for a cost that knows."""

from typing import NamedTuple

import numpy as np

from dsink.costs.base import Cost
from dsink.costs.grid import Grid
from dsink.costs.points import Points


class Coordinates(NamedTuple):
    """Some bins x axes, with the period of each axis that wraps round, by its number."""

    values: np.ndarray
    periods: dict[int, float]

    @classmethod
    def of(cls, cost: Cost, bins: np.ndarray) -> "Coordinates":
        """A cost that is only a matrix has no axes."""
        if isinstance(cost, Grid):
            return cls(cost.points_at(bins), cost.periods)
        if isinstance(cost, Points):
            return cls(cost.coordinates[bins], dict(cost.definition.periods))
        return cls(np.empty((len(bins), 0)), {})
