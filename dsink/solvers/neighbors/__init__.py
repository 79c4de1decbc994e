"""Exact nearest neighbours: solve candidates in the order of a lower bound, until it passes the k-th best."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.solvers import ABSOLUTE, OWN_SHARE, Solved, Solver
from dsink.solvers.neighbors.bounds import Planes, WholePlanes, planes_for
from dsink.solvers.neighbors.nearest import Nearest

MOST_CANDIDATES = 16_384  # bounded at a time
MOST_PLANE_ENTRIES = 2**24
CALL_PAIRS = 2**18  # in one call of the solver, where there is no bound to prune by
ROUNDING = 1e-9  # of a bound, relative to its size


class Group(NamedTuple):
    """Consecutive rows of a collection, ready to be searched."""

    start: int
    rows: sparse.csr_array
    own: Solved | None
    planes: Planes | None

    def take(self, which: np.ndarray) -> tuple[sparse.csr_array, Solved | None]:
        own = self.own and Solved(self.own.values[which], self.own.flags[which], self.own.path)
        return self.rows[which], own


class Search(NamedTuple):
    solver: Solver
    itself: bool  # whether queries and candidates are one collection, in which no row is its own neighbour

    @property
    def group_size(self) -> int:
        """How many candidates to give at a time."""
        geometry = self.solver.geometry
        if self.solver.spec.settings.has_dual_bound and planes_for(geometry) is WholePlanes:
            return max(1, min(MOST_CANDIDATES, MOST_PLANE_ENTRIES // geometry.cost.bins))
        return MOST_CANDIDATES

    def group(self, start: int, rows: sparse.csr_array, as_targets: bool, pause: Callable[[], None]) -> Group:
        solver, planes = self.solver, None
        if solver.spec.settings.has_dual_bound:
            kind = planes_for(solver.geometry)
            planes = solver.device.run(lambda: kind(rows, solver.geometry, solver.device, as_targets))
        return Group(start, rows, solver.own(rows, pause) if solver.needs_own else None, planes)

    def bounds(self, queries: Group, candidates: Group, pause: Callable[[], None]) -> np.ndarray:
        """For each pair, a number that its true value is not below."""
        measure, ours, theirs = self.solver.spec, queries.planes, candidates.planes
        assert ours is not None and theirs is not None
        bounds = self.solver.device.run(lambda: np.maximum(ours.under(theirs, pause), theirs.under(ours, pause).T))
        bounds = bounds.astype(np.float64, copy=False)
        bounds -= ROUNDING * (np.abs(bounds) + 1)
        bounds *= measure.reg
        if queries.own and candidates.own:
            # A self term may be low by its tolerance, and a pair whose self term failed must be tried and reported.
            bounds -= np.nan_to_num(queries.own.values, nan=np.inf)[:, None] / 2 + OWN_SHARE * ABSOLUTE * measure.median
            bounds -= np.nan_to_num(candidates.own.values, nan=np.inf) / 2
        return bounds

    def improve(self, nearest: Nearest, queries: Group, candidates: Group, pause: Callable[[], None]) -> None:
        """Enter every one of `candidates` that belongs among the nearest."""
        count, others = queries.rows.shape[0], candidates.rows.shape[0]
        allowed = np.ones((count, others), bool)
        if self.itself:
            allowed = np.arange(count)[:, None] + queries.start != np.arange(others) + candidates.start
        if queries.planes is None:
            step = max(1, CALL_PAIRS // count)
            for start in range(0, others, step):
                query, candidate = np.nonzero(allowed[:, start : start + step])
                self._solve(nearest, queries, candidates, query, candidate + start, pause)
            return

        bounds = np.where(allowed, self.bounds(queries, candidates, pause), np.inf)
        # The most promising come first, so that few of the rest are left to sort.
        batch = min(2 * nearest.indices.shape[1] + 2, others)
        query, candidate = np.repeat(np.arange(count), batch), np.argpartition(bounds, batch - 1)[:, :batch].ravel()
        hopeful = bounds[query, candidate] < nearest.to_beat[query]
        self._solve(nearest, queries, candidates, query[hopeful], candidate[hopeful], pause)
        bounds[query, candidate] = np.inf
        query, candidate = np.nonzero(bounds < nearest.to_beat[:, None])
        order = np.lexsort((bounds[query, candidate], query))
        query, candidate = query[order], candidate[order]
        while len(query):
            batch *= 2
            now = np.arange(len(query)) - np.searchsorted(query, query) < batch
            self._solve(nearest, queries, candidates, query[now], candidate[now], pause)
            later = ~now & (bounds[query, candidate] < nearest.to_beat[query])
            query, candidate = query[later], candidate[later]

    def _solve(
        self,
        nearest: Nearest,
        queries: Group,
        candidates: Group,
        query: np.ndarray,
        candidate: np.ndarray,
        pause: Callable[[], None],
    ) -> None:
        measure, backward = self.solver.spec, np.zeros(len(query), bool)
        if self.itself and measure.settings.iterations and measure.cost.symmetric:
            backward = candidate + candidates.start < query + queries.start  # the lower row is the source
        for reverse in (False, True):
            ours, theirs = query[backward == reverse], candidate[backward == reverse]
            if len(ours):
                sides = (queries, ours), (candidates, theirs)
                solved = self._values(*sides[reverse], *sides[not reverse], pause)
                nearest.offer(ours, theirs + candidates.start, *solved)

    def _values(
        self, first: Group, source: np.ndarray, second: Group, target: np.ndarray, pause: Callable[[], None]
    ) -> Solved:
        (source_rows, i), (target_rows, j) = (np.unique(side, return_inverse=True) for side in (source, target))
        (sources, source_own), (targets, target_own) = first.take(source_rows), second.take(target_rows)
        wanted = np.zeros((len(source_rows), len(target_rows)), bool)
        wanted[i, j] = True
        own = (source_own, target_own) if source_own and target_own else None
        values, flags, path = self.solver.solve(sources, targets, wanted, pause, own)
        rank = np.argsort(np.lexsort((j, i)))
        return Solved(values[rank], flags[rank], path)
