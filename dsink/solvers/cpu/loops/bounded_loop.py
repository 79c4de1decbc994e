"""The loop for `alpha`, which `acceleration/scale_search.py` describes. It uses one slot."""

import numpy as np

from dsink.solvers.acceleration.scale_search import (
    FIRST_SCALE,
    MAX_FIRST_SCALE,
    MAX_ROUNDS,
    MAX_SCALE,
    MAX_SCALE_FACTOR,
    MIN_OVERSHOOT,
    MIN_SLOPE,
    OVERSHOOT,
)
from dsink.solvers.cpu.loops.anderson import A, F, S, U
from dsink.solvers.cpu.loops.arguments import PairArrays
from dsink.solvers.cpu.loops.convergence import is_accurate
from dsink.solvers.cpu.loops.jit import compiled, entry_point, inlined
from dsink.solvers.cpu.loops.pair_loop import assign, place_source
from dsink.solvers.cpu.loops.scaling_loop import absorb, solve_at
from dsink.solvers.cpu.loops.workspace import LoopKernel, Workspace
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import COST_TO_DUAL_RATIO, SOLVED


@entry_point
def solve_bounded(kernel: LoopKernel, work: Workspace, pairs: PairArrays, round_rule: Rule, rule: Rule) -> None:
    """`round_rule` ends each round. A pair's search begins at the scale of the last pair that was solved."""
    first_scale = FIRST_SCALE
    for k in range(len(pairs.source)):
        n = place_source(kernel, work, pairs.sources, pairs.source[k])
        assign(work, 0, pairs, k)
        value, scale = _search(first_scale, kernel, work, n, pairs, k, round_rule, rule)
        first_scale = first_scale if np.isnan(value) else min(scale, MAX_FIRST_SCALE)
        pairs.output.values[pairs.position[k]] = value
        pairs.output.n_iter[pairs.position[k]] = work.slots[0].n_iter


@compiled
def _search(
    scale: float, kernel: LoopKernel, work: Workspace, n: int, pairs: PairArrays, k: int, round_rule: Rule, rule: Rule
) -> tuple[float, float]:
    """Pair k's value, or NaN, and the scale at which its search ended."""
    slot = work.slots[0]
    alpha = rule.max_kl
    lower_bound = 0.0
    below_kl = below_cost = above_kl = above_cost = last_kl = last_scale = np.nan
    for _ in range(MAX_ROUNDS):
        slot.ratio = COST_TO_DUAL_RATIO / scale
        solve_at(scale, kernel, work, n, pairs, k, round_rule, True)
        if slot.status != SOLVED:
            break
        rounding = rule.precision.rounding * (1 + abs(slot.dual) + scale * slot.cost_range) + slot.underflow
        kl = slot.dual - scale * slot.cost - _f_dot_residual(work, n) + rounding
        cost = slot.cost + (slot.error / 2 + slot.underflow + rule.precision.rounding) * slot.cost_range
        lower_bound = max(lower_bound, (slot.dual - rounding - alpha) / scale)
        if kl <= alpha:
            below_kl = kl
            below_cost = cost
        else:
            above_kl = kl
            above_cost = cost
        mixed_cost = below_cost + (alpha - below_kl) / (above_kl - below_kl) * (above_cost - below_cost)
        upper_bound = mixed_cost if mixed_cost < below_cost else below_cost
        if is_accurate(rule.stop, upper_bound - lower_bound, lower_bound, 0.0):
            return lower_bound, scale

        slope = np.log(kl / last_kl) / np.log(scale / last_scale)
        slope = min(max(slope, MIN_SLOPE), 2.0) if np.isfinite(slope) else 2 / (1 + kl)
        miss = np.log(alpha / kl)
        aim = miss + np.copysign(OVERSHOOT * abs(miss) + MIN_OVERSHOOT, miss)
        factor = min(max(np.exp(aim / slope), 1 / MAX_SCALE_FACTOR), MAX_SCALE_FACTOR)
        last_kl = kl
        last_scale = scale
        scale *= factor
        if not scale <= MAX_SCALE:
            break
        absorb(work, n)
        for i in range(n):
            work.absorbed[i] *= factor
    return np.nan, scale


@inlined
def _f_dot_residual(work: Workspace, n: int) -> float:
    state = work.states[0]
    product = 0.0
    for i in range(n):
        product += (state[F * n + i] + work.absorbed[i]) * (state[A * n + i] - state[U * n + i] * state[S * n + i])
    return product
