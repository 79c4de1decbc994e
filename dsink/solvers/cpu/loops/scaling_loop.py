"""The loop of epsilon scaling, which `acceleration/scaling.py` describes. It uses one slot.

A kernel that has a good start needs no steps. It uses only the last, which absorbs f again if it leaves its range.
`solve_by_corrections` is for such a kernel too, and `newton/coarse_correction.py` describes it.
"""

import numpy as np

from dsink.solvers.acceleration.scaling import ABSORPTIONS, FIRST_COST, SCALE_FACTOR, STEP_MAX_ITER
from dsink.solvers.cpu.loops.anderson import PLAIN, A, F, cold_start, range_on_support, warm_start
from dsink.solvers.cpu.loops.arguments import PairArrays
from dsink.solvers.cpu.loops.cancellation import call_python
from dsink.solvers.cpu.loops.iteration import converge
from dsink.solvers.cpu.loops.jit import compiled, entry_point, inlined
from dsink.solvers.cpu.loops.pair_loop import assign, place_source, write_result
from dsink.solvers.cpu.loops.workspace import LoopKernel, Workspace
from dsink.solvers.newton.coarse_correction import CYCLE_ITERATIONS, MAX_KEPT_POTENTIAL, MAX_STALLED_CYCLES
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import RUNNING, SOLVED


def count_steps(max_cost: float) -> int:
    """The number of steps before the one at the scale 1."""
    return int(np.ceil(np.log(max(max_cost / FIRST_COST, 1.0)) / np.log(SCALE_FACTOR)))


@entry_point
def solve_by_scaling(
    kernel: LoopKernel, work: Workspace, pairs: PairArrays, n_steps: int, step_rule: Rule, rule: Rule
) -> None:
    """`step_rule` ends each of the `n_steps` before the last."""
    slot = work.slots[0]
    previous_f = work.source_term  # This loop has no warm start to keep there, and `place_source` clears it.
    for k in range(len(pairs.source)):
        n = place_source(kernel, work, pairs.sources, pairs.source[k])
        assign(work, 0, pairs, k)
        if n_steps == 0:
            kernel.absorb_start(work, n, pairs.position[k], rule)
            _centre_absorbed(work, n)
        previous_scale = 0.0
        for steps_left in range(n_steps, -ABSORPTIONS, -1):
            is_final = steps_left <= 0
            scale = SCALE_FACTOR ** -max(steps_left, 0)
            solve_at(scale, kernel, work, n, pairs, k, rule if is_final else step_rule, is_final)
            if is_final and slot.status == SOLVED:
                break
            absorb(work, n)
            if not is_final:
                _extrapolate(work.absorbed, previous_f, n, (SCALE_FACTOR - 1) * scale / (scale - previous_scale))
            previous_scale = scale
        write_result(kernel, work, 0, n, pairs, k)


@entry_point
def solve_by_corrections(kernel: LoopKernel, work: Workspace, pairs: PairArrays, corrector: int, rule: Rule) -> None:
    """Solve one pair. `corrector` is the address of a Python function, which adds a correction to the field PLAIN."""
    slot = work.slots[0]
    state = work.states[0]
    n = place_source(kernel, work, pairs.sources, pairs.source[0])
    assign(work, 0, pairs, 0)
    kernel.absorb_start(work, n, pairs.position[0], rule)
    _centre_absorbed(work, n)
    m = _place_pair(1.0, kernel, work, n, pairs, 0, rule)
    best_error = np.inf
    stalled = 0
    while True:
        slot.status = RUNNING
        converge(kernel, work, n, m, rule, min(CYCLE_ITERATIONS, rule.stop.max_iter - slot.n_iter))
        stalled += 1
        if slot.error < best_error / 2:
            best_error = slot.error
            stalled = 0
        if slot.status == SOLVED or slot.n_iter >= rule.stop.max_iter or stalled > MAX_STALLED_CYCLES:
            break
        call_python(corrector)
        if range_on_support(state, state[PLAIN * n :], n) < MAX_KEPT_POTENTIAL:
            for i in range(n):
                state[F * n + i] = state[PLAIN * n + i]
            warm_start(state, work.scalars[0], n, rule.step_precision, 0)
        else:
            absorb(work, n)
            m = _place_pair(1.0, kernel, work, n, pairs, 0, rule)
    write_result(kernel, work, 0, n, pairs, 0)


@compiled
def solve_at(
    scale: float, kernel: LoopKernel, work: Workspace, n: int, pairs: PairArrays, k: int, rule: Rule, is_final: bool
) -> None:
    """Iterate from the f that is absorbed, within what is left of the pair's iterations."""
    slot = work.slots[0]
    m = _place_pair(scale, kernel, work, n, pairs, k, rule)
    slot.status = RUNNING
    slot.value = np.nan
    max_iter = rule.stop.max_iter - slot.n_iter
    converge(kernel, work, n, m, rule, max_iter if is_final else min(max_iter, STEP_MAX_ITER))


@compiled
def _place_pair(
    scale: float, kernel: LoopKernel, work: Workspace, n: int, pairs: PairArrays, k: int, rule: Rule
) -> int:
    """Build pair k's kernel at this scale, on the f that is absorbed. Returns m."""
    slot = work.slots[0]
    kernel.fill(work, n, pairs.targets, pairs.target[k : k + 1], scale)
    cold_start(work.states[0], work.scalars[0], n)
    m = kernel.place_targets(work, n, pairs.targets, rule)
    slot.a_dot_absorbed = 0.0
    for i in range(n):
        if work.states[0, A * n + i] > 0:
            slot.a_dot_absorbed += work.states[0, A * n + i] * work.absorbed[i]
    if not rule.stop.transport:  # The bound on an objective must allow for the whole range of f.
        slot.cost_range = max(slot.cost_range, range_on_support(work.states[0], work.absorbed, n))
    return m


@compiled
def absorb(work: Workspace, n: int) -> None:
    """Move f into `absorbed`, or the last safe step if the pair did not converge. Then centre `absorbed`."""
    state = work.states[0]
    field = F if work.slots[0].status == SOLVED else PLAIN
    for i in range(n):
        work.absorbed[i] += state[field * n + i]
    _centre_absorbed(work, n)


@inlined
def _centre_absorbed(work: Workspace, n: int) -> None:
    mean = 0.0
    for i in range(n):
        mean += work.states[0, A * n + i] * work.absorbed[i]
    for i in range(n):
        work.absorbed[i] -= mean


@inlined
def _extrapolate(f: np.ndarray, previous_f: np.ndarray, n: int, growth: float) -> None:
    """Move f on by `growth` times its last move."""
    for i in range(n):
        move = f[i] - previous_f[i]
        previous_f[i] = f[i]
        f[i] += growth * move
