"""The kernel between two samples that have their own points. It is built for each pair, with a start absorbed.

It is laid out as a slab is, with a row for each target point. If it fits the budget it is *held*, and filled once.
Otherwise it is *streamed*: each *sweep* over its rows computes them again, a block at a time. `cpu/sweeps.py` shares a
sweep among threads.
"""

from typing import Any, NamedTuple

import numpy as np

from dsink.solvers.cpu.loops.anderson import WORK, A, F, S, U
from dsink.solvers.cpu.loops.arguments import Rows
from dsink.solvers.cpu.loops.blocks import add_rows, row_products
from dsink.solvers.cpu.loops.cancellation import call_python, count_work
from dsink.solvers.cpu.loops.jit import compiled, entry_point, inlined
from dsink.solvers.cpu.loops.point_costs import Space, block_costs, fill_panels, set_centre, spread
from dsink.solvers.cpu.loops.simd import (
    LANES,
    aligned,
    aligned_zeros,
    at_least,
    at_most,
    entry,
    exp,
    fma,
    load,
    log,
    padded,
    splat,
    store,
    total,
)
from dsink.solvers.cpu.loops.slab_kernel import (
    FORBIDDEN_COST,
    exponentiate_row,
    iterate_on_slab,
    measure_row,
    transport_costs_on_slab,
)
from dsink.solvers.cpu.loops.workspace import Workspace, fit_targets
from dsink.solvers.rule import Rule

# What a sweep is for.
MEASURE = 0  # Each row's shift and cost range.
ITERATE = 1
TRANSPORT = 2

NO_POTENTIAL = -1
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


class Start(NamedTuple):
    """A pair starts from the f that is best for a potential g on its target's summary."""

    summaries: Rows  # It has a row for each target, or none if pairs start from f = 0.
    potentials: np.ndarray
    potential_starts: np.ndarray  # By a pair's position, where its g begins. NO_POTENTIAL stands for g = 0.


