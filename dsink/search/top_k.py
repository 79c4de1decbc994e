"""The nearest rows found so far for each query."""

import numpy as np

from dsink.problem.flags import Flag
from dsink.problem.solver_stats import SolverStats, total_stats
from dsink.solvers.values import PairValues


class TopK:
    """Nearest first, and ties by index. A place that is not filled has the index -1 and an infinite distance."""

    def __init__(self, queries: int, k: int) -> None:
        self.indices = np.full((queries, k), -1)
        self.distances = np.full((queries, k), np.inf)
        self.pairs_solved = 0
        self.solvers: dict[str, SolverStats] = {}
        self._failures = [np.empty((0, 3), np.int64)]
        self._marginal_errors = [np.empty(0)]

    @property
    def kth_distances(self) -> np.ndarray:
        """For each query, the distance that a candidate must beat."""
        return self.distances[:, -1]

    @property
    def failures(self) -> np.ndarray:
        """The query, the candidate and the flag of each pair that had to be solved and could not be."""
        return np.concatenate(self._failures)

    @property
    def marginal_errors(self) -> np.ndarray:
        """The marginal error of each of the `failures`."""
        return np.concatenate(self._marginal_errors)

    def add(self, query: np.ndarray, candidate: np.ndarray, solved: PairValues) -> None:
        """Take in some solved pairs, and keep each query's k nearest."""
        self.pairs_solved += len(query)
        self.solvers = total_stats([self.solvers, solved.solvers])
        flagged = solved.flags != Flag.OK
        self._failures.append(np.column_stack([query, candidate, solved.flags])[flagged])
        self._marginal_errors.append(solved.marginal_errors[flagged])

        n_queries, k = self.indices.shape
        near = solved.values <= self.kth_distances[query]
        query = np.concatenate([np.repeat(np.arange(n_queries), k), query[near]])
        candidate = np.concatenate([self.indices.ravel(), candidate[near]])
        values = np.concatenate([self.distances.ravel(), solved.values[near]])
        order = np.lexsort((candidate, values, query))
        best = order[np.searchsorted(query[order], np.arange(n_queries))[:, None] + np.arange(k)]
        self.indices = candidate[best]
        self.distances = values[best]
