"""The CPU solver for samples that have their own points: one pair at a time, on a kernel made from those points."""

from dataclasses import dataclass

import numpy as np

from dsink.costs import SamplePoints
from dsink.problem.settings import Dtype
from dsink.solvers.acceleration.anderson import HISTORY, LONG_HISTORY
from dsink.solvers.acceleration.scaling import SCALING_PATIENCE
from dsink.solvers.acceleration.summaries import Summaries
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.cpu.loops.arguments import Output, PairArrays, RowArrays
from dsink.solvers.cpu.loops.fixed_loop import run_fixed
from dsink.solvers.cpu.loops.point_costs import Space
from dsink.solvers.cpu.loops.point_kernel import PointKernel
from dsink.solvers.cpu.loops.point_start import NO_POTENTIAL, CoarseStart
from dsink.solvers.cpu.loops.scaling_loop import count_steps, solve_by_scaling
from dsink.solvers.cpu.loops.simd import padded
from dsink.solvers.cpu.loops.workspace import Workspace
from dsink.solvers.cpu.staging import run_loop
from dsink.solvers.cpu.sweeps import sweep
from dsink.solvers.point_forms import has_form
from dsink.solvers.rule import Rule, suits_pair_loop
from dsink.solvers.stopping import PATIENCE, StoppingRule

MAX_HELD_BYTES = 2**28
MAX_START_FEATURES = 128  # With more, the costs that a start needs take longer than the iterations that it saves.
LONG_HISTORY_ENTRIES = 2**14  # In a larger plan, a long history saves more than it costs.


@dataclass(frozen=True)
class PointSolver:
    """It starts from the pair's summaries or, with `scaling`, at a large reg."""

    dtype: Dtype
    scaling: bool = False
    max_held_bytes: int = MAX_HELD_BYTES  # A larger kernel is streamed.

    @property
    def name(self) -> str:
        return f"cpu.points_scaling/{self.dtype}" if self.scaling else f"cpu.points/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        has_loop = suits_pair_loop(batch, self.dtype) and not (self.scaling and stop.fixed_iterations)
        return np.full(batch.size, has_loop and has_form(batch.geometry.cost))

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        cost = batch.geometry.cost
        assert isinstance(cost, SamplePoints)
        check_cancelled()
        solution = Solution.unsolved(batch, potentials and not stop.fixed_iterations)
        rule = Rule.of(batch, stop, self.dtype, SCALING_PATIENCE if self.scaling else PATIENCE)
        sources = RowArrays.of(batch.sources)
        targets = RowArrays.of(batch.targets)
        pairs = PairArrays.of(batch, np.arange(batch.size), sources, targets, Output.of(solution))
        if self.scaling or stop.fixed_iterations or cost.dimensions > MAX_START_FEATURES:
            space = Space.of(cost, batch.geometry.reg, cost.embedded)
            start = CoarseStart(RowArrays.of(batch.targets[:0]), np.empty(0), np.empty(0, np.int64))
        else:
            summaries = Summaries.of(batch)
            space = Space.of(cost, batch.geometry.reg, summaries.points)
            start = self._coarse_start(space, summaries, batch, rule, check_cancelled)
        self._run(space, pairs, start, rule, check_cancelled)
        return solution.flagged_where_nan()

    def _coarse_start(
        self, space: Space, summaries: Summaries, batch: PairBatch, rule: Rule, check_cancelled: CheckCancelled
    ) -> CoarseStart:
        """Solve the summaries of the large pairs. They go the other way round, so that their f is the target's g."""
        sources = RowArrays.of(summaries.sources)
        targets = RowArrays.of(summaries.targets)
        m = summaries.between(batch).support_sizes()[1]
        large = np.flatnonzero(summaries.are_worth_solving(batch))
        potential_starts = np.full(batch.size, NO_POTENTIAL, np.int64)
        no_potentials = CoarseStart(sources, np.empty(0), potential_starts.copy())
        potential_starts[large] = np.cumsum(m[large]) - m[large]
        output = Output(
            np.empty(batch.size), np.empty(batch.size, np.int32), np.empty(m[large].sum()), potential_starts
        )
        turned = batch._replace(source=batch.target, target=batch.source, offset=np.zeros(batch.size))
        pairs = PairArrays.of(turned, large, targets, sources, output)
        self._run(space, pairs, no_potentials, rule.for_summaries(), check_cancelled)
        return CoarseStart(targets, output.potentials, potential_starts)

    def _run(
        self, space: Space, pairs: PairArrays, start: CoarseStart, rule: Rule, check_cancelled: CheckCancelled
    ) -> None:
        n = padded(np.diff(pairs.sources.indptr)[pairs.source])
        m = padded(np.diff(pairs.targets.indptr)[pairs.target])
        entries = n * m
        max_held = self.max_held_bytes // (np.dtype(self.dtype).itemsize * (1 + rule.stop.transport))

        def run_sweep() -> None:
            sweep(kernel, work, rule, check_cancelled)

        for depth, chosen in (HISTORY, entries <= LONG_HISTORY_ENTRIES), (LONG_HISTORY, entries > LONG_HISTORY_ENTRIES):
            if not chosen.any():
                continue
            shape = int(n[chosen].max()), int(m[chosen].max())
            held = int(entries.max(where=chosen & (entries <= max_held), initial=0))
            work = Workspace.allocate(1, *shape, self.dtype, depth, check_cancelled)
            kernel = PointKernel.allocate(space, pairs.sources, start, rule, id(run_sweep), shape, held, self.dtype)
            if rule.stop.fixed_iterations:
                run_loop(run_fixed, kernel, work, pairs.take(chosen), rule)
            else:
                n_steps = count_steps(rule.max_cost) if self.scaling else 0
                run_loop(solve_by_scaling, kernel, work, pairs.take(chosen), n_steps, rule.for_scaling_steps(), rule)
