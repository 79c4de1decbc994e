"""The CPU solvers for pairs on which the plain kernel underflows or stalls. See `acceleration/scaling.py`."""

from dataclasses import dataclass

import numpy as np

from dsink.problem.settings import Dtype
from dsink.solvers.acceleration.anderson import LONG_HISTORY
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.cpu.loops.log_grid_kernel import LogGridKernel
from dsink.solvers.cpu.staging import grid_stage, slab_stages, solve_stage_by_scaling
from dsink.solvers.stopping import StoppingRule


@dataclass(frozen=True)
class EpsilonScalingSolver:
    """For any cost. It builds a slab for every step of every pair."""

    dtype: Dtype

    @property
    def name(self) -> str:
        return f"cpu.epsilon_scaling/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return batch.fits_dense_kernel() & batch.formulation.is_converged_balanced

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        solution = Solution.unsolved(batch, potentials)
        for stage in slab_stages(batch, stop, self.dtype, 1, LONG_HISTORY, check_cancelled):
            solve_stage_by_scaling(stage, batch, stop, solution)
        return solution.flagged_where_nan()


@dataclass(frozen=True)
class LogGridSolver:
    """For a grid whose cost is a sum over its axes. It works on logarithms, with no d x d matrix."""

    @property
    def name(self) -> str:
        return "cpu.log_grid/float64"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return np.full(batch.size, batch.formulation.is_converged_balanced and bool(batch.geometry.cost.axis_lengths))

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        solution = Solution.unsolved(batch, potentials)
        stage = grid_stage(batch, LogGridKernel.of(batch.geometry), np.float64, check_cancelled)
        solve_stage_by_scaling(stage, batch, stop, solution)
        return solution.flagged_where_nan()
