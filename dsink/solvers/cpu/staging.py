"""Handing a batch to the compiled loops."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dsink.solvers.acceleration.anderson import LONG_HISTORY, MAX_EASY_ITERATIONS, SHORT_HISTORY
from dsink.solvers.acceleration.scaling import SCALING_PATIENCE
from dsink.solvers.acceleration.warm_start import WarmStart, target_ranks, warm_start_pays
from dsink.solvers.base import CheckCancelled, PairBatch, PairGroup, Solution
from dsink.solvers.cpu.denormals import denormals_flushed
from dsink.solvers.cpu.laplacians import laplacian_for
from dsink.solvers.cpu.loops.anderson import shorten_history
from dsink.solvers.cpu.loops.arguments import Output, PairArrays, RowArrays
from dsink.solvers.cpu.loops.fixed_loop import run_fixed
from dsink.solvers.cpu.loops.late_binding import Dynamic
from dsink.solvers.cpu.loops.pair_loop import solve_pairs
from dsink.solvers.cpu.loops.scaling_loop import count_steps, solve_by_scaling
from dsink.solvers.cpu.loops.simd import LANES, in_strips
from dsink.solvers.cpu.loops.slab_kernel import SlabKernel
from dsink.solvers.cpu.loops.workspace import BasicKernel, Workspace
from dsink.solvers.rule import Rule
from dsink.solvers.second_order import has_second_order
from dsink.solvers.stopping import StoppingRule

GROUP_ENTRIES = 2**25  # Of a block of the cost. The more sources share a block, the fewer costs are computed twice.
MAX_WASTE = 4  # Scattered pairs use little of their block, so one that is this many times their plans is split.
MIN_WHOLE_SHARE = 0.5  # Targets that fill this share of a small cost's bins use all of it, which is kept.
MEAN_SLAB_SLOWDOWN = 3  # The mean of the sources has so large a slab that each entry takes this many times as long.


class Stage(NamedTuple):
    """Some pairs of a batch, with a kernel and a workspace that have room for them."""

    group: PairGroup
    kernel: BasicKernel
    work: Workspace
    starts_warm: bool  # Whether warm starts would repay their set-up.

    @property
    def dtype(self) -> Any:
        return self.work.states.dtype

    def pairs(self, batch: PairBatch, which: np.ndarray, solution: Solution) -> PairArrays:
        """Some pairs on this stage's block of the cost, whose results go to `solution`."""
        sources = RowArrays.on(batch.sources, self.group.source_bins)
        targets = RowArrays.on(batch.targets, self.group.target_bins)
        return PairArrays.of(batch, which, sources, targets, Output.of(solution))

    def run(self, loop: Callable[..., None], batch: PairBatch, solution: Solution, *arguments: Any) -> None:
        """Run a loop on all of the stage's pairs."""
        run_loop(loop, self.kernel, self.work, self.pairs(batch, self.group.which, solution), *arguments)


def run_loop(
    loop: Callable[..., None], kernel: BasicKernel, work: Workspace, pairs: PairArrays, *arguments: Any
) -> None:
    """Run a compiled loop. The `arguments` are those that follow the three with which every loop begins."""
    with denormals_flushed():
        loop(Dynamic.of(kernel, work.states.dtype), work, pairs, *arguments)


def slab_stages(
    batch: PairBatch, stop: StoppingRule, dtype: Any, n_slots: int, max_depth: int, check_cancelled: CheckCancelled
) -> Iterator[Stage]:
    """A stage for each group of pairs that shares a block of the cost."""
    geometry = batch.geometry
    every_bin = np.arange(geometry.cost.bins if geometry.keeps_whole else 0)
    for group in batch.compact_groups(GROUP_ENTRIES, MAX_WASTE):
        check_cancelled()
        pairs = batch.take(group.which)
        source_sizes = pairs.support_sizes()[0]
        has_terms = warm_start_pays(pairs, source_sizes.mean() / len(group.source_bins) / MEAN_SLAB_SLOWDOWN)
        n = len(group.source_bins) if has_terms else int(source_sizes.max())  # The terms' source has every bin.
        if geometry.keeps_whole and len(group.target_bins) >= MIN_WHOLE_SHARE * len(every_bin):
            group = PairGroup(group.which, every_bin, every_bin)
            cost = geometry.derived(f"strips in {np.dtype(dtype)}", partial(in_strips, geometry.whole, dtype))
        else:
            columns = np.pad(group.target_bins, (0, -len(group.target_bins) % LANES), "edge")
            block = geometry.block_as(group.source_bins, columns, dtype)
            cost = block.reshape(len(block), -1, LANES).swapaxes(0, 1)
        work = Workspace.allocate(n_slots, n, len(cost) * LANES, dtype, max_depth, check_cancelled)
        yield Stage(group, SlabKernel.allocate(cost, n, stop.transport), work, has_terms)