class PointKernel(NamedTuple):
    """A `Kernel` for one slot. It serves one pair at a time, so `place_targets` does the filling."""

    space: Space
    sources: Rows
    starts: Start
    rho_over_reg: float  # It is infinite for a balanced pair.
    sweeper: int  # The address of a Python function that runs a streamed pair's sweep. The caller keeps it alive.
    pair: np.ndarray  # One record of PAIR.
    source_panels: np.ndarray
    target_panels: np.ndarray
    source_shifts: np.ndarray  # For each source point, the cost that is taken out of K.
    shifts: np.ndarray  # This and the next three have an entry for each target point.
    cost_ranges: np.ndarray
    row_costs: np.ndarray
    row_starts: np.ndarray
    entries: np.ndarray  # K, if it is held.
    weighted: np.ndarray  # K * C, if it is held and the value is a transport cost.
    block: np.ndarray  # Room for `LANES` rows.

    @classmethod
    def allocate(
        cls,
        space: Space,
        sources: Rows,
        starts: Start,
        rule: Rule,
        sweeper: int,
        shape: tuple[int, int],
        held_entries: int,
        dtype: Any,
    ) -> "PointKernel":
        """Room for pairs of up to this shape. Those with more than `held_entries`, padding included, are streamed."""
        n, m = map(padded, shape)
        return cls(
            space=space,
            sources=sources,
            starts=starts,
            rho_over_reg=float(rule.penalty.rho_over_reg),
            sweeper=sweeper,
            pair=np.zeros(1, PAIR),
            source_panels=aligned(n * space.width, dtype),
            target_panels=aligned(m * space.width, dtype),
            source_shifts=aligned_zeros((n,), dtype),
            shifts=np.zeros(m),
            cost_ranges=np.zeros(m),
            row_costs=aligned_zeros((m,), dtype),
            row_starts=np.zeros(m, np.int64),
            entries=aligned(held_entries, dtype),
            weighted=aligned(held_entries if rule.stop.transport else 0, dtype),
            block=aligned(LANES * n, dtype),
        )

    def place_source(self, work: Workspace, sources: Rows, source: int) -> int:
        pair = self.pair[0]
        if pair.n == 0 or pair.source != source:
            set_centre(self.space, sources, source)
            pair.n = fill_panels(self.space, sources, source, self.source_panels, np.bool_(True))
            pair.source = source
        _place_masses(sources, source, work.states[0, A * pair.n :])
        return pair.n

    def place_of(self, number: int, source_bin: int) -> int:
        return number

    def absorb_start(self, work: Workspace, n: int, position: int, rule: Rule) -> None:
        if len(self.starts.summaries.totals):
            _extend_potential(self, work, n, position, rule.exponent)

    def fill(self, work: Workspace, n: int, targets: Rows, target: np.ndarray, scale: float) -> None:
        self.pair[0].scale = scale
        masses = self.sources.masses[self.sources.indptr[self.pair[0].source] :]
        support = self.sources.indptr[self.pair[0].source + 1] - self.sources.indptr[self.pair[0].source]
        for i in range(support, n):  # The padding repeats the first point, so that it changes no row's shift.
            work.absorbed[i] = work.absorbed[0]
        for i in range(0, n, LANES):
            store(self.source_shifts, i, load(work.absorbed, i))
        if self.rho_over_reg < np.inf:
            _absorb_unbalanced(masses[:support], self.rho_over_reg, work.absorbed[:n], self.source_shifts, work.states)

    def place_targets(self, work: Workspace, n: int, targets: Rows, rule: Rule) -> int:
        pair = self.pair[0]
        slot = work.slots[0]
        m = fill_panels(self.space, targets, slot.target, self.target_panels, np.bool_(False))
        pair.m = m
        pair.is_held = n * m <= len(self.entries)
        pair.is_symmetric = _are_same(self.space.points, self.sources, pair.source, targets, slot.target)
        for j in range(m):
            self.row_starts[j] = j * n
        if pair.is_held:
            _fill_held(self, work, n, m)
        else:
            _sweep(self, MEASURE)

        _place_masses(targets, slot.target, work.b)
        shift = 0.0
        cost_range = 0.0
        max_cost = 0.0
        for j, mass in enumerate(targets.masses[targets.indptr[slot.target] : targets.indptr[slot.target + 1]]):
            shift += mass * self.shifts[j]
            cost_range = max(cost_range, self.cost_ranges[j])
            max_cost = max(max_cost, self.row_costs[j])
            if rule.is_unbalanced:  # A shift then changes how much mass its point receives.
                work.b[j] = mass * np.exp(-self.shifts[j] / (self.rho_over_reg + 1))
        if pair.is_symmetric and not rule.stop.transport and not rule.stop.fixed_iterations:
            cost_range = min(cost_range, _self_term_range(self.space, targets, slot.target))
        slot.shift = shift
        slot.cost_range = cost_range
        slot.max_cost = max_cost
        return m

    def iterate(self, work: Workspace, n: int, m: int, rule: Rule) -> int:
        if self.pair[0].is_held:
            iterate_on_slab(self.entries, self.row_starts, work, n, m, rule)
        else:
            _sweep(self, ITERATE)
        return n * m

    def adjust_step(self, work: Workspace, n: int, rule: Rule) -> None:
        """A sample against itself ends with f = g. The step to their mean at least halves the error in any mode."""
        if not self.pair[0].is_symmetric:
            return
        for i in range(n):
            work.states[0, WORK * n + i] = self.shifts[i] - self.source_shifts[i]
        weighted = splat(work.states, 0.0)
        for i in range(0, n, LANES):
            g = load(work.states, WORK * n + i) - log(load(work.t, i))
            store(work.states, WORK * n + i, g)
            weighted = fma(g, load(work.states, A * n + i), weighted)
        centre = total(weighted)  # f is centred, so a constant in g would be a residual that no step removes.
        for i in range(0, n, LANES):
            g = load(work.states, WORK * n + i) - centre
            mean = fma(load(work.states, F * n + i), 1 / rule.exponent, g) * 0.5
            store(work.states, S * n + i, exp(at_most(0.0 - mean, rule.precision.max_potential)))

    def transport_costs(self, work: Workspace, n: int, m: int) -> None:
        if self.pair[0].is_held:
            transport_costs_on_slab(self.weighted, self.row_starts, work, n, m)
            return
        _sweep(self, TRANSPORT)
        cost = 0.0
        for j in range(m):
            cost += self.row_costs[j] * work.v[j]
        work.slots[0].cost = cost

    def bound_flushed_mass(self, work: Workspace, n: int, rule: Rule) -> float:
        return np.inf


