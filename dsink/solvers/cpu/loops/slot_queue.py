"""The loop that solves one source's pairs in four slots. When a pair stops, the next in the queue takes its slot.

Transport costs are computed four at a time too. So a pair that is ready by the estimate of its cost leaves its plan in
a second set of slots, `plans`, until there are four. If the estimate then proves too high, the pair joins the end of
the queue, and is solved again to the absolute tolerance alone.
"""

import numpy as np

from dsink.solvers.cpu.loops.anderson import A, F, advance, cold_start, warm_start
from dsink.solvers.cpu.loops.arguments import Output, Pairs, Rows
from dsink.solvers.cpu.loops.convergence import PairInfo, check_convergence, is_accurate
from dsink.solvers.cpu.loops.jit import compiled, entry_point, inlined
from dsink.solvers.cpu.loops.microkernel import SLOTS, iterate_four, target_sums_four, transport_costs_four
from dsink.solvers.cpu.loops.slab_scratch import SlabScratch, fill_slab, place_source, write_potential
from dsink.solvers.cpu.loops.slots import EMPTY, Slots, assign, copy_plan, list_used_rows, release
from dsink.solvers.stopping import COST_TO_DUAL_RATIO, FAILED, RUNNING, Precision, StoppingRule

RATIO_MARGIN = 0.85  # The next estimate of a cost's ratio to its dual is this times the mean of the last four.
MIN_RATIO = COST_TO_DUAL_RATIO / 2


@entry_point
def solve_source(
    cost: np.ndarray,
    sources: Rows,
    targets: Rows,
    pairs: Pairs,
    queue: np.ndarray,
    target_terms: np.ndarray,
    needs_costs: bool,
    stop: StoppingRule,
    precision: Precision,
    scratch: SlabScratch,
    slots: Slots,
    plans: Slots,
    output: Output,
) -> None:
    """Solve pairs that all have the same source.

    `queue` begins with the pairs' numbers, and has room for each twice. `target_terms` are those of
    `acceleration/warm_start.py`. Unless it `needs_costs`, a pair's value is its dual.
    """
    n_pairs = len(pairs.source)
    n = place_source(scratch, sources, pairs.source[0])
    fill_slab(scratch, cost, n, targets, pairs.target, 1.0)
    for slot in range(SLOTS):
        for i in range(n):
            slots.states[slot, A * n + i] = scratch.state[A * n + i]
        cold_start(slots.states[slot], slots.scalars[slot], n)

    queue_next = 0
    queue_end = n_pairs
    n_plans = 0
    m = 0
    slots_changed = True
    ratio = COST_TO_DUAL_RATIO if stop.transport else 1.0
    while True:
        for slot in range(SLOTS):
            if slots.pair[slot] == EMPTY and queue_next < queue_end:
                target = pairs.target[queue[queue_next]]
                _add_target_term(slots.states[slot], n, scratch.source_bins, target_terms[target], 1)
                warm_start(slots.states[slot], slots.scalars[slot], n, precision)
                assign(slots, slot, scratch, targets, target)
                is_requeued = queue_next >= n_pairs
                slots.pair[slot] = queue[queue_next]
                slots.ratio[slot] = 0.0 if is_requeued else ratio
                queue_next += 1
                slots_changed = True
        if slots_changed:
            m = list_used_rows(slots, n)
            slots_changed = False
        if not m and not n_plans:
            return
        if not m:
            queue_end, ratio = _finish_plans(plans, n_plans, scratch, n, pairs, queue, queue_end, stop, output)
            n_plans = 0
            continue

        iterate_four(scratch.kernel, slots.row_starts, slots.b, slots.t, slots.v, m, slots.states, n, precision)
        target_sums_four(slots.b, slots.t, slots.v, m, slots.sums)
        for slot in range(SLOTS):
            k = slots.pair[slot]
            if k == EMPTY:
                continue
            # With no ratio and no offset, a requeued pair's tolerance has only its absolute part.
            offset = pairs.offset[k] if slots.ratio[slot] else 0.0
            status = _check_and_advance(slots, slot, n, m, offset, stop, precision)
            if status == RUNNING:
                continue
            state = slots.states[slot]
            output.n_iter[pairs.position[k]] += slots.n_iter[slot]
            if status == FAILED:
                cold_start(state, slots.scalars[slot], n)
            else:
                write_potential(output, pairs.position[k], state, scratch.absorbed, n)
                _add_target_term(state, n, scratch.source_bins, target_terms[pairs.target[k]], -1)
                if needs_costs:
                    copy_plan(slots, slot, n, m, plans, n_plans)
                    n_plans += 1
                else:
                    output.values[pairs.position[k]] = slots.dual[slot]
            if n_plans == SLOTS:
                queue_end, ratio = _finish_plans(plans, n_plans, scratch, n, pairs, queue, queue_end, stop, output)
                n_plans = 0
            release(slots, slot)
            slots_changed = True


@compiled
def _check_and_advance(
    slots: Slots, slot: int, n: int, m: int, offset: float, stop: StoppingRule, precision: Precision
) -> int:
    """A slot's status after an iteration. If that is RUNNING, its f has been moved."""
    state = slots.states[slot]
    scalars = slots.scalars[slot]
    target_sums = slots.sums[0, slot], slots.sums[1, slot]
    pair = PairInfo(n, m, slots.shift[slot], min(slots.cost_range[slot], stop.max_cost_range), offset)
    status, dual, bound = check_convergence(state, scalars, pair, target_sums, slots.ratio[slot], stop, precision)
    slots.dual[slot] = dual
    slots.bound[slot] = bound
    slots.n_iter[slot] += 1
    if status == RUNNING and slots.n_iter[slot] >= stop.max_iter:
        return FAILED
    if status == RUNNING:
        advance(state, scalars, n, dual, precision)
    return status


@compiled
def _finish_plans(
    plans: Slots,
    n_plans: int,
    scratch: SlabScratch,
    n: int,
    pairs: Pairs,
    queue: np.ndarray,
    queue_end: int,
    stop: StoppingRule,
    output: Output,
) -> tuple[int, float]:
    """Give each waiting plan its value, or queue its pair again. Returns the queue's end and the next ratio."""
    m = list_used_rows(plans, n)
    transport_costs_four(scratch.weighted, plans.row_starts, plans.b, m, plans.states, n, plans.sums)
    ratio = 0.0
    for slot in range(n_plans):
        k = plans.pair[slot]
        value = plans.sums[0, slot]
        if is_accurate(stop, plans.bound[slot], value, pairs.offset[k]):
            output.values[pairs.position[k]] = value
        elif value < np.inf and queue_end < len(queue):
            queue[queue_end] = k
            queue_end += 1
        ratio += RATIO_MARGIN * value / plans.dual[slot] / n_plans
        release(plans, slot)
    return queue_end, min(ratio, 1.0) if ratio > MIN_RATIO else MIN_RATIO


@inlined
def _add_target_term(state: np.ndarray, n: int, source_bins: np.ndarray, term: np.ndarray, sign: int) -> None:
    for i in range(n):
        state[np.uintp(F * n + i)] += np.int8(sign) * term[np.uintp(source_bins[i])]
