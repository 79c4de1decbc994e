"""Newton's method for unbalanced transport, with epsilon scaling."""

from dsink.devices import Array, Device
from dsink.problem.formulation import Unbalanced
from dsink.solvers.base import PairBatch
from dsink.solvers.newton.dual import Iterate, SemiDual
from dsink.solvers.newton.iteration import InnerTolerance
from dsink.solvers.newton.loop import FIRST_COST_RANGE, NewtonLoop, Verdict
from dsink.solvers.newton.unbalanced_value import PairTerms, Penalty, normalised, value_of
from dsink.solvers.stacks import FORBIDDEN_COST
from dsink.solvers.stopping import StoppingRule


class UnbalancedNewton(NewtonLoop):
    """It raises the scale to 1, with rho held fixed in the cost's units."""

    NAME = "unbalanced"
    FORMULATION = Unbalanced

    def __init__(self, batch: PairBatch, stop: StoppingRule, device: Device) -> None:
        super().__init__(batch, stop, device)
        xp = device.xp
        self.penalty = Penalty.of(batch)
        self.rho_over_reg = xp.full(batch.size, self.penalty.rho_over_reg)
        a, self.source_total = normalised(self.a)
        b, self.target_total = normalised(self.b)

        # A bin with no allowed move sends nothing, which is what the dual says of a bin that is left out.
        # A pair with no allowed move at all is solved on a cost of zeros, and `_true_dual` corrects it.
        self.has_no_move = ~self.allowed.any(axis=(1, 2))
        self.a = a * (self.allowed.any(axis=2) | self.has_no_move[:, None])
        self.b = b * (self.allowed.any(axis=1) | self.has_no_move[:, None])
        if self.has_forbidden:
            self.cost = xp.where(self.has_no_move[:, None, None], 0.0, self.cost)

        # Across a forbidden gap only the penalty holds f back, so f may be as large as rho over reg.
        f_range = xp.where(self.allowed.all(axis=(1, 2)), self.finite_range, self.finite_range + self.rho_over_reg)
        self.scale = xp.minimum(FIRST_COST_RANGE / f_range, 1.0)
        self.inner = self._tolerance_at(self.scale, self.terms.first_tolerance(xp, stop, self.penalty))

    @property
    def terms(self) -> PairTerms:
        return PairTerms(self.source_total, self.target_total, self.max_cost, self.offset)

    def judge(self, problem: SemiDual, iterate: Iterate) -> Verdict:
        xp = self.device.xp
        is_final = self.scale == 1
        iterate = iterate._replace(dual=self._true_dual(iterate))
        value, accurate, tighter = value_of(problem, iterate, self.terms, self.penalty, self.stop)
        next_scale = self.scale_towards_one(iterate)
        first = self.terms.first_tolerance(xp, self.stop, self.penalty)
        self.inner = self._tolerance_at(next_scale, first._replace(gap=xp.where(is_final, tighter.gap, first.gap)))
        return Verdict(value, accurate & is_final, xp.zeros_like(is_final), next_scale)

    def plan(self) -> Array:
        _, iterate = self.last_round
        return super().plan() * self.terms.plan_mass(self.device.xp, self._true_dual(iterate), self.penalty)[0]

    def _true_dual(self, iterate: Iterate) -> Array:
        """A pair with no allowed move has an infinite dual, which gives its plan no mass."""
        return self.device.xp.where(self.has_no_move, FORBIDDEN_COST, iterate.dual)

    def _tolerance_at(self, scale: Array, final: InnerTolerance) -> InnerTolerance:
        xp = self.device.xp
        is_final = scale == 1
        return InnerTolerance(xp.where(is_final, final.error, self.step_error), xp.where(is_final, final.gap, xp.inf))
