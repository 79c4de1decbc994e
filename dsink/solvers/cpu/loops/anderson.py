"""One pair's source side, and the step that moves it between iterations. `acceleration/anderson.py` has the method.

`state` is flat, and holds the fields named below. Each is `n` long, where `n` is a multiple of `LANES`, and the
padding has no mass. `scalars` holds the few float64 numbers that go with it.
"""

from typing import Any

import numpy as np

from dsink.solvers.acceleration.anderson import HISTORY, LONG_CORRECTION, LONG_HISTORY, RIDGE, SHORTENED_SHARE
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.modes import Modes, add_gains, project
from dsink.solvers.cpu.loops.simd import (
    LANES,
    aligned_zeros,
    at_least,
    at_most,
    exp,
    fma,
    load,
    log,
    padded,
    splat,
    sqrt,
    store,
    total,
)
from dsink.solvers.stopping import Precision

# The fields of `state`.
A = 0
ROOT_A = 1
F = 2
U = 3
S = 4
TERM = 5  # The target's term of a warm start.
WORK = 6  # No function leaves anything here for another.
PLAIN = 7  # The plain step from the last f that was accepted.
STEP = 8  # The same step, preconditioned.
RESIDUAL = 9
STEP_CHANGES = 10  # These two fields repeat for each entry of the history.
RESIDUAL_CHANGES = 11

# The places in `scalars`.
MAX_DEPTH = 0  # The number of changes that the history has room for.
CHANGES = 1  # The number of changes that were recorded since the history was cleared.
HAS_PREVIOUS = 2  # Whether STEP and RESIDUAL are from this pair's last iteration.
MIXED = 3  # Whether the last step drew on the history or the modes.
MODE_TRIES = 4  # The modes are used until this many more steps have lowered the dual.
BEST_DUAL = 5
WEIGHTS = 6
GRAM = WEIGHTS + LONG_HISTORY
FACTOR = GRAM + LONG_HISTORY**2  # The copy of the Gram matrix that elimination works on.
SCALARS = FACTOR + LONG_HISTORY**2


def state_rows(max_depth: int = HISTORY) -> int:
    return STEP_CHANGES + 2 * max_depth


def new_states(count: int, n: int, dtype: Any, max_depth: int = HISTORY) -> tuple[np.ndarray, np.ndarray]:
    """The states and the scalars of `count` pairs, one a row, whose sources have up to `n` bins."""
    scalars = np.zeros((count, SCALARS))
    scalars[:, MAX_DEPTH] = max_depth
    return aligned_zeros((count, state_rows(max_depth) * padded(n)), dtype), scalars


def shorten_history(scalars: np.ndarray, depth: int) -> None:
    """Keep only this many changes from now on. Every pair must then begin with a cold start."""
    scalars[:, MAX_DEPTH] = depth


@compiled
def cold_start(state: np.ndarray, scalars: np.ndarray, n: int) -> None:
    """Begin a pair from f = 0, with no history. The field A must be in place."""
    scalars[CHANGES] = 0
    _begin_pair(scalars, 0)
    for i in range(0, n, LANES):
        a = load(state, A * n + i)
        store(state, ROOT_A * n + i, sqrt(a))
        store(state, F * n + i, 0.0)
        store(state, PLAIN * n + i, 0.0)
        store(state, U * n + i, a)


@compiled
def warm_start(state: np.ndarray, scalars: np.ndarray, n: int, precision: Precision, mode_tries: int) -> None:
    """Begin a pair from the f that is in place. The history stays, since one source's pairs converge much alike."""
    if (mode_tries > 0) != (scalars[MODE_TRIES] > 0):
        scalars[CHANGES] = 0
    _begin_pair(scalars, mode_tries)
    _set_scaling(state, n, precision)


@inlined
def _begin_pair(scalars: np.ndarray, mode_tries: int) -> None:
    scalars[HAS_PREVIOUS] = 0
    scalars[MIXED] = 0
    scalars[MODE_TRIES] = mode_tries


