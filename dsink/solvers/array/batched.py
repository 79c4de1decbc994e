"""The solver for dense rows and for GPUs: many pairs at once, as matrix products with one kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.devices import Array, Device
from dsink.problem.formulation import Balanced
from dsink.problem.settings import Dtype
from dsink.solvers.array.update import DenseBatch, Update
from dsink.solvers.base import CheckCancelled, PairBatch, PairGroup, Solution
from dsink.solvers.geometry import block_entries
from dsink.solvers.kernels import DenseKernel, Kernel, SeparableKernel
from dsink.solvers.stopping import READY, RUNNING, Precision, StoppingRule, tolerance, underflow_bound, value_error

MIN_STOPPED_SHARE = 1 / 8  # Dropping the pairs that have stopped copies the rest, so it waits for this share of them.
OWN_BATCH_PAIRS = 24  # On a CPU, a source with this many targets is worth a batch of its own.
LARGE_BATCH_ENTRIES = 2**24  # With so many entries in u, an iteration takes far longer than a read from the GPU.
SEPARABLE_BATCH_BYTES = 2**23  # Pairs share little of a separable product, so a CPU keeps their batch in its cache.


class _Found(NamedTuple):
    """The results of one batch, on the device."""

    values: Array
    n_iter: Array
    potentials: Array | None  # They are dense, like the batch's a.


@dataclass(frozen=True)
class BatchedSolver:
    """It multiplies whole rows, zeros included, and so gains from a fast matrix product. Every pair starts cold."""

    dtype: Dtype
    device: Device
    update: type[Update]

    @property
    def name(self) -> str:
        return f"array.batched/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return np.full(batch.size, isinstance(batch.formulation, Balanced))

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        device = self.device
        potentials = potentials and not stop.fixed_iterations
        solution = Solution.unsolved(batch, potentials)
        for group, kernel in self._kernels(batch):
            pairs = _on_own_rows(batch.take(group.which), group.source_bins, group.target_bins)
            for part in self._parts(pairs, kernel):
                which = group.which[part]
                dense, trimmed_kernel = self._upload(_on_own_rows(pairs.take(part)), kernel, stop)
                if stop.fixed_iterations:
                    found = self._run_fixed(dense, trimmed_kernel, stop, check_cancelled)
                else:
                    with self.update.arithmetic_mode():
                        found = self._converge(dense, trimmed_kernel, stop, check_cancelled, potentials)
                solution.values[which] = device.download(found.values)
                solution.n_iter[which] = device.download(found.n_iter)
                if found.potentials is not None:
                    has_mass = device.download(dense.a[dense.source] > 0)
                    solution.set_potentials(which, device.download(found.potentials)[has_mass])
        return solution.flagged_where_nan()

    def _kernels(self, batch: PairBatch) -> Iterator[tuple[PairGroup, Kernel]]:
        """Groups of pairs, each with the kernel that they share."""
        geometry = batch.geometry
        whole = PairGroup(np.arange(batch.size), *batch.used_bins())
        n = len(whole.source_bins)
        m = len(whole.target_bins)
        if SeparableKernel.is_faster(geometry.cost, n, m) or not batch.fits_dense_kernel().all():
            every_bin = np.arange(geometry.cost.bins)
            key = "separable kernel", self.dtype
            kernel = self.device.cached(geometry, key, lambda: SeparableKernel.of(geometry, self.dtype, self.device))
            yield PairGroup(whole.which, every_bin, every_bin), kernel
            return
        max_entries = block_entries(self.device)
        for group in [whole] if n * m <= max_entries else batch.compact_groups(max_entries):
            cost = geometry.block_on(self.device, group.source_bins, group.target_bins)
            yield group, DenseKernel.of(cost, self.dtype, self.device)

    def _parts(self, pairs: PairBatch, kernel: Kernel) -> Iterator[slice]:
        """Equal parts that fit in memory.

        A CPU takes one source at a time if that drops many empty bins. A GPU gains more from large launches.
        """
        n_sources, n = pairs.sources.shape
        batch_bytes = self.device.batch_bytes
        if self.device.is_host and isinstance(kernel, SeparableKernel):
            batch_bytes = SEPARABLE_BATCH_BYTES
        pair_bytes = self.update.ARRAYS_PER_PAIR * max(n, pairs.targets.shape[1]) * np.dtype(self.dtype).itemsize
        max_pairs = max(batch_bytes // pair_bytes, 1)
        edges = np.array([0, pairs.size])
        has_empty_bins = pairs.sources.nnz < 0.8 * n_sources * n
        if self.device.is_host and has_empty_bins and pairs.size >= OWN_BATCH_PAIRS * n_sources:
            edges = np.searchsorted(pairs.source, np.arange(n_sources + 1))
        for start, end in pairwise(edges):
            n_parts = -(-(end - start) // max_pairs)
            cuts = start + (end - start) * np.arange(n_parts + 1) // n_parts
            yield from map(slice, cuts[:-1], cuts[1:])

    def _upload(self, pairs: PairBatch, kernel: Kernel, stop: StoppingRule) -> tuple[DenseBatch, Kernel]:
        """The pairs on the device, and the kernel without the source bins that none of them uses."""
        device = self.device
        xp = device.xp
        a = pairs.sources.toarray()
        b = device.upload(pairs.targets.toarray())
        used = np.flatnonzero(a.any(axis=0))
        if isinstance(kernel, DenseKernel) and len(used) < a.shape[1]:
            a = a[:, used]
            kernel = kernel.on_sources(device.upload(used))
        source = device.upload(pairs.source.astype(np.int64, copy=False))
        target = device.upload(pairs.target.astype(np.int64, copy=False))
        shifts = b @ kernel.shifts
        cost_ranges = xp.minimum(xp.max(xp.where(b > 0, kernel.cost_ranges, 0.0), axis=1), stop.max_cost_range)
        offset = device.upload(pairs.offset)
        return DenseBatch(device.upload(a), b, source, target, shifts[target], cost_ranges[target], offset), kernel

    def _converge(
        self, batch: DenseBatch, kernel: Kernel, stop: StoppingRule, check_cancelled: CheckCancelled, potentials: bool
    ) -> _Found:
        """Iterate until every pair has stopped. A stopped pair's `n_iter` rises until it is dropped from the batch."""
        device = self.device
        xp = device.xp
        update = self.update(device, batch, np.dtype(self.dtype), stop)
        active = xp.arange(len(update.u))
        found = _Found(
            values=xp.full(len(active), np.nan),
            n_iter=xp.zeros(len(active), dtype="int32"),
            potentials=xp.zeros_like(update.u) if potentials else None,
        )
        for done in range(1, stop.max_iter + 1):
            if done == 1:  # Since u starts at a, the pairs of a source share their first product.
                t = kernel.to_targets(batch.a.astype(self.dtype))[batch.source]
            else:
                t = kernel.to_targets(update.u)
            update.advance(kernel.to_sources(update.fit_targets(t)))

            iterations_per_read = device.iterations_per_read
            if update.u.size >= LARGE_BATCH_ENTRIES:
                iterations_per_read = min(iterations_per_read, 2)
            is_last = done == stop.max_iter
            if done % iterations_per_read and not is_last:
                continue
            check_cancelled()
            n_stopped = device.download((update.status != RUNNING).sum())
            if n_stopped < MIN_STOPPED_SHARE * len(active) and not is_last:
                continue

            found.n_iter[active] = done
            ready = xp.flatnonzero(update.status == READY)
            if len(ready):
                found.values[active[ready]] = _values_of_ready_pairs(kernel, update, ready)
                if found.potentials is not None:
                    found.potentials[active[ready]] = update.potentials(ready)
            running = xp.flatnonzero(update.status == RUNNING)
            if not len(running):
                break
            update.keep(running)
            active = active[running]
        return found

    def _run_fixed(
        self, batch: DenseBatch, kernel: Kernel, stop: StoppingRule, check_cancelled: CheckCancelled
    ) -> _Found:
        """A fixed number of plain iterations from u = 1. A value that this precision cannot give is NaN."""
        xp = self.device.xp
        precision = Precision.of(self.dtype)
        a = batch.a.astype(self.dtype)[batch.source]
        b = batch.b.astype(self.dtype)[batch.target]
        u = (batch.a > 0).astype(self.dtype)[batch.source]  # The support is that in float64, before any underflow.
        underflow = xp.zeros(len(a))
        with self.update.arithmetic_mode():
            for _ in range(stop.fixed_iterations):
                check_cancelled()
                t = xp.maximum(kernel.to_targets(u), precision.tiny)
                v = b / t
                s = xp.maximum(kernel.to_sources(v), precision.tiny)
                previous_u = u
                u = a / s
                u_total = (previous_u + u).sum(axis=1, dtype="float64") + u.shape[1]
                v_total = v.sum(axis=1, dtype="float64") + v.shape[1]
                underflow = xp.maximum(underflow, underflow_bound(precision, u_total, v_total))
        if stop.transport:
            value = _transport_costs(kernel, u, v)
        else:
            logs = (a * xp.log(s)).sum(axis=1, dtype="float64") + (b * xp.log(t)).sum(axis=1, dtype="float64")
            value = batch.shift - logs
        accurate = value_error(stop, precision, 0.0, batch.cost_range, value) <= tolerance(stop, value, batch.offset)
        accurate &= xp.isfinite(value) & (underflow < precision.rounding**2)
        return _Found(xp.where(accurate, value, np.nan), xp.full(len(a), stop.fixed_iterations), None)