@entry_point
def sweep_rows(
    kernel: PointKernel, work: Workspace, rule: Rule, first: int, end: int, blocks: np.ndarray, s: np.ndarray
) -> None:
    """Do a streamed pair's sweep on some rows. `blocks` has room for two blocks, and `s` gets these rows' part of s."""
    pair = kernel.pair[0]
    n = pair.n
    costs = blocks[: LANES * n]
    entries = blocks[LANES * n :]
    for j in range(first, end, LANES):
        _compute_costs(kernel, j, costs)
        for row in range(LANES):
            if pair.sweep == MEASURE:
                _measure(kernel, j + row, costs[row * n :])
            else:
                shift = kernel.shifts[j + row]
                exponentiate_row(entries[row * n :], costs[row * n :], kernel.source_shifts, n, pair.scale, shift)
        if pair.sweep == ITERATE:
            t = row_products(entries, kernel.row_starts, 0, work.states, U * n, n, work.slot_numbers)
            fit_targets(work, j, t, rule)
            add_rows(entries, kernel.row_starts, 0, s, 0, n, work.slot_numbers, work.v[j:])
        elif pair.sweep == TRANSPORT:
            products = row_products(costs, kernel.row_starts, 0, work.states, U * n, n, work.slot_numbers)
            store(kernel.row_costs, j, products)


@inlined
def _sweep(kernel: PointKernel, purpose: int) -> None:
    kernel.pair[0].sweep = purpose
    call_python(kernel.sweeper)


