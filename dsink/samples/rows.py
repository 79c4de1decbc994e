"""Some histograms or clouds in memory: what is read from a file or a store, and what an `Evaluator` is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse


@dataclass(frozen=True, eq=False)
class Rows:
    """The masses of row i are `weights[i] * totals[i]`. As rows are read, their weights sum to 1.

    A row is *empty*, with no entries and a total of 0, if all its mass was in unknown bins that were to be ignored.

    Attributes
    ----------
    points
        For clouds, a (points x features) array for each row. The bins of a cloud are its own points, in order.
    positions
        Each row's position in its collection, if a `RowCache` has read it.
    prepared
        What an `Evaluator` has found once for each row. Every array has an entry for each.
    """

    weights: sparse.csr_array
    totals: np.ndarray
    points: Sequence[np.ndarray] | None = None
    positions: np.ndarray | None = None
    prepared: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of_clouds(cls, points: np.ndarray, weights: np.ndarray, ends: np.ndarray, totals: np.ndarray) -> "Rows":
        """Cloud i has the points and the weights from `ends[i]` to `ends[i + 1]`."""
        return cls(_on_own_points(weights, ends), totals, [points[start:stop] for start, stop in pairwise(ends)])

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """The rows of `parts`, one after another."""
        first = parts[0]
        if len(parts) == 1:
            return first
        totals = np.concatenate([part.totals for part in parts])
        known = [part.positions for part in parts if part.positions is not None]
        positions = np.concatenate(known) if len(known) == len(parts) else None
        prepared = {name: np.concatenate([part.prepared[name] for part in parts]) for name in first.prepared}
        if first.points is None:
            return cls(sparse.vstack([part.weights for part in parts], "csr"), totals, None, positions, prepared)
        ends = np.cumsum(np.concatenate([[0], *(part.sizes for part in parts)]))
        weights = _on_own_points(np.concatenate([part.weights.data for part in parts]), ends)
        return cls(weights, totals, [cloud for part in parts for cloud in part.points or ()], positions, prepared)

    def __len__(self) -> int:
        return len(self.totals)

    @property
    def sizes(self) -> np.ndarray:
        """The number of filled bins, or of points, in each row."""
        return np.diff(self.weights.indptr)

    @property
    def places(self) -> np.ndarray:
        """Where the mass of each entry of `weights` lies: its bin's index, or its point's coordinates."""
        return self.weights.indices.astype("<i8") if self.points is None else np.concatenate(self.points)

    @property
    def nbytes(self) -> int:
        return self.weights.data.nbytes + self.weights.indices.nbytes + sum(cloud.nbytes for cloud in self.points or ())

    @cached_property
    def means(self) -> np.ndarray:
        """The mean point of each cloud."""
        clouds = zip(self.points or (), self.split_weights(), strict=True)
        return np.array([np.average(points, 0, weights) for points, weights in clouds])

    def split_weights(self) -> list[np.ndarray]:
        """The weights of each row's filled bins, or of its points."""
        return [self.weights.data[start:stop] for start, stop in pairwise(self.weights.indptr.tolist())]

    def take(self, which: slice | np.ndarray) -> "Rows":
        """Some of the rows. Clouds share their points with these."""
        points = self.points
        if points is not None:
            points = points[which] if isinstance(which, slice) else [points[at] for at in which.tolist()]
        positions = None if self.positions is None else self.positions[which]
        prepared = {name: array[which] for name, array in self.prepared.items()}
        return Rows(self.weights[which], self.totals[which], points, positions, prepared)

    def with_masses_as_weights(self) -> "Rows":
        """The same masses, with every total at 1."""
        if (self.totals == 1).all():
            return self
        masses = self.weights.copy()
        masses.data *= np.repeat(self.totals, self.sizes)
        return replace(self, weights=masses, totals=np.ones(len(self)))


def _on_own_points(weights: np.ndarray, ends: np.ndarray) -> sparse.csr_array:
    """The weights of clouds, as rows in which column j stands for each cloud's point j."""
    sizes = np.diff(ends)
    columns = np.arange(ends[-1]) - np.repeat(ends[:-1], sizes)
    return sparse.csr_array((weights, columns, ends), (len(sizes), int(sizes.max())))
