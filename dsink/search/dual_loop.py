"""A second, tighter bound on the objective of chosen pairs: the dual at a good guess of each pair's potential.

To first order the potential f is the source's plane, moved towards the target's. The best g for it takes half an
iteration, and the dual is then short of the objective by only the square of the guess's error. More
iterations rule out more pairs, but take longer than solving those does.
"""

from typing import NamedTuple

import numpy as np

from dsink.solvers.array.bounds import MAX_BOUND, DenseDualBounds
from dsink.solvers.cpu.denormals import denormals_flushed
from dsink.solvers.cpu.loops.jit import entry_point, inlined
from dsink.solvers.cpu.loops.simd import (
    LANES,
    Vector,
    aligned_zeros,
    at_least,
    entry,
    exp,
    fma,
    in_strips,
    largest,
    load,
    log,
    padded,
    prefetch,
    splat,
    store,
    total,
    widen,
)
from dsink.solvers.geometry import Geometry

STEP = 1.3  # The guess goes this many times the way to the target's plane, since smooth differences need more.
MIN_POTENTIAL = -60.0  # Below the highest.
UNDERFLOW = 1e-30  # More than a float32 sum can lose. Adding it can only lower the bound.
EPSILON = float(np.finfo(np.float32).eps)
FETCHED_AHEAD = 2  # A target's row is fetched this many pairs before its turn.
SLOTS = 4  # This many pairs share each read of K.


class PlaneRows(NamedTuple):
    """Some rows as the loop reads them."""

    indptr: np.ndarray
    bins: np.ndarray
    masses: np.ndarray
    planes: np.ndarray

    @classmethod
    def of(cls, bounds: DenseDualBounds) -> "PlaneRows":
        rows = bounds.rows
        indptr = rows.indptr.astype(np.int64, copy=False)
        return cls(
            indptr, rows.indices.astype(np.int32, copy=False), rows.data, np.require(bounds.planes, None, ["C", "W"])
        )


class Slots(NamedTuple):
    """The pairs that wait for one pass over K. `u` and `b` have a row for each."""

    a: np.ndarray  # On the source's support, as the next three are.
    own_plane: np.ndarray
    f: np.ndarray
    u: np.ndarray
    b: np.ndarray  # On every column of the strips.
    a_dot_f: np.ndarray
    pairs: np.ndarray
    strips: np.ndarray  # Where each strip begins in which some slot's target has mass.
    left: np.ndarray  # The source's pairs that its own plane does not rule out.


class Strips(NamedTuple):
    """K in strips of LANES columns, so that a product reads neighbouring memory.

    A strip's bins are near each other, and so a row that fills one region has mass in few strips.
    """

    entries: np.ndarray
    places: np.ndarray  # Each bin's column, counted through the strips.

    @classmethod
    def of(cls, geometry: Geometry) -> "Strips":
        order = _in_near_runs(np.minimum(geometry.whole, MAX_BOUND), np.arange(geometry.cost.bins))
        return cls(in_strips(geometry.whole_kernel[:, order], np.float32), np.argsort(order))


