"""The plan behind one pair's value, for any value. Rows are on their supports, and the work is done on the host."""

import numpy as np
from scipy.special import logsumexp

from dsink.devices import CPU, Array, Device
from dsink.problem.flags import Flag
from dsink.problem.spec import DistanceSpec
from dsink.solvers.geometry import Geometry
from dsink.solvers.goal import Goal, tolerance
from dsink.solvers.logdomain import MOST_ENTRIES
from dsink.solvers.variants import penalty_of, search_goal
from dsink.solvers.variants.bounded import Bounded
from dsink.solvers.variants.exact import moves_in_order, simplex
from dsink.solvers.variants.frames import Frame, Point
from dsink.solvers.variants.rows import Row
from dsink.solvers.variants.search import FIRST_SPREAD, Search, Verdict
from dsink.solvers.variants.steps import Aim
from dsink.solvers.variants.unbalanced import Elastic

PLAN_TOL = 1e-9  # the marginal error, unless `tol` says otherwise. A value needs far less than a plan's entries do.


def solve_plan(measure: DistanceSpec, a: Row, b: Row, geometry: Geometry, goal: Goal) -> tuple[np.ndarray, Flag]:
    """The plan, which means nothing unless the flag is OK."""
    settings = measure.settings
    if settings.value == "emd" and measure.line:
        return _in_order(a, b, measure), Flag.OK
    cost = geometry.block(a.bins, b.bins)
    if settings.value == "emd":
        _, flag, plan = simplex(a.masses, b.masses, cost, goal)
        return plan, flag
    if settings.value == "independence" or settings.alpha == 0:
        return np.outer(a.masses, b.masses), Flag.INFEASIBLE if np.isinf(cost).any() else Flag.OK
    with np.errstate(all="ignore"):
        if goal.fixed:
            return _after_passes(a.masses, b.masses, cost, goal.fixed)
        if cost.size > MOST_ENTRIES:
            return cost, Flag.TOO_LARGE
        goal = goal._replace(transport=True, marginal=min(goal.marginal, settings.tol or PLAN_TOL))
        stack = a.masses[None], b.masses[None], cost[None], np.zeros(1)
        search: Search
        if settings.alpha is not None:
            search = Bounded(settings.alpha, *stack, search_goal(settings, goal), CPU)
        elif settings.unbalanced is not None:
            search = Elastic(penalty_of(measure), *stack, goal, CPU)
        else:
            search = Balanced(*stack, goal, CPU)
        _, flags = search.run(lambda: None)
        return search.plan(), Flag(flags[0])


class Balanced(Search):
    """Lowers reg in steps, with both marginals fixed."""

    def __init__(self, a: Array, b: Array, cost: Array, offset: Array, goal: Goal, device: Device) -> None:
        super().__init__(a, b, cost, offset, goal, device)
        self.scale = device.xp.minimum(FIRST_SPREAD / self.finite_spread, 1.0)
        self.aim = Aim(self.step_error, device.xp.zeros(len(a)))

    def judge(self, frame: Frame, point: Point) -> Verdict:
        xp, value = self.device.xp, frame.kernel.moment(point.u, point.v, 1)
        error = xp.minimum(tolerance(self.goal, value, 0.0) / self.spread, self.goal.marginal)
        accurate, scale = (self.scale == 1) & (point.error <= error), self.towards_full_scale(point)
        self.aim = self.aim._replace(error=xp.where(scale == 1, error, self.step_error))
        return Verdict(value, accurate, xp.zeros_like(accurate), scale)


def _in_order(a: Row, b: Row, measure: DistanceSpec) -> np.ndarray:
    assert measure.line
    places, rows = np.argsort(measure.line.order), []
    for masses, bins in a, b:
        order = np.argsort(places[bins])
        rows.append(Row(masses[None, order], places[bins][None, order]))
    moves, plan = moves_in_order(rows[0], rows[1], measure.line), np.zeros((len(a.bins), len(b.bins)))
    np.add.at(plan, (np.searchsorted(a.bins, moves.source), np.searchsorted(b.bins, moves.target)), moves.mass)
    return plan


def _after_passes(a: np.ndarray, b: np.ndarray, cost: np.ndarray, passes: int) -> tuple[np.ndarray, Flag]:
    """The paper's mode. Only a bin with no move at all makes it fail."""
    log_u = np.zeros((len(a), 1))
    for _ in range(passes):
        log_v = np.log(b) - logsumexp(log_u - cost, axis=0)
        log_u = np.log(a)[:, None] - logsumexp(log_v - cost, axis=1, keepdims=True)
    plan = np.exp(log_u + log_v - cost)
    return plan, Flag.OK if np.isfinite(plan).all() else Flag.INFEASIBLE