@compiled
def advance(
    state: np.ndarray, scalars: np.ndarray, n: int, dual: float, precision: Precision, exponent: float, modes: Modes
) -> None:
    """Choose the next f and u, after an iteration that gave the field S and this `dual`.

    The plain step is -exponent * log(s). The exponent is 1 unless the pair is unbalanced.
    """
    if _dual_decreased(scalars, dual, precision):
        _go_back(state, scalars, n)
    else:
        uses_modes = scalars[MODE_TRIES] > 0
        _find_plain_step(state, n, exponent, precision)
        if uses_modes:
            project(modes, state, WORK * n, n)
            add_gains(modes, state, U * n, n)
        newest = int(scalars[CHANGES]) % int(scalars[MAX_DEPTH])
        _record_step(state, n, newest, scalars[HAS_PREVIOUS] > 0)
        scalars[CHANGES] += scalars[HAS_PREVIOUS]
        depth = int(min(scalars[CHANGES], scalars[MAX_DEPTH]))
        _update_gram(state, scalars, n, newest, depth)
        _solve_weights(scalars, depth)
        _mix(state, scalars, n, depth)
        scalars[HAS_PREVIOUS] = 1
        scalars[MIXED] = depth > 0 or uses_modes
        scalars[BEST_DUAL] = dual
    _set_scaling(state, n, precision)


@inlined
def _dual_decreased(scalars: np.ndarray, dual: float, precision: Precision) -> bool:
    """Whether the last step was a mixed one, and lowered the dual by more than rounding can."""
    best = scalars[BEST_DUAL]
    return was_mixed(scalars) and not best - precision.rounding * (1 + abs(best)) <= dual < np.inf


@inlined
def range_on_support(state: np.ndarray, values: np.ndarray, n: int) -> float:
    """The range of the `values` over the bins with mass."""
    low = np.inf
    high = -np.inf
    for i in range(n):
        if state[A * n + i] > 0:
            low = min(low, values[i])
            high = max(high, values[i])
    return high - low


@inlined
def was_mixed(scalars: np.ndarray) -> bool:
    """Whether the last step drew on the history or the modes, so that there is a plain one to go back to."""
    return scalars[MIXED] > 0


@compiled
def _go_back(state: np.ndarray, scalars: np.ndarray, n: int) -> None:
    """Shorten a long correction that lowered the dual. Drop a short one, and the history with it."""
    for i in range(0, n, LANES):
        store(state, WORK * n + i, load(state, F * n + i) - load(state, PLAIN * n + i))
    length = range_on_support(state, state[WORK * n :], n)
    if LONG_CORRECTION < length < np.inf:
        share = min(SHORTENED_SHARE, LONG_CORRECTION / length)
        for i in range(0, n, LANES):
            store(state, F * n + i, fma(load(state, WORK * n + i), share, load(state, PLAIN * n + i)))
        return
    scalars[CHANGES] = 0
    scalars[HAS_PREVIOUS] = 0
    scalars[MIXED] = 0
    scalars[MODE_TRIES] -= 1
    for i in range(0, n, LANES):
        store(state, F * n + i, load(state, PLAIN * n + i))


@inlined
def _find_plain_step(state: np.ndarray, n: int, exponent: float, precision: Precision) -> None:
    """Set PLAIN, and put a times the move to it in WORK. U is spent, so it holds the step while that is built."""
    for i in range(0, n, LANES):
        plain = log(at_least(load(state, S * n + i), precision.tiny)) * -exponent
        store(state, PLAIN * n + i, plain)
        store(state, U * n + i, plain)
        store(state, WORK * n + i, (plain - load(state, F * n + i)) * load(state, A * n + i))


@inlined
def _record_step(state: np.ndarray, n: int, entry: int, has_previous: bool) -> None:
    """Move the step from U to STEP. If there was one before it, put their difference in this `entry` of the history."""
    for i in range(0, n, LANES):
        step = load(state, U * n + i)
        residual = (step - load(state, F * n + i)) * load(state, ROOT_A * n + i)
        if has_previous:
            store(state, (STEP_CHANGES + 2 * entry) * n + i, step - load(state, STEP * n + i))
            store(state, (RESIDUAL_CHANGES + 2 * entry) * n + i, residual - load(state, RESIDUAL * n + i))
        store(state, STEP * n + i, step)
        store(state, RESIDUAL * n + i, residual)


