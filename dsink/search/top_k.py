"""The nearest rows found so far for each query."""

from typing import Any

import numpy as np

from dsink.devices import CPU, Device
from dsink.outcomes import PairValues, PlacedValues, SolverStats, total_stats
from dsink.problem.flags import Flag
from dsink.problem.neighborhood import Neighborhood, NeighborLists
from dsink.search.backend import SearchBackend

MIN_DEVICE_PAIRS = 2**15  # The host selects among fewer values sooner than a GPU could answer.


class TopK:
    """Nearest first, and ties by index. Values are compared in `dtype`, as those of a stored matrix would be."""

    def __init__(self, queries: int, wanted: Neighborhood, dtype: Any = np.float64, device: Device = CPU) -> None:
        self.wanted = wanted
        self.dtype = np.dtype(dtype)
        self.device = device
        largest = float(np.finfo(dtype).max)
        radius = np.inf if wanted.radius is None else min(wanted.radius, largest)
        self.limits = np.full(queries, self.dtype.type(radius), np.float64)  # No neighbour of a query is farther.
        self.pairs_solved = 0
        self.solvers: dict[str, SolverStats] = {}
        self._lists = NeighborLists.empty(queries, dtype)
        self._unsorted: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._failures: list[PlacedValues] = []

    @property
    def lists(self) -> NeighborLists:
        self._sort()
        return self._lists

    @property
    def failures(self) -> PlacedValues:
        """The pairs of a query and a candidate that had to be solved, and could not be."""
        return PlacedValues.joined(self._failures)

    def count(self, solved: PairValues) -> None:
        """Record the work of some pairs."""
        self.pairs_solved += len(solved.values)
        self.solvers = total_stats([self.solvers, solved.solvers])

    def add(self, pairs: PlacedValues) -> None:
        """Take in some pairs of a query and a candidate that were not given before, and keep those that belong."""
        if pairs.flags.any():
            self._failures.append(pairs.take(pairs.flags != np.uint8(Flag.OK)))
        self.add_values(pairs.rows, pairs.columns, pairs.values)

    def add_values(self, query: np.ndarray, candidate: np.ndarray, values: np.ndarray) -> None:
        """The pairs may come in any order. A NaN is left out."""
        values = values.astype(self.dtype, copy=False)
        near = np.flatnonzero(values <= self.limits[query])
        if not len(near):
            return
        self._unsorted.append((query[near], candidate[near], values[near]))
        if self.wanted.k is not None:  # Without k the limits never change, so one sort at the end serves.
            self._sort()

    def add_band(self, first_query: int, band: "TopK") -> None:
        """Take in all that was found for some consecutive queries."""
        self._unsorted.append((band.lists.rows + first_query, band.lists.indices, band.lists.distances))
        self._failures.append(band.failures.moved(first_query))
        self.pairs_solved += band.pairs_solved
        self.solvers = total_stats([self.solvers, band.solvers])

    def add_block(self, first_query: int, first_candidate: int, values: np.ndarray) -> None:
        """As `add_values`, for consecutive queries against consecutive candidates. Only the best are sorted."""
        block = np.array(values.astype(self.dtype, copy=False), np.float64, order="C")
        height, width = block.shape
        limits = self.limits[first_query : first_query + height]  # An entry that ties with one may have a lower index.
        backend = SearchBackend.on(self.device if block.size >= MIN_DEVICE_PAIRS else CPU)
        uploaded = backend.device.run(lambda: backend.device.upload(block))
        row, column, _ = backend.shortlist(uploaded, np.arange(height), limits, self.wanted.k or width)
        self.add_values(first_query + row, first_candidate + column, values[row, column])

    def _sort(self) -> None:
        if not self._unsorted:
            return
        old = self._lists
        parts = (old.rows, old.indices, old.distances), *self._unsorted
        query, candidate, values = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((candidate, values, query))
        lists = NeighborLists(np.bincount(query, minlength=len(old.counts)), candidate[order], values[order])
        if k := self.wanted.k:
            ranks = lists.ranks
            self.limits[lists.counts >= k] = lists.distances[ranks == k - 1]
            lists = NeighborLists(np.minimum(lists.counts, k), lists.indices[ranks < k], lists.distances[ranks < k])
        self._lists = lists
        self._unsorted = []
