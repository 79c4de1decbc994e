"""What the solvers of histograms and of clouds share, since both are launches of pair.cu."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dsink.devices import Gpu
from dsink.devices.download import Download
from dsink.problem.formulation import KLBounded, Unbalanced
from dsink.problem.settings import Dtype
from dsink.solvers.acceleration.scale_search import suits_scale_search
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.cuda.pair.launches import Queued, cancel, max_scratch_bytes
from dsink.solvers.cuda.pair.layouts import pair_size
from dsink.solvers.cuda.pair.time_limit import has_time, iteration_entries
from dsink.solvers.cuda.pair.variants import NAMES, VARIANTS, LayoutName, Loop, Variant
from dsink.solvers.rule import suits_pair_loop
from dsink.solvers.stopping import StoppingRule

# Which of a batch's pairs a part has, and its launches. The last has their results.
QueuedPart = tuple[np.ndarray | slice, list[Queued]]


@dataclass(frozen=True)
class PairSolver(ABC):
    """One block of threads takes each pair from its cost to its value. With `scaling`, it lowers reg in steps."""

    dtype: Dtype
    device: Gpu
    layout: LayoutName = "matrix"
    scaling: bool = False

    @property
    def name(self) -> str:
        return f"cuda.{NAMES[self.layout, self.scaling]}/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        if not self._suits(batch, stop):
            return np.zeros(batch.size, bool)
        fits = self._can_take(batch, stop, *batch.support_sizes())
        if isinstance(batch.formulation, KLBounded):
            fits &= suits_scale_search(batch)
        return fits & batch.fits_dense_kernel() if self.layout == "matrix" else fits

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        potentials = potentials and self._variant(batch, stop).loop not in ("fixed", "bounded")
        solution = Solution.unsolved(batch, potentials)
        for which, launches in self._queue_parts(batch, stop, check_cancelled, potentials):
            last = launches[-1]
            results = last.values, last.n_iter, last.potentials
            download = Download(self.device.xp, results, partial(cancel, launches, self.device))
            solution.values[which], solution.n_iter[which], f = download.wait(check_cancelled)
            if potentials:
                in_support = np.arange(f.shape[1]) < batch.support_sizes()[0][which, None]
                solution.set_potentials(np.arange(batch.size)[which], f[in_support])
        return solution.flagged_where_nan()

    @abstractmethod
    def _queue_parts(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, potentials: bool
    ) -> Iterator[QueuedPart]:
        """Queue the batch's pairs, as many at a time as the card has room for."""

    def _variant(self, batch: PairBatch, stop: StoppingRule) -> Variant:
        # The balanced loop of clouds does epsilon scaling too.
        loop: Loop = "scaling" if self.scaling and self.layout != "points" else "balanced"
        if isinstance(batch.formulation, Unbalanced):
            loop = "unbalanced"
        if isinstance(batch.formulation, KLBounded):
            loop = "bounded"
        if stop.fixed_iterations:
            loop = "fixed"
        return Variant(self.layout, loop, self.dtype)

    def _suits(self, batch: PairBatch, stop: StoppingRule) -> bool:
        variant = self._variant(batch, stop)
        is_bounded = variant.loop == "bounded"
        return (
            variant in VARIANTS
            and (variant.can_scale or not self.scaling)
            and (bool(suits_scale_search(batch).any()) if is_bounded else suits_pair_loop(batch, self.dtype))
            and variant.suits(batch.geometry.cost, self.device)
            and variant.name in self.device.kernels  # This comes last, since it may compile and test the variant.
        )

    def _can_take(self, batch: PairBatch, stop: StoppingRule, n: Any, m: Any) -> Any:
        """Whether a block has the scratch, and the time, for a source with `n` bins and a target with `m`."""
        pair = self._variant(batch, stop), batch.geometry, np.asarray(n, np.int64), np.asarray(m, np.int64)
        fits = pair_size(*pair).scratch_bytes <= max_scratch_bytes(self.device)
        return fits & has_time(iteration_entries(*pair), stop) if self.device.card.has_time_limit else fits
