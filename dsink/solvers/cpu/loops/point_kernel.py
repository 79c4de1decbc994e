"""The kernel between two samples that have their own points. It is built for each pair, with a start absorbed.

It is laid out as a slab is, with a row for each target point. If it fits the budget it is *held*, and filled once.
Otherwise it is *streamed*: each *sweep* over its rows computes them again, a block at a time. `cpu/sweeps.py` shares a
sweep among threads.
"""

from typing import Any, NamedTuple

import numpy as np

from dsink.solvers.cpu.loops.anderson import A, U
from dsink.solvers.cpu.loops.arguments import RowArrays, entries_of
from dsink.solvers.cpu.loops.blocks import ONE_SLOT, add_rows, row_products
from dsink.solvers.cpu.loops.cancellation import call_python, count_work
from dsink.solvers.cpu.loops.jit import compiled, entry_point, inlined
from dsink.solvers.cpu.loops.point_costs import Panels, Space, compute_costs, fill_panels, place_masses, set_centre
from dsink.solvers.cpu.loops.point_start import CoarseStart, absorb_unbalanced, extend_potential
from dsink.solvers.cpu.loops.simd import (
    LANES,
    aligned,
    aligned_zeros,
    at_least,
    at_most,
    fma,
    largest,
    load,
    padded,
    smallest,
    splat,
    store,
)
from dsink.solvers.cpu.loops.slab_kernel import exponentiate_row, iterate_on_slab, transport_costs_on_slab
from dsink.solvers.cpu.loops.symmetric import are_same, self_term_range, step_to_mean
from dsink.solvers.cpu.loops.workspace import Workspace, fit_targets
from dsink.solvers.rule import Rule

# What a sweep is for.
MEASURE = 0  # Each row's shift and cost range.
ITERATE = 1
TRANSPORT = 2

WORK_PER_ENTRY = 6  # Apart from its cost, an entry takes as long to compute as this many take to read.

PAIR = np.dtype(
    [
        ("source", np.int64),
        ("n", np.int64),
        ("m", np.int64),
        ("scale", np.float64),
        ("is_held", np.bool_),
        ("is_symmetric", np.bool_),  # Whether the two samples are the same.
        ("sweep", np.int64),
    ],
    align=True,
)