@compiled
def _fill_held(kernel: PointKernel, work: Workspace, n: int, m: int) -> None:
    for j in range(0, m, LANES):
        costs = kernel.weighted[j * n :] if len(kernel.weighted) else kernel.block
        _compute_costs(kernel, j, costs)
        for row in range(LANES):
            _measure(kernel, j + row, costs[row * n :])
        for row in range(LANES):
            entries = kernel.entries[(j + row) * n :]
            shift = kernel.shifts[j + row]
            exponentiate_row(entries, costs[row * n :], kernel.source_shifts, n, kernel.pair[0].scale, shift)
        count_work(work.cancellation, LANES * n * (WORK_PER_ENTRY + kernel.space.width // 4))


@inlined
def _compute_costs(kernel: PointKernel, j: int, costs: np.ndarray) -> None:
    space = kernel.space
    block_costs(space.form, space.width, kernel.source_panels, kernel.pair[0].n, kernel.target_panels, j, costs)


@inlined
def _measure(kernel: PointKernel, j: int, costs: np.ndarray) -> None:
    """Set a row's shift and cost range. Until a sweep needs it, `row_costs` has the row's highest cost."""
    shift, low, high = measure_row(costs, kernel.source_shifts, kernel.pair[0].n, kernel.pair[0].scale)
    kernel.shifts[np.uintp(j)] = shift
    kernel.cost_ranges[np.uintp(j)] = high - low
    kernel.row_costs[np.uintp(j)] = high


@inlined
def _place_masses(rows: Rows, row: int, out: np.ndarray) -> None:
    masses = rows.masses[rows.indptr[row] : rows.indptr[row + 1]]
    store(out, padded(len(masses)) - LANES, 0.0)
    for i in range(len(masses)):
        out[i] = masses[i]


@inlined
def _are_same(points: np.ndarray, sources: Rows, source: int, targets: Rows, target: int) -> bool:
    """Whether two rows have the same masses on the same points, in the same order."""
    first = sources.indptr[source]
    second = targets.indptr[target]
    support = sources.indptr[source + 1] - first
    if support != targets.indptr[target + 1] - second:
        return False
    for i in range(support):
        if sources.masses[first + i] != targets.masses[second + i]:
            return False
        for k in range(points.shape[1]):
            if points[sources.bins[first + i], k] != points[targets.bins[second + i], k]:
                return False
    return True


@inlined
def _self_term_range(space: Space, rows: Rows, row: int) -> float:
    """What stands for the cost range in the bound on a self term's error, which outliers then do not widen.

    The dual is concave, so its error is bounded by the range of the best f. No entry of the plan's diagonal exceeds its
    a, which puts that f between -log(n) / 2 and -log(a) / 2. The second term allows for the rounding of the costs.
    """
    masses = rows.masses[rows.indptr[row] : rows.indptr[row + 1]]
    least = 1.0
    for mass in masses:
        least = min(least, mass)
    return np.log(len(masses) / least) + 2 * spread(space, rows, row)


@compiled
def _extend_potential(kernel: PointKernel, work: Workspace, n: int, position: int, exponent: float) -> None:
    """Set `absorbed` to the plain step from the start's g, which is a soft minimum over the target's summary."""
    summaries = kernel.starts.summaries
    target = work.slots[0].target
    masses = summaries.masses[summaries.indptr[target] : summaries.indptr[target + 1]]
    potential_start = kernel.starts.potential_starts[position]
    m = fill_panels(kernel.space, summaries, target, kernel.target_panels, np.bool_(False))
    log_v = work.v
    _place_masses(summaries, target, log_v)
    for j in range(0, m, LANES):
        store(log_v, j, log(at_least(load(log_v, j), 1e-30)))
    if potential_start != NO_POTENTIAL:
        for j in range(len(masses)):
            log_v[j] += kernel.starts.potentials[potential_start + j]
    for j in range(len(masses), m):
        log_v[j] = -FORBIDDEN_COST

    peaks = work.absorbed
    sums = work.states[0, WORK * n :]
    for i in range(0, n, LANES):
        store(peaks, i, -FORBIDDEN_COST)
        store(sums, i, 0.0)
    for j in range(0, m, LANES):
        _compute_costs(kernel, j, kernel.block)
        for i in range(0, n, LANES):
            peak = load(peaks, i)
            for row in range(LANES):
                peak = at_least(peak, entry(log_v, j + row) - load(kernel.block, row * n + i))
            terms = load(sums, i) * exp(load(peaks, i) - peak)
            for row in range(LANES):
                terms = terms + exp(entry(log_v, j + row) - load(kernel.block, row * n + i) - peak)
            store(peaks, i, peak)
            store(sums, i, terms)
    for i in range(0, n, LANES):
        store(work.absorbed, i, (load(peaks, i) + log(load(sums, i))) * -exponent)


@compiled
def _absorb_unbalanced(
    masses: np.ndarray, r: float, absorbed: np.ndarray, source_shifts: np.ndarray, states: np.ndarray
) -> None:
    """An unbalanced source gives up mass as its f rises, so `absorbed` goes into a too. That a is made to sum to 1."""
    least = np.inf
    for i in range(len(masses)):
        least = min(least, absorbed[i])
    kept = 0.0
    for i in range(len(masses)):
        kept += masses[i] * np.exp((least - absorbed[i]) / r)
    constant = r * np.log(kept) - least
    for i in range(len(absorbed)):
        absorbed[i] += constant
        source_shifts[i] = absorbed[i] * (1 + 1 / r)
    for i in range(len(masses)):
        states[0, A * len(absorbed) + i] = masses[i] * np.exp(-source_shifts[i] / (r + 1))
