"""The products of four pairs with one slab, so that each entry that is fetched serves all four.

Each pair is in a *slot*. `row_starts` lists the `m` rows of the slab that any slot uses, padded to a multiple of
`ROW_STEP`. `b`, `t` and `v` hold four numbers for each such row, one a slot. `states` has one row for each slot.

Rows go three at a time, and are called p, q and r. Their twelve sums fill the registers that the operands leave.
"""

import numpy as np

from dsink.solvers.cpu.loops.anderson import S, U
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.simd import LANES, Vector, at_least, eight, fma, load, log, splat, store, totals, widen
from dsink.solvers.stopping import Precision

SLOTS = 4
ROW_STEP = 6  # So many rows make whole groups of three, and whole vectors of b.


@inlined
def _add_to_three(p: Vector, q: Vector, r: Vector, u: Vector, sums: tuple[Vector, ...]) -> tuple[Vector, ...]:
    return fma(p, u, sums[0]), fma(q, u, sums[1]), fma(r, u, sums[2])


@inlined
def _three_products(
    slab: np.ndarray, row_starts: np.ndarray, j: int, states: np.ndarray, n: int
) -> tuple[Vector, Vector]:
    """The products of three rows with each slot's u. One vector has those of p and q, and one has r's twice."""
    rows = eight(row_starts, j)
    slot_stride = states.shape[1]
    zero = splat(slab, 0.0)
    s0 = s1 = s2 = s3 = (zero, zero, zero)
    for i in range(0, n, LANES):
        p = load(slab, rows[0] + i)
        q = load(slab, rows[1] + i)
        r = load(slab, rows[2] + i)
        s0 = _add_to_three(p, q, r, load(states, U * n + i), s0)
        s1 = _add_to_three(p, q, r, load(states, U * n + slot_stride + i), s1)
        s2 = _add_to_three(p, q, r, load(states, U * n + 2 * slot_stride + i), s2)
        s3 = _add_to_three(p, q, r, load(states, U * n + 3 * slot_stride + i), s3)
    of_p_and_q = totals((s0[0], s1[0], s2[0], s3[0], s0[1], s1[1], s2[1], s3[1]))
    of_r = totals((s0[2], s1[2], s2[2], s3[2], s0[2], s1[2], s2[2], s3[2]))
    return of_p_and_q, of_r


@inlined
def _add_three_rows(
    slab: np.ndarray, row_starts: np.ndarray, v: np.ndarray, j: int, states: np.ndarray, n: int
) -> None:
    """Add three rows to each slot's s, each times that slot's entry of v."""
    rows = eight(row_starts, j)
    slot_stride = states.shape[1]
    p0, p1, p2, p3, q0, q1, q2, q3 = eight(v, SLOTS * j)
    r0, r1, r2, r3, _, _, _, _ = eight(v, SLOTS * (j + 2))
    for i in range(0, n, LANES):
        p = load(slab, rows[0] + i)
        q = load(slab, rows[1] + i)
        r = load(slab, rows[2] + i)
        at = S * n + i
        store(states, at, fma(r, r0, fma(q, q0, fma(p, p0, load(states, at)))))
        store(states, at + slot_stride, fma(r, r1, fma(q, q1, fma(p, p1, load(states, at + slot_stride)))))
        store(states, at + 2 * slot_stride, fma(r, r2, fma(q, q2, fma(p, p2, load(states, at + 2 * slot_stride)))))
        store(states, at + 3 * slot_stride, fma(r, r3, fma(q, q3, fma(p, p3, load(states, at + 3 * slot_stride)))))


@inlined
def _fit_target(b: np.ndarray, t: np.ndarray, v: np.ndarray, at: int, products: Vector, precision: Precision) -> None:
    products = at_least(products, precision.tiny)
    store(t, at, products)
    store(v, at, load(b, at) / products)


@compiled
def iterate_four(
    kernel: np.ndarray,
    row_starts: np.ndarray,
    b: np.ndarray,
    t: np.ndarray,
    v: np.ndarray,
    m: int,
    states: np.ndarray,
    n: int,
    precision: Precision,
) -> None:
    """Compute t = K'u, v = b / t and s = K v for each slot.

    A step stores whole vectors, so it also writes to a fourth row of t and v. The next step overwrites that.
    """
    for slot in range(SLOTS):
        for i in range(0, n, LANES):
            store(states, slot * states.shape[1] + S * n + i, 0.0)
    for j in range(0, m, 3):
        of_p_and_q, of_r = _three_products(kernel, row_starts, j, states, n)
        _fit_target(b, t, v, SLOTS * j, of_p_and_q, precision)
        _fit_target(b, t, v, SLOTS * (j + 2), of_r, precision)
        _add_three_rows(kernel, row_starts, v, j, states, n)


@compiled
def target_sums_four(b: np.ndarray, t: np.ndarray, v: np.ndarray, m: int, out: np.ndarray) -> None:
    """After an iteration, put each slot's b.g in the first row of `out`, and its sum of v in the second."""
    b_dot_g = v_total = splat(out, 0.0)
    for j in range(0, SLOTS * m, LANES):
        b_dot_g = b_dot_g - widen(load(b, j) * log(load(t, j)))
        v_total = v_total + widen(load(v, j))
    _store_by_slot(b_dot_g, v_total, out)


@compiled
def transport_costs_four(
    weighted: np.ndarray, row_starts: np.ndarray, v: np.ndarray, m: int, states: np.ndarray, n: int, out: np.ndarray
) -> None:
    """Put each slot's transport cost in the first row of `out`."""
    from_p_and_q = from_r = splat(out, 0.0)
    for j in range(0, m, 3):
        of_p_and_q, of_r = _three_products(weighted, row_starts, j, states, n)
        from_p_and_q = from_p_and_q + widen(of_p_and_q * load(v, SLOTS * j))
        from_r = from_r + widen(of_r * load(v, SLOTS * (j + 2)))
    # The second half of `from_r` was multiplied by the v of the row after r, so it is dropped.
    store(out, LANES, from_r)
    for slot in range(SLOTS):
        out[1, SLOTS + slot] = 0.0
    _store_by_slot(from_p_and_q + load(out, LANES), from_p_and_q, out)


@inlined
def _store_by_slot(first: Vector, second: Vector, out: np.ndarray) -> None:
    """Each vector holds two partial sums for each slot. Put their totals in the first and second row of `out`."""
    store(out, 0, first)
    store(out, LANES, second)
    for slot in range(SLOTS):
        out[0, slot] += out[0, SLOTS + slot]
        out[1, slot] += out[1, SLOTS + slot]
