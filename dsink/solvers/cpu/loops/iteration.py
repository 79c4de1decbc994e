"""Iterating the pairs in a workspace's slots until each has a value or has failed."""

import numpy as np

from dsink.solvers.cpu.loops.anderson import advance, was_mixed
from dsink.solvers.cpu.loops.cancellation import count_work
from dsink.solvers.cpu.loops.convergence import Slot, judge, settle, value_error
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.measures import measure_balanced, measure_unbalanced
from dsink.solvers.cpu.loops.workspace import LoopKernel, Workspace, sum_targets
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import READY, RUNNING, SOLVED


@compiled
def converge(kernel: LoopKernel, work: Workspace, n: int, m: int, rule: Rule, max_iter: int) -> None:
    """A slot that is READY keeps its u until none is RUNNING, and then all the transport costs are computed at once.

    It ends with every slot SOLVED, or FAILED, or RUNNING after `max_iter` iterations.
    """
    for slot in work.slots:
        slot.best_error = np.inf
        slot.stalled = 0
    for done in range(1, max_iter + 1):
        count_work(work.cancellation, kernel.iterate(work, n, m, rule))
        sum_targets(work, m, rule)
        flushed_mass = np.inf if rule.is_unbalanced else kernel.bound_flushed_mass(work, n, rule)
        is_running = False
        is_waiting = False
        for number, slot in enumerate(work.slots):
            if slot.status == RUNNING:
                if rule.is_unbalanced:
                    measure_unbalanced(slot, work.states[number], n, m, rule)
                else:
                    measure_balanced(slot, work.states[number], n, m, flushed_mass, work.laplacian, rule)
                judge(slot, was_mixed(work.scalars[number]), rule)
                if slot.dual > slot.limit:
                    _drop_if_above_limit(slot, rule)
            is_running |= slot.status == RUNNING
            is_waiting |= slot.status == READY

        if is_waiting and (not is_running or done == max_iter):
            if rule.stop.transport:
                kernel.transport_costs(work, n, m)
            for slot in work.slots:
                if slot.status == READY:
                    settle(slot, rule)
                    is_running |= slot.status == RUNNING
        if not is_running:
            return

        kernel.adjust_step(work, n, rule)
        for number, slot in enumerate(work.slots):
            if slot.status == RUNNING:
                state = work.states[number]
                advance(state, work.scalars[number], n, slot.dual, rule.step_precision, rule.exponent, work.modes)


@inlined
def _drop_if_above_limit(slot: Slot, rule: Rule) -> None:
    """Any dual is at most the objective, but for rounding, and for underflow, which can raise it by the mass hidden."""
    allowance = value_error(rule.stop, rule.precision, 0.0, slot.cost_range, slot.dual) + 2 * slot.underflow
    if slot.status == RUNNING and slot.dual - allowance > slot.limit:
        slot.status = SOLVED
        slot.value = np.inf
