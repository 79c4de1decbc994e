"""The solver that runs a `NewtonLoop` on stacks of pairs."""

from dataclasses import dataclass

import numpy as np

from dsink.devices import Device
from dsink.problem.flags import MAX_PLAN_ENTRIES, Flag
from dsink.problem.formulation import Balanced
from dsink.solvers.base import CheckCancelled, PairBatch, Solution, never_cancelled
from dsink.solvers.newton.loop import NewtonLoop
from dsink.solvers.stacks import similar_sizes
from dsink.solvers.stopping import StoppingRule


@dataclass(frozen=True)
class NewtonSolver:
    """`loop` decides which formulation it solves. Every pair has its own kernel, so their size is limited."""

    loop: type[NewtonLoop]
    device: Device

    @property
    def name(self) -> str:
        return f"newton.{self.loop.NAME}/float64"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        is_suited = isinstance(batch.formulation, self.loop.FORMULATION) and not stop.fixed_iterations
        return (batch.plan_entries() <= MAX_PLAN_ENTRIES) & is_suited

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        download = self.device.download
        potentials = potentials and isinstance(batch.formulation, Balanced)
        solution = Solution.unsolved(batch, potentials)
        for which in similar_sizes(batch, self.device):
            pairs = batch.take(which)
            result = self.loop(pairs, stop, self.device).run(check_cancelled, potentials)
            solution.values[which] = download(result.values)
            solution.flags[which] = download(result.flags)
            solution.n_iter[which] = download(result.n_iter)
            solution.marginal_errors[which] = download(result.marginal_errors)
            if result.potentials is not None:
                is_real = np.arange(result.potentials.shape[1]) < pairs.support_sizes()[0][:, None]
                solution.set_potentials(which, download(result.potentials)[is_real])
        return solution

    def plan(self, pair: PairBatch, stop: StoppingRule) -> tuple[np.ndarray, Flag]:
        if not self.accepts(pair, stop).all():
            return np.empty((0, 0)), Flag.TOO_LARGE
        loop = self.loop(pair, stop, self.device)
        flag = Flag(int(loop.run(never_cancelled).flags[0]))
        return self.device.download(loop.plan()), flag
