"""A balanced entropic plan, which its source's potential determines. It is computed some columns at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dsink.solvers.geometry import Geometry
from dsink.solvers.rows import Row

BAND_ENTRIES = 2**18


class EntropicPlan(NamedTuple):
    """The plan is `a * b * exp(f + g - C)` on the supports of a and b, in the letters of `stopping.py`."""

    geometry: Geometry
    a: Row
    b: Row
    f: np.ndarray

    def bands(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """For each run of the target's bins: its place, g there, and those columns of the plan."""
        log_u = (np.log(self.a.masses) + self.f)[:, None]
        step = max(BAND_ENTRIES // len(self.f), 1)
        for start in range(0, len(self.b.bins), step):
            columns = slice(start, start + step)
            plan = log_u - self.geometry.block(self.a.bins, self.b.bins[columns])
            largest = plan.max(axis=0)
            plan -= largest
            np.exp(plan, out=plan)
            sums = plan.sum(axis=0)
            plan *= self.b.masses[columns] / sums
            yield columns, -largest - np.log(sums), plan
