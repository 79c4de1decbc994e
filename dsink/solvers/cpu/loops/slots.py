"""The four slots in which pairs of one source are solved side by side, and the rows of the slab that they use."""

from typing import Any, NamedTuple

import numpy as np

from dsink.solvers.cpu.loops.anderson import U, new_states
from dsink.solvers.cpu.loops.arguments import Rows
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.microkernel import ROW_STEP, SLOTS
from dsink.solvers.cpu.loops.simd import LANES, aligned, load, store
from dsink.solvers.cpu.loops.slab_scratch import SlabScratch

EMPTY = -1


class Slots(NamedTuple):
    """The memory of four pairs."""

    states: np.ndarray
    scalars: np.ndarray
    masses: np.ndarray  # For each row of the slab, each slot's b.
    sums: np.ndarray  # The microkernel returns its sums here.

    # These cover only the rows of the slab that are in use.
    rows: np.ndarray
    row_starts: np.ndarray
    b: np.ndarray
    t: np.ndarray
    v: np.ndarray

    # These have one number for each slot.
    pair: np.ndarray  # The pair that is in the slot, or EMPTY.
    n_iter: np.ndarray
    shift: np.ndarray
    cost_range: np.ndarray
    ratio: np.ndarray  # The estimate of the value over the dual.
    dual: np.ndarray
    bound: np.ndarray

    @classmethod
    def allocate(cls, slab_rows: int, n: int, dtype: Any) -> "Slots":
        padded_rows = slab_rows + ROW_STEP + LANES
        states, scalars = new_states(SLOTS, n, dtype)
        states[:] = 0
        return cls(
            states=states,
            scalars=scalars,
            masses=np.zeros((slab_rows, SLOTS), dtype),
            sums=np.zeros((2, LANES)),
            rows=np.zeros(padded_rows, np.int64),
            row_starts=np.zeros(padded_rows, np.int64),
            b=aligned(SLOTS * padded_rows, dtype),
            t=aligned(SLOTS * padded_rows, dtype),
            v=aligned(SLOTS * padded_rows, dtype),
            pair=np.full(SLOTS, EMPTY),
            n_iter=np.zeros(SLOTS, np.int64),
            shift=np.zeros(SLOTS),
            cost_range=np.zeros(SLOTS),
            ratio=np.zeros(SLOTS),
            dual=np.zeros(SLOTS),
            bound=np.zeros(SLOTS),
        )


@compiled
def assign(slots: Slots, slot: int, scratch: SlabScratch, targets: Rows, target: int) -> None:
    """Put a target in an empty slot."""
    shift = 0.0
    cost_range = 0.0
    for entry in range(targets.indptr[target], targets.indptr[target + 1]):
        row = np.uintp(targets.bins[np.uintp(entry)])
        mass = targets.masses[np.uintp(entry)]
        slots.masses[row, slot] = mass
        shift += mass * scratch.shifts[row]
        cost_range = max(cost_range, scratch.cost_ranges[row])
    slots.shift[slot] = shift
    slots.cost_range[slot] = cost_range
    slots.n_iter[slot] = 0


@inlined
def release(slots: Slots, slot: int) -> None:
    slots.pair[slot] = EMPTY
    for row in range(len(slots.masses)):
        slots.masses[row, slot] = 0.0


@compiled
def copy_plan(slots: Slots, slot: int, n: int, m: int, plans: Slots, empty_slot: int) -> None:
    """Copy a slot's u and v to an empty slot of `plans`. There v takes the place of b."""
    plans.pair[empty_slot] = slots.pair[slot]
    plans.dual[empty_slot] = slots.dual[slot]
    plans.bound[empty_slot] = slots.bound[slot]
    for i in range(U * n, (U + 1) * n, LANES):
        store(plans.states[empty_slot], i, load(slots.states[slot], i))
    for j in range(m):
        plans.masses[np.uintp(slots.rows[j]), np.uintp(empty_slot)] += slots.v[np.uintp(SLOTS * j + slot)]


@compiled
def list_used_rows(slots: Slots, n: int) -> int:
    """List the rows of the slab in which any slot has mass, and return their padded number."""
    m = 0
    for row in range(len(slots.masses)):
        # Every row is written, and an unused one is then overwritten, because a branch would often be mispredicted.
        is_used = False
        for slot in range(SLOTS):
            slots.b[np.uintp(SLOTS * m + slot)] = slots.masses[row, slot]
            is_used |= slots.masses[row, slot] > 0
        slots.rows[np.uintp(m)] = row
        m += is_used
    while m % ROW_STEP:
        slots.rows[m] = slots.rows[0]
        for slot in range(SLOTS):
            slots.b[SLOTS * m + slot] = 0.0
        m += 1
    for j in range(m):
        slots.row_starts[j] = slots.rows[j] * n
    return m