class PointKernel(NamedTuple):
    """A `LoopKernel` for one slot. It serves one pair at a time, so `place_targets` does the filling."""

    panels: Panels
    sources: RowArrays
    starts: CoarseStart
    rho_over_reg: float  # It is infinite for a balanced pair.
    sweeper: int  # The address of a Python function that runs a streamed pair's sweep. The caller keeps it alive.
    pair: np.ndarray  # One record of PAIR.
    source_shifts: np.ndarray  # For each source point, the cost that is taken out of K.
    shifts: np.ndarray  # This and the next three have an entry for each target point.
    cost_ranges: np.ndarray
    row_costs: np.ndarray
    row_starts: np.ndarray
    entries: np.ndarray  # K, if it is held.
    weighted: np.ndarray  # K * C, if it is held and the value is a transport cost.
    block: np.ndarray  # Room for `LANES` rows of costs.

    @classmethod
    def allocate(
        cls,
        space: Space,
        sources: RowArrays,
        starts: CoarseStart,
        rule: Rule,
        sweeper: int,
        shape: tuple[int, int],
        held_entries: int,
        dtype: Any,
    ) -> "PointKernel":
        """Room for pairs of up to this shape. Those with more than `held_entries`, padding included, are streamed."""
        n, m = map(padded, shape)
        return cls(
            panels=Panels(space, aligned(n * space.width, dtype), aligned(m * space.width, dtype)),
            sources=sources,
            starts=starts,
            rho_over_reg=float(rule.penalty.rho_over_reg),
            sweeper=sweeper,
            pair=np.zeros(1, PAIR),
            source_shifts=aligned_zeros((n,), dtype),
            shifts=np.zeros(m),
            cost_ranges=np.zeros(m),
            row_costs=aligned_zeros((m,), dtype),
            row_starts=np.zeros(m, np.int64),
            entries=aligned(held_entries, dtype),
            weighted=aligned(held_entries if rule.stop.transport else 0, dtype),
            block=aligned(LANES * n, dtype),
        )

    def place_source(self, work: Workspace, sources: RowArrays, source: int) -> int:
        pair = self.pair[0]
        if pair.n == 0 or pair.source != source:
            set_centre(self.panels.space, sources, source)
            pair.n = fill_panels(self.panels.space, sources, source, self.panels.source, True)
            pair.source = source
        place_masses(sources, source, work.states[0, A * pair.n :])
        return pair.n

    def absorb_start(self, work: Workspace, n: int, position: int, rule: Rule) -> None:
        if len(self.starts.summaries.totals):
            extend_potential(self.starts, position, self.panels, self.block, work, n, rule.exponent)

    def fill(self, work: Workspace, n: int, targets: RowArrays, target: np.ndarray, scale: float) -> None:
        self.pair[0].scale = scale
        masses = self.sources.masses[entries_of(self.sources, self.pair[0].source)]
        for i in range(len(masses), n):  # The padding repeats the first point, so that it changes no row's shift.
            work.absorbed[i] = work.absorbed[0]
        for i in range(0, n, LANES):
            store(self.source_shifts, i, load(work.absorbed, i))
        if self.rho_over_reg < np.inf:
            absorb_unbalanced(masses, self.rho_over_reg, work.absorbed[:n], self.source_shifts, work.states)

    def place_targets(self, work: Workspace, n: int, targets: RowArrays, rule: Rule) -> int:
        pair = self.pair[0]
        slot = work.slots[0]
        m = fill_panels(self.panels.space, targets, slot.target, self.panels.target, False)
        pair.m = m
        pair.is_held = n * m <= len(self.entries)
        pair.is_symmetric = are_same(self.panels.space.points, self.sources, pair.source, targets, slot.target)
        for j in range(m):
            self.row_starts[j] = j * n
        if pair.is_held:
            _fill_held(self, work, n, m)
        else:
            _sweep(self, MEASURE)

        place_masses(targets, slot.target, work.b)
        shift = 0.0
        cost_range = 0.0
        max_cost = 0.0
        for j, mass in enumerate(targets.masses[entries_of(targets, slot.target)]):
            shift += mass * self.shifts[j]
            cost_range = max(cost_range, self.cost_ranges[j])
            max_cost = max(max_cost, self.row_costs[j])
            if rule.is_unbalanced:  # A shift then changes how much mass its point receives.
                work.b[j] = mass * np.exp(-self.shifts[j] / (self.rho_over_reg + 1))
        if pair.is_symmetric and not rule.stop.transport and not rule.stop.fixed_iterations:
            cost_range = min(cost_range, self_term_range(self.panels.space, targets, slot.target))
        slot.shift = shift
        slot.cost_range = cost_range
        slot.max_cost = max_cost
        return m

    def iterate(self, work: Workspace, n: int, m: int, rule: Rule) -> int:
        if self.pair[0].is_held:
            iterate_on_slab(self.entries, self.row_starts, ONE_SLOT, work, n, m, rule)
        else:
            _sweep(self, ITERATE)
        return n * m

    def adjust_step(self, work: Workspace, n: int, rule: Rule) -> None:
        if self.pair[0].is_symmetric:
            step_to_mean(work, self.shifts, self.source_shifts, n, rule)

    def transport_costs(self, work: Workspace, n: int, m: int) -> None:
        if self.pair[0].is_held:
            transport_costs_on_slab(self.weighted, self.row_starts, ONE_SLOT, work, n, m)
            return
        _sweep(self, TRANSPORT)
        cost = 0.0
        for j in range(m):
            cost += self.row_costs[j] * work.v[j]
        work.slots[0].cost = cost


