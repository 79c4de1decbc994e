"""The loop over a batch's pairs, for any kernel: a source at a time, and as many of its pairs as there are slots."""

import numpy as np

from dsink.solvers.acceleration.preconditioner import MIN_PAIRS, MODE_TRIES, MODES, PROBE_MOVE
from dsink.solvers.acceleration.warm_start import FOLLOWED_SHARE, WarmStart
from dsink.solvers.cpu.loops.anderson import PLAIN, TERM, WORK, A, F, S, U, cold_start, warm_start
from dsink.solvers.cpu.loops.arguments import PairArrays, RowArrays, entries_of
from dsink.solvers.cpu.loops.iteration import converge
from dsink.solvers.cpu.loops.jit import compiled, entry_point, inlined
from dsink.solvers.cpu.loops.laplacian import place_laplacian
from dsink.solvers.cpu.loops.modes import place_basis, project, rates_to_gains
from dsink.solvers.cpu.loops.simd import LANES, absolute, at_least, exp, fma, largest, load, log, prefetch, splat, store
from dsink.solvers.cpu.loops.workspace import LoopKernel, Workspace
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import COST_TO_DUAL_RATIO, FAILED, RUNNING, SOLVED

PROBE_ITERATIONS = 4  # A pair's plan is then near enough to its last for the rates to be measured on it.
ENERGY_RATIO_DECAY = 0.8  # An estimate that is too high is not measured again, so each pair lowers it by this factor.

# After this many pairs in a row have failed, only one in RETRY_INTERVAL is tried, until one succeeds.
MAX_FAILURES = 16
RETRY_INTERVAL = 8


