"""Warm starts. To first order, a pair's f is one term for its source plus one term for its target.

A target's term is its f against the mean of the sources. A source's next pair then starts from the f of its last pair,
less the old target's term, plus the new target's. Such a start may be far off, which the stopping rule allows for.
"""

from typing import Any

import numpy as np
from scipy import sparse

from dsink.solvers.base import PairBatch, Solution

MAX_SETUP_SHARE = 1 / 8  # Warm starts do not repay a set-up that is more than this share of the pairs' own work.


def warm_start_pays(batch: PairBatch, pair_work: float) -> bool:
    """Whether to find the targets' terms, if a pair takes `pair_work` times as long as one against the mean."""
    return len(np.unique(batch.target)) <= MAX_SETUP_SHARE * batch.size * pair_work


def mean_against(batch: PairBatch, target: np.ndarray) -> PairBatch:
    """The pairs from the mean of the batch's sources to each of the rows `target`."""
    sources = batch.sources[np.unique(batch.source)]
    mean = sparse.csr_array(sources.sum(axis=0).reshape(1, -1) / sources.shape[0])
    return batch._replace(sources=mean, source=np.zeros_like(target), target=target, offset=np.zeros(len(target)))


def target_terms(pairs: PairBatch, solution: Solution, bins: np.ndarray, dtype: Any) -> np.ndarray:
    """From the solution of `mean_against`, each target's term on these source bins. An unsolved target has zeros."""
    assert solution.potentials is not None
    solved = np.flatnonzero(~np.isnan(solution.values))
    terms = np.zeros((pairs.targets.shape[0], len(bins)), dtype)
    columns = np.searchsorted(bins, pairs.sources.indices)
    terms[np.ix_(pairs.target[solved], columns)] = solution.potentials.data.reshape(pairs.size, -1)[solved]
    return terms
