"""The exact distance by a compiled transport simplex, whose method is in `loops`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dsink.problem.flags import Flag
from dsink.problem.formulation import Exact
from dsink.solvers.base import CheckCancelled, PairBatch, Solution, never_cancelled
from dsink.solvers.cpu.loops.cancellation import Cancellation
from dsink.solvers.exact.loops.arguments import Pairs, Side, Workspace
from dsink.solvers.exact.loops.pair_loop import solve_pairs
from dsink.solvers.feasibility import MAX_UNPLACED_MASS
from dsink.solvers.rows import Row
from dsink.solvers.stopping import StoppingRule, tolerance

# Costs above about this many medians would coarsen the simplex's rounding, so they are capped. If a plan needs them,
# it is solved again under a cap that is higher by the same factor.
CAP_FACTOR = 2.0**16
DUALITY_GAP_SHARE = 0.1  # A plan's cost may differ from its dual by this share of the tolerance.
DUAL_ROUNDING = 1e-6  # Under the first cap, rounding raises a dual by less than this, and this share of itself.
MAX_BLOCK_WASTE = 2.0  # A block of the cost has at most this many times as many entries as its pairs' plans.
TRIANGLES_PER_ENTRY = 4  # Testing this many triangles takes less time than a metric saves on one entry of a plan.
TRIANGLE_ROUNDING = 1e-13  # Rounding may make the way through a third point of a line shorter by this share.


@dataclass(frozen=True)
class SimplexSolver:
    """It runs on the host. A value counts only if the simplex's potentials prove it."""

    @property
    def name(self) -> str:
        return "exact.simplex/float64"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return np.full(batch.size, isinstance(batch.formulation, Exact))

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        """A pair that the batch's `hints` put beyond its limit may get an infinite value."""
        solution = Solution.unsolved(batch)
        limits = np.full(batch.size, np.inf)
        if hints := batch.hints:
            limits = np.maximum(hints.source_limits[batch.source], hints.target_limits[batch.target])
            limits = limits * (1 + DUAL_ROUNDING) + DUAL_ROUNDING
        simplex = _Simplex(batch, check_cancelled, _is_metric(batch))
        for which, cost in simplex.blocks():
            simplex.solve(which, cost, limits[which], stop, solution)
        return solution

    def lower_bounds(self, batch: PairBatch, limits: np.ndarray, check_cancelled: CheckCancelled) -> np.ndarray:
        """For each pair, a number that its exact distance is not below. It is the dual at the simplex's start.

        A bound that is above its pair's limit is not tightened further.
        """
        bounds = np.empty(batch.size)
        simplex = _Simplex(batch, check_cancelled, _is_metric(batch))
        for which, cost in simplex.blocks():
            bounds[which] = simplex.run(which, cost, CAP_FACTOR, limits[which], only_bounds=True).dual
        return bounds * (1 - DUAL_ROUNDING) - DUAL_ROUNDING

    def plan(self, pair: PairBatch, stop: StoppingRule) -> tuple[np.ndarray, Flag]:
        solution = Solution.unsolved(pair)
        simplex = _Simplex(pair, never_cancelled, is_metric=False)
        cost = simplex.block_on(*pair.used_bins())
        simplex.solve(np.arange(1), cost, np.inf, stop, solution)
        places, masses = simplex.last_moves()
        if not len(places):
            return np.diag(Row.of(pair.sources, pair.source[0]).masses), Flag.OK
        plan = np.zeros(cost.shape)
        plan.flat[places] = np.where(np.isinf(cost.flat[places]), 0, masses)
        return plan, Flag(solution.flags[0])


