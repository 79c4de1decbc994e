"""The GPU solver for samples that have their own points: a block of threads for each pair, and no K in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from dsink.costs import SamplePoints
from dsink.solvers.acceleration.summaries import Summaries
from dsink.solvers.base import CheckCancelled, PairBatch
from dsink.solvers.cuda.pair.launches import BlockStart, Potentials, Queued, max_scratch_bytes, queue
from dsink.solvers.cuda.pair.layouts import KernelLayout, point_layout
from dsink.solvers.cuda.pair.runs import runs_of_list
from dsink.solvers.cuda.pair.solver import PairSolver, QueuedPart
from dsink.solvers.cuda.pair.variants import LayoutName
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import StoppingRule

RUN_LENGTH = 1  # A source's pairs share nothing, so each is queued alone, which balances the blocks best.


@dataclass(frozen=True)
class CudaPointSolver(PairSolver):
    """It starts from the pair's summaries or, with `scaling`, at a large reg.

    The layout `points` computes K for each product, and `point_strips` once for the two products of an iteration.
    """

    layout: LayoutName = "points"

    def _queue_parts(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, potentials: bool
    ) -> Iterator[QueuedPart]:
        cost = batch.geometry.cost
        assert isinstance(cost, SamplePoints)
        check_cancelled()
        summaries = None if self.scaling or stop.fixed_iterations else Summaries.of(batch)
        points = summaries.points if summaries else cost.embedded
        layout = point_layout(self._variant(batch, stop), batch.geometry, points, self.device)
        for which in self._parts(batch, summaries):
            pairs = batch.take(which)
            wanted = Potentials.on_supports(pairs, potentials)
            if summaries:
                yield which, self._queue_from_summaries(layout, pairs, summaries, stop, wanted)
            else:
                yield which, [self._queue(layout, pairs, stop, None, wanted)]

    def _parts(self, batch: PairBatch, summaries: Summaries | None) -> list[np.ndarray]:
        """The batch in parts that have room for the potentials on their summaries."""
        width = int(summaries.between(batch).support_sizes()[1].max()) if summaries else 1
        count = -(-batch.size * width * np.dtype(self.dtype).itemsize // max_scratch_bytes(self.device))
        return np.array_split(np.arange(batch.size), min(count, batch.size))

    def _queue_from_summaries(
        self, layout: KernelLayout, pairs: PairBatch, summaries: Summaries, stop: StoppingRule, wanted: Potentials
    ) -> list[Queued]:
        """The summaries are solved first unless no pair is large. Their potentials never leave the card."""
        no_potentials = self.device.xp.empty((pairs.size, 0), dtype=self.dtype)
        launches = []
        if summaries.are_worth_solving(pairs).any():
            # They go the other way round, so that their f is the target's g. Each is its own summary.
            coarse = summaries.between(pairs)
            width = int(coarse.support_sizes()[1].max())
            order = np.argsort(coarse.target, kind="stable")
            swapped = coarse._replace(
                sources=coarse.targets, targets=coarse.sources, source=coarse.target[order], target=coarse.source[order]
            )
            coarse_stop = Rule.of(pairs, stop, self.dtype).for_summaries().stop
            start = BlockStart(no_potentials, 0, None)
            launches.append(self._queue(layout, swapped, coarse_stop, start, Potentials(width), order))
        start = BlockStart(launches[0].potentials if launches else no_potentials, pairs.targets.shape[0], None)
        with_summaries = pairs._replace(targets=_one_below_the_other(pairs.targets, summaries.targets))
        return [*launches, self._queue(layout, with_summaries, stop, start, wanted)]

    def _queue(
        self,
        layout: KernelLayout,
        pairs: PairBatch,
        stop: StoppingRule,
        start: BlockStart | None,
        wanted: Potentials,
        outputs: np.ndarray | None = None,
    ) -> Queued:
        runs = runs_of_list(pairs, RUN_LENGTH, None)
        if outputs is not None:
            runs = runs._replace(target_outputs=outputs)
        return queue(self._variant(pairs, stop), self.device, layout, pairs, runs, stop, start, wanted)


def _one_below_the_other(rows: sparse.csr_array, wider: sparse.csr_array) -> sparse.csr_array:
    widened = sparse.csr_array((rows.data, rows.indices, rows.indptr), (rows.shape[0], wider.shape[1]))
    return sparse.vstack([widened, wider], "csr")
