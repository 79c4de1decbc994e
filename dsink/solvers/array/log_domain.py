"""The last resort for a fixed number of iterations: plain Sinkhorn on logarithms, where nothing underflows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dsink.devices import Array, Device
from dsink.problem.flags import MAX_PLAN_ENTRIES, Flag
from dsink.problem.formulation import Balanced
from dsink.solvers.base import CheckCancelled, PairBatch, Solution, never_cancelled
from dsink.solvers.feasibility import has_isolated_bin
from dsink.solvers.stacks import FORBIDDEN_COST, Stack, similar_sizes, softmax
from dsink.solvers.stopping import StoppingRule


class _Found(NamedTuple):
    """The results of one stack, on the device."""

    values: Array
    flags: Array
    row_shares: Array  # The plans, with each row scaled to sum 1.


@dataclass(frozen=True)
class LogDomainSolver:
    """It works in float64, on each pair's own block of the cost. Only a bin with no allowed move makes a pair fail."""

    device: Device

    @property
    def name(self) -> str:
        return "array.log_domain/float64"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        is_fixed = isinstance(batch.formulation, Balanced) and stop.fixed_iterations > 0
        return (batch.plan_entries() <= MAX_PLAN_ENTRIES) & is_fixed

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        solution = Solution.unsolved(batch)
        for which in similar_sizes(batch, self.device):
            found = self._iterate(Stack.of(batch.take(which), self.device), stop, check_cancelled)
            solution.values[which] = self.device.download(found.values)
            solution.flags[which] = self.device.download(found.flags)
        solution.n_iter[:] = stop.fixed_iterations
        return solution

    def plan(self, pair: PairBatch, stop: StoppingRule) -> tuple[np.ndarray, Flag]:
        stack = Stack.of(pair, self.device)
        found = self._iterate(stack, stop, never_cancelled)
        return self.device.download(stack.a[0, :, None] * found.row_shares[0]), Flag(int(found.flags[0]))

    def _iterate(self, stack: Stack, stop: StoppingRule, check_cancelled: CheckCancelled) -> _Found:
        xp = self.device.xp
        a = stack.a
        b = stack.b
        cost = xp.minimum(stack.cost, FORBIDDEN_COST)
        log_a = xp.log(a)
        log_b = xp.log(b)
        log_u = xp.where(a > 0, 0.0, -xp.inf)
        for _ in range(stop.fixed_iterations):
            check_cancelled()
            _, log_t = softmax(xp, log_u[:, :, None] - cost, axis=1)
            row_shares, log_s = softmax(xp, (log_b - log_t)[:, None, :] - cost, axis=2)
            log_u = log_a - log_s
        if stop.transport:
            values = (a * (row_shares * cost).sum(axis=2)).sum(axis=1)
        else:
            values = -(a * log_s).sum(axis=1) - (b * log_t).sum(axis=1)
        flags = xp.where(xp.isfinite(values), int(Flag.OK), int(Flag.NOT_CONVERGED))
        flags = xp.where(has_isolated_bin(a, b, xp.isfinite(stack.cost)), int(Flag.INFEASIBLE), flags)
        return _Found(xp.where(flags == int(Flag.OK), values, xp.nan), flags, row_shares)
