"""The loop that every Newton solver shares. Each pair has a `scale` of its own, which multiplies its cost.

A *round* builds every pair's kernel at its f and its scale, and runs some Sinkhorn iterations on it. If those are not
enough, it takes a Newton step. A subclass then judges the plan, and chooses the next scale. f is multiplied along with
the cost, which starts each round close to its answer. A round counts as one iteration against `max_iter`.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from dsink.devices import Array, Device
from dsink.problem.flags import Flag
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.feasibility import has_isolated_bin, violates_hall_condition
from dsink.solvers.newton.dual import MIN_LOG_ENTRY, Iterate, SemiDual, StackedKernels, take
from dsink.solvers.newton.iteration import InnerTolerance, iterate_until
from dsink.solvers.newton.step import newton_step
from dsink.solvers.stacks import FORBIDDEN_COST, Stack
from dsink.solvers.stopping import StoppingRule

FIRST_COST_RANGE = 32.0  # The first scale brings the cost range down to this or less.
MAX_SCALE_FACTOR = 4.0  # The most by which a round changes the scale.
STEP_MARGINAL_ERROR = 1e-3  # A pair goes on to another scale once its marginal error is this or less.
ROUNDS_BEFORE_NEXT_SCALE = 20  # It also goes on after this many rounds that have not halved its error.
MAX_STALLED_ROUNDS = 100  # It is given up after this many.
ITERATIONS_PER_ROUND = 30  # These take about as long as a Newton step.
ITERATIONS_BESIDE_NEWTON = 5  # Fewer are run where most pairs needed a Newton step anyway.


class Verdict(NamedTuple):
    """What a subclass makes of each pair's plan after a round."""

    value: Array
    accurate: Array
    infeasible: Array
    next_scale: Array