@inlined
def _update_gram(state: np.ndarray, scalars: np.ndarray, n: int, newest: int, depth: int) -> None:
    """Bring the Gram matrix up to date with the `newest` entry, and put the right-hand side in WEIGHTS."""
    # Two entries go at a time, so that four sums are under way. If `depth` is odd, the last entry goes twice.
    for first in range(0, depth, 2):
        second = min(first + 1, depth - 1)
        first_new = first_residual = second_new = second_residual = splat(state, 0.0)
        for i in range(0, n, LANES):
            new = load(state, (RESIDUAL_CHANGES + 2 * newest) * n + i)
            residual = load(state, RESIDUAL * n + i)
            change = load(state, (RESIDUAL_CHANGES + 2 * first) * n + i)
            first_new = fma(change, new, first_new)
            first_residual = fma(change, residual, first_residual)
            change = load(state, (RESIDUAL_CHANGES + 2 * second) * n + i)
            second_new = fma(change, new, second_new)
            second_residual = fma(change, residual, second_residual)
        _set_gram(scalars, newest, first, total(first_new))
        _set_gram(scalars, newest, second, total(second_new))
        scalars[WEIGHTS + first] = total(first_residual)
        scalars[WEIGHTS + second] = total(second_residual)


@inlined
def _set_gram(scalars: np.ndarray, row: int, column: int, product: float) -> None:
    scalars[GRAM + row * LONG_HISTORY + column] = product
    scalars[GRAM + column * LONG_HISTORY + row] = product


@inlined
def _solve_weights(scalars: np.ndarray, depth: int) -> None:
    """Gaussian elimination. The ridge makes the matrix positive definite, so it needs no pivoting."""
    for row in range(depth):
        start = row * LONG_HISTORY
        for column in range(depth):
            scalars[FACTOR + start + column] = scalars[GRAM + start + column]
        scalars[FACTOR + start + row] = scalars[GRAM + start + row] * (1 + RIDGE) + 1e-300
    for pivot in range(depth):
        pivot_start = FACTOR + pivot * LONG_HISTORY
        inverse = 1 / scalars[pivot_start + pivot]
        scalars[pivot_start + pivot] = inverse
        for row in range(pivot + 1, depth):
            start = FACTOR + row * LONG_HISTORY
            ratio = scalars[start + pivot] * inverse
            scalars[WEIGHTS + row] -= ratio * scalars[WEIGHTS + pivot]
            for column in range(pivot + 1, depth):
                scalars[start + column] -= ratio * scalars[pivot_start + column]
    for row in range(depth - 1, -1, -1):
        start = FACTOR + row * LONG_HISTORY
        for column in range(row + 1, depth):
            scalars[WEIGHTS + row] -= scalars[start + column] * scalars[WEIGHTS + column]
        scalars[WEIGHTS + row] *= scalars[start + row]


@inlined
def _mix(state: np.ndarray, scalars: np.ndarray, n: int, depth: int) -> None:
    """Set f to the step, corrected by `depth` entries of the history."""
    for i in range(0, n, LANES):
        store(state, F * n + i, load(state, STEP * n + i))
    for first in range(0, depth, 2):
        second = min(first + 1, depth - 1)
        first_weight = splat(state, -scalars[WEIGHTS + first])
        second_weight = splat(state, -scalars[WEIGHTS + second] * (second - first))  # It is 0 if the entry repeats.
        for i in range(0, n, LANES):
            f = fma(first_weight, load(state, (STEP_CHANGES + 2 * first) * n + i), load(state, F * n + i))
            store(state, F * n + i, fma(second_weight, load(state, (STEP_CHANGES + 2 * second) * n + i), f))


@inlined
def _set_scaling(state: np.ndarray, n: int, precision: Precision) -> None:
    """Centre f, and set u from it. A constant in f changes no plan, but left alone it drifts out of range."""
    weighted = splat(state, 0.0)
    for i in range(0, n, LANES):
        weighted = fma(load(state, F * n + i), load(state, A * n + i), weighted)
    mean = total(weighted)
    for i in range(0, n, LANES):
        f = at_most(at_least(load(state, F * n + i) - mean, -precision.max_potential), precision.max_potential)
        store(state, F * n + i, f)
        store(state, U * n + i, load(state, A * n + i) * exp(f))
