"""The products of one pair with its rows of a slab, and the loop that converges with them."""

import numpy as np

from dsink.solvers.cpu.loops.anderson import S, U
from dsink.solvers.cpu.loops.convergence import PairInfo, convergence_loop
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.simd import (
    LANES,
    Vector,
    at_least,
    eight,
    fma,
    load,
    log,
    splat,
    store,
    total,
    totals,
    widen,
)
from dsink.solvers.cpu.loops.slab_scratch import SlabScratch
from dsink.solvers.stopping import Precision


@inlined
def _eight_products(slab: np.ndarray, row_starts: np.ndarray, j: int, state: np.ndarray, n: int) -> Vector:
    """The products of u with eight rows. Eight independent sums keep both multiply-add units busy."""
    r0, r1, r2, r3, r4, r5, r6, r7 = eight(row_starts, j)
    t0 = t1 = t2 = t3 = t4 = t5 = t6 = t7 = splat(slab, 0.0)
    for i in range(0, n, LANES):
        u = load(state, U * n + i)
        t0 = fma(load(slab, r0 + i), u, t0)
        t1 = fma(load(slab, r1 + i), u, t1)
        t2 = fma(load(slab, r2 + i), u, t2)
        t3 = fma(load(slab, r3 + i), u, t3)
        t4 = fma(load(slab, r4 + i), u, t4)
        t5 = fma(load(slab, r5 + i), u, t5)
        t6 = fma(load(slab, r6 + i), u, t6)
        t7 = fma(load(slab, r7 + i), u, t7)
    return totals((t0, t1, t2, t3, t4, t5, t6, t7))


@inlined
def _add_eight_rows(slab: np.ndarray, row_starts: np.ndarray, v: np.ndarray, j: int, state: np.ndarray, n: int) -> None:
    """Add eight rows to s, each times its entry of v."""
    r0, r1, r2, r3, r4, r5, r6, r7 = eight(row_starts, j)
    v0, v1, v2, v3, v4, v5, v6, v7 = eight(v, j)
    for i in range(0, n, LANES):
        s = fma(load(slab, r0 + i), v0, load(state, S * n + i))
        s = fma(load(slab, r1 + i), v1, s)
        s = fma(load(slab, r2 + i), v2, s)
        s = fma(load(slab, r3 + i), v3, s)
        s = fma(load(slab, r4 + i), v4, s)
        s = fma(load(slab, r5 + i), v5, s)
        s = fma(load(slab, r6 + i), v6, s)
        store(state, S * n + i, fma(load(slab, r7 + i), v7, s))


@compiled
def _both_products(
    kernel: np.ndarray,
    row_starts: np.ndarray,
    b: np.ndarray,
    v: np.ndarray,
    m: int,
    state: np.ndarray,
    n: int,
    precision: Precision,
) -> tuple[float, float]:
    """Rows go eight at a time, and add to s while they are in the first-level cache, so K is read only once."""
    for i in range(0, n, LANES):
        store(state, S * n + i, 0.0)
    for j in range(0, m + LANES, LANES):
        if j < m:
            t = at_least(_eight_products(kernel, row_starts, j, state, n), precision.tiny)
            store(v, j, load(b, j) / t)
            store(v, m + j, t)
        if j > 0:  # This runs one step behind, so that the sums and the division above have time to finish.
            _add_eight_rows(kernel, row_starts, v, j - LANES, state, n)
    v_total = splat(b, 0.0)
    b_dot_log_t = widen(v_total)
    for j in range(0, m, LANES):
        b_dot_log_t = b_dot_log_t + widen(load(b, j) * log(load(v, m + j)))
        v_total = v_total + load(v, j)
    return -total(b_dot_log_t), total(v_total)


@inlined
def iterate_on_slab(scratch: SlabScratch, pair: PairInfo, precision: Precision) -> tuple[float, float]:
    """Compute v = b / K'u and s = K v. Returns b.g and the sum of v."""
    return _both_products(
        scratch.kernel, scratch.row_starts, scratch.b, scratch.v, pair.m, scratch.state, pair.n, precision
    )


@compiled
def transport_cost_on_slab(scratch: SlabScratch, pair: PairInfo) -> float:
    cost = widen(splat(scratch.v, 0.0))
    for j in range(0, pair.m, LANES):
        products = _eight_products(scratch.weighted, scratch.row_starts, j, scratch.state, pair.n)
        cost = cost + widen(products * load(scratch.v, j))
    return total(cost)


converge_on_slab = convergence_loop(iterate_on_slab, transport_cost_on_slab)
