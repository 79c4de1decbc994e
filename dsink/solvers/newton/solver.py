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
        solution = Solution.unsolved(batch, potentials and isinstance(batch.formulation, Balanced))
        for which in similar_sizes(batch, self.device):
            self.loop(batch.take(which), stop, self.device).run(solution, which, check_cancelled)
        return solution

    def plan(self, pair: PairBatch, stop: StoppingRule) -> tuple[np.ndarray, Flag]:
        if not self.accepts(pair, stop).all():
            return np.empty((0, 0)), Flag.TOO_LARGE
        loop = self.loop(pair, stop, self.device)
        solution = Solution.unsolved(pair)
        loop.run(solution, np.arange(1), never_cancelled)
        return self.device.download(loop.plan()), Flag(solution.flags[0])
