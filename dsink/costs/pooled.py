"""The cost of a job on clouds: a metric, and the points from which its median is taken."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dsink.costs.points import Points
from dsink.costs.sample_points import SamplePoints, Summaries

MAX_POOLED_POINTS = 4096
GOLDEN_RATIO = (1 + 5**0.5) / 2


class PooledPoints(Points):
    """Some of the points of a whole collection, which stand for them all in the median.

    No pair is solved on these points. `on_points_of` gives the cost on which a batch's samples are solved.
    """

    shares_bins = False

    def description(self) -> dict[str, Any]:
        return {"kind": "clouds", "metric": self.metric}

    def on_points_of(self, samples: Sequence[np.ndarray]) -> SamplePoints:
        """The same metric between the points of these samples."""
        return SamplePoints(samples, self.metric, self._summaries, self)

    @cached_property
    def _summaries(self) -> Summaries:
        return {}


def pooled_positions(count: int) -> np.ndarray:
    """Which of a collection's `count` points are pooled. This is part of the definition of lam.

    The points are cut into equal runs, and one is taken from each. Its place in the run moves by the golden ratio,
    since a fixed place would take the same point of every sample where the samples are of one size.
    """
    runs = min(count, MAX_POOLED_POINTS)
    ends = np.arange(runs + 1) * count // runs
    return ends[:-1] + (np.arange(runs) * GOLDEN_RATIO % 1 * np.diff(ends)).astype(np.int64)
