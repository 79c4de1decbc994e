"""The CPU solver for any cost: one source at a time, on its slab, inside the cache."""

from dataclasses import dataclass

import numpy as np

from dsink.problem.settings import Dtype
from dsink.solvers.acceleration.anderson import HISTORY
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.cpu.staging import slab_stages, solve_stage
from dsink.solvers.rule import suits_pair_loop
from dsink.solvers.stopping import StoppingRule


@dataclass(frozen=True)
class SlabSolver:
    """With four slots, each read of the slab serves four similar targets, on all the bins that any of them fills."""

    dtype: Dtype
    slots: int = 1

    @property
    def name(self) -> str:
        return f"cpu.slab/{self.dtype}" if self.slots == 1 else f"cpu.slab_x{self.slots}/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        has_loop = suits_pair_loop(batch, self.dtype) and (self.slots == 1 or not stop.fixed_iterations)
        return batch.fits_dense_kernel() & has_loop

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        solution = Solution.unsolved(batch, potentials and not stop.fixed_iterations)
        for stage in slab_stages(batch, stop, self.dtype, self.slots, HISTORY, check_cancelled):
            solve_stage(stage, batch, stop, solution)
        return solution.flagged_where_nan()
