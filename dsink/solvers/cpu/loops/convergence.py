"""The policy of `stopping.py`, compiled: when a pair is ready, when it has failed, and when it goes on.

It reads only the numbers in the pair's slot, which `measures.py` finds.
"""

from typing import Any

import numpy as np

from dsink.solvers import stopping
from dsink.solvers.cpu.loops.jit import compiled, inline_methods, inlined
from dsink.solvers.newton.unbalanced_value import MAX_UNDERFLOW_GAP, PairTerms, Shape
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import (
    FAILED,
    MAX_SECOND_ORDER_UNDERFLOW,
    MAX_UNDERFLOW_MASS,
    MIN_RATIO,
    RATIO_MARGIN,
    READY,
    RUNNING,
    SOLVED,
    StoppingRule,
)

tolerance = inlined(stopping.tolerance)
underflow_bound = inlined(stopping.underflow_bound)
value_error = inlined(stopping.value_error)
inline_methods(PairTerms)

Slot = Any  # A record with the fields of SLOT.
SLOT = np.dtype(
    [
        # These describe the pair.
        ("target", np.int64),
        ("offset", np.float64),
        ("limit", np.float64),  # A search has no use for the pair if its objective is above this.
        ("source_total", np.float64),  # The rows' masses before they were normalised.
        ("target_total", np.float64),
        ("shift", np.float64),  # This and the next are the parts of the dual that are in the kernel.
        ("a_dot_absorbed", np.float64),
        ("cost_range", np.float64),
        ("max_cost", np.float64),  # Of an unbalanced pair. No finite cost between its supports is higher.
        # These are from its last iteration.
        ("b_dot_g", np.float64),
        ("v_total", np.float64),
        ("plan_total", np.float64),  # The mass of u K v. It is 1 unless the pair is unbalanced.
        ("dual", np.float64),
        ("error", np.float64),  # The marginal error.
        ("underflow", np.float64),  # The most mass that underflow may hide.
        ("f_range", np.float64),
        ("gap", np.float64),  # A bound on the dual's error. It is infinite if none was found.
        ("relative_error", np.float64),
        ("correction", np.float64),  # f.r
        ("cost", np.float64),  # <u K v, C>
        # These follow its progress.
        ("status", np.int64),
        ("n_iter", np.int64),
        ("best_error", np.float64),  # The error when it last halved.
        ("stalled", np.int64),  # The number of iterations since then.
        ("ratio", np.float64),  # The estimate of the transport cost over the dual.
        ("energy_ratio", np.float64),  # The estimate of the energy over the squared marginal error.
        ("value", np.float64),
    ]
)


@compiled
def judge(slot: Slot, can_go_back: bool, rule: Rule) -> None:
    """Set a slot's status after an iteration. If that left the range of its precision, the dual becomes -inf."""
    error = slot.gap if rule.is_unbalanced else slot.error
    slot.n_iter += 1
    slot.stalled += 1
    if not (slot.underflow < MAX_UNDERFLOW_MASS and abs(slot.dual) + slot.error + error < np.inf):
        slot.dual = -np.inf
        slot.status = RUNNING if can_go_back and slot.stalled < rule.patience else FAILED
        return
    if error < slot.best_error / 2:
        slot.best_error = error
        slot.stalled = 0
    if not _value(slot, slot.ratio * slot.dual, rule)[1]:
        slot.status = _status_if_inaccurate(slot, rule)
    elif rule.is_unbalanced and slot.underflow * (rule.penalty.rho_over_reg + 1) > MAX_UNDERFLOW_GAP:
        slot.status = FAILED
    else:
        slot.status = READY


@compiled
def settle(slot: Slot, rule: Rule) -> None:
    """Give a READY slot its value, unless its transport cost shows that the estimate of that was too high."""
    cost = slot.cost / slot.plan_total
    value, accurate = _value(slot, cost, rule)
    ratio = cost / slot.dual
    if accurate:
        slot.status = SOLVED
        slot.value = value
        slot.ratio = min(RATIO_MARGIN * ratio, 1.0) if ratio > MIN_RATIO else MIN_RATIO
    else:
        slot.status = _status_if_inaccurate(slot, rule) if np.isfinite(value) else FAILED
        slot.ratio = ratio if np.isfinite(ratio) else MIN_RATIO


@inlined
def _status_if_inaccurate(slot: Slot, rule: Rule) -> int:
    is_at_rounding = slot.error < rule.precision.rounding / 2  # More iterations in this precision would not help.
    return FAILED if is_at_rounding or slot.stalled >= rule.patience else RUNNING


@inlined
def _value(slot: Slot, cost: float, rule: Rule) -> tuple[float, bool]:
    return _unbalanced_value(slot, cost, rule) if rule.is_unbalanced else balanced_value(slot, cost, rule)


@compiled
def balanced_value(slot: Slot, cost: float, rule: Rule) -> tuple[float, bool]:
    """A slot's value if its plan has this transport cost, and whether that value is accurate."""
    stop = rule.stop
    value = cost if stop.transport else slot.dual
    widest = slot.cost_range if stop.transport else max(slot.cost_range, slot.f_range)
    error = value_error(stop, rule.precision, slot.error + slot.underflow, widest, slot.dual)
    if slot.gap < np.inf and slot.underflow < MAX_SECOND_ORDER_UNDERFLOW:
        second_order = slot.gap
        if stop.transport:
            second_order += slot.relative_error + np.sqrt(slot.gap / 8) + slot.gap
        second_order += value_error(stop, rule.precision, 0.0, widest, slot.dual)
        if second_order < error:
            error = second_order
            value += slot.correction if stop.transport else 0.0
    meets_marginal = slot.error + slot.underflow + rule.precision.rounding <= stop.max_marginal_error
    return value, meets_marginal and is_accurate(stop, error, value, slot.offset)


@inlined
def is_accurate(stop: StoppingRule, error: float, value: float, offset: float) -> bool:
    return error <= tolerance(stop, value, offset) < np.inf


@compiled
def _unbalanced_value(slot: Slot, mean_cost: float, rule: Rule) -> tuple[float, bool]:
    """The same, for a plan whose shape has this transport cost. `newton/unbalanced_value.py` derives it."""
    rounding = rule.precision.rounding
    mean_cost = max(mean_cost, 0.0)
    shape = Shape(
        dual=slot.dual,
        dual_rounding=rounding * (abs(slot.dual) + 2 * rule.penalty.rho_over_reg + 2),
        gap=slot.gap,
        mean_cost=mean_cost,
        mean_square_cost=mean_cost * slot.max_cost,  # This bound saves a third slab.
    )
    terms = PairTerms(slot.source_total, slot.target_total, slot.max_cost, slot.offset)
    value, allowed_over_error = terms.value(np, shape, rounding, rule.penalty, rule.stop)
    meets_marginal = slot.error + rounding <= rule.stop.max_marginal_error
    return value, meets_marginal and allowed_over_error >= 1 and np.isfinite(value)
