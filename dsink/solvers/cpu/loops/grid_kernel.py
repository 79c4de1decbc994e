"""The kernel of a grid whose cost is a sum over its axes: a `SeparableKernel`, compiled, for one slot."""

from typing import Any, NamedTuple

import numpy as np

from dsink.devices import CPU
from dsink.solvers.cpu.loops.anderson import A, S, U
from dsink.solvers.cpu.loops.arguments import RowArrays, entries_of
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.simd import LANES, aligned_zeros, fma, load, padded, splat, store, total, widen
from dsink.solvers.cpu.loops.workspace import Workspace, fit_targets
from dsink.solvers.geometry import Geometry
from dsink.solvers.kernels import SeparableKernel
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import Precision

BLOCK_WIDTH = 2 * LANES  # A product is built in blocks of four rows of this width, whose sums stay in registers.
NEGLIGIBLE_SHARE = 1 / 32  # Of the rounding of one iteration.


class GridKernel(NamedTuple):
    """A `LoopKernel` on every bin of the grid, filled or not. It cannot be scaled, and absorbs nothing."""

    lengths: np.ndarray  # Of the axes.
    factors: np.ndarray  # Each axis's K, as `stacked` lays it out.
    weighted: np.ndarray  # Each axis's K * C.
    tails: np.ndarray  # The entries of each axis's K that were flushed to zero, over `tiny`. The others are 0 here.
    cost_ranges: np.ndarray
    grids: np.ndarray  # Five grids to work in, each with room for a product's last block to run past its end.

    @classmethod
    def of(cls, geometry: Geometry, dtype: Any) -> "GridKernel":
        kernel = SeparableKernel.of(geometry, dtype, CPU)
        lengths = np.array(geometry.cost.axis_lengths)
        log_tiny = np.log(Precision.of(dtype).tiny)
        tails = [
            np.exp(np.where(factor > 0, -np.inf, -axis - log_tiny))
            for factor, axis in zip(kernel.factors, geometry.axis_costs(), strict=True)
        ]
        room = padded(len(kernel.cost_ranges) + 4 * int(lengths.max()) + BLOCK_WIDTH)
        return cls(
            lengths=lengths,
            factors=stacked(kernel.factors, dtype),
            weighted=stacked(kernel.weighted, dtype),
            tails=stacked(tails, dtype),
            cost_ranges=kernel.cost_ranges,
            grids=aligned_zeros((5, room), dtype),
        )

    def place_source(self, work: Workspace, sources: RowArrays, source: int) -> int:
        return place_dense_source(work, sources, source, len(self.cost_ranges))

    def place_of(self, number: int, source_bin: int) -> int:
        return source_bin

    def fill(self, work: Workspace, n: int, targets: RowArrays, target: np.ndarray, scale: float) -> None:
        """It is always ready."""

    def place_targets(self, work: Workspace, n: int, targets: RowArrays, rule: Rule) -> int:
        return place_dense_target(work, n, targets, self.cost_ranges)

    def iterate(self, work: Workspace, n: int, m: int, rule: Rule) -> int:
        _apply_kernel(self, work.states[0, U * n :], n)
        for j in range(0, n, LANES):
            fit_targets(work, j, load(self.grids, j), rule)
        _apply_kernel(self, work.v, n)
        for i in range(0, n, LANES):
            store(work.states, S * n + i, load(self.grids, i))
        products = 0
        for length in self.lengths:
            products += n * length
        return products

    def transport_costs(self, work: Workspace, n: int, m: int) -> None:
        work.slots[0].cost = _sum_over_axes(self, self.weighted, work, n)

    def bound_flushed_mass(self, work: Workspace, n: int, rule: Rule) -> float:
        """On a grid the largest u and v are often far apart, where K is far below `tiny`. So this sum is worth making.

        It takes as long as an iteration, and is made only where the bound from the sums of u and v is not negligible.
        """
        tiny = rule.precision.tiny
        u_sums = splat(work.v, 0.0)
        for i in range(0, n, LANES):
            u_sums = u_sums + load(work.states, U * n + i)
        rough_bound = tiny * total(u_sums) * work.slots[0].v_total
        if rough_bound < NEGLIGIBLE_SHARE * rule.precision.rounding:
            return np.inf
        # An entry of K that the sum leaves out is below the square of `tiny`.
        return tiny * (_sum_over_axes(self, self.tails, work, n) + rough_bound)


