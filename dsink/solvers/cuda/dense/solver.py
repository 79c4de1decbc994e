"""The dense solver, and how it divides a batch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dsink.devices import Device
from dsink.devices.cublas import SUM_TERMS
from dsink.problem.formulation import Balanced, Unbalanced
from dsink.problem.settings import Dtype
from dsink.solvers.base import CheckCancelled, PairBatch, PairGroup, Solution
from dsink.solvers.cuda.dense.kernels import kernels_for, widths_of
from dsink.solvers.cuda.dense.launch import Build, Launcher
from dsink.solvers.cuda.dense.part import Part
from dsink.solvers.cuda.dense.stage import ROW_SHARE, Pairs, Setting, Stage
from dsink.solvers.cuda.dense.warm_start import WarmStart, warm_start_pays, with_mean
from dsink.solvers.rows import renumbered
from dsink.solvers.rule import Rule, suits_pair_loop
from dsink.solvers.stopping import StoppingRule

MAX_ROW_ENTRIES = 2**25  # Of the dense rows, which the host builds.


@dataclass(frozen=True)
class DenseSolver:
    """It multiplies whole rows, zeros included, and so gains from a fast matrix product."""

    dtype: Dtype
    device: Device
    tensor_cores: bool = False  # Whether the pairs first converge on coarse products, as `part.py` describes.
    warm: bool | None = None  # Whether to use warm starts and modes. If it is None, they are used where they pay.

    @property
    def name(self) -> str:
        return f"cuda.dense{'_tf32' if self.tensor_cores else ''}/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        is_suited = suits_pair_loop(batch, self.dtype) and stop.max_marginal_error > 2 * self._drift(batch)
        return np.full(batch.size, is_suited and self.is_trusted(batch))

    def is_trusted(self, batch: PairBatch) -> bool:
        """Whether the build that the batch needs passes its self-test. Asking may compile and test it."""
        return self._build(batch).name in self.device.kernels

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        potentials = potentials and isinstance(batch.formulation, Balanced) and not stop.fixed_iterations
        solution = Solution.unsolved(batch, potentials)
        stop = stop._replace(max_marginal_error=stop.max_marginal_error - self._drift(batch))
        rule = Rule.of(batch, stop, self.dtype)
        launch = Launcher(self.device, self._build(batch))
        max_entries = min(int(ROW_SHARE * self.device.batch_bytes) // launch.dtype.itemsize, MAX_ROW_ENTRIES)
        for group, kernel in kernels_for(batch, stop.transport, launch):
            setting = Setting(kernel, self.tensor_cores and stop.max_iter > 1, rule, launch)
            for which in _with_few_rows(batch, group.which, max_entries // max(widths_of(kernel))):
                check_cancelled()
                self._solve_group(batch, group._replace(which=which), setting, check_cancelled, solution)
        return solution.flagged_where_nan()

    def _solve_group(
        self, batch: PairBatch, group: PairGroup, setting: Setting, check_cancelled: CheckCancelled, solution: Solution
    ) -> None:
        """Solve pairs whose rows fit on the card together into `solution`."""
        given = batch.take(group.which)
        used_sources, source = renumbered(given.source)
        used_targets, target = renumbered(given.target)
        sources = batch.sources[used_sources]
        targets = batch.targets[used_targets]
        is_fixed = setting.rule.stop.fixed_iterations > 0
        is_warm = warm_start_pays(len(used_sources), len(used_targets), given.size) if self.warm is None else self.warm
        if is_warm and not is_fixed:
            stage = Stage.of(with_mean(sources), with_mean(targets), group, setting)
            start = WarmStart.find(stage, given.size, bool(self.warm), check_cancelled)
        else:
            stage = Stage.of(sources, targets, group, setting)
            start = None

        for places, pairs in stage.parts(Pairs(source, target, given.offset)):
            part = Part(stage, pairs, start.for_part(stage, pairs) if start else None)
            if is_fixed:
                part.run_fixed(check_cancelled)
            else:
                if stage.uses_coarse_products:
                    part.converge(check_cancelled, is_coarse=True)
                part.converge(check_cancelled)
            which = group.which[places]
            solution.values[which], solution.n_iter[which], _ = part.read_results()
            if solution.potentials is not None:
                solution.set_potentials(which, part.read_potentials()[stage.sources[pairs.source].nonzero()])
            del part  # The next one needs its memory.

    def _build(self, batch: PairBatch) -> Build:
        return Build(self.dtype, isinstance(batch.formulation, Unbalanced))

    def _drift(self, batch: PairBatch) -> float:
        """The part of `tol` that is kept for an iteration's two products.

        A float32 sum of equal terms rounds the same way again and again, and so drifts far more than most sums do.
        """
        terms = min(batch.geometry.cost.bins, SUM_TERMS)
        return terms * float(np.finfo(self.dtype).eps) / 4


def _with_few_rows(batch: PairBatch, which: np.ndarray, max_rows: int) -> Iterator[np.ndarray]:
    """Halve the side with more rows, until each set of pairs has at most `max_rows`, or is a single pair."""
    sides = [renumbered(side[which]) for side in (batch.source, batch.target)]
    if sum(len(rows) for rows, _ in sides) <= max(max_rows, 2):
        yield which
        return
    rows, row = max(sides, key=lambda side: len(side[0]))
    is_in_first_half = row < len(rows) // 2
    yield from _with_few_rows(batch, which[is_in_first_half], max_rows)
    yield from _with_few_rows(batch, which[~is_in_first_half], max_rows)
