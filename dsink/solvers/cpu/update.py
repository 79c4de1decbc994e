"""The update: all that the batched solver does between two products. It keeps a pair's state in the cache meanwhile."""

from typing import Any, NamedTuple

import numpy as np

from dsink.solvers.cpu.loops.anderson import A, F, S, U, advance, cold_start, new_states, state_rows, was_mixed
from dsink.solvers.cpu.loops.convergence import SLOT, judge, settle
from dsink.solvers.cpu.loops.jit import entry_point
from dsink.solvers.cpu.loops.laplacian import Laplacian
from dsink.solvers.cpu.loops.measures import measure_balanced
from dsink.solvers.cpu.loops.modes import Modes
from dsink.solvers.cpu.loops.simd import LANES, at_least, load, log, splat, store, total, widen
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import COST_TO_DUAL_RATIO, READY, RUNNING

STATE_ROWS = state_rows()


class DenseBatch(NamedTuple):
    """Pair k moves row `source[k]` of a to row `target[k]` of b, which are dense and in float64."""

    a: np.ndarray
    b: np.ndarray
    source: np.ndarray
    target: np.ndarray
    shift: np.ndarray  # The part of each pair's dual that was taken out of the kernel.
    cost_range: np.ndarray
    offset: np.ndarray


class Update:
    """The state of a batch while it iterates. A pair that is no longer RUNNING keeps its u.

    Every pair has a slot and a state. Only the `active` ones have a row of u, and of the products.
    """

    ARRAYS_PER_PAIR = STATE_ROWS + 4  # The memory of a pair, temporaries included, in arrays of one histogram's length.

    def __init__(self, batch: DenseBatch, dtype: Any, rule: Rule) -> None:
        self.rule = rule
        self.u = batch.a.astype(dtype)[batch.source]
        count, n = self.u.shape
        self.active = np.arange(count)
        self.slots = np.zeros(count, SLOT)
        for name in "target", "shift", "cost_range", "offset":
            self.slots[name] = getattr(batch, name)
        self.slots["plan_total"] = 1.0
        self.slots["best_error"] = np.inf
        self.slots["ratio"] = COST_TO_DUAL_RATIO
        self.slots["value"] = np.nan
        self.b = np.pad(batch.b.astype(dtype), ((0, 0), (0, -batch.b.shape[1] % LANES)))
        self.padded_row = np.ones(self.b.shape[1], dtype)
        self.states, self.scalars = new_states(count, n, dtype)
        self.unused = Modes.allocate(0, dtype), Laplacian.allocate(0, dtype)
        _start_all(self.u, self.states, self.scalars)

    def start_from(self, f: np.ndarray) -> None:
        """Begin each pair from its row of f, in place of 0."""
        fields = self.states.reshape(len(self.states), STATE_ROWS, -1)[:, :, : f.shape[1]]
        self.u *= np.exp(f)
        fields[:, F] = f
        fields[:, U] = self.u

    def having(self, status: int) -> np.ndarray:
        """The rows of the active pairs that have this status."""
        return np.flatnonzero(self.slots["status"][self.active] == status)

    def keep(self, rows: np.ndarray) -> None:
        """Leave all other pairs out of the products."""
        self.u = self.u[rows]
        self.active = self.active[rows]

    def fit_targets(self, t: np.ndarray) -> np.ndarray:
        """Set and return v = b / t. It may take the memory of `t`."""
        self.v = np.ascontiguousarray(t)
        _fit_targets(self.v, self.b, self.padded_row, self.slots, self.active, self.rule)
        return self.v

    def advance(self, s: np.ndarray) -> None:
        """Apply the stopping rule to the plan that gave `s`, and move u for the pairs that must go on."""
        pairs = self.states, self.scalars, self.slots, self.active
        _advance(np.ascontiguousarray(s), self.u, *pairs, self.v.shape[1], self.rule, *self.unused)

    def settle(self, costs: np.ndarray | float) -> None:
        """Give the READY pairs their values, from these transport costs. One that is not accurate runs again."""
        ready = self.active[self.having(READY)]
        self.slots["cost"][ready] = costs
        _settle(self.slots, ready, self.rule)

    def potentials(self, n: int) -> np.ndarray:
        """Each pair's f."""
        return self.states.reshape(len(self.states), STATE_ROWS, -1)[:, F, :n]


@entry_point
def _start_all(a: np.ndarray, states: np.ndarray, scalars: np.ndarray) -> None:
    n = states.shape[1] // STATE_ROWS
    for k in range(len(a)):
        state = states[k]
        for i in range(n):
            state[A * n + i] = a[k, i] if i < a.shape[1] else 0.0
            state[S * n + i] = 1.0  # It stays 1 in the padding, which keeps its logarithm finite.
        cold_start(state, scalars[k], n)


@entry_point
def _fit_targets(
    t: np.ndarray, targets: np.ndarray, row: np.ndarray, slots: np.ndarray, active: np.ndarray, rule: Rule
) -> None:
    """Replace t by v. Each pair's t is first copied to `row`, which is a whole number of vectors long."""
    for k in range(len(t)):
        slot = slots[active[k]]
        b = targets[slot.target]
        v_total = splat(row, 0.0)
        b_dot_log_t = widen(v_total)
        for j in range(t.shape[1]):
            row[j] = t[k, j]
        for j in range(0, len(row), LANES):
            products = at_least(load(row, j), rule.precision.tiny)
            v = load(b, j) / products
            store(row, j, v)
            b_dot_log_t = b_dot_log_t + widen(load(b, j) * log(products))
            v_total = v_total + v
        for j in range(t.shape[1]):
            t[k, j] = row[j]
        slot.b_dot_g = -total(b_dot_log_t)
        slot.v_total = total(v_total)


@entry_point
def _advance(
    s: np.ndarray,
    u: np.ndarray,
    states: np.ndarray,
    scalars: np.ndarray,
    slots: np.ndarray,
    active: np.ndarray,
    m: int,
    rule: Rule,
    no_modes: Modes,
    no_laplacian: Laplacian,
) -> None:
    n = states.shape[1] // STATE_ROWS
    for k, pair in enumerate(active):
        slot = slots[pair]
        if slot.status != RUNNING:
            continue
        state = states[pair]
        for i in range(s.shape[1]):
            state[S * n + i] = s[k, i]
        measure_balanced(slot, state, n, m, np.inf, no_laplacian, rule)
        judge(slot, was_mixed(scalars[pair]), rule)
        if slot.status == RUNNING:
            advance(state, scalars[pair], n, slot.dual, rule.precision, 1.0, no_modes)
            for i in range(u.shape[1]):
                u[k, i] = state[U * n + i]


@entry_point
def _settle(slots: np.ndarray, ready: np.ndarray, rule: Rule) -> None:
    for pair in ready:
        settle(slots[pair], rule)
