"""The stopping rule of `stopping.py`, compiled."""

from typing import NamedTuple

import numpy as np

from dsink.solvers import stopping
from dsink.solvers.cpu.loops.anderson import A, F, S, U, dual_decreased, range_on_support
from dsink.solvers.cpu.loops.jit import inlined
from dsink.solvers.cpu.loops.simd import LANES, absolute, load, splat, total, widen
from dsink.solvers.stopping import (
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
    flushed_mass: float  # From `Kernel.bound_flushed_mass`.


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
    of_products = underflow_bound(precision, u_total + pair.n, pair.m) + underflow_bound(precision, pair.n, v_total)
    if of_products + 2 * pair.flushed_mass < underflow:
        underflow = of_products + 2 * pair.flushed_mass
    bound = value_error(stop, precision, error + underflow, pair.cost_range, dual)
    if not (underflow < MAX_UNDERFLOW_MASS and error < np.inf):
        can_go_back = dual_decreased(scalars, -np.inf, precision)
        return RUNNING if can_go_back else FAILED, -np.inf, bound
    # The range of f takes a loop of its own, so it is found only when the pair would otherwise stop.
    if not stop.transport and is_accurate(stop, bound, dual, pair.offset):
        widest = max(pair.cost_range, range_on_support(state, F, pair.n))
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
