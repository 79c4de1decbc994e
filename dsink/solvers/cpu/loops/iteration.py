"""Iterating the pairs in a workspace's slots until each has a value or has failed."""

import numpy as np

from dsink.solvers.cpu.loops.anderson import advance, has_stalled
from dsink.solvers.cpu.loops.cancellation import count_work
from dsink.solvers.cpu.loops.convergence import PairInfo, check_convergence, is_accurate
from dsink.solvers.cpu.loops.jit import compiled
from dsink.solvers.cpu.loops.unbalanced import check_unbalanced, unbalanced_value
from dsink.solvers.cpu.loops.workspace import Kernel, Slot, Workspace, sum_targets
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import FAILED, MIN_RATIO, RATIO_MARGIN, READY, RUNNING


@compiled
def converge(kernel: Kernel, work: Workspace, n: int, m: int, rule: Rule, max_iter: int) -> None:
    """A slot that is READY keeps its u until none is RUNNING, and then all the transport costs are computed at once.

    It ends with every slot READY with a value, or FAILED, or RUNNING after `max_iter` iterations.
    """
    for done in range(1, max_iter + 1):
        count_work(work.cancellation, kernel.iterate(work, n, m, rule))
        sum_targets(work, m, rule)
        flushed_mass = np.inf if rule.is_unbalanced else kernel.bound_flushed_mass(work, n, rule)
        is_running = False
        is_waiting = False
        for number, slot in enumerate(work.slots):
            if slot.status == RUNNING:
                _check(slot, work.states[number], work.scalars[number], n, m, flushed_mass, rule)
            is_running |= slot.status == RUNNING
            is_waiting |= slot.status == READY and np.isnan(slot.value)

        if is_waiting and (not is_running or done == max_iter):
            if rule.stop.transport:
                kernel.transport_costs(work, n, m)
            for slot in work.slots:
                if slot.status == READY and np.isnan(slot.value):
                    _set_value(slot, rule)
                    is_running |= slot.status == RUNNING
        if not is_running:
            return

        kernel.adjust_step(work, n, rule)
        for number, slot in enumerate(work.slots):
            if slot.status == RUNNING:
                state = work.states[number]
                advance(state, work.scalars[number], n, slot.dual, rule.step_precision, rule.exponent, work.modes)


@compiled
def _check(slot: Slot, state: np.ndarray, scalars: np.ndarray, n: int, m: int, flushed_mass: float, rule: Rule) -> None:
    """Set a slot's status, dual and bound after an iteration."""
    slot.n_iter += 1
    if rule.is_unbalanced:
        check_unbalanced(state, scalars, slot, n, m, rule)
    else:
        pair = PairInfo(n, m, slot.shift + slot.a_dot_absorbed, slot.cost_range, slot.offset, flushed_mass)
        sums = slot.b_dot_g, slot.v_total
        ratio = slot.ratio if rule.stop.transport else 1.0
        slot.status, slot.dual, slot.bound = check_convergence(
            state, scalars, pair, sums, ratio, rule.stop, rule.precision
        )
    if slot.status == RUNNING and has_stalled(scalars, slot.bound, rule.patience):
        slot.status = FAILED


@compiled
def _set_value(slot: Slot, rule: Rule) -> None:
    """Give a READY slot its value. If that shows that its estimate was too high, it goes back to RUNNING."""
    mean_cost = slot.cost / slot.plan_total
    if rule.is_unbalanced:
        value, accurate = unbalanced_value(slot, mean_cost, rule)
    else:
        value = mean_cost if rule.stop.transport else slot.dual
        accurate = is_accurate(rule.stop, slot.bound, value, slot.offset)
    slot.ratio = mean_cost / slot.dual
    if accurate:
        slot.value = value
        slot.ratio = min(RATIO_MARGIN * slot.ratio, 1.0) if slot.ratio > MIN_RATIO else MIN_RATIO
    else:
        slot.status = RUNNING if np.isfinite(value) else FAILED
        slot.ratio = slot.ratio if np.isfinite(slot.ratio) else MIN_RATIO
