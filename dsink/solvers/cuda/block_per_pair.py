"""The GPU solver for sparse rows: a block of threads for each pair, with the pair's K in shared memory.

In this package a *kernel* is a CUDA function, and a *block* is a block of threads unless it is said to be of the cost.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dsink.devices import Array, Device, Gpu
from dsink.problem.formulation import Balanced
from dsink.problem.settings import Dtype
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.cuda.launch import (
    MAX_THREADS,
    PAIR,
    ROW_GROUP,
    WARP,
    block_state_bytes,
    kernel_on,
    round_up,
    rules_on,
)
from dsink.solvers.geometry import block_entries
from dsink.solvers.stopping import StoppingRule

# All blocks of a launch get the same memory. So pairs are launched in classes, by how many fit on a multiprocessor.
BLOCKS_PER_MULTIPROCESSOR = (16, 8, 4, 3, 2, 1)
LAUNCH_PAIRS = 2**18  # A launch cannot be interrupted, so it has at most this many pairs.


class BlockSize(NamedTuple):
    threads: int
    shared_bytes: int


class DeviceRows(NamedTuple):
    """Sparse rows in CSR form on the device, whose bins are positions in a block of the cost."""

    starts: Array
    bins: Array
    masses: Array


def shared_bytes(n: Any, m: Any, dtype: Any) -> Any:
    """What a block needs for supports of `n` and `m` bins, as `Plan` in pair.cu lays it out. They may be arrays."""
    itemsize = np.dtype(dtype).itemsize
    pack = 16 // itemsize
    rows = round_up(n, ROW_GROUP)
    stride = (round_up(m, pack) // pack | 1) * pack
    return block_state_bytes(dtype) + 8 * rows + itemsize * (rows + stride + rows * stride)


@dataclass(frozen=True)
class BlockPerPairSolver:
    """It accepts the pairs that fit in a block of this card. Every pair starts cold."""

    dtype: Dtype
    device: Device

    @property
    def name(self) -> str:
        return f"cuda.block_per_pair/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        if PAIR not in self.device.kernels or not isinstance(batch.formulation, Balanced):
            return np.zeros(batch.size, bool)
        n, m = batch.support_sizes()
        return self.fits(n.astype(np.int64), m.astype(np.int64))

    def fits(self, n: Any, m: Any) -> Any:
        """Whether supports of `n` and `m` bins fit in the largest block. They may be arrays."""
        largest = self.block_sizes()[-1]
        return (np.maximum(n, m) <= largest.threads) & (shared_bytes(n, m, self.dtype) <= largest.shared_bytes)

    def block_sizes(self) -> list[BlockSize]:
        """The largest block for each entry of BLOCKS_PER_MULTIPROCESSOR."""
        assert isinstance(self.device, Gpu)
        limits = self.device.card.limits
        registers = round_up(kernel_on(self.device, PAIR, "solve_pairs", self.dtype).num_regs, 8)
        # Each of a multiprocessor's four warp schedulers has a quarter of its registers.
        resident_threads = limits.processor_registers // (4 * WARP * registers) * 4 * WARP
        return [
            BlockSize(
                min(resident_threads // blocks // WARP * WARP, MAX_THREADS),
                min(limits.processor_shared // blocks // 128 * 128 - limits.reserved_shared, limits.block_shared),
            )
            for blocks in BLOCKS_PER_MULTIPROCESSOR
        ]

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        device = self.device
        xp = device.xp
        potentials = potentials and not stop.fixed_iterations
        solution = Solution.unsolved(batch, potentials)
        kernel = kernel_on(device, PAIR, "solve_pairs", self.dtype)
        for which, cost, sources, targets in self._groups(batch):
            pairs = batch.take(which)
            source = device.upload(pairs.source.astype(np.int64, copy=False))
            target = device.upload(pairs.target.astype(np.int64, copy=False))
            offset = device.upload(pairs.offset)
            inputs = rules_on(device, stop, self.dtype), cost, np.int64(cost.shape[1]), *sources, *targets
            width = int(pairs.support_sizes()[0].max()) if potentials else 0
            values = xp.full(pairs.size, np.nan)
            n_iter = xp.zeros(pairs.size, dtype="int32")
            f = xp.zeros((pairs.size, width), dtype=self.dtype)
            for chosen, size in self._size_classes(xp.diff(sources.starts)[source], xp.diff(targets.starts)[target]):
                for start in range(0, len(chosen), LAUNCH_PAIRS):
                    if start:
                        device.download(values[:1])  # This waits, or `check_cancelled` would run ahead of the card.
                    check_cancelled()
                    part = chosen[start : start + LAUNCH_PAIRS]
                    arguments = *inputs, source, target, offset, part, values, n_iter, f, np.int32(width)
                    kernel((len(part),), (size.threads,), arguments, shared_mem=size.shared_bytes)
            solution.values[which] = device.download(values)
            solution.n_iter[which] = device.download(n_iter)
            if potentials:
                solution.set_potentials(which, device.download(f)[np.arange(width) < pairs.support_sizes()[0][:, None]])
        return solution.flagged_where_nan()

    def _groups(self, batch: PairBatch) -> Iterator[tuple[np.ndarray, Array, DeviceRows, DeviceRows]]:
        """Groups of pairs, each with a block of C and with the rows on that block."""
        whole = batch.geometry.whole_on(self.device, self.dtype)
        if whole is not None:
            yield np.arange(batch.size), whole, self._upload(batch.sources, None), self._upload(batch.targets, None)
            return
        for which, source_bins, target_bins in batch.compact_groups(block_entries(self.device)):
            block = batch.geometry.block_on(self.device, source_bins, target_bins)
            cost = self.device.xp.ascontiguousarray(block, dtype=self.dtype)
            yield which, cost, self._upload(batch.sources, source_bins), self._upload(batch.targets, target_bins)

    def _upload(self, rows: sparse.csr_array, bins: np.ndarray | None) -> DeviceRows:
        positions = rows.indices if bins is None else np.searchsorted(bins, rows.indices)
        upload = self.device.upload
        return DeviceRows(
            upload(rows.indptr.astype(np.int64)),
            upload(positions.astype(np.int32)),
            upload(rows.data.astype(self.dtype)),
        )

    def _size_classes(self, n: Array, m: Array) -> list[tuple[Array, BlockSize]]:
        """The pairs of each launch, and the block that they need.

        Every read from the card is done here, so that the launches can then run back to back.
        """
        xp = self.device.xp
        threads = xp.maximum(n, m)
        needed = shared_bytes(n, m, self.dtype)
        unassigned = xp.ones(len(n), dtype=bool)
        classes = []
        for size in self.block_sizes():
            fits = unassigned & (threads <= size.threads) & (needed <= size.shared_bytes)
            unassigned &= ~fits
            chosen = xp.flatnonzero(fits)
            if len(chosen):
                max_threads, max_bytes = self.device.download(
                    xp.stack([xp.max(threads[chosen]), xp.max(needed[chosen])])
                )
                classes.append((chosen, BlockSize(round_up(int(max_threads), WARP), int(max_bytes))))
        return classes
