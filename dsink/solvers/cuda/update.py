"""The batched solver's update in two launches an iteration, where array operations take about a hundred."""

from typing import Any

import numpy as np

from dsink.devices import Array, Device
from dsink.solvers.array.update import DenseBatch, Update
from dsink.solvers.cuda.launch import (
    SCALARS,
    STATE_ROWS,
    UPDATE,
    UPDATE_THREADS,
    WARP,
    block_state_bytes,
    kernel_on,
    round_up,
    rules_on,
)
from dsink.solvers.stopping import StoppingRule

MIN_BINS_PER_THREAD = 4  # With fewer, a thread's share of the block's sums would be most of its work.
F = 0  # The row of a pair's state that holds f, as in update.cu.


class CudaUpdate(Update):
    ARRAYS_PER_PAIR = STATE_ROWS + 9
    PER_PAIR = (*Update.PER_PAIR, "source", "target", "state_index")

    def __init__(self, device: Device, batch: DenseBatch, dtype: Any, stop: StoppingRule) -> None:
        super().__init__(device, batch, dtype, stop)
        xp = device.xp
        count, n = self.u.shape
        self._fit_targets = kernel_on(device, UPDATE, "fit_targets", dtype)
        self._advance = kernel_on(device, UPDATE, "advance", dtype)
        self.rules = rules_on(device, stop, dtype)
        self.a = xp.ascontiguousarray(batch.a, dtype=dtype)
        self.b = xp.ascontiguousarray(batch.b, dtype=dtype)
        self.source = batch.source
        self.target = batch.target
        # The states are most of the memory, so each stays in its row when other pairs are dropped.
        self.state_index = xp.arange(count, dtype="int64")
        self.states = xp.zeros((count, STATE_ROWS, n), dtype=dtype)
        self.scalars = xp.zeros((count, SCALARS))
        self.b_dot_g = xp.zeros(count)
        self.v_total = xp.zeros(count)

    def fit_targets(self, t: Array) -> Array:
        self.v = self.device.xp.ascontiguousarray(t)
        m = np.int32(t.shape[1])
        arguments = self.rules, self.b, self.target, m, self.v, self.b_dot_g, self.v_total
        self._fit_targets((len(t),), _threads_for(m), arguments, shared_mem=block_state_bytes(t.dtype))
        return self.v

    def advance(self, s: Array) -> None:
        n = np.int32(s.shape[1])
        m = np.int32(self.b.shape[1])
        arguments = (
            self.rules, self.a, self.source, n, m, self.device.xp.ascontiguousarray(s), self.b_dot_g, self.v_total,
            self.shift, self.cost_range, self.offset, self.ratio, self.state_index,
            self.states, self.scalars, self.u, self.status, self.dual, self.bound,
        )  # fmt: skip
        self._advance((len(s),), _threads_for(n), arguments, shared_mem=block_state_bytes(s.dtype))

    def potentials(self, which: Array) -> Array:
        return self.states[self.state_index[which], F]


def _threads_for(bins: np.int32) -> tuple[int]:
    return (min(round_up(-(-int(bins) // MIN_BINS_PER_THREAD), WARP), UPDATE_THREADS),)
