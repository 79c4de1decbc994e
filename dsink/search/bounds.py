"""Which lower bounds a search uses, and what they need of each row.

A row's *plane* has a number for each bin, and its product with another row is a lower bound on their objective.
A *first* bound is found for every pair, by a matrix product. A *second* one is tighter and slower, and is found for
only the pairs that the first leaves. All are in units of reg.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from dsink.costs import Matrix
from dsink.devices import CPU, Array
from dsink.problem.formulation import Exact, KLBounded
from dsink.problem.sizing import ENTRIES_PER_PAIR
from dsink.samples.rows import Rows
from dsink.search import backend
from dsink.search.backend import DualBounds, SearchBackend
from dsink.search.dual_loop import Strips, dual_bounds
from dsink.search.low_rank import RANK, LowRankBounds
from dsink.search.rough_solves import exact_bounds, rough_duals
from dsink.solvers.array.bounds import (
    BOUND_ROUNDING,
    DenseDualBounds,
    NearestBinBounds,
    SparseDualBounds,
    dense_planes,
    on_used_bins,
)
from dsink.solvers.base import CheckCancelled, SearchHints
from dsink.solvers.evaluator import Evaluator
from dsink.solvers.geometry import COST_BLOCK_ENTRIES, WHOLE_BINS, KeptCost

MAX_GROUP_ROWS = 65_536
MAX_GROUP_ENTRIES = 2**26  # Of a group's planes. Its rows have at most a quarter as many.
MAX_KEPT_COSTS = 2**27
GPU_GROUP_SHARE = 4  # A group on a GPU is this many times smaller.
MIN_LOW_RANK_ROWS = 4096
MIN_EXACT_BOUND_ENTRIES = 1000  # The simplex solves a smaller plan about as soon as it could be bounded.

# Bounds that compute a block of the cost are used only if they should take at most this share of the solving's time.
MAX_BOUND_SHARE = 0.3
COST_ENTRY_WORK = 12  # An entry of such a block takes as long as this many entries of a plan take to solve.


class RowGroup(NamedTuple):
    """Consecutive rows of a collection, with what a search needs of them."""

    start: int
    rows: Rows
    offsets: np.ndarray  # What each row takes off its pairs' bounds. It is infinite if they must all be tried.
    dual_bounds: DualBounds | None
    low_rank: LowRankBounds | None = None

    @property
    def size(self) -> int:
        return len(self.rows)

    def part(self, rows: slice) -> "RowGroup":
        """Some of the rows, counted from the group's first."""
        bounds = None if self.dual_bounds is None else self.dual_bounds[rows]
        return RowGroup(self.start + rows.start, self.rows.take(rows), self.offsets[rows], bounds)


