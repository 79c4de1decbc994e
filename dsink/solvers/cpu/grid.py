"""The CPU solver for a grid whose cost is a sum over its axes: one pair at a time, with no d x d matrix."""

from dataclasses import dataclass

import numpy as np

from dsink.problem.settings import Dtype
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.cpu.loops.grid_kernel import GridKernel
from dsink.solvers.cpu.staging import grid_stage, solve_stage
from dsink.solvers.rule import suits_pair_loop
from dsink.solvers.stopping import StoppingRule


@dataclass(frozen=True)
class GridSolver:
    """It works on every bin of the grid, filled or not."""

    dtype: Dtype

    @property
    def name(self) -> str:
        return f"cpu.grid/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return np.full(batch.size, suits_pair_loop(batch, self.dtype) and bool(batch.geometry.cost.axis_lengths))

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        solution = Solution.unsolved(batch, potentials and not stop.fixed_iterations)
        kernel = GridKernel.of(batch.geometry, self.dtype)
        solve_stage(grid_stage(batch, kernel, self.dtype, check_cancelled), batch, stop, solution)
        return solution.flagged_where_nan()
