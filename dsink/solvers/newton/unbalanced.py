"""Newton's method for unbalanced transport, with epsilon scaling."""

from dsink.devices import Array, Device
from dsink.problem.formulation import Unbalanced
from dsink.solvers.base import PairBatch
from dsink.solvers.newton.dual import FLOAT64, Iterate, SemiDual
from dsink.solvers.newton.iteration import InnerTolerance
from dsink.solvers.newton.loop import FIRST_COST_RANGE, NewtonLoop, Verdict
from dsink.solvers.newton.unbalanced_value import MAX_UNDERFLOW_GAP, PairTerms, Penalty, Shape
from dsink.solvers.stacks import FORBIDDEN_COST
from dsink.solvers.stopping import StoppingRule

# The first duality gaps to aim at. They are about what the relative tolerance needs.
FIRST_TRANSPORT_GAP = 2e-7
FIRST_OBJECTIVE_GAP = 1e-3


class UnbalancedNewton(NewtonLoop):
    """It raises the scale to 1, with rho held fixed in the cost's units."""

    NAME = "unbalanced"
    FORMULATION = Unbalanced

    def __init__(self, batch: PairBatch, stop: StoppingRule, device: Device) -> None:
        super().__init__(batch, stop, device)
        xp = device.xp
        self.penalty = Penalty.of(batch)
        self.rho_over_reg = xp.full(batch.size, self.penalty.rho_over_reg)
        self.source_total = self.a.sum(axis=1)
        self.target_total = self.b.sum(axis=1)

        # A bin with no allowed move sends nothing, which is what the dual says of a bin that is left out.
        # A pair with no allowed move at all is solved on a cost of zeros, and `_true_dual` corrects it.
        self.has_no_move = ~self.allowed.any(axis=(1, 2))
        self.a = self.a / self.source_total[:, None] * (self.allowed.any(axis=2) | self.has_no_move[:, None])
        self.b = self.b / self.target_total[:, None] * (self.allowed.any(axis=1) | self.has_no_move[:, None])
        if self.has_forbidden:
            self.cost = xp.where(self.has_no_move[:, None, None], 0.0, self.cost)

        # Across a forbidden gap only the penalty holds f back, so f may be as large as rho over reg.
        f_range = xp.where(self.allowed.all(axis=(1, 2)), self.finite_range, self.finite_range + self.rho_over_reg)
        self.scale = xp.minimum(FIRST_COST_RANGE / f_range, 1.0)
        gap = self.terms.absolute_tolerance(stop) / (2 * self.terms.plan_mass(xp, 0.0, self.penalty))
        self.first_gap = xp.minimum(gap, FIRST_TRANSPORT_GAP if stop.transport else FIRST_OBJECTIVE_GAP)
        self.inner = self._tolerance_at(self.scale, self.first_gap)

    @property
    def terms(self) -> PairTerms:
        return PairTerms(self.source_total, self.target_total, self.max_cost, self.offset)

    def judge(self, problem: SemiDual, iterate: Iterate) -> Verdict:
        xp = self.device.xp
        stop = self.stop
        is_final = self.scale == 1
        iterate = iterate._replace(dual=self._true_dual(iterate))
        moments = [problem.kernel.moment(iterate.u, iterate.v, power) if stop.transport else None for power in (1, 2)]
        shape = Shape(iterate.dual, problem.rounding(iterate), iterate.gap, *moments)
        value, allowed_over_error = self.terms.value(xp, shape, FLOAT64.rounding, self.penalty, stop)
        accurate = (allowed_over_error >= 1) & (iterate.error <= stop.max_marginal_error) & xp.isfinite(value)
        accurate &= iterate.underflow * (self.penalty.rho_over_reg + 1) <= MAX_UNDERFLOW_GAP

        # A transport cost's error falls only as the square root of the gap.
        tighter_gap = iterate.gap * xp.minimum(allowed_over_error, 1.0) ** (2 if stop.transport else 1) / 2
        next_scale = self.scale_towards_one(iterate)
        self.inner = self._tolerance_at(next_scale, xp.where(is_final, tighter_gap, self.first_gap))
        return Verdict(value, accurate & is_final, xp.zeros_like(is_final), next_scale)

    def plan(self) -> Array:
        _, iterate = self.last_round
        return super().plan() * self.terms.plan_mass(self.device.xp, self._true_dual(iterate), self.penalty)[0]

    def _true_dual(self, iterate: Iterate) -> Array:
        """A pair with no allowed move has an infinite dual, which gives its plan no mass."""
        return self.device.xp.where(self.has_no_move, FORBIDDEN_COST, iterate.dual)

    def _tolerance_at(self, scale: Array, final_gap: Array) -> InnerTolerance:
        xp = self.device.xp
        is_final = scale == 1
        error = xp.where(is_final, self.stop.max_marginal_error, self.step_error)
        return InnerTolerance(error, xp.where(is_final, final_gap, xp.inf))
