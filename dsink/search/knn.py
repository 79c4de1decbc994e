"""Exact nearest neighbours: solve candidates in the order of a lower bound, until that passes the k-th best value."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from dsink.devices import CPU, Array
from dsink.samples.clouds import Rows
from dsink.search.backend import DualBounds, SearchBackend, has_dense_bounds
from dsink.search.top_k import TopK
from dsink.solvers.base import CheckCancelled
from dsink.solvers.rows import renumbered
from dsink.solvers.stopping import ABSOLUTE_TOLERANCE
from dsink.solvers.values import SELF_TERM_SHARE, Evaluator, PairValues

MAX_GROUP_ROWS = 16_384  # Candidates are bounded this many at a time.
MAX_GROUP_ENTRIES = 2**24  # A group has fewer rows if their dense bounds would be larger than this.
CALL_PAIRS = 2**18  # Where there is no bound to prune by, this many pairs are solved at a time.


class RowGroup(NamedTuple):
    """Consecutive rows of a collection, with what a search needs of them."""

    start: int
    rows: Rows
    self_terms: PairValues | None
    dual_bounds: DualBounds | None


class KnnSearch(NamedTuple):
    """The *queries* are the rows whose neighbours are wanted, and the *candidates* those that may be neighbours."""

    evaluator: Evaluator
    against_itself: bool  # Whether both are one collection, in which no row is its own neighbour.

    @property
    def backend(self) -> SearchBackend:
        return SearchBackend.on(CPU if self.evaluator.spec.is_between_clouds else self.evaluator.device)

    @property
    def group_size(self) -> int:
        """How many candidates to give `improve` at a time."""
        geometry = self.evaluator.geometry
        if self.evaluator.spec.has_dual_bound and has_dense_bounds(geometry):
            return max(1, min(MAX_GROUP_ROWS, MAX_GROUP_ENTRIES // geometry.cost.bins))
        return MAX_GROUP_ROWS

    def group(
        self,
        start: int,
        rows: Rows,
        as_targets: bool,
        check_cancelled: CheckCancelled,
        self_terms: PairValues | None = None,
    ) -> RowGroup:
        """Prepare rows to be queries, or with `as_targets` to be candidates. A caller may have their `self_terms`."""
        evaluator = self.evaluator
        dual_bounds = None
        if evaluator.spec.has_dual_bound:
            dual_bounds = self.backend.dual_bounds(rows, evaluator.geometry, as_targets)
        if self_terms is None and evaluator.needs_self_terms:
            self_terms = evaluator.self_terms(rows, check_cancelled)
        return RowGroup(start, rows, self_terms, dual_bounds)

    def lower_bounds(self, queries: RowGroup, candidates: RowGroup, check_cancelled: CheckCancelled) -> Array:
        """For each query and candidate, a number that their true value is not below, in units of reg.

        The array is on the backend's device. A row's bound against itself is infinite if it may not be its neighbour.
        """
        spec = self.evaluator.spec
        if spec.has_mean_bound:
            bounds = cdist(queries.rows.means, candidates.rows.means, spec.cost.description()["metric"]) / spec.reg
            bounds[self._own_places(queries, candidates)[:, None] == np.arange(bounds.shape[1])] = np.inf
            return bounds
        assert queries.dual_bounds is not None and candidates.dual_bounds is not None
        query_offsets = np.zeros(queries.rows.shape[0])
        candidate_offsets = np.zeros(candidates.rows.shape[0])
        if queries.self_terms and candidates.self_terms:
            # A self term may be low by its tolerance. A pair whose self term failed must be tried, and so reported.
            self_term_error = SELF_TERM_SHARE * ABSOLUTE_TOLERANCE * spec.median
            query_offsets = (np.nan_to_num(queries.self_terms.values, nan=np.inf) / 2 + self_term_error) / spec.reg
            candidate_offsets = np.nan_to_num(candidates.self_terms.values, nan=np.inf) / 2 / spec.reg
        return self.backend.lower_bounds(
            queries.dual_bounds,
            candidates.dual_bounds,
            (query_offsets, candidate_offsets),
            self._own_places(queries, candidates),
            check_cancelled,
        )

    def improve(self, nearest: TopK, queries: RowGroup, candidates: RowGroup, check_cancelled: CheckCancelled) -> None:
        """Add to `nearest` every one of these candidates that belongs there."""
        n_queries = queries.rows.shape[0]
        n_candidates = candidates.rows.shape[0]
        if queries.dual_bounds is None and not self.evaluator.spec.has_mean_bound:
            own_places = self._own_places(queries, candidates)
            step = max(1, CALL_PAIRS // n_queries)
            for start in range(0, n_candidates, step):
                columns = np.arange(start, min(start + step, n_candidates))
                allowed = own_places[:, None] != columns
                query = np.repeat(np.arange(n_queries), np.count_nonzero(allowed, axis=1))
                candidate = np.broadcast_to(columns, allowed.shape)[allowed]
                self._solve(nearest, queries, candidates, query, candidate, check_cancelled)
            return

        # Each query takes its most promising candidates first, in rounds that double in size.
        bounds = self.lower_bounds(queries, candidates, check_cancelled)
        unfinished = np.arange(n_queries)
        per_query = 2 * nearest.wanted.k + 2 if nearest.wanted.k else n_candidates
        while len(unfinished):
            limits = np.nextafter(nearest.limits[unfinished] / self.evaluator.spec.reg, np.inf)
            query, candidate = self.backend.take_smallest(bounds, unfinished, limits, per_query)
            self._solve(nearest, queries, candidates, query, candidate, check_cancelled)
            unfinished = np.flatnonzero(np.bincount(query) == per_query)
            per_query *= 2

    def _own_places(self, queries: RowGroup, candidates: RowGroup) -> np.ndarray:
        """Where each query is among the candidates. The number is out of range if it is not one of them."""
        if not self.against_itself:
            return np.full(queries.rows.shape[0], -1)
        return np.arange(queries.rows.shape[0]) + queries.start - candidates.start

    def _solve(
        self,
        nearest: TopK,
        queries: RowGroup,
        candidates: RowGroup,
        query: np.ndarray,
        candidate: np.ndarray,
        check_cancelled: CheckCancelled,
    ) -> None:
        # After a fixed number of iterations a value depends on which row is the source. In a mirrored matrix that is
        # the earlier row, and a search must agree with the matrix.
        if self.against_itself and self.evaluator.stop.fixed_iterations and self.evaluator.spec.cost.symmetric:
            is_reversed = candidate + candidates.start < query + queries.start
            if is_reversed.any():
                solved = self._values(candidates, candidate[is_reversed], queries, query[is_reversed], check_cancelled)
                nearest.count(solved)
                nearest.add(query[is_reversed], candidate[is_reversed] + candidates.start, solved)
            query = query[~is_reversed]
            candidate = candidate[~is_reversed]
        if len(query):
            solved = self._values(queries, query, candidates, candidate, check_cancelled)
            nearest.count(solved)
            nearest.add(query, candidate + candidates.start, solved)

    def _values(
        self,
        sources: RowGroup,
        source: np.ndarray,
        targets: RowGroup,
        target: np.ndarray,
        check_cancelled: CheckCancelled,
    ) -> PairValues:
        """Solve pairs on only the rows that they use, since a solver's set-up grows with the rows that it is given."""
        used_sources, source = renumbered(source)
        used_targets, target = renumbered(target)
        self_terms = None
        if sources.self_terms and targets.self_terms:
            self_terms = sources.self_terms.take(used_sources), targets.self_terms.take(used_targets)
        return self.evaluator.solve(
            sources.rows[used_sources], targets.rows[used_targets], source, target, check_cancelled, self_terms
        )