def _in_near_runs(cost: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """The bins, halved again and again between two that are far apart, until the parts are LANES long."""
    if len(bins) <= LANES:
        return bins
    one_end = bins[cost[bins[0], bins].argmax()]
    other_end = bins[cost[one_end, bins].argmax()]
    ordered = bins[np.argsort(cost[one_end, bins] - cost[other_end, bins], kind="stable")]
    return np.concatenate([_in_near_runs(cost, part) for part in np.split(ordered, [padded(len(bins) // 2)])])


def dual_bounds(
    kernel: Strips,
    sources: DenseDualBounds,
    targets: DenseDualBounds,
    source: np.ndarray,
    target: np.ndarray,
    limits: np.ndarray,
) -> np.ndarray:
    """A bound for each pair. They are sorted by source. One that its two planes put above its limit is left at that."""
    width = len(kernel.entries) * LANES
    a, own_plane, f = aligned_zeros((3, width), np.float32)
    u, b = aligned_zeros((2, SLOTS, width), np.float32)
    lists = (np.zeros(length, np.int64) for length in (SLOTS, len(kernel.entries), len(source)))
    slots = Slots(a, own_plane, f, u, b, np.zeros(SLOTS), *lists)
    bounds = np.empty(len(source))
    with denormals_flushed():
        _bound_pairs(kernel, PlaneRows.of(sources), PlaneRows.of(targets), source, target, limits, slots, bounds)
    return bounds


@entry_point
def _bound_pairs(
    kernel: Strips,
    sources: PlaneRows,
    targets: PlaneRows,
    source: np.ndarray,
    target: np.ndarray,
    limits: np.ndarray,
    slots: Slots,
    bounds: np.ndarray,
) -> None:
    """A target's row and its plane are seldom in the cache, so each pair fetches those of a later one."""
    end = 0
    while end < len(source):
        i = source[end]
        count = 0
        while end < len(source) and source[end] == i:
            ahead = target[min(end + FETCHED_AHEAD, len(target) - 1)]
            prefetch(targets.bins, targets.indptr[ahead], targets.indptr[ahead + 1])
            prefetch(targets.masses, targets.indptr[ahead], targets.indptr[ahead + 1])
            bounds[end] = _plane_bound(sources.planes[i], targets, target[end])
            slots.left[count] = end
            count += bounds[end] <= limits[end]
            end += 1

        support = sources.bins[sources.indptr[i] : sources.indptr[i + 1]]
        _gather(sources.planes[i], support, slots.own_plane)
        for place in range(padded(len(support))):
            slots.a[place] = sources.masses[sources.indptr[i] + place] if place < len(support) else 0.0
        filled = 0
        for at in range(count):
            k = slots.left[at]
            if at + 1 < count and len(support):
                prefetch(targets.planes[target[slots.left[at + 1]]], support[0], support[-1] + 1)
            _gather(targets.planes[target[k]], support, slots.f)
            bounds[k] = max(bounds[k], _guess(slots, len(support)))
            if bounds[k] <= limits[k]:
                slots.pairs[filled] = k
                _fill_slot(slots, filled, len(support), targets, target[k], kernel.places)
                filled += 1
            if filled == SLOTS or (filled and at + 1 == count):
                _finish_slots(kernel.entries, support, slots, filled, bounds)
                filled = 0


@inlined
def _plane_bound(plane: np.ndarray, rows: PlaneRows, row: int) -> float:
    """Two partial sums let the additions overlap."""
    first = rows.indptr[row]
    end = rows.indptr[row + 1]
    even = odd = 0.0
    for at in range(first, end - 1, 2):
        even += entry(rows.masses, at) * entry(plane, entry(rows.bins, at))
        odd += entry(rows.masses, at + 1) * entry(plane, entry(rows.bins, at + 1))
    if (end - first) % 2:
        even += entry(rows.masses, end - 1) * entry(plane, entry(rows.bins, end - 1))
    return even + odd


@inlined
def _gather(plane: np.ndarray, support: np.ndarray, out: np.ndarray) -> None:
    """The padding repeats the last bin."""
    for i in range(len(support)):
        out[np.uintp(i)] = entry(plane, entry(support, i))
    for i in range(len(support), padded(len(support))):
        out[i] = out[i - 1]


@inlined
def _guess(slots: Slots, n: int) -> float:
    """Replace the target's plane in `f` by the guess, and return that plane's bound."""
    sums = splat(slots.a_dot_f, 0.0)
    for i in range(0, n, LANES):
        own = load(slots.own_plane, i)
        other = load(slots.f, i)
        sums = sums + widen(load(slots.a, i) * other)
        store(slots.f, i, fma(other - own, STEP, own))
    return total(sums)


@inlined
def _fill_slot(slots: Slots, slot: int, n: int, targets: PlaneRows, target: int, places: np.ndarray) -> None:
    """Put a pair's u and its b in a slot. Its f is shifted so that the highest entry is 0."""
    highs = splat(slots.f, -np.inf)
    for i in range(0, n, LANES):
        highs = at_least(highs, load(slots.f, i))
    highest = largest(highs)
    a_dot_f = splat(slots.a_dot_f, 0.0)
    for i in range(0, n, LANES):
        f = at_least(load(slots.f, i) - highest, MIN_POTENTIAL)
        store(slots.u[slot], i, load(slots.a, i) * exp(f))
        a_dot_f = a_dot_f + widen(load(slots.a, i) * f)
    slots.a_dot_f[slot] = total(a_dot_f)
    for at in range(targets.indptr[target], targets.indptr[target + 1]):
        slots.b[slot, np.uintp(entry(places, entry(targets.bins, at)))] = entry(targets.masses, at)


@inlined
def _finish_slots(kernel: np.ndarray, support: np.ndarray, slots: Slots, filled: int, bounds: np.ndarray) -> None:
    """Take t = K'u on the strips where some slot's target has mass, raise the bounds to the duals, and clear b."""
    width = len(kernel) * LANES
    count = 0
    for j in range(0, width, LANES):
        masses = load(slots.b, j)
        for slot in range(1, SLOTS):
            masses = masses + load(slots.b, slot * width + j)
        slots.strips[count] = j
        count += largest(masses) > 0
    sum0 = sum1 = sum2 = sum3 = splat(bounds, 0.0)
    # Two strips go at a time, so that eight sums are under way. A strip that goes twice has no mass the second time.
    for at in range(0, count, 2):
        j = slots.strips[at]
        k = slots.strips[min(at + 1, count - 1)]
        first = kernel[j // LANES]
        second = kernel[k // LANES]
        t0 = t1 = t2 = t3 = w0 = w1 = w2 = w3 = splat(kernel, UNDERFLOW)
        for i in range(len(support)):
            rows = load(first, entry(support, i) * LANES), load(second, entry(support, i) * LANES)
            t0, w0 = _added(rows, entry(slots.u, i), t0, w0)
            t1, w1 = _added(rows, entry(slots.u, width + i), t1, w1)
            t2, w2 = _added(rows, entry(slots.u, 2 * width + i), t2, w2)
            t3, w3 = _added(rows, entry(slots.u, 3 * width + i), t3, w3)
        sum0 = sum0 + _spent(slots.b, j, t0) + _spent(slots.b, k, w0)
        sum1 = sum1 + _spent(slots.b, width + j, t1) + _spent(slots.b, width + k, w1)
        sum2 = sum2 + _spent(slots.b, 2 * width + j, t2) + _spent(slots.b, 2 * width + k, w2)
        sum3 = sum3 + _spent(slots.b, 3 * width + j, t3) + _spent(slots.b, 3 * width + k, w3)
    b_dot_log_t = total(sum0), total(sum1), total(sum2), total(sum3)
    for slot in range(filled):
        a_dot_f = slots.a_dot_f[slot]
        rounding = EPSILON * (len(support) + 8 * (1 + abs(a_dot_f) + abs(b_dot_log_t[slot])))
        bounds[slots.pairs[slot]] = max(bounds[slots.pairs[slot]], a_dot_f - b_dot_log_t[slot] - rounding)


@inlined
def _added(rows: tuple[Vector, Vector], weight: float, first: Vector, second: Vector) -> tuple[Vector, Vector]:
    return fma(rows[0], weight, first), fma(rows[1], weight, second)


@inlined
def _spent(b: np.ndarray, at: int, t: Vector) -> Vector:
    """One vector of b * log(t). That vector of b becomes 0."""
    masses = load(b, at)
    store(b, at, 0.0)
    return widen(masses * log(t))