def grid_stage(batch: PairBatch, kernel: BasicKernel, dtype: Any, check_cancelled: CheckCancelled) -> Stage:
    """The one stage of a batch whose kernel is on every bin of a grid."""
    check_cancelled()
    every_bin = np.arange(batch.geometry.cost.bins)
    work = Workspace.allocate(1, len(every_bin), len(every_bin), dtype, LONG_HISTORY, check_cancelled)
    return Stage(PairGroup(np.arange(batch.size), every_bin, every_bin), kernel, work, warm_start_pays(batch, 1.0))


def solve_stage(stage: Stage, batch: PairBatch, stop: StoppingRule, solution: Solution) -> None:
    """Solve a stage's pairs into `solution`."""
    which = stage.group.which
    if stop.fixed_iterations:
        stage.run(run_fixed, batch, solution, Rule.of(batch, stop, stage.dtype))
        return

    pairs = batch.take(which)
    planes = _planes_for(stage, batch)
    ranks = np.zeros(batch.targets.shape[0], np.int64)
    # Similar targets also share most of their rows of a slab. Those that a search has chosen are similar already.
    if stage.starts_warm or (len(stage.work.slots) > 1 and planes is None):
        ranks = target_ranks(pairs.targets, np.unique(pairs.target))

    def run(batch: PairBatch, which: np.ndarray, start: WarmStart, stop: StoppingRule, solution: Solution) -> Solution:
        order = which[np.argsort(batch.source[which] * len(ranks) + ranks[batch.target[which]], kind="stable")]
        ordered = stage.pairs(batch, order, solution)
        if batch.hints:
            ordered = ordered.with_hints(batch.hints, starts_from_planes=planes is not None)
        run_loop(solve_pairs, stage.kernel, stage.work, ordered, start, Rule.of(batch, stop, stage.dtype))
        return solution

    def potentials_of(batch: PairBatch, stop: StoppingRule) -> Solution:
        return run(batch, np.arange(batch.size), WarmStart.cold(stage.dtype), stop, Solution.unsolved(batch, True))

    start = WarmStart.cold(stage.dtype)
    if planes is not None:
        start = start._replace(terms=planes, follows=False)
    elif stage.starts_warm:
        start = WarmStart.find(pairs, stage.group.source_bins, stop, stage.dtype, potentials_of)
    if start.term_iterations < MAX_EASY_ITERATIONS:
        shorten_history(stage.work.scalars, SHORT_HISTORY)
    if isinstance(stage.kernel, SlabKernel) and has_second_order(batch):
        laplacian = laplacian_for(pairs, stage.group.source_bins, stage.work.laplacian)
        stage = stage._replace(work=stage.work._replace(laplacian=laplacian))
    run(batch, which, start, stop, solution)


def _planes_for(stage: Stage, batch: PairBatch) -> np.ndarray | None:
    """A search's planes, if they can serve as the targets' terms and the stage would not repay better ones."""
    planes = batch.hints.planes if batch.hints and not stage.starts_warm else None
    if planes is None or planes.dtype != stage.dtype or planes.shape[1] != len(stage.group.source_bins):
        return None
    return np.require(planes, None, ["C", "W"])


def solve_stage_by_scaling(stage: Stage, batch: PairBatch, stop: StoppingRule, solution: Solution) -> None:
    """Solve a stage's pairs into `solution` by epsilon scaling."""
    rule = Rule.of(batch, stop, stage.dtype, SCALING_PATIENCE)
    stage.run(solve_by_scaling, batch, solution, count_steps(rule.max_cost), rule.for_scaling_steps(), rule)
