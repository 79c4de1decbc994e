"""The cost between samples that each have their own points."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from dsink.costs.metrics import METRICS
from dsink.costs.points import Points

# What the solvers have worked out about single samples. A key is a hash of a sample's points and weights.
Summaries = dict[bytes, Any]


class SamplePoints(Points):
    """The points of some samples, one sample after another, as the bins of one cost.

    An `Evaluator` makes one for each batch, from its sources and then its targets. Each sample is then a sparse row
    with its weights on its own bins, which every solver takes.

    Parameters
    ----------
    samples
        A (points x features) array for each sample. They were checked as they were read, and are not checked again.
    metric
        As for `Points`.
    summaries
        A dict, at first empty, that the caller keeps between the tiles of one job, and that threads may share. The
        solvers put a few kilobytes in it for each large sample. An entry depends only on its sample, and goes when
        that sample's memory does. So the dict saves time, changes no value, and does not grow with an index's queries.
    origin
        The cost of the whole job, if these samples are some of a job's. What holds for the job is kept while it lives.
    """

    shares_bins = False

    def __init__(
        self,
        samples: Sequence[np.ndarray],
        metric: str = "sqeuclidean",
        summaries: Summaries | None = None,
        origin: Points | None = None,
    ) -> None:
        self.definition = METRICS[metric]
        self.metric = metric
        self.is_metric = self.definition.obeys_triangle_inequality
        self.dimensions = samples[0].shape[1]
        self.offsets = np.cumsum([0, *map(len, samples)])  # Sample i has the bins from `offsets[i]` to the next.
        self.bins = int(self.offsets[-1])
        # Solvers need only this one copy of the points, and fresh pages for a second would take as long as solving.
        # Neither is a cached property, since Python 3.11 computes those of a class in one thread at a time.
        self.embedded = self.definition.embedded(np.concatenate(samples, dtype=np.float64), overwrite=True)
        self._ceiling = self.definition.ceiling(self.embedded)
        self.samples = samples
        self.origin = origin
        self.summaries: Summaries = {} if summaries is None else summaries

    def __repr__(self) -> str:
        return f"SamplePoints(<{len(self.offsets) - 1} samples, {self.bins} points>, metric={self.metric!r})"

    @cached_property
    def coordinates(self) -> np.ndarray:  # type: ignore[override]
        return np.concatenate(self.samples, dtype=np.float64)

    def rows(self, weights: Sequence[np.ndarray], first: int = 0) -> sparse.csr_array:
        """The samples from number `first` on, with these weights, which are not scaled. A weight of 0 is left out."""
        offsets = self.offsets[first : first + len(weights) + 1]
        if list(map(len, weights)) != np.diff(offsets).tolist():
            raise ValueError("each sample needs one weight for each of its points")
        masses = np.concatenate(weights, dtype=np.float64)
        bins = np.arange(offsets[0], offsets[-1])
        rows = sparse.csr_array((masses, bins, offsets - offsets[0]), (len(weights), self.bins))
        rows.eliminate_zeros()
        return rows

    def identity(self, bins: np.ndarray) -> bytes:
        return (self.embedded[bins] + 0.0).tobytes()  # Adding zero turns -0.0 into 0.0.