@dataclass(frozen=True)
class Bounds:
    """The bounds of one search, whose rows fill about `support` bins each. Without `is_wanted` there are none."""

    evaluator: Evaluator
    support: float
    is_wanted: bool = True

    @cached_property
    def backend(self) -> SearchBackend:
        return SearchBackend.on(self.evaluator.device if self.evaluator.spec.has_dual_bound else CPU)

    @property
    def has_planes(self) -> bool:
        spec = self.evaluator.spec
        if spec.has_transport_bound:  # Where a grid is solved axis by axis, the nearest bins take longer to find.
            return self.is_wanted and not (spec.is_solved_by_axes and self.is_dense)
        return self.is_wanted and spec.has_dual_bound

    @property
    def is_dense(self) -> bool:
        """Whether a row's plane is kept over every bin."""
        return backend.has_dense_bounds(self.evaluator.geometry, self.support)

    @property
    def has_few_bins(self) -> bool:
        """Whether the host holds the planes and all of K."""
        is_on_host = self.has_planes and self.backend.device.is_host
        return is_on_host and self.is_dense and self.evaluator.spec.cost.bins <= WHOLE_BINS

    @property
    def has_rough_solves(self) -> bool:
        """Whether the second bound is a solve that stops early. It needs a limit, and is too slow for most pairs."""
        is_on_host = self.has_planes and self.evaluator.device.is_host
        return is_on_host and self.evaluator.spec.has_dual_bound and not self.has_few_bins

    @property
    def row_bytes(self) -> float:
        """About the memory of a histogram in a group."""
        planes = self.evaluator.spec.cost.bins if self.has_planes and self.is_dense else 0
        return 16 * self.support + 4 * planes

    @property
    def group_size(self) -> int:
        size = min(MAX_GROUP_ROWS, 6 * MAX_GROUP_ENTRIES / self.row_bytes)
        return max(int(size if self.evaluator.device.is_host else size / GPU_GROUP_SHARE), 1)

    def planes(self, rows: Rows, as_targets: bool) -> np.ndarray | None:
        """The slow part of `group`, if there is one that can be done a few rows at a time."""
        geometry = self.evaluator.geometry
        if not self.has_few_bins:
            return None
        if self.evaluator.spec.has_dual_bound:
            return dense_planes(rows.weights, geometry, as_targets)
        bounds = NearestBinBounds(rows.weights, geometry, as_targets)
        return bounds.planes(bounds.cost_to(np.arange(geometry.cost.bins)))

    def group(self, start: int, rows: Rows, as_targets: bool, planes: np.ndarray | None = None) -> RowGroup:
        """Make prepared rows into queries, or with `as_targets` into candidates. A caller may have their `planes`."""
        evaluator = self.evaluator
        spec = evaluator.spec
        weights = rows.weights
        offsets = evaluator.bound_offsets(rows)
        group = RowGroup(start, rows, offsets, None)
        if not self.has_planes:
            return group
        if planes is None:
            planes = self.planes(rows, as_targets)
        if planes is not None:
            # The second bound reads 32-bit indices, and would otherwise make a copy of them at every call.
            weights = sparse.csr_array(
                (weights.data, *sparse.safely_cast_index_arrays(weights, np.int32)), weights.shape
            )
            bounds = DenseDualBounds(weights, evaluator.geometry, as_targets, planes)
            is_large = as_targets and group.size >= MIN_LOW_RANK_ROWS and spec.cost.bins > 2 * RANK
            low_rank = LowRankBounds.of(bounds, offsets) if is_large and spec.has_dual_bound else None
            return group._replace(rows=replace(rows, weights=weights), dual_bounds=bounds, low_rank=low_rank)
        if spec.has_transport_bound:
            return group._replace(dual_bounds=NearestBinBounds(weights, evaluator.geometry, as_targets))
        return group._replace(
            dual_bounds=self.backend.dual_bounds(weights, evaluator.geometry, as_targets, self.is_dense)
        )

    def among_themselves(self, group: RowGroup) -> tuple[RowGroup, list[Callable[[], None]]]:
        """A group whose rows meet only each other, under a symmetric cost, may keep its planes on the bins in use.

        The costs among those bins are then kept too, if they fit, since scattered pairs would compute each many times.
        The group is ready once each of the functions has been called. Threads may share them out.
        """
        bounds = group.dual_bounds
        if not isinstance(bounds, SparseDualBounds):
            return group, []
        bins, rows = on_used_bins(group.rows.weights)
        if not self._repays(len(bins) ** 2, group.size**2 / 2):
            return group._replace(dual_bounds=None), []
        if not 0 < group.size * len(bins) <= MAX_GROUP_ENTRIES:
            return group, []
        geometry = self.evaluator.geometry
        planes = np.empty(rows.shape, np.float32)
        is_kept = len(bins) ** 2 <= MAX_KEPT_COSTS and self.evaluator.spec.settings.dtype == "float32"
        kept = None
        if is_kept and self.evaluator.spec.settings.has_reg and not isinstance(geometry.cost, Matrix):
            kept = geometry.kept = KeptCost(bins, np.empty((len(bins), len(bins)), np.float32))

        def fill(part: slice) -> None:
            cost = geometry.block(bins, bins[part])
            if kept:
                with np.errstate(over="ignore"):
                    kept.entries[:, part] = cost
            planes[:, part] = bounds.planes(cost)

        step = max(COST_BLOCK_ENTRIES // len(bounds.own_bins), 1)
        jobs: list[Callable[[], None]] = [partial(fill, slice(at, at + step)) for at in range(0, len(bins), step)]
        return group._replace(dual_bounds=DenseDualBounds(rows, geometry, True, planes)), jobs

    def first(
        self,
        queries: RowGroup,
        candidates: RowGroup,
        columns: slice,
        own_places: np.ndarray,
        check_cancelled: CheckCancelled,
    ) -> Array | None:
        """For each query and each of some candidates, a number that their value is not below. None if none would pay.

        The array is on the backend's device. It is infinite at a query's own place among the `columns`, if it has one.
        """
        spec = self.evaluator.spec
        if spec.has_mean_bound and self.is_wanted:
            metric = spec.cost.description()["metric"]
            bounds = cdist(queries.rows.means, candidates.rows.means[columns], metric) / spec.reg
            bounds -= BOUND_ROUNDING * (bounds + 1)
        elif queries.dual_bounds is None or candidates.dual_bounds is None:
            return None
        elif candidates.low_rank and isinstance(queries.dual_bounds, DenseDualBounds):
            bounds = candidates.low_rank.against(queries.dual_bounds, queries.offsets, columns)
        else:
            if not (self.is_dense or isinstance(candidates.dual_bounds, DenseDualBounds)):
                entries = _count_bins(queries, slice(0, queries.size)) * _count_bins(candidates, columns)
                if not self._repays(2 * entries, queries.size * (columns.stop - columns.start)):
                    return None
            is_whole = columns == slice(0, candidates.size)
            sides = queries.dual_bounds, candidates.dual_bounds if is_whole else candidates.dual_bounds[columns]
            offsets = queries.offsets, candidates.offsets[columns]
            return self.backend.lower_bounds(*sides, offsets, own_places, check_cancelled)
        query = np.flatnonzero((own_places >= 0) & (own_places < bounds.shape[1]))
        bounds[query, own_places[query]] = np.inf
        return bounds

    def second(
        self,
        queries: RowGroup,
        candidates: RowGroup,
        query: np.ndarray,
        candidate: np.ndarray,
        limits: np.ndarray,
        check_cancelled: CheckCancelled,
    ) -> np.ndarray:
        """A bound for each of some pairs, which are sorted by query. One above its limit need not be tight."""
        evaluator = self.evaluator
        offsets = queries.offsets[query] + candidates.offsets[candidate]
        rows = queries.rows.weights, candidates.rows.weights
        sides = queries.dual_bounds, candidates.dual_bounds
        if self.has_few_bins and evaluator.spec.has_dual_bound:
            assert isinstance(sides[0], DenseDualBounds) and isinstance(sides[1], DenseDualBounds)
            limits = np.where(np.isinf(offsets), -np.inf, limits + offsets)
            return dual_bounds(self._kernel, sides[0], sides[1], query, candidate, limits) - offsets
        if self.has_rough_solves:
            return rough_duals(evaluator, *rows, query, candidate, limits + offsets, check_cancelled) - offsets
        is_slow = isinstance(evaluator.spec.formulation, Exact | KLBounded)
        if is_slow and self.has_planes and self.support**2 >= MIN_EXACT_BOUND_ENTRIES:
            return exact_bounds(evaluator, *rows, query, candidate, limits, check_cancelled)
        return np.full(len(query), -np.inf)

    def hints(self, candidates: RowGroup, query_limits: np.ndarray, candidate_limits: np.ndarray) -> SearchHints | None:
        """What speeds up the pairs of some queries with these candidates, whose rows have these limits."""
        spec = self.evaluator.spec
        if not (spec.has_dual_bound and self.evaluator.device.is_host):
            return None
        bounds = candidates.dual_bounds
        planes = bounds.planes if self.has_few_bins and isinstance(bounds, DenseDualBounds) else None
        return SearchHints(query_limits, candidate_limits, planes, np.arange(candidates.size))

    @cached_property
    def _kernel(self) -> Strips:
        return Strips.of(self.evaluator.geometry)

    def _repays(self, cost_entries: float, pairs: float) -> bool:
        """Whether bounds that compute this many costs are cheap beside solving, which computes half as many."""
        solving = pairs * (self.support**2 + ENTRIES_PER_PAIR) * self.evaluator.spec.relative_time
        solving += COST_ENTRY_WORK * cost_entries / 2
        return COST_ENTRY_WORK * cost_entries <= MAX_BOUND_SHARE * solving


def _count_bins(group: RowGroup, part: slice) -> int:
    """How many bins some consecutive rows fill between them."""
    rows = group.rows.weights
    return int(np.count_nonzero(np.bincount(rows.indices[rows.indptr[part.start] : rows.indptr[part.stop]])))