@entry_point
def solve_pairs(kernel: LoopKernel, work: Workspace, pairs: PairArrays, start: WarmStart, rule: Rule) -> None:
    n_slots = len(work.slots)
    failures = 0
    end = 0
    while end < len(pairs.source):
        first = end
        end = end_of_source(pairs, first)
        source = pairs.source[first]
        n = place_source(kernel, work, pairs.sources, source)
        kernel.fill(work, n, pairs.targets, pairs.target[first:end], 1.0)
        if work.laplacian.bins_per_pair or len(work.laplacian.known_resistances):
            a = work.states[0, A * n :]
            place_laplacian(work.laplacian, pairs.sources, source, end - first, a, work.states[0, WORK * n :], n)

        mode_tries = 0
        followed = 0
        if len(start.basis) and end - first >= MIN_PAIRS and failures <= MAX_FAILURES:
            for number in range(n_slots):
                _start_pair(work, number, n, pairs, (first + end) // 2, start, rule, mode_tries)
            m = kernel.place_targets(work, n, pairs.targets, rule)
            converge(kernel, work, n, m, rule, min(PROBE_ITERATIONS, rule.stop.max_iter))
            if work.slots[0].status != FAILED:
                _follow_pair(work, 0, n, 1.0)
            _find_modes(kernel, work, n, m, start.basis, rule)
            mode_tries = MODE_TRIES

        for k in range(first, end, n_slots):
            failures += n_slots
            if failures > MAX_FAILURES and failures // n_slots % RETRY_INTERVAL:
                continue
            for number in range(n_slots):  # A slot with no pair of its own repeats the last, and does not move.
                _start_pair(work, number, n, pairs, min(k + number, end - 1), start, rule, mode_tries)
                if k + number >= end:
                    work.slots[number].status = FAILED
            m = kernel.place_targets(work, n, pairs.targets, rule)
            converge(kernel, work, n, m, rule, rule.stop.max_iter)
            for number in range(min(n_slots, end - k)):
                write_result(kernel, work, number, n, pairs, k + number)
                if work.slots[number].status == SOLVED:
                    failures = 0
                    if len(start.terms) and start.follows and work.slots[number].value < np.inf:
                        followed += 1
                        _follow_pair(work, number, n, max(1 / followed, FOLLOWED_SHARE))


@inlined
def end_of_source(pairs: PairArrays, first: int) -> int:
    """The first pair after this one that has another source."""
    end = first
    while end < len(pairs.source) and pairs.source[end] == pairs.source[first]:
        end += 1
    return end


@compiled
def place_source(kernel: LoopKernel, work: Workspace, sources: RowArrays, source: int) -> int:
    """Put a source in every slot, with nothing absorbed, and return its padded length."""
    n = kernel.place_source(work, sources, source)
    for i in range(0, n, LANES):
        store(work.absorbed, i, 0.0)
        store(work.source_term, i, 0.0)
    for number in range(len(work.slots)):
        for i in range(A * n, (A + 1) * n, LANES):
            store(work.states[number], i, load(work.states, i))
        work.slots[number].ratio = COST_TO_DUAL_RATIO
        work.slots[number].energy_ratio = 0.0
        work.slots[number].status = FAILED  # So the first pair starts from nothing.
    return n


@inlined
def assign(work: Workspace, number: int, pairs: PairArrays, k: int) -> None:
    """Make pair k the one that a slot is to solve."""
    slot = work.slots[number]
    slot.target = pairs.target[k]
    slot.offset = pairs.offset[k]
    slot.limit = pairs.limit[k]
    slot.source_total = pairs.sources.totals[pairs.source[k]]
    slot.target_total = pairs.targets.totals[pairs.target[k]]
    slot.status = RUNNING
    slot.n_iter = 0
    slot.a_dot_absorbed = 0.0
    slot.energy_ratio *= ENERGY_RATIO_DECAY
    slot.value = np.nan


@inlined
def write_result(kernel: LoopKernel, work: Workspace, number: int, n: int, pairs: PairArrays, k: int) -> None:
    output = pairs.output
    position = pairs.position[k]
    output.values[position] = work.slots[number].value
    output.n_iter[position] = work.slots[number].n_iter
    if len(output.potentials):
        for i, source_bin in enumerate(pairs.sources.bins[entries_of(pairs.sources, pairs.source[k])]):
            place = kernel.place_of(i, source_bin)
            f = work.states[number, F * n + place] + work.absorbed[place]
            output.potentials[output.potential_starts[position] + i] = f


@compiled
def _start_pair(
    work: Workspace, number: int, n: int, pairs: PairArrays, k: int, start: WarmStart, rule: Rule, mode_tries: int
) -> None:
    """Start pair k in a slot, from its two terms if there are any. A pair that failed leaves no history."""
    state = work.states[number]
    if not (len(start.terms) and start.follows) or work.slots[number].status == FAILED:
        cold_start(state, work.scalars[number], n)
    if not start.follows:
        work.slots[number].energy_ratio = 0.0
    assign(work, number, pairs, k)
    if len(start.terms):
        term = start.terms[pairs.term[k]]
        next_term = start.terms[pairs.term[min(k + 1, len(pairs.term) - 1)]]
        prefetch(next_term, 0, len(next_term))  # A search's terms are too many for the cache.
        for i in range(n):
            state[TERM * n + i] = term[work.source_bins[i]]
        for i in range(0, n, LANES):
            store(state, F * n + i, load(work.source_term, i) + load(state, TERM * n + i))
        warm_start(state, work.scalars[number], n, rule.step_precision, mode_tries)


@compiled
def _follow_pair(work: Workspace, number: int, n: int, share: float) -> None:
    """Move the source's term this `share` of the way to the one that would have given a slot's f."""
    state = work.states[number]
    for i in range(0, n, LANES):
        term = load(work.source_term, i)
        store(work.source_term, i, fma(load(state, F * n + i) - load(state, TERM * n + i) - term, share, term))


@compiled
def _find_modes(kernel: LoopKernel, work: Workspace, n: int, m: int, basis: np.ndarray, rule: Rule) -> None:
    """Set the source's modes and their gains, from a pair that is in every slot and near its solution."""
    modes = work.modes
    n_slots = len(work.slots)
    place_basis(modes, basis, work.source_bins, work.states[0, A * n :], n)
    kernel.iterate(work, n, m, rule)
    unmoved = work.states[0, PLAIN * n :]
    for i in range(0, n, LANES):
        store(unmoved, i, at_least(load(work.states, S * n + i), rule.precision.tiny))

    for first in range(0, MODES, n_slots):
        for number in range(n_slots):
            state = work.states[number]
            vector = modes.vectors[(first + number) * n :]
            size = _probe_size(vector, n)
            for i in range(0, n, LANES):
                f = fma(load(vector, i), size, load(state, F * n + i))
                store(state, U * n + i, load(state, A * n + i) * exp(f))
        kernel.iterate(work, n, m, rule)
        for number in range(n_slots):
            state = work.states[number]
            factor = -rule.exponent / _probe_size(modes.vectors[(first + number) * n :], n)
            for i in range(0, n, LANES):
                change = log(at_least(load(state, S * n + i), rule.precision.tiny) / load(unmoved, i))
                store(state, WORK * n + i, change * load(state, A * n + i) * factor)
            project(modes, state, WORK * n, n)
            for mode in range(MODES):
                modes.gains[first + number, mode] = modes.parts[mode]
    rates_to_gains(modes.gains)


@inlined
def _probe_size(vector: np.ndarray, n: int) -> float:
    """The multiple of a mode by which f is moved."""
    highest = splat(vector, 1.0)
    for i in range(0, n, LANES):
        highest = at_least(highest, absolute(load(vector, i)))
    return PROBE_MOVE / largest(highest)
