"""The update: all that the batched solver does between two products. It keeps a pair's state in the cache meanwhile."""

from typing import Any, NamedTuple

import numpy as np

from dsink.solvers.cpu.loops.anderson import A, F, S, U, advance, cold_start, has_stalled, new_states, state_rows
from dsink.solvers.cpu.loops.convergence import PairInfo, check_convergence
from dsink.solvers.cpu.loops.jit import entry_point
from dsink.solvers.cpu.loops.modes import Modes
from dsink.solvers.cpu.loops.simd import LANES, at_least, load, log, splat, store, total, widen
from dsink.solvers.stopping import COST_TO_DUAL_RATIO, FAILED, PATIENCE, RUNNING, Precision, StoppingRule

STATE_ROWS = state_rows()


class DenseBatch(NamedTuple):
    """Pair k moves row `source[k]` of a to row `target[k]` of b, which are dense and in float64."""

    a: np.ndarray
    b: np.ndarray
    support: np.ndarray  # Where a has mass, even if that underflows.
    source: np.ndarray
    target: np.ndarray
    shift: np.ndarray  # The part of each pair's dual that was taken out of the kernel.
    cost_range: np.ndarray
    offset: np.ndarray


class PairNumbers(NamedTuple):
    """The arrays of an `Update` that have one number for each pair, as the compiled code takes them."""

    state_index: np.ndarray
    target: np.ndarray
    shift: np.ndarray
    cost_range: np.ndarray
    offset: np.ndarray
    ratio: np.ndarray
    b_dot_g: np.ndarray
    v_total: np.ndarray
    dual: np.ndarray
    bound: np.ndarray
    status: np.ndarray


class Update:
    """The state of a batch while it iterates. A pair that is no longer RUNNING keeps its u."""

    ARRAYS_PER_PAIR = STATE_ROWS + 4  # The memory of a pair, temporaries included, in arrays of one histogram's length.

    def __init__(self, batch: DenseBatch, dtype: Any, stop: StoppingRule) -> None:
        self.stop = stop
        self.precision = Precision.of(dtype)
        self.u = batch.a.astype(dtype)[batch.source]
        count, n = self.u.shape
        self.shift = batch.shift
        self.cost_range = batch.cost_range
        self.offset = batch.offset
        self.ratio = np.full(count, COST_TO_DUAL_RATIO if stop.transport else 1.0)  # The value over the dual.
        self.status = np.zeros(count, np.int32)
        self.dual = np.zeros(count)
        self.bound = np.zeros(count)  # On the value's error.
        self.b = np.pad(batch.b.astype(dtype), ((0, 0), (0, -batch.b.shape[1] % LANES)))
        self.padded_row = np.ones(self.b.shape[1], dtype)
        self.states, self.scalars = new_states(count, n, dtype)
        self.state_index = np.arange(count)  # A pair's state stays in its row when other pairs are dropped.
        self.target = batch.target
        self.no_modes = Modes.allocate(0, dtype)
        self.b_dot_g = np.zeros(count)
        self.v_total = np.zeros(count)
        _start_all(self.u, self.states, self.scalars)

    def keep(self, which: np.ndarray) -> None:
        """Drop all other pairs."""
        for name in ("u", *PairNumbers._fields):
            setattr(self, name, getattr(self, name)[which])

    @property
    def _numbers(self) -> PairNumbers:
        return PairNumbers._make(getattr(self, name) for name in PairNumbers._fields)

    def fit_targets(self, t: np.ndarray) -> np.ndarray:
        """Set and return v = b / t. It may take the memory of `t`."""
        self.v = np.ascontiguousarray(t)
        _fit_targets(self.v, self.b, self.padded_row, self._numbers, self.precision)
        return self.v

    def advance(self, s: np.ndarray) -> None:
        """Apply the stopping rule to the plan that gave `s`, and move u for the pairs that must go on."""
        s = np.ascontiguousarray(s)
        _advance(
            s,
            self.u,
            self.states,
            self.scalars,
            self._numbers,
            self.v.shape[1],
            self.stop,
            self.precision,
            self.no_modes,
        )

    def potentials(self, which: np.ndarray) -> np.ndarray:
        """The f of some pairs."""
        rows = self.states.reshape(len(self.states), STATE_ROWS, -1)
        return rows[self.state_index[which], F, : self.u.shape[1]]


@entry_point
def _start_all(a: np.ndarray, states: np.ndarray, scalars: np.ndarray) -> None:
    n = states.shape[1] // STATE_ROWS
    for k in range(len(a)):
        state = states[k]
        for i in range(n):
            state[np.uintp(A * n + i)] = a[k, i] if i < a.shape[1] else 0.0
            state[np.uintp(S * n + i)] = 1.0  # It stays 1 in the padding, which keeps its logarithm finite.
        cold_start(state, scalars[k], n)


@entry_point
def _fit_targets(t: np.ndarray, targets: np.ndarray, row: np.ndarray, pairs: PairNumbers, precision: Precision) -> None:
    """Replace t by v. Each pair's t is first copied to `row`, which is a whole number of vectors long."""
    for k in range(len(t)):
        b = targets[pairs.target[k]]
        v_total = splat(row, 0.0)
        b_dot_log_t = widen(v_total)
        for j in range(t.shape[1]):
            row[j] = t[k, j]
        for j in range(0, len(row), LANES):
            products = at_least(load(row, j), precision.tiny)
            v = load(b, j) / products
            store(row, j, v)
            b_dot_log_t = b_dot_log_t + widen(load(b, j) * log(products))
            v_total = v_total + v
        for j in range(t.shape[1]):
            t[k, j] = row[j]
        pairs.b_dot_g[k] = -total(b_dot_log_t)
        pairs.v_total[k] = total(v_total)


@entry_point
def _advance(
    s: np.ndarray,
    u: np.ndarray,
    states: np.ndarray,
    scalars: np.ndarray,
    pairs: PairNumbers,
    m: int,
    stop: StoppingRule,
    precision: Precision,
    no_modes: Modes,
) -> None:
    n = states.shape[1] // STATE_ROWS
    for k in range(len(s)):
        if pairs.status[k] != RUNNING:
            continue
        state = states[pairs.state_index[k]]
        own_scalars = scalars[pairs.state_index[k]]
        for i in range(s.shape[1]):
            state[np.uintp(S * n + i)] = s[k, i]
        pair = PairInfo(n, m, pairs.shift[k], pairs.cost_range[k], pairs.offset[k], flushed_mass=np.inf)
        target_sums = pairs.b_dot_g[k], pairs.v_total[k]
        status, dual, bound = check_convergence(state, own_scalars, pair, target_sums, pairs.ratio[k], stop, precision)
        if status == RUNNING and has_stalled(own_scalars, bound, PATIENCE):
            status = FAILED
        pairs.status[k] = status
        pairs.dual[k] = dual
        pairs.bound[k] = bound
        if status == RUNNING:
            advance(state, own_scalars, n, dual, precision, 1.0, no_modes)
            for i in range(u.shape[1]):
                u[k, i] = state[np.uintp(U * n + i)]
