"""The loop for a job that asks for a fixed number of plain iterations from u = 1. It uses one slot."""

import numpy as np

from dsink.solvers.cpu.loops.anderson import A, S, U
from dsink.solvers.cpu.loops.arguments import PairArrays, entries_of
from dsink.solvers.cpu.loops.cancellation import count_work
from dsink.solvers.cpu.loops.convergence import is_accurate, underflow_bound, value_error
from dsink.solvers.cpu.loops.jit import compiled, entry_point
from dsink.solvers.cpu.loops.pair_loop import assign, end_of_source, place_source
from dsink.solvers.cpu.loops.simd import LANES, at_least, load, log, splat, store, total, widen
from dsink.solvers.cpu.loops.workspace import LoopKernel, Workspace, sum_targets
from dsink.solvers.rule import Rule


@entry_point
def run_fixed(kernel: LoopKernel, work: Workspace, pairs: PairArrays, rule: Rule) -> None:
    end = 0
    while end < len(pairs.source):
        first = end
        end = end_of_source(pairs, first)
        source = pairs.source[first]
        n = place_source(kernel, work, pairs.sources, source)
        kernel.fill(work, n, pairs.targets, pairs.target[first:end], 1.0)
        for k in range(first, end):
            for i in range(0, n, LANES):
                store(work.states, U * n + i, 0.0)
            for i, source_bin in enumerate(pairs.sources.bins[entries_of(pairs.sources, source)]):
                work.states[0, U * n + kernel.place_of(i, source_bin)] = 1.0
            assign(work, 0, pairs, k)
            m = kernel.place_targets(work, n, pairs.targets, rule)
            pairs.output.values[pairs.position[k]] = _value_after_iterations(kernel, work, n, m, rule)
            pairs.output.n_iter[pairs.position[k]] = rule.stop.fixed_iterations


@compiled
def _value_after_iterations(kernel: LoopKernel, work: Workspace, n: int, m: int, rule: Rule) -> float:
    """It is NaN if this precision cannot give it."""
    state = work.states[0]
    slot = work.slots[0]
    precision = rule.precision
    u_total = float(n)
    for _ in range(rule.stop.fixed_iterations):
        count_work(work.cancellation, kernel.iterate(work, n, m, rule))
        sum_targets(work, m, rule)
        new_u_sums = splat(state, 0.0)
        for i in range(0, n, LANES):
            u = load(state, A * n + i) / at_least(load(state, S * n + i), precision.tiny)
            store(state, U * n + i, u)
            new_u_sums = new_u_sums + u
        if not underflow_bound(precision, u_total + total(new_u_sums) + n, slot.v_total + m) < precision.rounding**2:
            return np.nan
        u_total = total(new_u_sums)
    if rule.stop.transport:
        kernel.transport_costs(work, n, m)
        value = slot.cost
    else:
        a_dot_log_s = splat(work.lanes, 0.0)
        for i in range(0, n, LANES):
            log_s = log(at_least(load(state, S * n + i), precision.tiny))
            a_dot_log_s = a_dot_log_s + widen(load(state, A * n + i) * log_s)
        value = slot.b_dot_g - total(a_dot_log_s) + slot.shift
    bound = value_error(rule.stop, precision, 0.0, slot.cost_range, value)
    return value if is_accurate(rule.stop, bound, value, slot.offset) else np.nan