@entry_point
def sweep_rows(
    kernel: PointKernel, work: Workspace, rule: Rule, first: int, end: int, blocks: np.ndarray, s: np.ndarray
) -> None:
    """Do a streamed pair's sweep on some rows. `blocks` has room for two blocks, and `s` gets these rows' part of s."""
    pair = kernel.pair[0]
    n = pair.n
    costs = blocks[: LANES * n]
    entries = costs if pair.sweep == ITERATE else blocks[LANES * n :]  # K alone stays in the cache more easily.
    for j in range(first, end, LANES):
        compute_costs(kernel.panels, n, j, costs)
        for row in range(LANES):
            if pair.sweep == MEASURE:
                _measure(kernel, j + row, costs[row * n :])
            else:
                shift = kernel.shifts[j + row]
                exponentiate_row(entries[row * n :], costs[row * n :], kernel.source_shifts, n, pair.scale, shift)
        if pair.sweep == ITERATE:
            t = row_products(entries, kernel.row_starts, 0, work.states, U * n, n, ONE_SLOT)
            fit_targets(work, j, t, rule)
            add_rows(entries, kernel.row_starts, 0, s, 0, n, ONE_SLOT, work.v[j:])
        elif pair.sweep == TRANSPORT:
            products = row_products(costs, kernel.row_starts, 0, work.states, U * n, n, ONE_SLOT)
            store(kernel.row_costs, j, products)


@entry_point
def sum_over_clusters(kernel: PointKernel, work: Workspace, rule: Rule, labels: np.ndarray, sums: np.ndarray) -> None:
    """Fit v to the slot's u, and add each row of K, times its v, to the row of `sums` for its label."""
    pair = kernel.pair[0]
    n = pair.n
    for j in range(0, pair.m, LANES):
        entries = kernel.entries[j * n :] if pair.is_held else kernel.block
        if not pair.is_held:
            compute_costs(kernel.panels, n, j, entries)
            for row in range(LANES):
                costs = entries[row * n :]
                exponentiate_row(costs, costs, kernel.source_shifts, n, pair.scale, kernel.shifts[j + row])
        fit_targets(work, j, row_products(entries, kernel.row_starts, 0, work.states, U * n, n, ONE_SLOT), rule)
        for row in range(min(LANES, len(labels) - j)):
            total = sums[labels[j + row]]
            for i in range(0, n, LANES):
                store(total, i, fma(load(entries, row * n + i), work.v[j + row], load(total, i)))
        count_work(work.cancellation, LANES * n * WORK_PER_ENTRY)


@inlined
def _sweep(kernel: PointKernel, purpose: int) -> None:
    kernel.pair[0].sweep = purpose
    call_python(kernel.sweeper)


@compiled
def _fill_held(kernel: PointKernel, work: Workspace, n: int, m: int) -> None:
    for j in range(0, m, LANES):
        costs = (kernel.weighted if len(kernel.weighted) else kernel.entries)[j * n :]
        compute_costs(kernel.panels, n, j, costs)
        for row in range(LANES):
            _measure(kernel, j + row, costs[row * n :])
        for row in range(LANES):
            entries = kernel.entries[(j + row) * n :]
            shift = kernel.shifts[j + row]
            exponentiate_row(entries, costs[row * n :], kernel.source_shifts, n, kernel.pair[0].scale, shift)
        count_work(work.cancellation, LANES * n * (WORK_PER_ENTRY + kernel.panels.space.width // 4))


@inlined
def _measure(kernel: PointKernel, j: int, costs: np.ndarray) -> None:
    """Set a row's shift and cost range. Until a sweep needs it, `row_costs` has the row's highest cost."""
    scale = kernel.pair[0].scale
    low = least = splat(costs, np.inf)
    high = splat(costs, 0.0)
    for i in range(0, kernel.pair[0].n, LANES):
        cost = load(costs, i)
        low = at_most(low, cost)
        high = at_least(high, cost)
        least = at_most(least, cost * scale - load(kernel.source_shifts, i))
    kernel.shifts[j] = smallest(least)
    kernel.cost_ranges[j] = largest(high) - smallest(low)
    kernel.row_costs[j] = largest(high)
