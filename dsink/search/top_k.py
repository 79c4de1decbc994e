"""The nearest rows found so far for each query."""

import numpy as np

from dsink.devices import CPU, Device
from dsink.problem.flags import Flag
from dsink.problem.solver_stats import SolverStats, total_stats
from dsink.search.backend import SearchBackend
from dsink.solvers.values import PairValues

MIN_DEVICE_PAIRS = 2**15  # The host selects among fewer values sooner than a GPU could answer.


class TopK:
    """Nearest first, and ties by index. A place that is not filled has the index -1 and an infinite distance."""

    def __init__(self, queries: int, k: int, device: Device = CPU) -> None:
        self.device = device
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
        """Take in some solved pairs, which are in order of query and then of candidate, and keep the k nearest."""
        self.pairs_solved += len(query)
        self.solvers = total_stats([self.solvers, solved.solvers])
        flagged = np.flatnonzero(solved.flags != np.uint8(Flag.OK))
        self._failures.append(np.column_stack([query[flagged], candidate[flagged], solved.flags[flagged]]))
        self._marginal_errors.append(solved.marginal_errors[flagged])

        n_queries, k = self.indices.shape
        near = self._best_of(query, solved.values)
        query = np.concatenate([np.repeat(np.arange(n_queries), k), query[near]])
        candidate = np.concatenate([self.indices.ravel(), candidate[near]])
        values = np.concatenate([self.distances.ravel(), solved.values[near]])
        order = np.lexsort((candidate, values, query))
        best = order[np.searchsorted(query[order], np.arange(n_queries))[:, None] + np.arange(k)]
        self.indices = candidate[best]
        self.distances = values[best]

    def _best_of(self, query: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The positions of at most k pairs for each query. No other can be among its nearest."""
        n_queries, k = self.indices.shape
        starts = np.searchsorted(query, np.arange(n_queries + 1))
        counts = np.diff(starts)
        by_query = np.full((n_queries, counts.max(initial=1)), np.inf)
        by_query[np.arange(by_query.shape[1]) < counts[:, None]] = values
        limits = np.nextafter(self.kth_distances, np.inf)  # A tie may have the lower index.
        backend = SearchBackend.on(self.device if len(query) >= MIN_DEVICE_PAIRS else CPU)
        uploaded = backend.device.run(lambda: backend.device.upload(by_query))
        row, place = backend.take_smallest(uploaded, np.arange(n_queries), limits, k)
        return starts[row] + place
