"""The solver for large dense rows: many pairs at once, as matrix products with one kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from dsink.devices import CPU
from dsink.problem.settings import Dtype
from dsink.solvers.base import CheckCancelled, PairBatch, PairGroup, Solution
from dsink.solvers.cpu.denormals import denormals_flushed
from dsink.solvers.cpu.update import DenseBatch, Update
from dsink.solvers.geometry import COST_BLOCK_ENTRIES
from dsink.solvers.kernels import DenseKernel, Kernel, SeparableKernel
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import READY, RUNNING, StoppingRule

MIN_STOPPED_SHARE = 1 / 8  # Dropping the pairs that have stopped copies the rest, so it waits for this share of them.
OWN_BATCH_PAIRS = 24  # A source with this many targets is worth a batch of its own.
SYMMETRIC_STEPS = 8  # Each takes one product, where an iteration takes two.
SEPARABLE_BATCH_BYTES = 2**23  # Pairs share little of a separable product, so their batch is kept in the cache.


@dataclass(frozen=True)
class BatchedSolver:
    """It multiplies whole rows, zeros included, and so gains from a fast matrix product. Only self terms start warm."""

    dtype: Dtype

    @property
    def name(self) -> str:
        return f"cpu.batched/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return np.full(batch.size, batch.formulation.is_converged_balanced)

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        solution = Solution.unsolved(batch, potentials)
        rule = Rule.of(batch, stop, self.dtype)
        for group, kernel in self._kernels(batch):
            pairs = batch.take(group.which).on_own_rows()
            sources = _on_bins(pairs.sources, group.source_bins)
            pairs = pairs._replace(sources=sources, targets=_on_bins(pairs.targets, group.target_bins))
            for part in self._parts(pairs, kernel):
                which = group.which[part]
                dense, trimmed_kernel = _dense(pairs.take(part).on_own_rows(), kernel, stop)
                with denormals_flushed():
                    update = self._converge(dense, trimmed_kernel, rule, check_cancelled)
                solution.values[which] = update.slots["value"]
                solution.n_iter[which] = update.slots["n_iter"]
                if potentials:
                    solution.set_potentials(which, update.potentials(dense.a.shape[1])[dense.a[dense.source] > 0])
        return solution.flagged_where_nan()

    def _kernels(self, batch: PairBatch) -> Iterator[tuple[PairGroup, Kernel]]:
        """Groups of pairs, each with the kernel that they share."""
        geometry = batch.geometry
        whole = PairGroup(np.arange(batch.size), *batch.used_bins())
        n = len(whole.source_bins)
        m = len(whole.target_bins)
        if SeparableKernel.is_faster(geometry.cost, n, m) or not batch.fits_dense_kernel().all():
            every_bin = np.arange(geometry.cost.bins)
            yield PairGroup(whole.which, every_bin, every_bin), SeparableKernel.of(geometry, self.dtype, CPU)
            return
        for group in [whole] if n * m <= COST_BLOCK_ENTRIES else batch.compact_groups():
            yield group, DenseKernel.of(geometry.block(group.source_bins, group.target_bins), self.dtype)

    def _parts(self, pairs: PairBatch, kernel: Kernel) -> Iterator[slice]:
        """Equal parts that fit in memory. Each has only one source, if that drops many empty bins."""
        n_sources, n = pairs.sources.shape
        batch_bytes = SEPARABLE_BATCH_BYTES if isinstance(kernel, SeparableKernel) else CPU.batch_bytes
        pair_bytes = Update.ARRAYS_PER_PAIR * max(n, pairs.targets.shape[1]) * np.dtype(self.dtype).itemsize
        max_pairs = max(batch_bytes // pair_bytes, 1)
        edges = np.array([0, pairs.size])
        has_empty_bins = pairs.sources.nnz < 0.8 * n_sources * n
        if has_empty_bins and pairs.size >= OWN_BATCH_PAIRS * n_sources:
            edges = np.searchsorted(pairs.source, np.arange(n_sources + 1))
        for start, end in pairwise(edges):
            n_parts = -(-(end - start) // max_pairs)
            cuts = start + (end - start) * np.arange(n_parts + 1) // n_parts
            yield from map(slice, cuts[:-1], cuts[1:])

    def _converge(self, batch: DenseBatch, kernel: Kernel, rule: Rule, check_cancelled: CheckCancelled) -> Update:
        """Iterate until every pair has stopped."""
        update = Update(batch, np.dtype(self.dtype), rule)
        are_self_terms = np.array_equal(batch.source, batch.target) and np.array_equal(batch.a, batch.b)
        if are_self_terms:
            update.start_from(_symmetric_potentials(update.u, kernel, rule))
        for done in range(1, rule.stop.max_iter + 1):
            # Since u starts at a, the pairs of a source share their first product.
            if done == 1 and not are_self_terms:
                t = kernel.to_targets(batch.a.astype(self.dtype))[batch.source]
            else:
                t = kernel.to_targets(update.u)
            update.advance(kernel.to_sources(update.fit_targets(t)))
            check_cancelled()
            stopped_share = 1 - len(update.having(RUNNING)) / len(update.active)
            if stopped_share < MIN_STOPPED_SHARE and done < rule.stop.max_iter:
                continue

            ready = update.having(READY)
            costs = 0.0
            if rule.stop.transport and len(ready):
                costs = (kernel.costs_to_targets(update.u[ready]) * update.v[ready]).sum(axis=1, dtype=np.float64)
            update.settle(costs)
            update.keep(update.having(RUNNING))
            if not len(update.active):
                break
        return update


def _symmetric_potentials(a: np.ndarray, kernel: Kernel, rule: Rule) -> np.ndarray:
    """The centred f of each row against itself, nearly. A step to the mean of f and g at least halves its error."""
    f = np.zeros_like(a)
    for _ in range(SYMMETRIC_STEPS):
        g = -np.log(np.maximum(kernel.to_targets(a * np.exp(f)), rule.precision.tiny))
        f = np.where(a > 0, (f + g) / 2, 0)
    f -= (a * f).sum(axis=1, keepdims=True)
    return np.clip(f, -rule.precision.max_potential, rule.precision.max_potential)


def _dense(pairs: PairBatch, kernel: Kernel, stop: StoppingRule) -> tuple[DenseBatch, Kernel]:
    """The pairs with dense rows, and the kernel without the source bins that none of them uses."""
    a = pairs.sources.toarray()
    b = pairs.targets.toarray()
    used = np.flatnonzero(a.any(axis=0))
    if isinstance(kernel, DenseKernel) and len(used) < a.shape[1]:
        a = a[:, used]
        kernel = kernel.on_sources(used)
    source = pairs.source.astype(np.int64, copy=False)
    target = pairs.target.astype(np.int64, copy=False)
    shifts = b @ kernel.shifts
    cost_ranges = np.minimum(np.where(b > 0, kernel.cost_ranges, 0.0).max(axis=1), stop.max_cost_range)
    return DenseBatch(a, b, source, target, shifts[target], cost_ranges[target], pairs.offset), kernel


def _on_bins(rows: sparse.csr_array, bins: np.ndarray) -> sparse.csr_array:
    return rows if len(bins) == rows.shape[1] else rows[:, bins]
