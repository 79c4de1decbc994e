"""The stopping rule of an unbalanced pair, compiled. `newton/dual.py` and `newton/unbalanced_value.py` derive it."""

import numpy as np

from dsink.solvers.cpu.loops.anderson import WORK, A, F, S, U, dual_decreased
from dsink.solvers.cpu.loops.convergence import underflow_bound
from dsink.solvers.cpu.loops.jit import compiled, compiled_methods
from dsink.solvers.cpu.loops.simd import LANES, absolute, at_least, exp, fma, load, log, splat, store, total, widen
from dsink.solvers.cpu.loops.workspace import Slot
from dsink.solvers.newton.unbalanced_value import MAX_UNDERFLOW_GAP, PairTerms, Shape
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import FAILED, MAX_UNDERFLOW_MASS, READY, RUNNING

compiled_methods(PairTerms)


@compiled
def check_unbalanced(state: np.ndarray, scalars: np.ndarray, slot: Slot, n: int, m: int, rule: Rule) -> None:
    """Set a slot's status, dual and gap after an iteration. It scales s so that a plain step is -exponent * log(s)."""
    precision = rule.precision
    r = rule.penalty.rho_over_reg
    wanted_sums = splat(scalars, 0.0)
    for i in range(0, n, LANES):
        wanted = load(state, A * n + i) * exp(load(state, F * n + i) * (-1 / r))
        store(state, WORK * n + i, wanted)
        wanted_sums = wanted_sums + widen(wanted)
    wanted_total = total(wanted_sums)

    errors = gaps = u_total = splat(state, 0.0)
    for i in range(0, n, LANES):
        u = load(state, U * n + i)
        s = at_least(load(state, S * n + i) * (wanted_total / slot.plan_total), precision.tiny)
        shortfall = load(state, WORK * n + i) - u * s
        log_ratio = load(state, F * n + i) * (-1 / rule.exponent) - log(s)
        store(state, S * n + i, s)
        errors = errors + absolute(shortfall)
        gaps = fma(absolute(shortfall), absolute(log_ratio), gaps)
        u_total = u_total + u
    error = total(errors) / wanted_total
    underflow = underflow_bound(precision, total(u_total) + n, (slot.v_total + m) / min(slot.plan_total, 1.0))
    slot.bound = r * total(gaps) / wanted_total
    slot.dual = -r * np.log(wanted_total) - (r + 1) * np.log(slot.plan_total)

    if not (underflow < MAX_UNDERFLOW_MASS and np.isfinite(slot.bound + slot.dual)):
        slot.dual = -np.inf
        slot.status = RUNNING if dual_decreased(scalars, -np.inf, precision) else FAILED
        return
    _, accurate = unbalanced_value(slot, slot.ratio * slot.dual, rule)
    if accurate and error + precision.rounding <= rule.stop.max_marginal_error:
        slot.status = READY if underflow * (r + 1) <= MAX_UNDERFLOW_GAP else FAILED
    elif error < precision.rounding / 2:  # More iterations in this precision would not help.
        slot.status = FAILED


@compiled
def unbalanced_value(slot: Slot, mean_cost: float, rule: Rule) -> tuple[float, bool]:
    """A slot's value if its shape has this transport cost, and whether that value is accurate."""
    rounding = rule.precision.rounding
    mean_cost = max(mean_cost, 0.0)
    shape = Shape(
        dual=slot.dual,
        dual_rounding=rounding * (abs(slot.dual) + 2 * rule.penalty.rho_over_reg + 2),
        gap=slot.bound,
        mean_cost=mean_cost,
        mean_square_cost=mean_cost * slot.max_cost,  # This bound saves a third slab.
    )
    terms = PairTerms(slot.source_total, slot.target_total, slot.max_cost, slot.offset)
    value, allowed_over_error = terms.value(np, shape, rounding, rule.penalty, rule.stop)
    return value, allowed_over_error >= 1 and np.isfinite(value)
