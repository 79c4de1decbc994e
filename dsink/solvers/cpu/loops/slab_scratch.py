"""The memory of the slab solvers, and how a source, its slab and a target are set up in it.

A slab is flat, with one row of `n` entries for each target bin. `cost` is a block of C the other way round, with a
column for each target bin. Both `n` and the width of `cost` are multiples of `LANES`.
"""

from typing import Any, NamedTuple

import numpy as np

from dsink.solvers.cpu.loops.anderson import A, F, new_states
from dsink.solvers.cpu.loops.arguments import Output, Rows
from dsink.solvers.cpu.loops.convergence import PairInfo
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.simd import (
    LANES,
    aligned,
    at_least,
    at_most,
    eight,
    exp,
    largest,
    load,
    padded,
    smallest,
    splat,
    store,
    transpose,
)
from dsink.solvers.stopping import StoppingRule

FORBIDDEN_COST = 1e30  # It replaces an infinite cost in K * C, so that a forbidden move adds 0, and not NaN.
TO_FILL = -1.0  # In `cost_ranges`, this marks a row of the slab that is needed.


class SlabScratch(NamedTuple):
    """All the memory that a slab solver's loop works in."""

    kernel: np.ndarray  # The slab of K.
    weighted: np.ndarray  # The slab of K * C.
    shifts: np.ndarray  # For each row of the slab, the cost that was taken out of it.
    cost_ranges: np.ndarray
    source_bins: np.ndarray  # The source's bins, as positions in `cost`.
    absorbed: np.ndarray  # The part of f that is already in the slab.
    state: np.ndarray
    scalars: np.ndarray
    row_starts: np.ndarray  # For each of the target's bins, where its row of the slab begins.
    b: np.ndarray
    v: np.ndarray  # It has room for t after it.

    @classmethod
    def allocate(cls, slab_rows: int, n: int, m: int, dtype: Any) -> "SlabScratch":
        """Room for supports of up to `n` and `m` bins, which are multiples of `LANES`."""
        states, scalars = new_states(1, n, dtype)
        return cls(
            kernel=aligned(slab_rows * n, dtype),
            weighted=aligned(slab_rows * n, dtype),
            shifts=np.zeros(slab_rows),
            cost_ranges=np.zeros(slab_rows),
            source_bins=np.zeros(n, np.int64),
            absorbed=aligned(n, dtype),
            state=states[0],
            scalars=scalars[0],
            row_starts=np.zeros(m, np.int64),
            b=aligned(m, dtype),
            v=aligned(2 * m, dtype),
        )


@compiled
def place_source(scratch: SlabScratch, sources: Rows, source: int) -> int:
    """Set up a source, and return its padded length.

    The padding repeats the first bin with no mass, which keeps every sum and logarithm finite.
    """
    first = sources.indptr[source]
    support = sources.indptr[source + 1] - first
    n = padded(support)
    for i in range(n):
        scratch.source_bins[i] = sources.bins[first + i if i < support else first]
        scratch.state[A * n + i] = sources.masses[first + i] if i < support else 0.0
        scratch.absorbed[i] = 0.0
    return n


@compiled
def fill_slab(scratch: SlabScratch, cost: np.ndarray, n: int, targets: Rows, target: np.ndarray, scale: float) -> None:
    """Fill the slab, at `scale` times the cost, for each bin in which one of the targets listed in `target` has mass.

    The slab's entries for other bins may be overwritten.
    """
    for row in range(len(scratch.cost_ranges)):
        scratch.cost_ranges[row] = 0.0
    for index in target:
        for row in targets.bins[targets.indptr[index] : targets.indptr[index + 1]]:
            scratch.cost_ranges[np.uintp(row)] = TO_FILL
    width = cost.shape[1]
    for first in range(0, width, LANES):
        if smallest(load(scratch.cost_ranges, first)) != TO_FILL:
            continue
        # The slab is the transpose of `cost`. Its costs are fetched eight by eight, and wait in `weighted`.
        for i in range(0, n, LANES):
            c0, c1, c2, c3, c4, c5, c6, c7 = eight(scratch.source_bins, i)
            starts = c0 * width, c1 * width, c2 * width, c3 * width, c4 * width, c5 * width, c6 * width, c7 * width
            transpose(scratch.weighted, first * n + i, n, cost[0, first:], starts)
        for row in range(first, first + LANES):
            if scratch.cost_ranges[row] == TO_FILL:
                shift, cost_range = _fill_row(scratch.kernel, scratch.weighted, row * n, scratch.absorbed, n, scale)
                scratch.shifts[row] = shift
                scratch.cost_ranges[row] = cost_range


@compiled
def _fill_row(
    kernel: np.ndarray, weighted: np.ndarray, start: int, absorbed: np.ndarray, n: int, scale: float
) -> tuple[float, float]:
    """From a row of C in `weighted`, write that of K, and of K * C, for the cost `scale * C - absorbed`.

    The row's least cost is taken out, so that its largest entry is 1. Returns that shift, and the row's cost range.
    """
    low = least = splat(weighted, np.inf)
    high = splat(weighted, 0.0)
    for i in range(0, n, LANES):
        cost = load(weighted, start + i)
        low = at_most(low, cost)
        high = at_least(high, cost)
        least = at_most(least, cost * scale - load(absorbed, i))
    shift = smallest(least)
    for i in range(0, n, LANES):
        cost = load(weighted, start + i)
        entry = exp(shift - (cost * scale - load(absorbed, i)))
        store(kernel, start + i, entry)
        store(weighted, start + i, entry * at_most(cost, FORBIDDEN_COST))
    return shift, largest(high) - smallest(low)


@inlined
def place_target(
    scratch: SlabScratch, targets: Rows, target: int, n: int, offset: float, stop: StoppingRule
) -> PairInfo:
    """Set up a target whose rows of the slab are filled. It is padded as a source is."""
    rows = targets.bins[targets.indptr[target] : targets.indptr[target + 1]]
    b = targets.masses[targets.indptr[target] : targets.indptr[target + 1]]
    shift = 0.0
    cost_range = 0.0
    for j in range(len(b)):
        row = np.uintp(rows[j])
        scratch.row_starts[j] = rows[j] * n
        scratch.b[j] = b[j]
        shift += b[j] * scratch.shifts[row]
        cost_range = max(cost_range, scratch.cost_ranges[row])
    m = padded(len(b))
    for j in range(len(b), m):
        scratch.row_starts[j] = scratch.row_starts[0]
        scratch.b[j] = 0.0
    return PairInfo(n, m, shift, min(cost_range, stop.max_cost_range), offset)


@inlined
def write_potential(output: Output, position: int, state: np.ndarray, absorbed: np.ndarray, n: int) -> None:
    """Copy a pair's f to the output, if the potentials are wanted."""
    if len(output.potentials):
        start = output.potential_starts[position]
        for i in range(output.potential_starts[position + 1] - start):
            output.potentials[start + i] = state[F * n + i] + absorbed[i]