class NewtonLoop(ABC):
    """One run on a stack of pairs. Every array among the attributes has one row for each pair that is still going."""

    NAME: ClassVar[str]
    FORMULATION: ClassVar[type]

    scale: Array
    inner: InnerTolerance
    rho_over_reg: Array | None = None  # This is at scale 1.

    def __init__(self, batch: PairBatch, stop: StoppingRule, device: Device) -> None:
        xp = device.xp
        a, b, cost, self.offset = Stack.of(batch, device)
        self.stop = stop
        self.device = device
        # Newton's system has a row for each source bin, so the smaller side is taken as the source.
        self.is_transposed = a.shape[1] > b.shape[1]
        self.a = b if self.is_transposed else a
        self.b = a if self.is_transposed else b
        if self.is_transposed:
            cost = xp.ascontiguousarray(cost.swapaxes(1, 2))

        self.allowed = xp.isfinite(cost)
        self.has_forbidden = not device.download(self.allowed.all())
        self.cost = xp.minimum(cost, FORBIDDEN_COST) if self.has_forbidden else cost
        self.finite_cost = xp.where(self.allowed, cost, 0.0) if self.has_forbidden else cost
        highest = xp.max(self.finite_cost, axis=1)
        self.max_cost = xp.max(highest, axis=1)
        self.finite_range = xp.maximum(xp.max(highest - xp.min(self.cost, axis=1), axis=1), 0.0)
        self.cost_range = xp.where(self.allowed.all(axis=(1, 2)), self.finite_range, stop.max_cost_range)
        # Mass that is misplaced at one scale is further from its place at the next, and soon cannot be moved back.
        loosest = max(min(STEP_MARGINAL_ERROR, stop.max_marginal_error), 1e-12)
        self.step_error = xp.clip(stop.absolute / self.finite_range, 1e-12, loosest)

        self.f = xp.zeros_like(self.a)
        self.damping = xp.ones(batch.size)
        self.least_error = xp.full(batch.size, xp.inf)
        self.stalled_rounds = xp.zeros(batch.size)

    @abstractmethod
    def judge(self, problem: SemiDual, iterate: Iterate) -> Verdict:
        """Apply the formulation's stopping rule. It may also set `inner`, the tolerance of the next round."""

    def run(self, solution: Solution, positions: np.ndarray, check_cancelled: CheckCancelled) -> None:
        """Solve the pairs into these `positions` of a solution."""
        device = self.device
        xp = device.xp
        iterations = ITERATIONS_PER_ROUND
        max_rounds = self.stop.shortened().max_iter  # A round is as much work as dozens of iterations.
        for rounds in range(1, max_rounds + 1):
            problem = self._semi_dual(self.f, self.scale)
            inner = self.inner
            iterate = self.iterate(problem, min(iterations, self.stop.max_iter), check_cancelled)
            self.f = self.f + iterate.f
            self.last_round = problem, iterate

            verdict = self.judge(problem, iterate)
            infeasible = verdict.infeasible | self._is_infeasible()
            solved = verdict.accurate & xp.isfinite(verdict.value) & ~infeasible
            self._count_stalled_rounds(iterate, verdict.next_scale)
            unfinished = ~solved & ~infeasible
            going = unfinished & (self.stalled_rounds < MAX_STALLED_ROUNDS) & xp.isfinite(iterate.error)
            going &= rounds < max_rounds
            remaining = np.flatnonzero(device.download(going))
            if len(remaining) < len(going):
                solution.n_iter[positions] = rounds
                self._record(solution, positions, verdict.value, solved, infeasible, going)
            if not len(remaining):
                break

            slow = device.upload(np.flatnonzero(device.download(going & ~inner.is_met(iterate))))
            if len(slow):
                step, self.damping[slow] = newton_step(
                    problem.take(slow), take(iterate, slow), self.damping[slow], device
                )
                self.f[slow] += step
            iterations = ITERATIONS_BESIDE_NEWTON if 2 * len(slow) > len(remaining) else ITERATIONS_PER_ROUND
            self.f -= (iterate.wanted * self.f).sum(axis=1, keepdims=True)
            self.f = self.f * (verdict.next_scale / self.scale)[:, None]
            self.scale = verdict.next_scale
            if len(remaining) < len(going):
                self._keep(device.upload(remaining))
                positions = positions[remaining]

    def iterate(self, problem: SemiDual, max_iter: int, check_cancelled: CheckCancelled) -> Iterate:
        """The Sinkhorn iterations of one round."""
        return iterate_until(problem, self.inner, max_iter, self.device, check_cancelled)

    def plan(self) -> Array:
        """The plan, after a run on a single pair."""
        problem, iterate = self.last_round
        plan = iterate.u[0, :, None] * problem.kernel.entries[0] * iterate.v[0] * self.allowed[0]
        return plan.T if self.is_transposed else plan

    def scale_towards_one(self, iterate: Iterate) -> Array:
        """The next scale, for a formulation whose reg is given. This is epsilon scaling."""
        xp = self.device.xp
        is_new_scale = xp.isinf(self.least_error)  # The stalled rounds are then those of the scale before.
        ready = (iterate.error <= self.step_error) | ((self.stalled_rounds > ROUNDS_BEFORE_NEXT_SCALE) & ~is_new_scale)
        return xp.where(ready, xp.minimum(self.scale * MAX_SCALE_FACTOR, 1.0), self.scale)

    def final_error(self) -> Array:
        """The marginal errors to report of pairs that are given up. They are at the job's reg, whatever the scale."""
        f = self.f / self.scale[:, None]
        return self._semi_dual(f, self.device.xp.ones(len(f))).at(self.device.xp.zeros_like(f)).error

    def _semi_dual(self, f: Array, scale: Array) -> SemiDual:
        xp = self.device.xp
        logs = self.cost * -scale[:, None, None]
        logs += (xp.log(self.a) + f)[:, :, None]
        column_logs = xp.max(logs, axis=1)
        logs -= column_logs[:, None, :]
        kernel = StackedKernels(xp.exp(xp.maximum(logs, MIN_LOG_ENTRY, out=logs), out=logs), self.finite_cost)
        rho_over_reg = None if self.rho_over_reg is None else self.rho_over_reg * scale
        return SemiDual.of(xp, kernel, xp.sign(self.a), self.a, self.b, f, column_logs, rho_over_reg)

    def _is_infeasible(self) -> Array:
        xp = self.device.xp
        if not self.has_forbidden or self.rho_over_reg is not None:
            return xp.zeros(len(self.a), dtype="bool")
        isolated = has_isolated_bin(self.a, self.b, self.allowed)
        return isolated | violates_hall_condition(xp, self.a, self.b, self.allowed, self.f)

    def _count_stalled_rounds(self, iterate: Iterate, next_scale: Array) -> None:
        xp = self.device.xp
        is_rescaled = next_scale != self.scale
        is_halved = iterate.error < self.least_error / 2
        self.least_error = xp.where(is_rescaled, xp.inf, xp.where(is_halved, iterate.error, self.least_error))
        self.stalled_rounds = xp.where(is_halved & ~is_rescaled, 0.0, self.stalled_rounds + 1)

    def _record(
        self, solution: Solution, positions: np.ndarray, values: Array, solved: Array, infeasible: Array, going: Array
    ) -> None:
        """Write the outcome of this round. That of a pair which goes on is overwritten later."""
        xp = self.device.xp
        download = self.device.download
        flags = xp.where(solved, int(Flag.OK), int(Flag.NOT_CONVERGED))
        solution.values[positions] = download(xp.where(solved, values, xp.nan))
        solution.flags[positions] = download(xp.where(infeasible, int(Flag.INFEASIBLE), flags))
        given_up = ~solved & ~infeasible & ~going
        if download(given_up.any()):
            solution.marginal_errors[positions] = download(xp.where(given_up, self.final_error(), xp.nan))
        if solution.potentials is not None:
            problem, iterate = self.last_round
            g = -xp.log(problem.kernel.to_targets(iterate.u)) - problem.target.absorbed
            f = download(g if self.is_transposed else self.f)
            is_real = np.arange(f.shape[1]) < np.diff(solution.potentials.indptr)[positions, None]
            solution.set_potentials(positions, f[is_real])

    def _keep(self, which: Array) -> None:
        """Drop all other pairs."""
        self.inner = take(self.inner, which)
        for name, array in vars(self).items():
            if hasattr(array, "shape"):
                setattr(self, name, array[which])
