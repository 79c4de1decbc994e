"""Rebuilding a cost from what a store keeps of it."""

from typing import Any

import numpy as np

from dsink.costs.base import Cost
from dsink.costs.grid import Grid
from dsink.costs.matrix import Matrix
from dsink.costs.points import Points
from dsink.costs.pooled import PooledPoints

KINDS: dict[str, Any] = {"matrix": Matrix, "grid": Grid, "points": Points, "clouds": PooledPoints}


def restore_cost(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Cost:
    """The cost whose `description` and `arrays` these are. The arrays become read-only, which saves a copy."""
    for array in arrays.values():
        array.flags.writeable = False
    settings = dict(description)
    return KINDS[settings.pop("kind")](**settings, **arrays)