class _Simplex:
    """A batch as the compiled loop takes it. Its pairs are run on the block of the cost that it gave last."""

    def __init__(self, batch: PairBatch, check_cancelled: CheckCancelled, is_metric: bool) -> None:
        self._batch = batch
        self._check_cancelled = check_cancelled
        self._is_metric = is_metric
        self._sources = Side.of(batch.sources, batch.source)
        self._targets = Side.of(batch.targets, batch.target)
        self._sizes = np.array(batch.support_sizes(), np.int64)
        # A forbidden move is priced above the longest detour, so it is made only when there is no detour.
        cost = batch.geometry.cost
        detours = self._sizes.min(axis=0) if cost.has_infinite else np.ones(batch.size)
        self._highest_caps = 2 * max(cost.ceiling() / batch.geometry.reg, 1) * detours

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Groups of pairs, each with its block of the cost."""
        if self._batch.geometry.keeps_whole:
            every_bin = np.arange(self._batch.geometry.cost.bins)
            yield np.arange(self._batch.size), self.block_on(every_bin, every_bin)
        else:
            for which, *bins in self._batch.compact_groups(max_waste=MAX_BLOCK_WASTE):
                yield which, self.block_on(*bins)

    def block_on(self, source_bins: np.ndarray, target_bins: np.ndarray) -> np.ndarray:
        geometry = self._batch.geometry
        self._sources.offsets[source_bins] = np.arange(len(source_bins)) * len(target_bins)
        self._targets.offsets[target_bins] = np.arange(len(target_bins))
        is_whole = geometry.keeps_whole and len(source_bins) == len(target_bins) == geometry.cost.bins
        return geometry.whole if is_whole else geometry.block(source_bins, target_bins)

    def solve(
        self, which: np.ndarray, cost: np.ndarray, limits: np.ndarray | float, stop: StoppingRule, solution: Solution
    ) -> None:
        """Enter these pairs' values and flags. A pair whose plan is not proved is run again under a higher cap."""
        cap = CAP_FACTOR
        while len(which):
            found = self.run(which, cost, cap, limits)
            is_placed = found.forbidden <= MAX_UNPLACED_MASS
            allowed_gap = DUALITY_GAP_SHARE * tolerance(stop, found.primal, 0.0)
            is_proved = np.isinf(found.primal) | (is_placed & (np.abs(found.primal - found.dual) <= allowed_gap))
            is_last = self._highest_caps[which] <= cap
            solution.values[which[is_proved]] = found.primal[is_proved]
            solution.flags[which[is_proved]] = Flag.OK
            solution.flags[which[is_last & ~is_placed]] = Flag.INFEASIBLE
            which = which[~is_proved & ~is_last]
            cap *= CAP_FACTOR
            limits = np.inf  # The duals under a higher cap are rounded more coarsely.

    def run(
        self, which: np.ndarray, cost: np.ndarray, cap: float, limits: np.ndarray | float, only_bounds: bool = False
    ) -> Pairs:
        """One call of the compiled loop."""
        self._check_cancelled()
        caps = np.minimum(self._highest_caps[which], cap)
        pairs = Pairs(cost.ravel(), caps, np.full(len(which), limits), *np.zeros((3, len(which))))
        sides = [side._replace(rows=side.rows[which]) for side in (self._sources, self._targets)]
        self._work = Workspace.of(*self._sizes[:, which])
        cancellation = Cancellation.of(self._check_cancelled)
        self._node_count = solve_pairs(*sides, pairs, self._is_metric, only_bounds, self._work, cancellation)
        return pairs

    def last_moves(self) -> tuple[np.ndarray, np.ndarray]:
        """The plan that was found last, as places in its flattened block and their masses. Equal rows have none."""
        work = self._work
        nodes = np.flatnonzero(work.parent[: self._node_count] != np.arange(self._node_count))
        return work.offset[nodes] + work.offset[work.parent[nodes]], work.flow[work.arc[nodes]]


def _is_metric(batch: PairBatch) -> bool:
    """Whether the cost has a zero diagonal and obeys the triangle inequality. It is tested if the batch repays that."""
    geometry = batch.geometry
    if geometry.cost.is_metric or not geometry.keeps_whole:
        return geometry.cost.is_metric
    if geometry.cost.bins**3 > TRIANGLES_PER_ENTRY * int(batch.plan_entries().sum()):
        return False
    if geometry.cost.ceiling() > CAP_FACTOR * geometry.reg:  # Such a cost would magnify the rounding of a difference.
        return False

    def test() -> np.ndarray:
        cost = geometry.whole
        direct = cost * (1 - TRIANGLE_ROUNDING)
        has_shortcut = any((cost[:, via, None] + cost[via] < direct).any() for via in range(len(cost)))
        return np.array(not (has_shortcut or cost.diagonal().any()))

    return bool(geometry.derived("is_metric", test))
