"""The kernel as a slab: how its rows are filled, and the products with them."""

from typing import NamedTuple

import numpy as np

from dsink.solvers.cpu.loops.anderson import A, S, U
from dsink.solvers.cpu.loops.arguments import RowArrays, entries_of
from dsink.solvers.cpu.loops.blocks import FOUR_SLOTS, ONE_SLOT, add_rows, added_rows, row_products, transpose
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.simd import (
    LANES,
    aligned,
    at_least,
    at_most,
    exp,
    largest,
    load,
    padded,
    prefetch,
    splat,
    store,
    widen,
)
from dsink.solvers.cpu.loops.workspace import Workspace, fit_targets, slot_total
from dsink.solvers.rule import Rule

FORBIDDEN_COST = 1e30  # It replaces an infinite cost where that would make a NaN.
UNUSED = -1
FIRST_LEVEL_BYTES = 2**15  # Two blocks of rows, with each slot's u and s, should fit in a cache of this size.


class SlabKernel(NamedTuple):
    """A `LoopKernel` for any cost. A slab is flat, with one row of `n` entries for each target bin."""

    cost: np.ndarray  # A block of C, flat.
    strip_stride: int
    bin_stride: int
    cost_starts: np.ndarray  # Where each of the source's bins is, from the start of a strip.
    entries: np.ndarray  # The slab of K.
    weighted: np.ndarray  # The slab of K * C. It is empty unless the value is a transport cost.
    shifts: np.ndarray  # For each row of the slab, the cost that was taken out of it.
    cost_ranges: np.ndarray
    is_needed: np.ndarray  # While the slab is being filled, whether a target has mass in each row.
    rows: np.ndarray  # The rows in which any slot's target has mass, in the order of `b`.
    row_starts: np.ndarray  # Where each of those begins.
    places: np.ndarray  # While `rows` is being listed, each row's place in it, or UNUSED.

    @classmethod
    def allocate(cls, cost: np.ndarray, n: int, transport: bool) -> "SlabKernel":
        """Room for sources of up to `n` bins. `cost` is strips x source bins x the `LANES` target bins of a strip."""
        height = len(cost) * LANES
        return cls(
            cost=cost.ravel("K"),
            strip_stride=cost.strides[0] // cost.itemsize,
            bin_stride=cost.strides[1] // cost.itemsize,
            cost_starts=np.zeros(padded(n), np.int64),
            entries=aligned(height * padded(n), cost.dtype),
            weighted=aligned(height * padded(n) if transport else 0, cost.dtype),
            shifts=np.zeros(height),
            cost_ranges=np.zeros(height),
            is_needed=np.zeros(height, cost.dtype),
            rows=np.zeros(height, np.int64),
            row_starts=np.zeros(height, np.int64),
            places=np.full(height, UNUSED),
        )

    def place_source(self, work: Workspace, sources: RowArrays, source: int) -> int:
        """The padding repeats the first bin, which keeps every sum and logarithm finite."""
        first = sources.indptr[source]
        support = sources.indptr[source + 1] - first
        n = padded(support)
        for i in range(n):
            work.source_bins[i] = sources.bins[first + i if i < support else first]
            work.states[0, A * n + i] = sources.masses[first + i] if i < support else 0.0
            self.cost_starts[i] = work.source_bins[i] * self.bin_stride
        return n

    def fill(self, work: Workspace, n: int, targets: RowArrays, target: np.ndarray, scale: float) -> None:
        """Rows that none of the targets uses may be overwritten."""
        for index in target:
            for row in targets.bins[entries_of(targets, index)]:
                self.is_needed[row] = 1.0
        costs = self.weighted if len(self.weighted) else self.entries
        for first in range(0, len(self.is_needed), LANES):
            if largest(load(self.is_needed, first)) == 0:
                continue
            # A vector of a strip has an entry of each of the slab's rows, so those are all measured at once.
            columns = self.cost[first // LANES * self.strip_stride :]
            low = least = splat(costs, np.inf)
            high = splat(costs, 0.0)
            for i in range(n):
                cost = load(columns, self.cost_starts[i])
                low = at_most(low, cost)
                high = at_least(high, cost)
                least = at_most(least, cost * scale - work.absorbed[i])
            store(self.shifts, first, widen(least))
            store(self.cost_ranges, first, widen(high) - at_most(widen(low), FORBIDDEN_COST))
            for i in range(0, n, LANES):
                transpose(columns, self.cost_starts, i, costs, first * n + i, n)
            for row in range(first, first + LANES):
                for i in range(row - first, n, LANES):  # The next strip arrives while the exponentials are computed.
                    ahead = self.cost_starts[i] + self.strip_stride
                    prefetch(columns, ahead, ahead + 1)
                if self.is_needed[row]:
                    entries = self.entries[row * n :]
                    exponentiate_row(entries, costs[row * n :], work.absorbed, n, scale, self.shifts[row])
            store(self.is_needed, first, 0.0)

    def place_targets(self, work: Workspace, n: int, targets: RowArrays, rule: Rule) -> int:
        """The padding repeats the first row."""
        n_slots = len(work.slots)
        m = 0
        for number in range(n_slots):
            slot = work.slots[number]
            first = targets.indptr[slot.target]
            end = targets.indptr[slot.target + 1]
            for j in range(m * n_slots, min(m + end - first, len(self.rows)) * n_slots, LANES):
                store(work.b, j, 0.0)
            shift = 0.0
            cost_range = 0.0
            for index in range(first, end):
                row = targets.bins[index]
                place = m if self.places[row] == UNUSED else self.places[row]
                m += place == m
                self.places[row] = place
                self.rows[place] = row
                work.b[place * n_slots + number] = targets.masses[index]
                shift += targets.masses[index] * self.shifts[row]
                cost_range = max(cost_range, self.cost_ranges[row])
            slot.shift = shift
            slot.cost_range = min(cost_range, rule.stop.max_cost_range)

        for j in range(m):
            self.row_starts[j] = self.rows[j] * n
            self.places[self.rows[j]] = UNUSED
        if rule.is_unbalanced:
            _weigh_unbalanced(self, work, m, rule)
        for _ in range(-m % added_rows(n_slots)):
            self.row_starts[m] = self.row_starts[0]
            for number in range(n_slots):
                work.b[m * n_slots + number] = 0.0
            m += 1
        return m

    def iterate(self, work: Workspace, n: int, m: int, rule: Rule) -> int:
        if len(work.slots) == 1:
            iterate_on_slab(self.entries, self.row_starts, ONE_SLOT, work, n, m, rule)
        else:
            iterate_on_slab(self.entries, self.row_starts, FOUR_SLOTS, work, n, m, rule)
        return n * m * len(work.slots)

    def transport_costs(self, work: Workspace, n: int, m: int) -> None:
        if len(work.slots) == 1:
            transport_costs_on_slab(self.weighted, self.row_starts, ONE_SLOT, work, n, m)
        else:
            transport_costs_on_slab(self.weighted, self.row_starts, FOUR_SLOTS, work, n, m)


@compiled
def _weigh_unbalanced(slab: SlabKernel, work: Workspace, m: int, rule: Rule) -> None:
    """Where a pair is unbalanced, a row's shift changes how much mass its bin receives."""
    n_slots = len(work.slots)
    max_cost = 0.0
    for j, row in enumerate(slab.rows[:m]):
        max_cost = max(max_cost, slab.shifts[row] + slab.cost_ranges[row])
        share = np.exp(-slab.shifts[row] / (rule.penalty.rho_over_reg + 1))
        for number in range(n_slots):
            work.b[j * n_slots + number] *= share
    for number in range(n_slots):
        work.slots[number].max_cost = min(max_cost, rule.max_cost)


@compiled
def iterate_on_slab(
    entries: np.ndarray, row_starts: np.ndarray, slots: tuple[int, ...], work: Workspace, n: int, m: int, rule: Rule
) -> None:
    """A block of rows adds to s while it is still in the first-level cache, so K is read only once."""
    n_slots = len(slots)
    block = added_rows(n_slots)
    for number in range(n_slots):
        for i in range(0, n, LANES):
            store(work.states[number], S * n + i, 0.0)
    # Short rows are added one block behind, so that the sums and the division before that have time to finish.
    lag = block if 2 * (block + n_slots) * n * entries.itemsize <= FIRST_LEVEL_BYTES else 0
    for j in range(0, m + lag, block):
        if j < m:
            for part in range(j, j + block, LANES // n_slots):
                t = row_products(entries, row_starts, part, work.states, U * n, n, slots)
                fit_targets(work, part * n_slots, t, rule)
        if j >= lag:
            add_rows(entries, row_starts, j - lag, work.states, S * n, n, slots, work.v)


@compiled
def transport_costs_on_slab(
    weighted: np.ndarray, row_starts: np.ndarray, slots: tuple[int, ...], work: Workspace, n: int, m: int
) -> None:
    n_slots = len(slots)
    costs = splat(work.lanes, 0.0)
    for j in range(0, m, LANES // n_slots):
        products = row_products(weighted, row_starts, j, work.states, U * n, n, slots)
        costs = costs + widen(products * load(work.v, j * n_slots))
    for number in range(n_slots):
        work.slots[number].cost = slot_total(work, costs, number)


@inlined
def exponentiate_row(
    entries: np.ndarray, costs: np.ndarray, absorbed: np.ndarray, n: int, scale: float, shift: float
) -> None:
    """Write a row of K for the cost `scale * C - absorbed - shift`, so that its largest entry is 1.

    `costs` becomes K * C, unless it is `entries` itself.
    """
    finite_shift = min(shift, FORBIDDEN_COST)
    for i in range(0, n, LANES):
        cost = load(costs, i)
        kernel = exp(finite_shift - (cost * scale - load(absorbed, i)))
        store(costs, i, kernel * at_most(cost, FORBIDDEN_COST))
        store(entries, i, kernel)
