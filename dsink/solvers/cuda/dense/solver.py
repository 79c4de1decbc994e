"""The dense solver, and how it divides a batch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dsink.devices import Gpu
from dsink.devices.cublas import SUM_TERMS
from dsink.problem.formulation import Balanced, Unbalanced
from dsink.problem.settings import Dtype
from dsink.solvers.base import CheckCancelled, PairBatch, PairGroup, Solution
from dsink.solvers.cuda.dense.kernels import Kernels, kernels_for, max_kernel_entries, whole_kernels
from dsink.solvers.cuda.dense.launch import Build, Launcher
from dsink.solvers.cuda.dense.part import Results, solve_runs
from dsink.solvers.cuda.dense.stage import ROW_SHARE, DenseStage, ProductMethod
from dsink.solvers.cuda.dense.warm_start import start_for, warm_start_pays
from dsink.solvers.cuda.finish import finish_rectangle
from dsink.solvers.cuda.laplacian import resistances_for
from dsink.solvers.cuda.launch import FUSED
from dsink.solvers.cuda.pair.runs import Runs, runs_of_list, runs_of_rectangle
from dsink.solvers.kernels import SeparableKernel
from dsink.solvers.rectangle import RectangleBatch, RectangleSolution, Started
from dsink.solvers.rows import renumbered
from dsink.solvers.rule import Rule, suits_pair_loop
from dsink.solvers.stopping import StoppingRule

# For each method, the solver's name and the self-tests that it needs beside that of its build.
TENSOR = "tensor"
TRIMMED = "trimmed"
METHODS: dict[ProductMethod, tuple[str, tuple[str, ...]]] = {
    "fine": ("dense", ()),
    "coarse": ("dense_tf32", (TENSOR,)),
    "trimmed": ("trimmed_tf32", (TENSOR, TRIMMED)),
    "fused": ("fused_tf32", (TENSOR, TRIMMED, FUSED)),  # A source that is too long for its kernel is trimmed.
}

# A set-up is kept for a rectangle's rows. At least this share of all their pairs is likely to follow, and repay it.
LIKELY_SHARE = 1 / 8


@dataclass(frozen=True)
class DenseSolver:
    """It multiplies the targets' zeros too, and so gains from a fast matrix product."""

    dtype: Dtype
    device: Gpu
    method: ProductMethod = "fine"
    warm: bool | None = None  # Whether to use warm starts and modes. If it is None, they are used where they pay.
    finishes: bool = True  # A test turns this off, so that fine products cannot hide a fault in the coarse ones.

    @property
    def name(self) -> str:
        return f"cuda.{METHODS[self.method][0]}/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return np.full(batch.size, self._suits(batch, stop))

    def accepts_rectangle(self, batch: RectangleBatch, stop: StoppingRule) -> bool:
        """Whether `start` can take it: the card must hold all of K, and all the rows."""
        bins = batch.corner.geometry.cost.bins
        has_room = batch.corner.sources.shape[0] + batch.corner.targets.shape[0] <= self._max_rows(bins)
        most = max_kernel_entries(self.device, np.dtype(self.dtype), stop, self._has_coarse(stop))
        return has_room and (self._is_separable(batch.corner) or bins**2 <= most) and self._suits(batch.corner, stop)

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        potentials = potentials and isinstance(batch.formulation, Balanced)
        solution = Solution.unsolved(batch, potentials)
        launch = Launcher(self.device, self._build(batch))
        for group, kernels in kernels_for(batch, stop, self._has_coarse(stop), launch):
            stage = self._stage(batch, stop, kernels, launch, group)
            for which in _with_few_rows(batch, group.which, self._max_rows(max(kernels.shape))):
                check_cancelled()
                pairs = batch.take(which).on_own_rows()
                runs = runs_of_list(pairs, pairs.size, None)
                results = self._solve_runs(stage, pairs, runs, pairs.size, check_cancelled, potentials)
                solution.values[which] = self.device.download(results.values)
                solution.n_iter[which] = self.device.download(results.n_iter)
                if potentials:
                    pair, bins = pairs.sources[pairs.source].nonzero()
                    f = self.device.download(results.potentials)[pair, np.searchsorted(group.source_bins, bins)]
                    solution.set_potentials(which, f)
        return solution.flagged_where_nan()

    def start(
        self, batch: RectangleBatch, stop: StoppingRule, check_cancelled: CheckCancelled
    ) -> Started[RectangleSolution]:
        """The host drives the iterations, so only the copy of the values is still under way when this returns."""
        corner = batch.corner
        launch = Launcher(self.device, self._build(corner))
        kernels = whole_kernels(corner.geometry, self._is_separable(corner), stop, self._has_coarse(stop), launch)
        stage = self._stage(corner, stop, kernels, launch)
        runs = runs_of_rectangle(batch, batch.rectangle.shape[1], None)
        pair_count = max(batch.rectangle.size, int(LIKELY_SHARE * corner.sources.shape[0] * corner.targets.shape[0]))
        results = self._solve_runs(stage, corner, runs, pair_count, check_cancelled)
        return finish_rectangle(self.device, batch, results.values, results.n_iter)

    def _suits(self, batch: PairBatch, stop: StoppingRule) -> bool:
        is_converging = suits_pair_loop(batch, self.dtype) and not stop.fixed_iterations
        has_tf32 = self.device.card.has_tf32 and self.dtype == "float32"
        return (
            is_converging
            and stop.max_marginal_error > 2 * self._drift(batch)
            and (self.method == "fine" or has_tf32)
            and (self.method != "fused" or isinstance(batch.formulation, Balanced))
            # These come last, since asking may compile and test them.
            and all(name in self.device.kernels for name in (self._build(batch).name, *METHODS[self.method][1]))
        )

    def _stage(
        self, batch: PairBatch, stop: StoppingRule, kernels: Kernels, launch: Launcher, group: PairGroup | None = None
    ) -> DenseStage:
        stop = stop._replace(max_marginal_error=stop.max_marginal_error - self._drift(batch))
        source_bins, target_bins = (
            None if bins is None or len(bins) == batch.geometry.cost.bins else bins
            for bins in (group[1:] if group else (None, None))
        )
        rule = Rule.of(batch, stop, self.dtype)
        return DenseStage(kernels, source_bins, target_bins, self.method, self.finishes, rule, launch)

    def _solve_runs(
        self,
        stage: DenseStage,
        batch: PairBatch,
        runs: Runs,
        pair_count: int,
        check_cancelled: CheckCancelled,
        potentials: bool = False,
    ) -> Results:
        """Solve `runs`, which take the place of the batch's own pairs, and whose rows fit on the card together."""
        sources = stage.sources(batch.sources)
        if self.dtype == "float32":
            sources = sources._replace(resistances=resistances_for(batch, pair_count, self.device))
        targets = stage.targets(batch.targets)
        start = None
        pair_work = pair_count * (sources.sizes.mean() / stage.kernels.shape[0] if stage.is_trimmed else 1)
        if warm_start_pays(batch, pair_work) if self.warm is None else self.warm:
            start = start_for(stage, batch, sources, targets, np.inf if self.warm else pair_count, check_cancelled)
        return solve_runs(stage, sources, targets, runs, start, check_cancelled, with_potentials=potentials)

    def _is_separable(self, batch: PairBatch) -> bool:
        """Whether a rectangle of the batch's rows is solved axis by axis."""
        cost = batch.geometry.cost
        return cost.is_separable or (self.method == "fine" and SeparableKernel.is_faster(cost, cost.bins, cost.bins))

    def _has_coarse(self, stop: StoppingRule) -> bool:
        """The last iteration is kept for fine products."""
        return self.method != "fine" and stop.max_iter > 1

    def _max_rows(self, bins: int) -> int:
        return int(ROW_SHARE * self.device.batch_bytes) // (bins * np.dtype(self.dtype).itemsize)

    def _build(self, batch: PairBatch) -> Build:
        return Build(self.dtype, isinstance(batch.formulation, Unbalanced))

    def _drift(self, batch: PairBatch) -> float:
        """The part of `tol` that is kept for an iteration's two fine products.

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
