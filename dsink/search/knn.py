"""Exact nearest neighbours: solve candidates in the order of a lower bound, until that passes the k-th best value.

The *queries* are the rows whose neighbours are wanted, and the *candidates* those that may be neighbours. A query's
*limit* is the value that no neighbour of it exceeds, as far as is known.
"""

from typing import NamedTuple

import numpy as np

from dsink.problem.flags import Flag
from dsink.problem.neighborhood import Neighborhood, SolvedPairs
from dsink.search.bounds import Bounds, RowGroup
from dsink.search.top_k import TopK
from dsink.solvers.base import CheckCancelled
from dsink.solvers.rows import renumbered
from dsink.solvers.values import PairValues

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
    """The search for the neighbours of some consecutive queries. It solves no pair twice.

    If queries and candidates are one collection, `against_itself`, no row is its own neighbour. If the search
    `shares`, it keeps in `shared` what the candidates' own searches need to know of the pairs that it solves, and in
    `covered` the ranges of candidates that need not look at these queries at all.
    """

    def __init__(
        self,
        bounds: Bounds,
        queries: RowGroup,
        wanted: Neighborhood,
        check_cancelled: CheckCancelled,
        against_itself: bool = False,
        shares: bool = False,
    ) -> None:
        spec = bounds.evaluator.spec
        self.nearest = TopK(queries.size, wanted, spec.settings.dtype, bounds.evaluator.device)
        self.shared: list[SolvedPairs] = []
        self.covered: list[tuple[int, int]] = []
        self.earlier = (0, 0)  # The pairs of this many first queries with this many first candidates need no look.
        self._bounds = bounds
        self._queries = queries
        self._check_cancelled = check_cancelled
        self._against_itself = against_itself
        self._is_symmetric = against_itself and spec.cost.symmetric
        self._shares = shares
        self._known = np.array([np.iinfo(np.int64).max])  # The sorted keys of the pairs that have been solved.
        self._allowed: np.ndarray | None = None  # The keys of the only pairs that count, if not all do.
        self._widest_in_vain = 0  # The most candidates among which bounds have failed to pay.

    def take_over(self, pairs: SolvedPairs) -> None:
        """Take in pairs that another search has solved, as if this one had."""
        if self._allowed is not None:
            pairs = pairs.take(np.isin(_keys(pairs.rows - self._queries.start, pairs.columns), self._allowed))
        pairs = pairs.take(self._is_new(pairs.rows - self._queries.start, pairs.columns))
        query = pairs.rows - self._queries.start
        self.nearest.add(query, pairs.columns, PairValues(pairs.values, pairs.flags, pairs.marginal_errors, {}))
        self._remember(query, pairs.columns)

    def search(self, group: RowGroup, runs: list[slice] | None = None) -> None:
        """Find the neighbours among some `runs` of a group's rows, or among all of them."""
        runs = runs or [slice(0, group.size)]
        if self._allowed is not None:
            query, column = np.divmod(self._allowed, 1 << KEY_BITS)
            for run in runs:
                is_here = (column >= group.start + run.start) & (column < group.start + run.stop)
                self._solve(group, query[is_here], column[is_here] - group.start)
            return
        for parts in _bundles(runs, self._bounds.backend.device.is_host):
            width = sum(map(_width, parts))
            is_pruned = width > self._widest_in_vain and self._solve_in_rounds(group, parts)
            for part in parts:
                if not is_pruned:
                    self._widest_in_vain = max(self._widest_in_vain, width)
                    self._solve_all(group, part)
                if not is_pruned or self.nearest.wanted.k is None:  # A radius is one limit for both rows of a pair.
                    self.covered.append((group.start + part.start, group.start + part.stop))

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

    def _solve_in_rounds(self, group: RowGroup, parts: list[slice]) -> bool:
        """Each query takes its most promising candidates first, in rounds that grow. False if too many are left."""
        matrices = []
        for part in parts:
            own_places = self._rows - group.start - part.start if self._against_itself else -1 - self._rows
            matrices.append(self._bounds.first(self._queries, group, part, own_places, self._check_cancelled))
            if matrices[-1] is None:
                return False
        width = sum(map(_width, parts))
        k = self.nearest.wanted.k or width
        is_on_host = self._bounds.backend.device.is_host
        is_rough = bool(np.isinf(self.nearest.limits).any())  # The first round then only finds some limit.
        # The highest of only k values would often be one whose bound was loose, and so a poor limit.
        count = k + k // 2 + 1 if is_rough and is_on_host else 2 * k + 2
        length = MIN_SHORTLIST
        if is_rough:
            length = k + 1 if self._bounds.has_rough_solves else 3 * k + 4
        shares_left = iter(MAX_SHARES_LEFT if not is_rough else (1.0, *MAX_SHARES_LEFT))
        every_query = np.arange(self._queries.size)
        unfinished = [every_query] * len(parts)  # For each part, the queries that may have more candidates in it.
        left = Shortlist(every_query[:0], every_query[:0], np.empty(0))
        taken = 0
        while any(map(len, unfinished)) or len(left.query):
            self._check_cancelled()
            limits = self._limits
            most = next(shares_left, MAX_SHARES_LEFT[-1]) * self._queries.size * width
            length = length if is_on_host else count  # A GPU keeps the bounds, so its pairs are solved at once.
            new = left.take(every_query[:0])
            for at, (part, matrix, queries) in enumerate(zip(parts, matrices, unfinished, strict=True)):
                if len(queries):
                    query, place, bound = self._bounds.backend.shortlist(matrix, queries, limits[queries], length)
                    unfinished[at] = np.flatnonzero(np.bincount(query) == length)
                    new = new.joined(Shortlist(query, place + part.start, bound))
            if self._bounds.has_rough_solves and taken + len(new.query) > most:
                return False
            if len(new.query):
                left = left.joined(self._tightened(group, new.take(np.argsort(new.query, kind="stable"))))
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
        query, column, is_inside = query[is_new], column[is_new], is_inside[is_new]
        if not len(query):
            return
        solved = self._values(group, query, column - group.start, may_drop)
        if may_drop:
            is_solved = solved.values != np.inf
            query = query[is_solved]
            column = column[is_solved]
            solved = solved.take(is_solved)
        self.nearest.count(solved)
        pairs = SolvedPairs(query + first, column, solved.values, solved.flags, solved.marginal_errors)
        if block is None:
            self.take_over(pairs)
        else:
            pairs = self._take_block(pairs, is_inside, slice(group.start + block.start, group.start + block.stop))
        inside = pairs.take(self._is_query(pairs.columns))
        self._remember(inside.rows - first, inside.columns)
        self.take_over(inside.mirrored())
        if self._shares:
            is_needed = ~self._is_query(pairs.columns)
            if self.nearest.wanted.k is None and self._allowed is None:  # These columns will be covered.
                is_needed &= ~(pairs.values.astype(self.nearest.dtype) > self.nearest.limits[0])
            self.shared.append(pairs.take(is_needed).mirrored())

    def _take_block(self, pairs: SolvedPairs, is_inside: np.ndarray, columns: slice) -> SolvedPairs:
        """Take in a block's pairs without sorting them all. Returns those that the other rows may need."""
        query = pairs.rows - self._queries.start
        values = np.full((self._queries.size, columns.stop - columns.start), np.nan)
        values[query, pairs.columns - columns.start] = pairs.values
        self.nearest.add_block(0, columns.start, values)
        is_flagged = pairs.flags != np.uint8(Flag.OK)
        failed = pairs.take(is_flagged)
        self.nearest.add_failures(query[is_flagged], failed.columns, failed.flags, failed.marginal_errors)
        is_needed = is_flagged | is_inside
        if self._shares:
            theirs = TopK(values.shape[1], self.nearest.wanted, self.nearest.dtype, self.nearest.device)
            theirs.add_block(0, 0, values.T)
            is_best = np.zeros(values.shape, bool)
            is_best[theirs.lists.indices, theirs.lists.rows] = True
            is_needed |= is_best[query, pairs.columns - columns.start]
        return pairs.take(is_needed)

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

    def _values(self, group: RowGroup, query: np.ndarray, candidate: np.ndarray, may_drop: bool) -> PairValues:
        # After a fixed number of iterations a value depends on which row is the source. In a mirrored matrix that is
        # the earlier row, and a search must agree with the matrix.
        is_reversed = candidate + group.start < query + self._queries.start
        if not (self._is_symmetric and self._bounds.evaluator.stop.fixed_iterations and is_reversed.any()):
            return self._values_between(self._queries, query, group, candidate, may_drop)
        parts = [self._values_between(group, candidate[is_reversed], self._queries, query[is_reversed])]
        if not is_reversed.all():
            parts.append(self._values_between(self._queries, query[~is_reversed], group, candidate[~is_reversed]))
        return PairValues.joined(parts).take(np.argsort(np.argsort(~is_reversed, kind="stable")))

    def _values_between(
        self, sources: RowGroup, source: np.ndarray, targets: RowGroup, target: np.ndarray, may_drop: bool = False
    ) -> PairValues:
        """Solve pairs on only the rows that they use, since a solver's set-up grows with the rows that it is given."""
        used_sources, source = renumbered(source)
        used_targets, target = renumbered(target)
        self_terms = None
        if sources.self_terms and targets.self_terms:
            self_terms = sources.self_terms.take(used_sources), targets.self_terms.take(used_targets)
        rows = sources.rows[used_sources], targets.rows[used_targets]
        hints = None
        if may_drop:
            limits = self._limits
            column = used_targets + targets.start
            is_query = self._is_query(column)  # Such a pair serves both of its rows.
            target_limits = np.full(len(column), -np.inf)
            target_limits[is_query] = limits[column[is_query] - sources.start]
            hints = self._bounds.hints(targets, used_targets, limits[used_sources], target_limits)
        return self._bounds.evaluator.solve(*rows, source, target, self._check_cancelled, self_terms, hints=hints)


def _bundles(runs: list[slice], may_join: bool) -> list[list[slice]]:
    """The runs in parts, and those in bundles of up to MAX_COLUMNS. A wider bundle gives lower first limits."""
    bundles: list[list[slice]] = []
    for run in runs:
        edges = np.linspace(run.start, run.stop, -(-_width(run) // MAX_COLUMNS) + 1).astype(int).tolist()
        for part in map(slice, edges, edges[1:]):
            if not (may_join and bundles and sum(map(_width, [*bundles[-1], part])) <= MAX_COLUMNS):
                bundles.append([])
            bundles[-1].append(part)
    return bundles


def _width(columns: slice) -> int:
    return columns.stop - columns.start


def _keys(query: np.ndarray, column: np.ndarray) -> np.ndarray:
    return (query.astype(np.int64) << KEY_BITS) + column