def _transport_costs(kernel: Kernel, u: Array, v: Array) -> Array:
    return (kernel.costs_to_targets(u) * v).sum(axis=1, dtype="float64")


def _values_of_ready_pairs(kernel: Kernel, update: Update, ready: Array) -> Array:
    """A pair whose computed cost misses the tolerance gets NaN, and keeps iterating with a better estimate of it."""
    xp = update.device.xp
    dual = update.dual[ready]
    value = _transport_costs(kernel, update.u[ready], update.v[ready]) if update.stop.transport else dual
    accurate = xp.isfinite(value) & (update.bound[ready] <= tolerance(update.stop, value, update.offset[ready]))
    update.ratio[ready] = value / dual
    update.status[ready] = xp.where(accurate | ~xp.isfinite(value), READY, RUNNING).astype("int32")
    return xp.where(accurate, value, np.nan)


def _on_own_rows(
    pairs: PairBatch, source_bins: np.ndarray | None = None, target_bins: np.ndarray | None = None
) -> PairBatch:
    """The same pairs, with only the rows that they use, and with only these bins."""
    sources, source = _used_rows(pairs.sources, pairs.source, source_bins)
    targets, target = _used_rows(pairs.targets, pairs.target, target_bins)
    return pairs._replace(sources=sources, targets=targets, source=source, target=target)


def _used_rows(
    rows: sparse.csr_array, which: np.ndarray, bins: np.ndarray | None
) -> tuple[sparse.csr_array, np.ndarray]:
    """The rows that `which` names, each once, and where each of `which` is among them."""
    is_used = np.bincount(which, minlength=rows.shape[0]) > 0
    if not is_used.all():
        rows = rows[np.flatnonzero(is_used)]
        which = (np.cumsum(is_used) - 1)[which]
    if bins is not None and len(bins) < rows.shape[1]:
        rows = rows[:, bins]
    return rows, which
