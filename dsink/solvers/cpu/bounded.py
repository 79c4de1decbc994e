"""The CPU solver for `alpha`. See `acceleration/scale_search.py`."""

from dataclasses import dataclass

import numpy as np

from dsink.problem.settings import Dtype
from dsink.solvers.acceleration.anderson import HISTORY
from dsink.solvers.acceleration.scale_search import suits_scale_search
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.cpu.loops.bounded_loop import solve_bounded
from dsink.solvers.cpu.staging import slab_stages
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import StoppingRule


@dataclass(frozen=True)
class BoundedSolver:
    """For any cost. It builds a slab for every round of every pair."""

    dtype: Dtype

    @property
    def name(self) -> str:
        return f"cpu.bounded/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return suits_scale_search(batch) & batch.fits_dense_kernel()

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        solution = Solution.unsolved(batch)
        rule = Rule.of(batch, stop, self.dtype)
        for stage in slab_stages(batch, stop, self.dtype, 1, HISTORY, check_cancelled):
            stage.run(solve_bounded, batch, solution, rule.for_search_rounds(), rule)
        return solution.flagged_where_nan()
