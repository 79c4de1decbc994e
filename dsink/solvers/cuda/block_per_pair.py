"""The GPU solvers in which one block of threads takes a pair of histograms from its cost to its value.

In this package a *kernel* is a CUDA function, and a *block* is a block of threads unless it is said to be of the cost.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dsink.devices import Array
from dsink.solvers.acceleration.preconditioner import MAX_TERMS
from dsink.solvers.acceleration.warm_start import MAX_SETUP_SHARE, WarmStart, mean_row, rule_for_terms, target_ranks
from dsink.solvers.base import CheckCancelled, PairBatch
from dsink.solvers.cuda.finish import finish_rectangle
from dsink.solvers.cuda.laplacian import resistances_for
from dsink.solvers.cuda.pair.launches import BlockStart, Potentials, Queued, cancel, max_scratch_bytes, queue
from dsink.solvers.cuda.pair.layouts import KernelLayout, layouts_of, whole_layout
from dsink.solvers.cuda.pair.runs import Runs, runs_of_list, runs_of_rectangle
from dsink.solvers.cuda.pair.solver import PairSolver, QueuedPart
from dsink.solvers.cuda.pair.variants import MIN_BLOCKS
from dsink.solvers.rectangle import RectangleBatch, RectangleSolution, Started
from dsink.solvers.stopping import StoppingRule

RUNS_PER_BLOCK = 8  # With fewer, the last runs would leave much of the card idle.
MIN_WARM_RUN = 32  # A run's first pair has no pair before it to start from, and measures the modes.
MAX_RUN = 256
MEAN_SLOWDOWN = 4  # The K of the sources' mean is streamed, so each of its entries takes about this many times as long.

MakeRuns = Callable[[int, np.ndarray | None], Runs]  # It takes their greatest length, and the targets' ranks.


@dataclass(frozen=True)
class BlockPerPairSolver(PairSolver):
    """It takes pairs of any size, since what does not fit in a block's shared memory is streamed."""

    warm: bool | None = None  # Whether to use warm starts. If it is None, they are used where they pay.

    def accepts_rectangle(self, batch: RectangleBatch, stop: StoppingRule) -> bool:
        """Whether `start` can take it: every pair must fit, and the card must hold the whole cost."""
        n = _largest(batch.corner.sources, batch.rectangle.rows)
        m = _largest(batch.corner.targets, batch.rectangle.columns)
        return (
            self._suits(batch.corner, stop)
            and self._can_take(batch.corner, stop, n, m)
            and whole_layout(self._variant(batch.corner, stop), batch.corner.geometry, self.device) is not None
        )

    def start(
        self, batch: RectangleBatch, stop: StoppingRule, check_cancelled: CheckCancelled
    ) -> Started[RectangleSolution]:
        rectangle = batch.rectangle
        corner = batch.corner
        layout = whole_layout(self._variant(corner, stop), corner.geometry, self.device)
        assert layout is not None
        target = np.arange(rectangle.columns.start, rectangle.columns.stop)
        make_runs = partial(runs_of_rectangle, batch)
        launches = self._start(layout, corner, target, rectangle.size, make_runs, stop, check_cancelled, Potentials())
        last = launches[-1]
        return finish_rectangle(self.device, batch, last.values, last.n_iter, partial(cancel, launches, self.device))

    def _queue_parts(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, potentials: bool
    ) -> Iterator[QueuedPart]:
        for which, layout in layouts_of(self._variant(batch, stop), batch, self.device):
            pairs = batch.take(which)
            wanted = Potentials.on_supports(pairs, potentials)
            target = np.flatnonzero(np.bincount(pairs.target))
            make_runs = partial(runs_of_list, pairs)
            yield which, self._start(layout, pairs, target, pairs.size, make_runs, stop, check_cancelled, wanted)

    def _start(
        self,
        layout: KernelLayout,
        batch: PairBatch,
        target: np.ndarray,
        pair_count: int,
        make_runs: MakeRuns,
        stop: StoppingRule,
        check_cancelled: CheckCancelled,
        potentials: Potentials,
    ) -> list[Queued]:
        """Queue some pairs of the batch's rows, whose targets are `target`. The last launch has their results."""
        check_cancelled()
        device = self.device
        variant = self._variant(batch, stop)
        launches: list[Queued] = []
        start = None
        ranks = None
        length = self._run_length(pair_count)
        can_start_warm = layout.source_bins is None and variant.loop in ("balanced", "unbalanced")
        if can_start_warm and self._starts_warm(batch, stop, target, pair_count):
            every_target = np.arange(batch.targets.shape[0])
            ranks = device.cached(batch.targets, "ranks", partial(target_ranks, batch.targets, every_target))
            key = "basis", variant, batch.geometry.reg
            basis = device.cached(batch.sources, key, partial(self._basis, batch, target, stop, check_cancelled))
            launches.append(self._queue_terms(layout, batch, target, stop))
            start = BlockStart(launches[0].potentials, int(target[0]), *basis)
            length = max(length, MIN_WARM_RUN)
        runs = make_runs(length, ranks)
        resistances = resistances_for(batch, pair_count, device) if variant.has_second_order else None
        launches.append(queue(variant, device, layout, batch, runs, stop, start, potentials, resistances))
        return launches

    def _run_length(self, pair_count: int) -> int:
        runs = RUNS_PER_BLOCK * MIN_BLOCKS * self.device.card.limits.processors
        return min(max(pair_count // runs, 1), MAX_RUN)

    def _mean_source(self, batch: PairBatch) -> Any:
        return self.device.cached(batch.sources, "mean", partial(mean_row, batch.sources))

    def _starts_warm(self, batch: PairBatch, stop: StoppingRule, target: np.ndarray, pair_count: int) -> bool:
        if self.warm is not None:
            return self.warm
        if len(target) > MAX_SETUP_SHARE * pair_count:
            return False
        mean_size = self._mean_source(batch).nnz
        pair_work = 1.0
        if self.layout == "matrix":
            pair_work = batch.sources.nnz / batch.sources.shape[0] / mean_size / MEAN_SLOWDOWN
        term_bytes = int(target[-1] - target[0] + 1) * batch.geometry.cost.bins * np.dtype(self.dtype).itemsize
        return (
            len(target) <= MAX_SETUP_SHARE * pair_count * pair_work
            and term_bytes <= max_scratch_bytes(self.device)
            and self._can_take(batch, stop, mean_size, _largest(batch.targets, target))
        )

    def _against_mean(self, batch: PairBatch, target: np.ndarray) -> PairBatch:
        zeros = np.zeros_like(target)
        return batch._replace(sources=self._mean_source(batch), source=zeros, target=target, offset=zeros)

    def _queue_terms(self, layout: KernelLayout, batch: PairBatch, target: np.ndarray, stop: StoppingRule) -> Queued:
        """Each target's f against the mean of the sources, by bin, in the row that is its distance from the first."""
        pairs = self._against_mean(batch, target)
        runs = runs_of_list(pairs, self._run_length(pairs.size), None)
        runs = runs._replace(target_outputs=target - target[0], results=int(target[-1] - target[0] + 1))
        by_bin = Potentials(batch.geometry.cost.bins, by_bin=True)
        return queue(self._variant(batch, stop), self.device, layout, pairs, runs, rule_for_terms(stop), None, by_bin)

    def _basis(
        self, batch: PairBatch, target: np.ndarray, stop: StoppingRule, check_cancelled: CheckCancelled
    ) -> tuple[Array | None]:
        """The preconditioner's basis for the batch's sources, from a few terms that are read back for it."""
        sample = batch.targets[target[:: -(-len(target) // MAX_TERMS)]]
        pairs = self._against_mean(batch, np.arange(sample.shape[0]))._replace(targets=sample)
        solve = partial(replace(self, warm=False).solve, check_cancelled=check_cancelled, potentials=True)
        basis = WarmStart.find(pairs, np.arange(batch.geometry.cost.bins), stop, self.dtype, solve).basis
        return (self.device.upload(basis) if len(basis) else None,)


def _largest(rows: Any, which: np.ndarray | slice) -> int:
    """The largest support among some rows."""
    return int(np.diff(rows.indptr)[which].max())
