"""Exact nearest neighbours: solve candidates in the order of a lower bound, until that passes the k-th best value.

The *queries* are the rows whose neighbours are wanted, and the *candidates* those that may be neighbours. A query's
*limit* is the value that no neighbour of it exceeds, as far as is known.
"""

from typing import NamedTuple

import numpy as np

from dsink.outcomes import PlacedValues
from dsink.problem.flags import Flag
from dsink.problem.neighborhood import Neighborhood
from dsink.search.bounds import Bounds, RowGroup
from dsink.search.top_k import TopK
from dsink.solvers.base import CheckCancelled, SearchHints
from dsink.solvers.pair_sets import PairList

MAX_COLUMNS = 32_768  # The bounds against this many candidates are held at once.
CALL_PAIRS = 2**18  # Where there is no bound to prune by, this many pairs are solved at a time.
MIN_SHORTLIST = 512
KEY_BITS = 40  # A pair's key is its query, shifted by this, plus its column.
# Pairs that lie side by side are solved sooner than scattered ones. So all of them are solved if the bounds leave more
# than this share: the first number while the limits are still rough, and the second afterwards.
MAX_SHARES_LEFT = (0.9, 0.5)


class Shortlist(NamedTuple):
    """Pairs that have not been ruled out, by their positions in the queries and in the candidates' group."""

    query: np.ndarray
    candidate: np.ndarray
    bound: np.ndarray

    def take(self, which: np.ndarray) -> "Shortlist":
        return Shortlist(self.query[which], self.candidate[which], self.bound[which])

    def joined(self, other: "Shortlist") -> "Shortlist":
        return Shortlist(*map(np.concatenate, zip(self, other, strict=True)))

    def split(self, count: int) -> tuple["Shortlist", "Shortlist"]:
        """Each query's `count` pairs with the lowest bounds, and the rest."""
        ordered = self.take(np.lexsort((self.bound, self.query)))
        is_best = np.arange(len(ordered.query)) - np.searchsorted(ordered.query, ordered.query) < count
        return ordered.take(is_best), ordered.take(~is_best)


