"""The stopping rule of `stopping.py`, compiled, and the loop that iterates one pair until it holds."""

from typing import Any, NamedTuple

import numpy as np

from dsink.solvers import stopping
from dsink.solvers.cpu.loops.anderson import A, F, S, U, advance, dual_decreased
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.simd import LANES, absolute, load, splat, total, widen
from dsink.solvers.stopping import (
    COST_TO_DUAL_RATIO,
    FAILED,
    MAX_UNDERFLOW_MASS,
    READY,
    RUNNING,
    Precision,
    StoppingRule,
)

tolerance = inlined(stopping.tolerance)
underflow_bound = inlined(stopping.underflow_bound)
value_error = inlined(stopping.value_error)


class PairInfo(NamedTuple):
    """The numbers that describe the pair which is being solved."""

    n: int  # The lengths of the two sides, with their padding.
    m: int
    shift: float  # The part of the dual that was taken out of the kernel.
    cost_range: float
    offset: float


@inlined
def check_convergence(
    state: np.ndarray,
    scalars: np.ndarray,
    pair: PairInfo,
    target_sums: tuple[float, float],
    ratio: float,
    stop: StoppingRule,
    precision: Precision,
) -> tuple[int, float, float]:
    """A pair's status after an iteration, its dual, and a bound on its value's error.

    `target_sums` are b.g and the sum of v. The value is estimated as `ratio` times the dual. The dual is -inf if the
    iteration left the range of its precision.
    """
    b_dot_g, v_total = target_sums
    error, u_total, a_dot_f = _source_sums(state, scalars, pair.n)
    dual = a_dot_f + b_dot_g + pair.shift
    # Each term of a product may be flushed to zero too, which loses as much as a scaling of 1 would.
    underflow = underflow_bound(precision, u_total + pair.n, v_total + pair.m)
    bound = value_error(stop, precision, error + underflow, pair.cost_range, dual)
    if not (underflow < MAX_UNDERFLOW_MASS and error < np.inf):
        can_go_back = dual_decreased(scalars, -np.inf, precision)
        return RUNNING if can_go_back else FAILED, -np.inf, bound
    # The range of f takes a loop of its own, so it is found only when the pair would otherwise stop.
    if not stop.transport and is_accurate(stop, bound, dual, pair.offset):
        widest = max(pair.cost_range, _potential_range(state, pair.n))
        bound = value_error(stop, precision, error + underflow, widest, dual)
    meets_marginal = error + underflow + precision.rounding <= stop.max_marginal_error
    if meets_marginal and is_accurate(stop, bound, ratio * dual, pair.offset):
        return READY, dual, bound
    is_at_rounding = error < precision.rounding / 2  # More iterations in this precision would not help.
    return FAILED if is_at_rounding else RUNNING, dual, bound


@inlined
def is_accurate(stop: StoppingRule, bound: float, value: float, offset: float) -> bool:
    return bound <= tolerance(stop, value, offset) < np.inf


@inlined
def _source_sums(state: np.ndarray, scalars: np.ndarray, n: int) -> tuple[float, float, float]:
    """The marginal error, the sum of u, and a.f."""
    error = u_total = splat(state, 0.0)
    a_dot_f = splat(scalars, 0.0)
    for i in range(0, n, LANES):
        a = load(state, A * n + i)
        u = load(state, U * n + i)
        error = error + absolute(u * load(state, S * n + i) - a)
        u_total = u_total + u
        a_dot_f = a_dot_f + widen(a * load(state, F * n + i))
    return total(error), total(u_total), total(a_dot_f)


@inlined
def _potential_range(state: np.ndarray, n: int) -> float:
    """The range of f over the bins with mass."""
    low = np.inf
    high = -np.inf
    for i in range(n):
        if state[np.uintp(A * n + i)] > 0:
            low = min(low, state[np.uintp(F * n + i)])
            high = max(high, state[np.uintp(F * n + i)])
    return high - low


def convergence_loop(iterate: Any, transport_cost: Any) -> Any:
    """Compile the loop for one kind of kernel, whose scratch memory has a `state` and `scalars` that are started.

    `iterate` does the two products of one iteration, and returns b.g and the sum of v. The loop returns the pair's
    value, which is NaN if it gave up, and its number of iterations.
    """

    def converge(scratch: Any, pair: PairInfo, stop: StoppingRule, precision: Precision) -> tuple[float, int]:
        ratio = COST_TO_DUAL_RATIO if stop.transport else 1.0
        for done in range(1, stop.max_iter + 1):
            sums = iterate(scratch, pair, precision)
            status, dual, bound = check_convergence(scratch.state, scratch.scalars, pair, sums, ratio, stop, precision)
            if status == FAILED:
                return np.nan, done
            if status == READY:
                value = transport_cost(scratch, pair) if stop.transport else dual
                if is_accurate(stop, bound, value, pair.offset):
                    return value, done
                ratio = value / dual
            advance(scratch.state, scratch.scalars, pair.n, dual, precision)
        return np.nan, stop.max_iter

    converge.__qualname__ += iterate.__name__  # Cached code is linked by name, so each loop needs its own.
    return compiled(converge)
