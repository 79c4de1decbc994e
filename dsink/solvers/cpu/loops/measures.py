"""The sums over a pair's bins that the stopping rule judges it by. Each function writes them to the pair's slot."""

import numpy as np

from dsink.solvers.cpu.loops.anderson import WORK, A, F, S, U, range_on_support
from dsink.solvers.cpu.loops.convergence import Slot, balanced_value, underflow_bound
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.laplacian import UNKNOWN, Laplacian, energy_root
from dsink.solvers.cpu.loops.simd import (
    LANES,
    absolute,
    at_least,
    exp,
    fma,
    largest,
    load,
    log,
    splat,
    store,
    total,
    widen,
)
from dsink.solvers.rule import Rule

# The energy takes a product of its own. So it is found only if the pair would be accurate at this share of the energy
# that the last measurement leads one to expect.
EXPECTED_ENERGY_SHARE = 0.5


@compiled
def measure_balanced(
    slot: Slot, state: np.ndarray, n: int, m: int, flushed_mass: float, laplacian: Laplacian, rule: Rule
) -> None:
    """`flushed_mass` is from `bound_flushed_mass`. What takes another loop waits until the pair may be ready."""
    errors = u_sums = splat(state, 0.0)
    a_dot_f = widen(errors)
    for i in range(0, n, LANES):
        a = load(state, A * n + i)
        u = load(state, U * n + i)
        errors = errors + absolute(u * load(state, S * n + i) - a)
        u_sums = u_sums + u
        a_dot_f = a_dot_f + widen(a * load(state, F * n + i))
    slot.error = total(errors)
    slot.dual = total(a_dot_f) + slot.b_dot_g + (slot.shift + slot.a_dot_absorbed)

    # Each term of a product may be flushed to zero too, which loses as much as a scaling of 1 would.
    precision = rule.precision
    u_total = total(u_sums) + n
    of_products = underflow_bound(precision, u_total, m) + underflow_bound(precision, n, slot.v_total)
    slot.underflow = underflow_bound(precision, u_total, slot.v_total + m)
    if of_products + 2 * flushed_mass < slot.underflow:
        slot.underflow = of_products + 2 * flushed_mass

    slot.f_range = 0.0
    slot.gap = np.inf
    slot.relative_error = slot.error
    if not rule.stop.transport and _seems_accurate(slot, rule):
        slot.f_range = range_on_support(state, state[F * n :], n)
    if laplacian.source[0].form != UNKNOWN and not _seems_accurate(slot, rule):
        slot.gap = EXPECTED_ENERGY_SHARE * slot.energy_ratio * slot.error**2.0 / 2
        if _seems_accurate(slot, rule):
            _measure_second_order(slot, state, n, laplacian, rule)
        else:
            slot.gap = np.inf


@inlined
def _seems_accurate(slot: Slot, rule: Rule) -> bool:
    return balanced_value(slot, slot.ratio * slot.dual, rule)[1]


@compiled
def _measure_second_order(slot: Slot, state: np.ndarray, n: int, laplacian: Laplacian, rule: Rule) -> None:
    squares = f_dot_r = shortfalls = widest = splat(state, 0.0)
    for i in range(0, n, LANES):
        a = load(state, A * n + i)
        residual = a - load(state, U * n + i) * load(state, S * n + i)
        share = residual / at_least(a, rule.precision.tiny)
        store(state, WORK * n + i, residual)
        squares = fma(residual, share, squares)
        f_dot_r = fma(residual, load(state, F * n + i), f_dot_r)
        shortfalls = at_least(shortfalls, share)
        widest = at_least(widest, absolute(share))
    slot.relative_error = np.sqrt(total(squares))
    slot.correction = total(f_dot_r)

    # The residual is rounded in proportion to a. Passing it on from bin to bin rounds it in proportion to itself.
    root = energy_root(laplacian, state[WORK * n :], n)
    slot.energy_ratio = (root / slot.error) ** 2.0 if root < np.inf else 0.0
    root += rule.precision.rounding * (1 + n * largest(widest) / 8) * laplacian.source[0].mass_root
    kappa = 1 - largest(shortfalls) - rule.precision.rounding
    slot.gap = (root / kappa) ** 2.0 / 2 if kappa > 0 else np.inf


@compiled
def measure_unbalanced(slot: Slot, state: np.ndarray, n: int, m: int, rule: Rule) -> None:
    """`newton/dual.py` derives the gap. This scales s, so that the plain step is -exponent * log(s)."""
    precision = rule.precision
    r = rule.penalty.rho_over_reg
    wanted_sums = widen(splat(state, 0.0))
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
    slot.error = total(errors) / wanted_total
    slot.underflow = underflow_bound(precision, total(u_total) + n, (slot.v_total + m) / min(slot.plan_total, 1.0))
    slot.gap = r * total(gaps) / wanted_total
    slot.dual = -r * np.log(wanted_total) - (r + 1) * np.log(slot.plan_total)