@compiled
def _sum_over_axes(kernel: GridKernel, replacements: np.ndarray, work: Workspace, n: int) -> float:
    """The sum of u K v, with each axis's factor replaced in turn. The product rule builds it an axis at a time."""
    bins = len(kernel.cost_ranges)
    grids = kernel.grids
    u = work.states[0, U * n :]
    terms = grids[2]
    _along_first_axis(replacements[0], kernel.lengths[0], bins, u, terms)
    for axis in range(1, len(kernel.lengths)):
        _along_first_axis(kernel.factors[axis - 1], kernel.lengths[axis - 1], bins, u, grids[axis % 2])
        u = grids[axis % 2]
        _along_first_axis(kernel.factors[axis], kernel.lengths[axis], bins, terms, grids[3])
        _along_first_axis(replacements[axis], kernel.lengths[axis], bins, u, grids[4])
        for i in range(0, bins, LANES):
            store(terms, i, load(grids[3], i) + load(grids[4], i))
    for j in range(bins, n):
        terms[j] = 0.0
    sums = splat(work.lanes, 0.0)
    for j in range(0, n, LANES):
        sums = fma(widen(load(terms, j)), widen(load(work.v, j)), sums)
    return total(sums)


def stacked(matrices: list[np.ndarray], dtype: Any) -> np.ndarray:
    """A row for each square matrix, which has it flat, with its own rows padded to `row_stride`."""
    stack = aligned_zeros((len(matrices), row_stride(max(map(len, matrices))) ** 2), dtype)
    for row, matrix in zip(stack, matrices, strict=True):
        flat = np.pad(matrix, ((0, 0), (0, -len(matrix) % BLOCK_WIDTH))).ravel()
        row[: flat.size] = flat
    return stack


@inlined
def row_stride(length: int) -> int:
    return (length + BLOCK_WIDTH - 1) // BLOCK_WIDTH * BLOCK_WIDTH


@inlined
def place_dense_source(work: Workspace, sources: RowArrays, source: int, bins: int) -> int:
    n = padded(bins)
    for i in range(n):
        work.source_bins[i] = min(i, bins - 1)
    _make_dense(sources, source, work.states[0, A * n :], n)
    return n


@inlined
def place_dense_target(work: Workspace, n: int, targets: RowArrays, cost_ranges: np.ndarray) -> int:
    slot = work.slots[0]
    _make_dense(targets, slot.target, work.b, n)
    cost_range = 0.0
    for j in targets.bins[entries_of(targets, slot.target)]:
        cost_range = max(cost_range, cost_ranges[j])
    slot.cost_range = cost_range
    slot.max_cost = cost_range  # Since mass that stays in its bin costs nothing.
    slot.shift = 0.0
    return n


@compiled
def _make_dense(rows: RowArrays, row: int, out: np.ndarray, n: int) -> None:
    for i in range(0, n, LANES):
        store(out, i, 0.0)
    for index in range(rows.indptr[row], rows.indptr[row + 1]):
        out[rows.bins[index]] = rows.masses[index]


@compiled
def _along_first_axis(matrix: np.ndarray, length: int, bins: int, given: np.ndarray, out: np.ndarray) -> None:
    """Apply `matrix` along the first axis, and make that axis the last. Doing so for each axis restores their order.

    A block that runs past the end of a row writes to places that a later block overwrites.
    """
    rows = bins // length
    stride = row_stride(length)
    for row in range(0, rows, 4):
        if out.itemsize == 4:
            for column in range(stride - BLOCK_WIDTH, -1, -BLOCK_WIDTH):
                _wide_block(matrix, stride, column, given, rows, row, out, length)
        else:  # A vector of float64 takes two registers, so there is room for only half a block.
            for column in range(stride - LANES, -1, -LANES):
                _narrow_block(matrix, stride, column, given, rows, row, out, length)


@inlined
def _four(array: np.ndarray, start: int) -> Any:
    return array[start], array[start + 1], array[start + 2], array[start + 3]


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
        numbers = _four(given, k * rows + row)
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
        sums = _add_to_four(load(matrix, k * stride + column), _four(given, k * rows + row), sums)
    _store_four(out, row * length + column, length, sums)


@inlined
def _store_four(out: np.ndarray, start: int, length: int, vectors: Any) -> None:
    """Store four vectors, one in each of four consecutive rows."""
    store(out, start, vectors[0])
    store(out, start + length, vectors[1])
    store(out, start + 2 * length, vectors[2])
    store(out, start + 3 * length, vectors[3])


@compiled
def _apply_kernel(kernel: GridKernel, given: np.ndarray, n: int) -> None:
    """Put K times a grid in the first of `grids`, with ones in the padding."""
    bins = len(kernel.cost_ranges)
    axes = len(kernel.lengths)
    for axis in range(axes):
        out = kernel.grids[(axes - 1 - axis) % 2]
        _along_first_axis(kernel.factors[axis], kernel.lengths[axis], bins, given, out)
        given = out
    for i in range(bins, n):
        given[i] = 1.0
