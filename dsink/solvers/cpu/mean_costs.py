"""a' C b for samples with their own points. No two pairs share a cost, so each is summed as it is computed."""

from dataclasses import dataclass

import numpy as np

from dsink.costs import SamplePoints
from dsink.problem.formulation import Independent
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.cpu.loops.arguments import Output, PairArrays, RowArrays, entries_of
from dsink.solvers.cpu.loops.cancellation import Cancellation, count_work
from dsink.solvers.cpu.loops.jit import entry_point
from dsink.solvers.cpu.loops.point_costs import Panels, Space, compute_costs, fill_panels, place_masses, set_centre
from dsink.solvers.cpu.loops.simd import LANES, aligned, fma, load, padded, splat, total
from dsink.solvers.point_forms import has_form
from dsink.solvers.stopping import StoppingRule


@dataclass(frozen=True)
class MeanCostSolver:
    """It works in float64, because an energy distance is a small difference between such sums."""

    @property
    def name(self) -> str:
        return "cpu.mean_costs/float64"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return np.full(batch.size, isinstance(batch.formulation, Independent) and has_form(batch.geometry.cost))

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        cost = batch.geometry.cost
        assert isinstance(cost, SamplePoints) and isinstance(batch.formulation, Independent)
        check_cancelled()
        solution = Solution.unsolved(batch)
        sides = RowArrays.of(batch.sources), RowArrays.of(batch.targets)
        pairs = PairArrays.of(batch, np.arange(batch.size), *sides, Output.of(solution))
        n, m = (padded(int(sizes.max())) for sizes in batch.support_sizes())
        space = Space.of(cost, batch.geometry.reg, cost.embedded)
        panels = Panels(space, aligned(n * space.width, np.float64), aligned(m * space.width, np.float64))
        memory = aligned(n, np.float64), aligned(LANES * n, np.float64)
        _sum_costs(panels, pairs, *memory, Cancellation.of(check_cancelled))
        # A cost from products may be rounded to just below 0.
        solution.values[:] = batch.formulation.factor * np.maximum(solution.values, 0)
        return solution.flagged_where_nan()


@entry_point
def _sum_costs(panels: Panels, pairs: PairArrays, a: np.ndarray, block: np.ndarray, cancellation: Cancellation) -> None:
    """`a` is memory for a source's masses, and `block` for `LANES` rows of costs."""
    n = 0
    for k in range(len(pairs.source)):
        if k == 0 or pairs.source[k] != pairs.source[k - 1]:
            set_centre(panels.space, pairs.sources, pairs.source[k])
            n = fill_panels(panels.space, pairs.sources, pairs.source[k], panels.source, True)
            place_masses(pairs.sources, pairs.source[k], a)
        fill_panels(panels.space, pairs.targets, pairs.target[k], panels.target, False)
        sums = splat(a, 0.0)
        for j, mass in enumerate(pairs.targets.masses[entries_of(pairs.targets, pairs.target[k])]):
            if j % LANES == 0:
                count_work(cancellation, n * LANES * panels.space.width)
                compute_costs(panels, n, j, block)
            row_sums = splat(a, 0.0)
            for i in range(0, n, LANES):
                row_sums = fma(load(block, j % LANES * n + i), load(a, i), row_sums)
            sums = fma(row_sums, mass, sums)
        pairs.output.values[k] = total(sums)
