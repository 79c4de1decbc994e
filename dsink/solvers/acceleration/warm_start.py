"""Warm starts. To first order, a pair's f is one term for its source plus one term for its target.

A target's term is its f against the mean of the sources. The source's term follows what its last pairs ended with,
less their targets' terms. The targets go in an order where neighbours are alike, so that what the terms do not explain
changes little too. Such a start may be far off, which the stopping rule allows for.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dsink.solvers.acceleration.preconditioner import MIN_ITERATIONS, basis_of
from dsink.solvers.base import PairBatch, Solution
from dsink.solvers.stopping import RELATIVE_TOLERANCE, StoppingRule

MAX_SETUP_SHARE = 1 / 3  # Warm starts do not repay a set-up that is more than this share of the pairs' own work.
TERM_TOLERANCE = 10  # A term is only a start, so its tolerance is this many times a value's.
FOLLOWED_SHARE = 0.5  # On a CPU, each pair moves its source's term this share of the way to what it ended with.
ORDERED_ROWS = 512  # Targets are ordered this many at a time, since the work grows with the square of their number.


class WarmStart(NamedTuple):
    """What a batch's pairs start from. Each array has a column for each source bin, and no rows if it does not pay."""

    terms: np.ndarray  # It has a row for each of the batch's targets.
    basis: np.ndarray  # Of the preconditioner.
    term_iterations: float = np.inf  # The mean number that a term took, which tells how hard the pairs are.
    follows: bool = True  # Whether a pair on a CPU draws on its source's last ones. If not, equal targets tie exactly.

    @classmethod
    def cold(cls, dtype: Any) -> "WarmStart":
        return cls(np.zeros((0, 0), dtype), np.zeros((0, 0), dtype))

    @classmethod
    def find(
        cls,
        batch: PairBatch,
        bins: np.ndarray,
        stop: StoppingRule,
        dtype: Any,
        solve: Callable[[PairBatch, StoppingRule], Solution],
    ) -> "WarmStart":
        """The start on these source bins. `solve` must return potentials. A target that it fails has a term of 0."""
        mean = mean_row(batch.sources[np.unique(batch.source)])
        target = np.unique(batch.target)
        pairs = batch._replace(sources=mean, source=np.zeros_like(target), target=target, offset=np.zeros(len(target)))
        solution = solve(pairs._replace(hints=None), rule_for_terms(stop))
        assert solution.potentials is not None

        solved = np.flatnonzero(~np.isnan(solution.values))
        columns = np.searchsorted(bins, mean.indices)
        terms = np.zeros((batch.targets.shape[0], len(bins)), dtype)
        terms[np.ix_(target[solved], columns)] = solution.potentials.data.reshape(pairs.size, -1)[solved]
        if len(solved) < 2:
            return cls(terms, terms[:0])
        iterations = float(solution.n_iter[solved].mean())
        if iterations < MIN_ITERATIONS:
            return cls(terms, terms[:0], iterations)
        return cls(terms, basis_of(terms[target[solved]], mean[:, bins].toarray()), iterations)


def mean_row(rows: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array(rows.sum(axis=0).reshape(1, -1) / rows.shape[0])


def rule_for_terms(stop: StoppingRule) -> StoppingRule:
    return stop._replace(
        relative=TERM_TOLERANCE * RELATIVE_TOLERANCE, absolute=TERM_TOLERANCE * stop.absolute, max_marginal_error=np.inf
    )


def warm_start_pays(batch: PairBatch, pair_work: float) -> bool:
    """Whether to find the targets' terms, if a pair takes `pair_work` times as long as one against the mean."""
    return len(np.unique(batch.target)) <= MAX_SETUP_SHARE * batch.size * pair_work


def target_ranks(targets: sparse.csr_array, used: np.ndarray) -> np.ndarray:
    """Each `used` target's place in an order where the next is the nearest that is left, by Hellinger distance."""
    ordered = []
    for part in np.array_split(used, -(-len(used) // ORDERED_ROWS)):
        rows = targets[part]
        roots = np.sqrt(rows[:, np.flatnonzero(np.bincount(rows.indices))].toarray(), dtype=np.float32)
        overlaps = roots @ roots.T
        order = [int(overlaps.sum(axis=1).argmin())]
        taken = np.zeros(len(part), np.float32)
        for _ in part[1:]:
            taken[order[-1]] = np.inf
            order.append(int((overlaps[order[-1]] - taken).argmax()))
        ordered.append(part[order])
    ranks = np.zeros(targets.shape[0], np.int64)
    ranks[np.concatenate(ordered)] = np.arange(len(used))
    return ranks
