"""The products of one pair with a `SeparableKernel`, compiled, and the loop that converges with them."""

import math
from typing import Any, NamedTuple

import numpy as np

from dsink.solvers.acceleration.anderson import LONG_HISTORY
from dsink.solvers.cpu.loops.anderson import S, U, new_states
from dsink.solvers.cpu.loops.convergence import PairInfo, convergence_loop
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.simd import (
    LANES,
    aligned,
    at_least,
    eight,
    fma,
    load,
    log,
    padded,
    splat,
    store,
    total,
    widen,
)
from dsink.solvers.kernels import SeparableKernel
from dsink.solvers.stopping import Precision

BLOCK_WIDTH = 2 * LANES  # A product is built in blocks of four rows of this width, whose sums stay in registers.


class GridScratch(NamedTuple):
    """All the memory that the grid solver's loop works in."""

    lengths: np.ndarray  # Of the axes.
    factors: np.ndarray  # Each axis's K, flat, with its rows padded to whole blocks.
    weighted: np.ndarray  # Each axis's K * C, in the same form.
    cost_ranges: np.ndarray
    state: np.ndarray
    scalars: np.ndarray
    b: np.ndarray
    v: np.ndarray
    work: np.ndarray  # Five grids, each with room for a product's last block to run past its end.

    @classmethod
    def allocate(cls, kernel: SeparableKernel, dtype: Any) -> "GridScratch":
        lengths = np.array([len(factor) for factor in kernel.factors])
        n = padded(len(kernel.cost_ranges))
        longest = -(-int(lengths.max()) // BLOCK_WIDTH) * BLOCK_WIDTH

        def zeros(*shape: int) -> np.ndarray:
            array = aligned(math.prod(shape), dtype).reshape(shape)
            array[...] = 0
            return array

        def flattened(matrices: list[np.ndarray]) -> np.ndarray:
            stack = zeros(len(matrices), longest**2)
            for row, matrix in zip(stack, matrices, strict=True):
                flat = np.pad(matrix, ((0, 0), (0, -len(matrix) % BLOCK_WIDTH))).ravel()
                row[: flat.size] = flat
            return stack

        states, scalars = new_states(1, n, dtype, LONG_HISTORY)
        states[:] = 0
        return cls(
            lengths=lengths,
            factors=flattened(kernel.factors),
            weighted=flattened(kernel.weighted),
            cost_ranges=kernel.cost_ranges,
            state=states[0],
            scalars=scalars[0],
            b=zeros(n),
            v=zeros(n + BLOCK_WIDTH),
            work=zeros(5, n + 4 * longest + BLOCK_WIDTH),
        )


@compiled
def _along_first_axis(matrix: np.ndarray, length: int, bins: int, given: np.ndarray, out: np.ndarray) -> None:
    """Apply `matrix` along the first axis, and make that axis the last. Doing so for each axis restores their order.

    A block that runs past the end of a row writes to places that a later block overwrites.
    """
    rows = bins // length
    stride = (length + BLOCK_WIDTH - 1) // BLOCK_WIDTH * BLOCK_WIDTH
    for row in range(0, rows, 4):
        if out.itemsize == 4:
            for column in range(stride - BLOCK_WIDTH, -1, -BLOCK_WIDTH):
                _wide_block(matrix, stride, column, given, rows, row, out, length)
        else:  # A vector of float64 takes two registers, so there is room for only half a block.
            for column in range(stride - LANES, -1, -LANES):
                _narrow_block(matrix, stride, column, given, rows, row, out, length)


@inlined
def _add_to_four(vector: Any, numbers: Any, sums: Any) -> Any:
    """Add the vector to each of four sums, times one of the numbers."""
    return (
        fma(vector, numbers[0], sums[0]),
        fma(vector, numbers[1], sums[1]),
        fma(vector, numbers[2], sums[2]),
        fma(vector, numbers[3], sums[3]),
    )


@inlined
def _wide_block(
    matrix: np.ndarray, stride: int, column: int, given: np.ndarray, rows: int, row: int, out: np.ndarray, length: int
) -> None:
    zero = splat(out, 0.0)
    left = right = (zero, zero, zero, zero)
    for k in range(length):
        numbers = eight(given, k * rows + row)
        left = _add_to_four(load(matrix, k * stride + column), numbers, left)
        right = _add_to_four(load(matrix, k * stride + column + LANES), numbers, right)
    _store_four(out, row * length + column + LANES, length, right)
    _store_four(out, row * length + column, length, left)


@inlined
def _narrow_block(
    matrix: np.ndarray, stride: int, column: int, given: np.ndarray, rows: int, row: int, out: np.ndarray, length: int
) -> None:
    zero = splat(out, 0.0)
    sums = (zero, zero, zero, zero)
    for k in range(length):
        sums = _add_to_four(load(matrix, k * stride + column), eight(given, k * rows + row), sums)
    _store_four(out, row * length + column, length, sums)


@inlined
def _store_four(out: np.ndarray, start: int, length: int, vectors: Any) -> None:
    """Store four vectors, one in each of four consecutive rows."""
    store(out, start, vectors[0])
    store(out, start + length, vectors[1])
    store(out, start + 2 * length, vectors[2])
    store(out, start + 3 * length, vectors[3])


@compiled
def _apply_kernel(scratch: GridScratch, given: np.ndarray, n: int) -> None:
    """Put K times a grid in the first row of `work`, with ones in the padding."""
    bins = len(scratch.cost_ranges)
    axes = len(scratch.lengths)
    for axis in range(axes):
        out = scratch.work[(axes - 1 - axis) % 2]
        _along_first_axis(scratch.factors[axis], scratch.lengths[axis], bins, given, out)
        given = out
    for i in range(bins, n):
        given[i] = 1.0


@compiled
def _iterate_on_grid(scratch: GridScratch, pair: PairInfo, precision: Precision) -> tuple[float, float]:
    """Compute v = b / K'u and s = K v. Returns b.g and the sum of v."""
    n = pair.n
    v_total = splat(scratch.b, 0.0)
    b_dot_log_t = widen(v_total)
    _apply_kernel(scratch, scratch.state[U * n :], n)
    for j in range(0, n, LANES):
        b = load(scratch.b, j)
        t = at_least(load(scratch.work, j), precision.tiny)
        v = b / t
        store(scratch.v, j, v)
        b_dot_log_t = b_dot_log_t + widen(b * log(t))
        v_total = v_total + v
    _apply_kernel(scratch, scratch.v, n)
    for i in range(0, n, LANES):
        store(scratch.state, S * n + i, load(scratch.work, i))
    return -total(b_dot_log_t), total(v_total)


@compiled
def _transport_cost_on_grid(scratch: GridScratch, pair: PairInfo) -> float:
    """K * C is a sum with one term for each axis, and the product rule builds it an axis at a time."""
    bins = len(scratch.cost_ranges)
    work = scratch.work
    u = scratch.state[U * pair.n :]
    costs = work[2]
    _along_first_axis(scratch.weighted[0], scratch.lengths[0], bins, u, costs)
    for axis in range(1, len(scratch.lengths)):
        _along_first_axis(scratch.factors[axis - 1], scratch.lengths[axis - 1], bins, u, work[axis % 2])
        u = work[axis % 2]
        _along_first_axis(scratch.factors[axis], scratch.lengths[axis], bins, costs, work[3])
        _along_first_axis(scratch.weighted[axis], scratch.lengths[axis], bins, u, work[4])
        for i in range(0, bins, LANES):
            store(costs, i, load(work[3], i) + load(work[4], i))
    cost = 0.0
    for j in range(bins):
        cost += float(costs[j]) * scratch.v[j]
    return cost


converge_on_grid = convergence_loop(_iterate_on_grid, _transport_cost_on_grid)
