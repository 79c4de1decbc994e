"""One pair's source side, and the step that moves it between iterations. `acceleration/anderson.py` has the method.

`state` is flat, and holds the fields named below. Each is `n` long, where `n` is a multiple of `LANES`, and the
padding has no mass. `scalars` holds the few float64 numbers that go with it.
"""

from typing import Any

import numpy as np

from dsink.solvers.acceleration.anderson import HISTORY, LONG_HISTORY, RIDGE
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.simd import (
    LANES,
    aligned,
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
PLAIN = 5  # The plain step from the last f that was accepted.
RESIDUAL = 6
PLAIN_CHANGES = 7  # These two fields repeat for each entry of the history.
RESIDUAL_CHANGES = 8

# The places in `scalars`.
MAX_DEPTH = 0  # The number of changes that the history has room for.
CHANGES = 1  # The number of changes that were recorded since the history was cleared.
HAS_PREVIOUS = 2  # Whether PLAIN and RESIDUAL are from this pair's last iteration.
MIXED = 3  # Whether the last step drew on the history.
BEST_DUAL = 4
WEIGHTS = 5
GRAM = WEIGHTS + LONG_HISTORY
FACTOR = GRAM + LONG_HISTORY**2  # The copy of the Gram matrix that elimination works on.
SCALARS = FACTOR + LONG_HISTORY**2


def state_rows(max_depth: int = HISTORY) -> int:
    return PLAIN_CHANGES + 2 * max_depth


def new_states(count: int, n: int, dtype: Any, max_depth: int = HISTORY) -> tuple[np.ndarray, np.ndarray]:
    """The states and the scalars of `count` pairs, one a row, whose sources have up to `n` bins."""
    scalars = np.zeros((count, SCALARS))
    scalars[:, MAX_DEPTH] = max_depth
    return aligned(count * state_rows(max_depth) * padded(n), dtype).reshape(count, -1), scalars


@inlined
def cold_start(state: np.ndarray, scalars: np.ndarray, n: int) -> None:
    """Begin a pair from f = 0, with no history. The field A must be in place."""
    scalars[CHANGES] = 0
    scalars[HAS_PREVIOUS] = 0
    scalars[MIXED] = 0
    for i in range(0, n, LANES):
        a = load(state, A * n + i)
        store(state, ROOT_A * n + i, sqrt(a))
        store(state, F * n + i, 0.0)
        store(state, U * n + i, a)


@compiled
def warm_start(state: np.ndarray, scalars: np.ndarray, n: int, precision: Precision) -> None:
    """Begin a pair from the f that is in place. The history stays, since one source's pairs converge much alike."""
    scalars[HAS_PREVIOUS] = 0
    scalars[MIXED] = 0
    _set_scaling(state, n, precision)


@compiled
def advance(state: np.ndarray, scalars: np.ndarray, n: int, dual: float, precision: Precision) -> None:
    """Choose the next f and u, after an iteration that gave the field S and this `dual`."""
    depth = 0
    if dual_decreased(scalars, dual, precision):
        scalars[CHANGES] = 0
        scalars[HAS_PREVIOUS] = 0
    else:
        newest = int(scalars[CHANGES]) % int(scalars[MAX_DEPTH])
        _record_plain_step(state, n, newest, scalars[HAS_PREVIOUS] > 0, precision)
        scalars[CHANGES] += scalars[HAS_PREVIOUS]
        depth = int(min(scalars[CHANGES], scalars[MAX_DEPTH]))
        _update_gram(state, scalars, n, newest, depth)
        _solve_weights(scalars, depth)
        scalars[HAS_PREVIOUS] = 1
        scalars[BEST_DUAL] = dual
    scalars[MIXED] = depth
    _mix(state, scalars, n, depth)
    _set_scaling(state, n, precision)


@inlined
def dual_decreased(scalars: np.ndarray, dual: float, precision: Precision) -> bool:
    """Whether the last step was a mixed one, and lowered the dual by more than rounding can."""
    best = scalars[BEST_DUAL]
    return scalars[MIXED] > 0 and not best - precision.rounding * (1 + abs(best)) <= dual < np.inf


@inlined
def _record_plain_step(state: np.ndarray, n: int, entry: int, has_previous: bool, precision: Precision) -> None:
    """Find the plain step. If there was one before it, put their difference in this `entry` of the history."""
    for i in range(0, n, LANES):
        plain = 0.0 - log(at_least(load(state, S * n + i), precision.tiny))
        residual = (plain - load(state, F * n + i)) * load(state, ROOT_A * n + i)
        if has_previous:
            store(state, (PLAIN_CHANGES + 2 * entry) * n + i, plain - load(state, PLAIN * n + i))
            store(state, (RESIDUAL_CHANGES + 2 * entry) * n + i, residual - load(state, RESIDUAL * n + i))
        store(state, PLAIN * n + i, plain)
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
    """Set f to the plain step, corrected by `depth` entries of the history."""
    for i in range(0, n, LANES):
        store(state, F * n + i, load(state, PLAIN * n + i))
    for first in range(0, depth, 2):
        second = min(first + 1, depth - 1)
        first_weight = splat(state, -scalars[WEIGHTS + first])
        second_weight = splat(state, -scalars[WEIGHTS + second] * (second - first))  # It is 0 if the entry repeats.
        for i in range(0, n, LANES):
            f = fma(first_weight, load(state, (PLAIN_CHANGES + 2 * first) * n + i), load(state, F * n + i))
            store(state, F * n + i, fma(second_weight, load(state, (PLAIN_CHANGES + 2 * second) * n + i), f))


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
