"""Newton's method for balanced transport, with epsilon scaling."""

from dsink.devices import Device
from dsink.problem.formulation import Balanced
from dsink.solvers.base import CheckCancelled, PairBatch
from dsink.solvers.newton.dual import FLOAT64, MAX_MOVE, TINY_MASS, Iterate, SemiDual
from dsink.solvers.newton.iteration import InnerTolerance
from dsink.solvers.newton.loop import FIRST_COST_RANGE, NewtonLoop, Verdict
from dsink.solvers.stopping import StoppingRule, potential_range, tolerance, value_error

SMALL_STACK_ENTRIES = 2**14  # On a smaller stack, an array operation takes less time than calling it does.
SMALL_STACK_ITERATIONS = 8


class BalancedNewton(NewtonLoop):
    """It raises the scale to 1, and then stops by the rule of `stopping.py`."""

    NAME = "balanced"
    FORMULATION = Balanced

    def __init__(self, batch: PairBatch, stop: StoppingRule, device: Device) -> None:
        super().__init__(batch, stop, device)
        self.scale = device.xp.minimum(FIRST_COST_RANGE / self.finite_range, 1.0)
        self.inner = InnerTolerance(self.step_error, device.xp.zeros(batch.size))

    def iterate(self, problem: SemiDual, max_iter: int, check_cancelled: CheckCancelled) -> Iterate:
        """A small stack takes plain iterations, which need a tenth as many array operations as accelerated ones."""
        if self.cost.size > SMALL_STACK_ENTRIES:
            return super().iterate(problem, max_iter, check_cancelled)
        check_cancelled()
        xp = self.device.xp
        kernel = problem.kernel
        u = problem.u_at_zero
        for _ in range(min(max_iter, SMALL_STACK_ITERATIONS) - 1):
            v = self.b / (kernel.to_targets(u) + TINY_MASS)
            u = self.a / (kernel.to_sources(v) + TINY_MASS)
        return problem.at(xp.where(self.a > 0, xp.clip(xp.log(u), -MAX_MOVE, MAX_MOVE), 0.0))

    def judge(self, problem: SemiDual, iterate: Iterate) -> Verdict:
        xp = self.device.xp
        stop = self.stop
        if stop.transport:
            value = problem.kernel.moment(iterate.u, iterate.v, 1)
            widest = self.cost_range
        else:
            value = iterate.dual
            widest = xp.maximum(self.cost_range, potential_range(xp, self.a, self.f))
        allowed = tolerance(stop, value, self.offset)
        accurate = value_error(stop, FLOAT64, iterate.error, widest, iterate.dual) <= allowed
        accurate &= (self.scale == 1) & (iterate.error <= stop.max_marginal_error)

        # The value may still change, and its tolerance with it, so the next round aims at half the allowed error.
        next_scale = self.scale_towards_one(iterate)
        final_error = xp.minimum(allowed / widest / 2, stop.max_marginal_error)
        self.inner = self.inner._replace(error=xp.where(next_scale == 1, final_error, self.step_error))
        return Verdict(value, accurate, xp.zeros_like(accurate), next_scale)
