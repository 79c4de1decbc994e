"""The coarse start, for samples that have their own points.

A large sample's *summary* is its k-means centres, each with its cluster's mass. A small sample is its own summary. A
pair's two summaries are solved first. The potential on the target's summary then gives the source's f, by one soft
minimum. That f also takes the large costs of outliers out of K, which would otherwise underflow.
"""

import hashlib
import weakref
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.costs import SamplePoints
from dsink.solvers.base import PairBatch
from dsink.solvers.rows import Row

MAX_OWN_POINTS = 128  # A sample of up to this many points is its own summary.
POINTS_PER_CENTRE = 12
MIN_CENTRES = 32
MAX_CENTRES = 512
SEEDING_ROUNDS = 4
LLOYD_ITERATIONS = 2
MIN_COARSE_GAIN = 8  # A pair's summaries are solved first if its plan is this many times as large as theirs.
COARSE_MARGINAL_ERROR = 3e-3
COARSE_MAX_ITER = 200
BLOCK_POINTS = 2048  # The nearest centres are found for this many points at a time.


class Summary(NamedTuple):
    points: np.ndarray
    masses: np.ndarray


class Summaries(NamedTuple):
    """The summaries of a batch's rows, as rows on a longer list of points."""

    points: np.ndarray  # The cost's `embedded` points, and then the centres.
    sources: sparse.csr_array
    targets: sparse.csr_array

    @classmethod
    def of(cls, batch: PairBatch) -> "Summaries":
        """Only the rows that the pairs use are summarised. Any other stands for itself."""
        cost = batch.geometry.cost
        assert isinstance(cost, SamplePoints)
        if max(sizes.max(initial=0) for sizes in batch.support_sizes()) <= MAX_OWN_POINTS:
            return cls(cost.embedded, batch.sources, batch.targets)
        points = [cost.embedded]
        bins = cost.bins
        sides = []
        for rows, used in (batch.sources, batch.source), (batch.targets, batch.target):
            is_used = np.bincount(used, minlength=rows.shape[0]) > 0
            masses = np.split(rows.data, rows.indptr[1:-1])
            places = np.split(rows.indices, rows.indptr[1:-1])
            for index in np.flatnonzero(is_used & (np.diff(rows.indptr) > MAX_OWN_POINTS)):
                summary = _cached_summary(cost, Row.of(rows, int(index)))
                points.append(summary.points)
                masses[index] = summary.masses
                places[index] = np.arange(bins, bins + len(summary.masses))
                bins += len(summary.masses)
            sides.append((np.concatenate(masses), np.concatenate(places), np.cumsum([0, *map(len, masses)])))
        return cls(np.concatenate(points), *(sparse.csr_array(side, (len(side[2]) - 1, bins)) for side in sides))

    def between(self, batch: PairBatch) -> PairBatch:
        """The same pairs, of the summaries. Their bins are in `points`, so the batch's cost does not cover them."""
        return batch._replace(sources=self.sources, targets=self.targets)

    def are_worth_solving(self, batch: PairBatch) -> np.ndarray:
        """For each pair, whether its summaries should be solved. Otherwise it starts from g = 0."""
        return batch.plan_entries() >= MIN_COARSE_GAIN * self.between(batch).plan_entries()


def _cached_summary(cost: SamplePoints, row: Row) -> Summary:
    points = cost.embedded.take(row.bins, axis=0)  # This is faster than indexing.
    digest = hashlib.sha256(points.data)
    digest.update(row.masses.tobytes())
    key = digest.digest()
    summaries = cost.summaries
    if (entry := summaries.get(key)) is None:
        sample = cost.samples[np.searchsorted(cost.offsets, row.bins[0], side="right") - 1]
        owner = sample.base if isinstance(sample.base, np.ndarray) else sample
        entry = summarise(points, row.masses), weakref.ref(owner, lambda _: summaries.pop(key, None))
        summaries[key] = entry
    return entry[0]


def summarise(points: np.ndarray, masses: np.ndarray) -> Summary:
    """A few steps of k-means. Nothing in it is random, so a summary depends only on its sample.

    The centres are seeded in rounds, each point being chosen in proportion to its mass times its squared distance from
    the centres so far. So outliers get centres of their own.
    """
    count = int(np.clip(len(points) // POINTS_PER_CENTRE, MIN_CENTRES, MAX_CENTRES))
    centred = points - masses @ points / masses.sum()
    scaled = (centred / (np.abs(centred).max() or 1)).astype(np.float32)
    per_round = count // SEEDING_ROUNDS
    squared_distances = np.full(len(points), np.inf)
    chances = masses
    seeds = np.empty(0, int)
    for _ in range(SEEDING_ROUNDS):
        cumulative = np.cumsum(chances)
        chosen = np.searchsorted(cumulative, (np.arange(per_round) + 0.5) / per_round * cumulative[-1])
        seeds = np.union1d(seeds, chosen)
        squared_distances = np.minimum(squared_distances, _nearest(scaled, scaled[chosen])[1])
        chances = masses * squared_distances

    centres = scaled[seeds]
    for _ in range(LLOYD_ITERATIONS):
        clusters = np.unique(_nearest(scaled, centres)[0], return_inverse=True)[1]  # This drops the empty ones.
        totals = np.bincount(clusters, masses)
        shares = sparse.csc_array((masses / totals[clusters], clusters, np.arange(len(points) + 1)))
        centres = (shares @ scaled).astype(np.float32)
    return Summary(shares @ points, totals)


def _nearest(points: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each point's nearest centre, and its squared distance from it."""
    nearest = np.empty(len(points), int)
    squared_distances = np.einsum("ij,ij->i", points, points)
    squared_lengths = np.einsum("ij,ij->i", centres, centres)
    for first in range(0, len(points), BLOCK_POINTS):
        block = slice(first, first + BLOCK_POINTS)
        scores = points[block] @ (-2 * centres.T)
        scores += squared_lengths
        nearest[block] = scores.argmin(axis=1)
        squared_distances[block] += scores[np.arange(len(scores)), nearest[block]]
    return nearest, np.maximum(squared_distances, 0)
