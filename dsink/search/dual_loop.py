"""A second, tighter bound on the objective of chosen pairs: the dual at a good guess of each pair's potential.

To first order the potential f is the source's plane, moved towards the target's. The best g for it takes half an
iteration, and the dual is then short of the objective by only the square of the guess's error. More
iterations rule out more pairs, but take longer than solving those does.
"""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dsink.solvers.array.bounds import DenseDualBounds
from dsink.solvers.cpu.denormals import denormals_flushed
from dsink.solvers.cpu.loops.jit import entry_point, inlined
from dsink.solvers.cpu.loops.simd import (
    LANES,
    aligned_zeros,
    at_least,
    entry,
    exp,
    fma,
    largest,
    load,
    log,
    padded,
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
SLOTS = 4  # This many pairs share each read of K.


class Side(NamedTuple):
    """Some rows as the loop reads them."""

    indptr: np.ndarray
    bins: np.ndarray
    masses: np.ndarray
    planes: np.ndarray

    @classmethod
    def of(cls, bounds: DenseDualBounds) -> "Side":
        rows = bounds.rows
        indptr = rows.indptr.astype(np.int64, copy=False)
        return cls(
            indptr, rows.indices.astype(np.int32, copy=False), rows.data, np.require(bounds.planes, None, ["C", "W"])
        )


class Slots(NamedTuple):
    """The pairs that wait for one pass over K. `u` and `b` have a row for each."""

    a: np.ndarray  # On the source's support, as `f` and `u` are.
    f: np.ndarray
    u: np.ndarray
    b: np.ndarray  # On every bin.
    a_dot_f: np.ndarray
    pairs: np.ndarray


def dual_bounds(
    kernel: np.ndarray,
    sources: DenseDualBounds,
    targets: DenseDualBounds,
    source: np.ndarray,
    target: np.ndarray,
    limits: np.ndarray,
) -> np.ndarray:
    """A bound for each pair. They are sorted by source. One that its two planes put above its limit is left at that."""
    width = len(kernel) * LANES
    vectors = (aligned_zeros(shape, np.float32) for shape in ((width,), (width,), (SLOTS, width), (SLOTS, width)))
    a, f, u, b = vectors
    slots = Slots(a, f, u, b, np.zeros(SLOTS), np.zeros(SLOTS, np.int64))
    bounds = np.empty(len(source))
    with denormals_flushed():
        _bound_pairs(kernel, Side.of(sources), Side.of(targets), source, target, limits, slots, bounds)
    return bounds


def kernel_in_strips(geometry: Geometry) -> np.ndarray:
    """K as `dual_bounds` takes it: strips of LANES columns. A product then reads neighbouring memory."""
    bins = geometry.cost.bins
    strips = aligned_zeros((padded(bins) // LANES, bins, LANES), np.float32)
    whole = np.pad(geometry.whole_kernel, ((0, 0), (0, padded(bins) - bins)))
    strips[...] = whole.reshape(bins, -1, LANES).swapaxes(0, 1)
    return strips


def _bound_pairs(
    kernel: np.ndarray,
    sources: Side,
    targets: Side,
    source: np.ndarray,
    target: np.ndarray,
    limits: np.ndarray,
    slots: Slots,
    bounds: np.ndarray,
) -> None:
    filled = 0
    for k in range(len(source)):
        i = source[k]
        j = target[k]
        bounds[k] = _plane_bound(sources.planes[i], targets, j)
        if bounds[k] <= limits[k]:
            bounds[k] = max(bounds[k], _plane_bound(targets.planes[j], sources, i))
        if bounds[k] <= limits[k]:
            slots.pairs[filled] = k
            _fill_slot(slots, filled, sources, i, targets, j)
            filled += 1
        if filled == SLOTS or (filled and (k + 1 == len(source) or source[k + 1] != i)):
            _finish_slots(kernel, sources.bins[sources.indptr[i] : sources.indptr[i + 1]], slots, filled, bounds)
            filled = 0


@inlined
def _plane_bound(plane: np.ndarray, rows: Side, row: int) -> float:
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
def _fill_slot(slots: Slots, slot: int, sources: Side, source: int, targets: Side, target: int) -> None:
    """Guess a pair's f, with its highest entry at 0, and put its u and its b in a slot."""
    first = sources.indptr[source]
    n = sources.indptr[source + 1] - first
    own_plane = sources.planes[source]
    other_plane = targets.planes[target]
    highest = np.float32(-np.inf)
    for i in range(n):
        own = entry(own_plane, entry(sources.bins, first + i))
        guess = own + np.float32(STEP) * (entry(other_plane, entry(sources.bins, first + i)) - own)
        slots.f[np.uintp(i)] = guess
        slots.a[np.uintp(i)] = entry(sources.masses, first + i)
        highest = max(highest, guess)
    for i in range(n, padded(n)):
        slots.f[i] = highest
        slots.a[i] = 0
    a_dot_f = splat(slots.a_dot_f, 0.0)
    for i in range(0, n, LANES):
        f = at_least(load(slots.f, i) - highest, MIN_POTENTIAL)
        store(slots.u[slot], i, load(slots.a, i) * exp(f))
        a_dot_f = a_dot_f + widen(load(slots.a, i) * f)
    slots.a_dot_f[slot] = total(a_dot_f)
    for at in range(targets.indptr[target], targets.indptr[target + 1]):
        slots.b[slot, np.uintp(entry(targets.bins, at))] = entry(targets.masses, at)


@inlined
def _finish_slots(kernel: np.ndarray, support: np.ndarray, slots: Slots, filled: int, bounds: np.ndarray) -> None:
    """Take t = K'u on the bins where some slot's target has mass, raise the bounds to the duals, and clear b."""
    width = len(kernel) * LANES
    zero = splat(kernel, 0.0)
    sum0 = sum1 = sum2 = sum3 = splat(bounds, 0.0)
    for j in range(0, width, LANES):
        b0 = load(slots.b, j)
        b1 = load(slots.b, width + j)
        b2 = load(slots.b, 2 * width + j)
        b3 = load(slots.b, 3 * width + j)
        if largest(b0 + b1 + b2 + b3) == 0:
            continue
        t0 = t1 = t2 = t3 = zero + UNDERFLOW
        strip = kernel[j // LANES]
        for i in range(len(support)):
            row = load(strip, entry(support, i) * LANES)
            t0 = fma(row, entry(slots.u, i), t0)
            t1 = fma(row, entry(slots.u, width + i), t1)
            t2 = fma(row, entry(slots.u, 2 * width + i), t2)
            t3 = fma(row, entry(slots.u, 3 * width + i), t3)
        sum0 = sum0 + widen(b0 * log(t0))
        sum1 = sum1 + widen(b1 * log(t1))
        sum2 = sum2 + widen(b2 * log(t2))
        sum3 = sum3 + widen(b3 * log(t3))
        for slot in range(SLOTS):
            store(slots.b, slot * width + j, zero)
    b_dot_log_t = total(sum0), total(sum1), total(sum2), total(sum3)
    for slot in range(filled):
        a_dot_f = slots.a_dot_f[slot]
        rounding = EPSILON * (len(support) + 8 * (1 + abs(a_dot_f) + abs(b_dot_log_t[slot])))
        bounds[slots.pairs[slot]] = max(bounds[slots.pairs[slot]], a_dot_f - b_dot_log_t[slot] - rounding)


# The name of a cached loop must change with its code, and `entry_point` hashes only the solvers' files.
_bound_pairs.__qualname__ += hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
_bound_pairs = entry_point(_bound_pairs)
