"""Ground costs: what it takes to move a unit of mass from one bin to another."""

from dsink.costs.base import Cost
from dsink.costs.features import Features
from dsink.costs.grid import Grid
from dsink.costs.matrix import Matrix
from dsink.costs.points import Points
from dsink.costs.restore import restore_cost
from dsink.costs.sample_points import SamplePoints

__all__ = ["Cost", "Features", "Grid", "Matrix", "Points", "SamplePoints", "restore_cost"]
