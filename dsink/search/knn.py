"""Exact nearest neighbours: solve candidates in the order of a lower bound, until that passes the k-th best value."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.search.bounds import DenseDualBounds, DualBounds, dual_bounds_for
from dsink.search.top_k import TopK
from dsink.solvers.base import CheckCancelled
from dsink.solvers.stopping import ABSOLUTE_TOLERANCE
from dsink.solvers.values import SELF_TERM_SHARE, Evaluator, PairValues

MAX_GROUP_ROWS = 16_384  # Candidates are bounded this many at a time.
MAX_GROUP_ENTRIES = 2**24  # A group has fewer rows if their dense bounds would be larger than this.
CALL_PAIRS = 2**18  # Where there is no bound to prune by, this many pairs are solved at a time.
BOUND_ROUNDING = 1e-9  # A bound is lowered by this share of its size.


class RowGroup(NamedTuple):
    """Consecutive rows of a collection, with what a search needs of them."""

    start: int
    rows: sparse.csr_array
    self_terms: PairValues | None
    dual_bounds: DualBounds | None


class KnnSearch(NamedTuple):
    """The *queries* are the rows whose neighbours are wanted, and the *candidates* those that may be neighbours."""

    evaluator: Evaluator
    against_itself: bool  # Whether both are one collection, in which no row is its own neighbour.

    @property
    def group_size(self) -> int:
        """How many candidates to give `improve` at a time."""
        geometry = self.evaluator.geometry
        if self.evaluator.spec.has_dual_bound and dual_bounds_for(geometry) is DenseDualBounds:
            return max(1, min(MAX_GROUP_ROWS, MAX_GROUP_ENTRIES // geometry.cost.bins))
        return MAX_GROUP_ROWS

    def group(self, start: int, rows: sparse.csr_array, as_targets: bool, check_cancelled: CheckCancelled) -> RowGroup:
        """Prepare rows to be queries, or with `as_targets` to be candidates."""
        evaluator = self.evaluator
        dual_bounds = None
        if evaluator.spec.has_dual_bound:
            kind = dual_bounds_for(evaluator.geometry)
            dual_bounds = evaluator.device.run(lambda: kind(rows, evaluator.geometry, evaluator.device, as_targets))
        self_terms = evaluator.self_terms(rows, check_cancelled) if evaluator.needs_self_terms else None
        return RowGroup(start, rows, self_terms, dual_bounds)

    def lower_bounds(self, queries: RowGroup, candidates: RowGroup, check_cancelled: CheckCancelled) -> np.ndarray:
        """For each query and candidate, a number that their true value is not below."""
        spec = self.evaluator.spec

        def larger_of_both_sides() -> np.ndarray:
            assert queries.dual_bounds is not None and candidates.dual_bounds is not None
            from_queries = queries.dual_bounds.against(candidates.dual_bounds, check_cancelled)
            from_candidates = candidates.dual_bounds.against(queries.dual_bounds, check_cancelled)
            return np.maximum(from_queries, from_candidates.T)

        bounds = self.evaluator.device.run(larger_of_both_sides).astype(np.float64, copy=False)
        bounds -= BOUND_ROUNDING * (np.abs(bounds) + 1)
        bounds *= spec.reg
        if queries.self_terms and candidates.self_terms:
            # A self term may be low by its tolerance. A pair whose self term failed must be tried, and so reported.
            self_term_error = SELF_TERM_SHARE * ABSOLUTE_TOLERANCE * spec.median
            bounds -= np.nan_to_num(queries.self_terms.values, nan=np.inf)[:, None] / 2 + self_term_error
            bounds -= np.nan_to_num(candidates.self_terms.values, nan=np.inf) / 2
        return bounds

    def improve(self, nearest: TopK, queries: RowGroup, candidates: RowGroup, check_cancelled: CheckCancelled) -> None:
        """Add to `nearest` every one of these candidates that belongs there."""
        n_queries = queries.rows.shape[0]
        n_candidates = candidates.rows.shape[0]
        allowed = np.ones((n_queries, n_candidates), bool)
        if self.against_itself:
            allowed = np.arange(n_queries)[:, None] + queries.start != np.arange(n_candidates) + candidates.start

        def solve(query: np.ndarray, candidate: np.ndarray) -> None:
            self._solve(nearest, queries, candidates, query, candidate, check_cancelled)

        if queries.dual_bounds is None:
            step = max(1, CALL_PAIRS // n_queries)
            for start in range(0, n_candidates, step):
                query, candidate = np.nonzero(allowed[:, start : start + step])
                solve(query, candidate + start)
            return

        # Each query's most promising candidates come first, so that few of the rest are left to sort.
        bounds = np.where(allowed, self.lower_bounds(queries, candidates, check_cancelled), np.inf)
        per_query = min(2 * nearest.indices.shape[1] + 2, n_candidates)
        query = np.repeat(np.arange(n_queries), per_query)
        candidate = np.argpartition(bounds, per_query - 1)[:, :per_query].ravel()
        may_be_near = bounds[query, candidate] < nearest.kth_distances[query]
        solve(query[may_be_near], candidate[may_be_near])
        bounds[query, candidate] = np.inf

        # The rest follow in the order of their bounds, in rounds that double in size.
        query, candidate = np.nonzero(bounds < nearest.kth_distances[:, None])
        order = np.lexsort((bounds[query, candidate], query))
        query = query[order]
        candidate = candidate[order]
        while len(query):
            per_query *= 2
            now = np.arange(len(query)) - np.searchsorted(query, query) < per_query
            solve(query[now], candidate[now])
            later = ~now & (bounds[query, candidate] < nearest.kth_distances[query])
            query = query[later]
            candidate = candidate[later]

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
        is_reversed = np.zeros(len(query), bool)
        if self.against_itself and self.evaluator.stop.fixed_iterations and self.evaluator.spec.cost.symmetric:
            is_reversed = candidate + candidates.start < query + queries.start
        if not is_reversed.all():
            solved = self._values(queries, query[~is_reversed], candidates, candidate[~is_reversed], check_cancelled)
            nearest.add(query[~is_reversed], candidate[~is_reversed] + candidates.start, solved)
        if is_reversed.any():
            solved = self._values(candidates, candidate[is_reversed], queries, query[is_reversed], check_cancelled)
            nearest.add(query[is_reversed], candidate[is_reversed] + candidates.start, solved)

    def _values(
        self,
        sources: RowGroup,
        source: np.ndarray,
        targets: RowGroup,
        target: np.ndarray,
        check_cancelled: CheckCancelled,
    ) -> PairValues:
        """Solve pairs on only the rows that they use, since a solver's set-up grows with the rows that it is given."""
        used_sources, source = np.unique(source, return_inverse=True)
        used_targets, target = np.unique(target, return_inverse=True)
        self_terms = None
        if sources.self_terms and targets.self_terms:
            self_terms = sources.self_terms.take(used_sources), targets.self_terms.take(used_targets)
        return self.evaluator.solve(
            sources.rows[used_sources], targets.rows[used_targets], source, target, check_cancelled, self_terms
        )