class BandSearch:
    """The search for the neighbours of a *band*, which is some consecutive queries. It solves no pair twice.

    If queries and candidates are one collection, no row is its own neighbour.
    """

    def __init__(
        self, bounds: Bounds, queries: RowGroup, wanted: Neighborhood, check_cancelled: CheckCancelled
    ) -> None:
        against_itself = bounds.evaluator.against_itself
        spec = bounds.evaluator.spec
        self.nearest = TopK(queries.size, wanted, spec.settings.dtype, bounds.evaluator.device)
        self.earlier = (0, 0)  # The pairs of this many first queries with this many first candidates need no look.
        self._bounds = bounds
        self._queries = queries
        self._check_cancelled = check_cancelled
        self._against_itself = against_itself
        self._is_symmetric = against_itself and spec.cost.symmetric
        self._known = np.array([np.iinfo(np.int64).max])  # The sorted keys of the pairs that have been solved.
        self._allowed: np.ndarray | None = None  # The keys of the only pairs that count, if not all do.
        self._widest_in_vain = 0  # The most candidates among which bounds have failed to pay.

    def take_over(self, pairs: PlacedValues) -> None:
        """Take in pairs that another search has solved, as if this one had."""
        pairs = pairs.moved(-self._queries.start)
        if self._allowed is not None:
            pairs = pairs.take(np.isin(_keys(pairs.rows, pairs.columns), self._allowed))
        pairs = pairs.take(self._is_new(pairs.rows, pairs.columns))
        self.nearest.add(pairs)
        self._remember(pairs.rows, pairs.columns)

    def search(self, group: RowGroup) -> None:
        """Find the neighbours among a group's rows."""
        if self._allowed is not None:
            query, column = np.divmod(self._allowed, 1 << KEY_BITS)
            is_here = (column >= group.start) & (column < group.start + group.size)
            self._solve(group, query[is_here], column[is_here] - group.start)
            return
        first = max(self.first_new_column - group.start, 0)
        edges = np.linspace(first, group.size, -((first - group.size) // MAX_COLUMNS) + 1).astype(int).tolist()
        for columns in map(slice, edges, edges[1:]):
            width = columns.stop - columns.start
            if width <= self._widest_in_vain or not self._solve_in_rounds(group, columns):
                self._widest_in_vain = max(self._widest_in_vain, width)
                self._solve_all(group, columns)

    @property
    def first_new_column(self) -> int:
        """The candidates before this one need no look for any of the queries."""
        return self.earlier[1] if self.earlier[0] >= self._queries.size else 0

    def restrict(self, query: np.ndarray, column: np.ndarray) -> None:
        """Rank only these pairs, and all of them. Call this before anything else."""
        self._allowed = _keys(query, column)

    @property
    def _rows(self) -> np.ndarray:
        return self._queries.start + np.arange(self._queries.size)

    @property
    def _limits(self) -> np.ndarray:
        """In units of reg. A value that rounds to the limit may still displace one with a higher index."""
        limits = self.nearest.limits
        return (limits + np.abs(limits) * np.finfo(self.nearest.dtype).eps) / self._bounds.evaluator.spec.reg

    def _solve_in_rounds(self, group: RowGroup, columns: slice) -> bool:
        """Each query takes its most promising candidates first, in rounds that grow. False if too many are left."""
        own_places = self._rows - group.start - columns.start if self._against_itself else -1 - self._rows
        matrix = self._bounds.first(self._queries, group, columns, own_places, self._check_cancelled)
        if matrix is None:
            return False
        width = columns.stop - columns.start
        k = self.nearest.wanted.k or width
        is_on_host = self._bounds.backend.device.is_host
        is_rough = bool(np.isinf(self.nearest.limits).any())  # The first round then only finds some limit.
        # The highest of only k values would often be one whose bound was loose, and so a poor limit.
        count = k + k // 2 + 1 if is_rough and is_on_host else 2 * k + 2
        length = MIN_SHORTLIST
        if is_rough:
            length = k + 1 if self._bounds.has_rough_solves else 3 * k + 4
        shares_left = iter(MAX_SHARES_LEFT if not is_rough else (1.0, *MAX_SHARES_LEFT))
        unfinished = np.arange(self._queries.size)  # The queries that may have more candidates.
        left = Shortlist(unfinished[:0], unfinished[:0], np.empty(0))
        taken = 0
        while len(unfinished) or len(left.query):
            self._check_cancelled()
            limits = self._limits
            most = next(shares_left, MAX_SHARES_LEFT[-1]) * self._queries.size * width
            length = length if is_on_host else count  # A GPU keeps the bounds, so its pairs are solved at once.
            if len(unfinished):
                query, place, bound = self._bounds.backend.shortlist(matrix, unfinished, limits[unfinished], length)
                unfinished = np.flatnonzero(np.bincount(query) == length)
                if self._bounds.has_rough_solves and taken + len(query) > most:
                    return False
                if len(query):
                    new = Shortlist(query, place + columns.start, bound).take(np.argsort(query, kind="stable"))
                    left = left.joined(self._tightened(group, new))
            left = left.take(left.bound <= limits[left.query])
            if taken + len(left.query) > most:
                return False
            chosen, left = left.split(count)
            self._solve(group, chosen.query, chosen.candidate, may_drop=True)
            taken += len(chosen.query)
            count *= 2
            length = max(4 * length, MIN_SHORTLIST)
        return True

    def _tightened(self, group: RowGroup, pairs: Shortlist) -> Shortlist:
        pairs = pairs.take(self._is_new(pairs.query, pairs.candidate + group.start))
        limits = self._limits[pairs.query]
        second = self._bounds.second(self._queries, group, pairs.query, pairs.candidate, limits, self._check_cancelled)
        return pairs._replace(bound=np.fmax(pairs.bound, second))

    def _solve_all(self, group: RowGroup, columns: slice) -> None:
        step = max(1, CALL_PAIRS // self._queries.size)
        for start in range(columns.start, columns.stop, step):
            width = min(step, columns.stop - start)
            query, place = np.divmod(np.arange(self._queries.size * width), width)
            self._solve(group, query, place + start, slice(start, start + width))

    def _solve(
        self,
        group: RowGroup,
        query: np.ndarray,
        candidate: np.ndarray,
        block: slice | None = None,
        may_drop: bool = False,
    ) -> None:
        """Solve those of the pairs that are new. With `block`, they are all the pairs of those columns.

        If it `may_drop`, a pair is left unsolved as soon as its iterations prove that it is beyond the limit.
        """
        first = self._queries.start
        column = candidate + group.start
        is_new = self._is_new(query, column)
        is_inside = self._is_query(column)
        # Of two queries that choose each other, only the first solves their pair.
        is_mutual = np.isin(_keys(column - first, query + first)[is_inside], _keys(query, column)[is_inside])
        is_new[is_inside] &= ~is_mutual | (query + first < column)[is_inside]
        query = query[is_new]
        column = column[is_new]
        if not len(query):
            return
        listed = PairList(query, column - group.start, self._hints(group) if may_drop else None)
        solved = self._bounds.evaluator.solve(self._queries.rows, group.rows, listed, self._check_cancelled)
        if may_drop:
            is_solved = solved.values != np.inf
            query = query[is_solved]
            column = column[is_solved]
            solved = solved.take(is_solved)
        self.nearest.count(solved)
        pairs = PlacedValues.of(query + first, column, solved)
        if block is None:
            self.take_over(pairs)
        else:
            self._take_block(pairs.moved(-first), slice(group.start + block.start, group.start + block.stop))
        inside = pairs.take(self._is_query(pairs.columns))
        self._remember(inside.rows - first, inside.columns)
        self.take_over(inside.mirrored())

    def _take_block(self, pairs: PlacedValues, columns: slice) -> None:
        """Take in the pairs of the queries with some consecutive candidates, without sorting them all."""
        values = np.full((self._queries.size, columns.stop - columns.start), np.nan)
        values[pairs.rows, pairs.columns - columns.start] = pairs.values
        self.nearest.add_block(0, columns.start, values)
        self.nearest.add(pairs.take(pairs.flags != np.uint8(Flag.OK)))

    def _is_query(self, column: np.ndarray) -> np.ndarray:
        """Whether each candidate is one of the queries, so that its pair serves both."""
        first = self._queries.start
        return (column >= first) & (column < first + self._queries.size) & self._is_symmetric

    def _is_new(self, query: np.ndarray, column: np.ndarray) -> np.ndarray:
        keys = _keys(query, column)
        is_new = self._known[np.searchsorted(self._known, keys)] != keys
        is_new &= (query >= self.earlier[0]) | (column >= self.earlier[1])
        return is_new & (query + self._queries.start != column) if self._against_itself else is_new

    def _remember(self, query: np.ndarray, column: np.ndarray) -> None:
        self._known = np.sort(np.concatenate([self._known, _keys(query, column)]))

    def _hints(self, group: RowGroup) -> SearchHints | None:
        """A pair of two queries serves both of its rows, so it may be dropped only beyond both of their limits."""
        limits = self._limits
        column = np.arange(group.start, group.start + group.size)
        is_query = self._is_query(column)
        candidate_limits = np.full(group.size, -np.inf)
        candidate_limits[is_query] = limits[column[is_query] - self._queries.start]
        return self._bounds.hints(group, limits, candidate_limits)


def _keys(query: np.ndarray, column: np.ndarray) -> np.ndarray:
    return (query.astype(np.int64) << KEY_BITS) + column
