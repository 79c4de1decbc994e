"""The exact distance by POT's network simplex."""

from dataclasses import dataclass

import numpy as np

from dsink.problem.flags import Flag
from dsink.problem.formulation import Exact
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.feasibility import MAX_UNPLACED_MASS
from dsink.solvers.rows import Row
from dsink.solvers.stopping import StoppingRule, tolerance

# Costs above about this many medians swamp the simplex's rounding. They are capped, unless the plan needs them.
FIRST_COST_CAP = 1e6
MAX_PIVOTS = 2**31 - 1  # The simplex always ends, so it is given no real limit.
DUALITY_GAP_SHARE = 0.1  # A plan's cost may differ from its dual by this share of the tolerance.


@dataclass(frozen=True)
class SimplexSolver:
    """It runs on the host, one pair at a time. A value counts only if the simplex's potentials prove it."""

    @property
    def name(self) -> str:
        return "exact.simplex/float64"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return np.full(batch.size, isinstance(batch.formulation, Exact))

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        solution = Solution.unsolved(batch)
        for k in range(batch.size):
            check_cancelled()
            solution.values[k], solution.flags[k] = _value(batch, k, stop)
        return solution

    def plan(self, pair: PairBatch, stop: StoppingRule) -> tuple[np.ndarray, Flag]:
        a = Row.of(pair.sources, pair.source[0])
        b = Row.of(pair.targets, pair.target[0])
        _, flag, plan = _simplex(a.masses, b.masses, pair.geometry.block(a.bins, b.bins), stop)
        return plan, flag


def _value(batch: PairBatch, k: int, stop: StoppingRule) -> tuple[float, Flag]:
    a = Row.of(batch.sources, batch.source[k])
    b = Row.of(batch.targets, batch.target[k])
    moved_mass = 1.0
    if batch.geometry.cost.is_metric:
        a, b, moved_mass = _without_common_mass(a, b)
    if not moved_mass:
        return 0.0, Flag.OK
    cost = batch.geometry.block(a.bins, b.bins)
    rows_are_equal = np.array_equal(a.bins, b.bins) and np.array_equal(a.masses, b.masses)
    if rows_are_equal and not cost.diagonal().any():
        return 0.0, Flag.OK
    value, flag, _ = _simplex(a.masses, b.masses, cost, stop)
    return moved_mass * value, flag


def _simplex(a: np.ndarray, b: np.ndarray, cost: np.ndarray, stop: StoppingRule) -> tuple[float, Flag, np.ndarray]:
    """One pair's value, flag and plan."""
    import ot

    forbidden = np.flatnonzero(np.isinf(cost))
    finite_cost = cost.copy()
    finite_cost.flat[forbidden] = 0
    # A forbidden move is priced above the longest detour, so it is made only when there is no detour.
    highest_cap = max(finite_cost.max(), 1) * (min(cost.shape) + 1 if len(forbidden) else 1)
    for cap in sorted({min(FIRST_COST_CAP, highest_cap), highest_cap}):
        capped = np.minimum(cost, cap)
        plan, log = ot.emd(a, b, capped, MAX_PIVOTS, log=True, center_dual=False, check_marginals=False)
        if log["warning"] is not None:
            continue
        if plan.flat[forbidden].sum() > MAX_UNPLACED_MASS:
            if cap == highest_cap:
                return np.nan, Flag.INFEASIBLE, plan
            continue
        plan.flat[forbidden] = 0
        value = float(np.vdot(plan, finite_cost))
        f = log["u"] - a @ log["u"]
        dual = a @ f + b @ (capped - f[:, None]).min(axis=0)
        if abs(value - dual) <= DUALITY_GAP_SHARE * tolerance(stop, value, 0.0):
            return value, Flag.OK, plan
    return np.nan, Flag.NOT_CONVERGED, plan


def _without_common_mass(a: Row, b: Row) -> tuple[Row, Row, float]:
    """Under a metric, mass that both rows have in a bin may stay. Returns the rest, normalised, and its amount."""
    bins, position = np.unique(np.concatenate([a.bins, b.bins]), return_inverse=True)
    excess = np.bincount(position, np.concatenate([a.masses, -b.masses]))
    sends = excess > 0
    receives = excess < 0
    sent = excess[sends].sum()
    received = -excess[receives].sum()
    return (
        Row(excess[sends] / sent, bins[sends]),
        Row(-excess[receives] / received, bins[receives]),
        min(sent, received),
    )
