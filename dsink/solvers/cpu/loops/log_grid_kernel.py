"""The kernel of a separable grid, applied to logarithms, so that nothing underflows at any reg.

Along an axis, the product is a log-sum-exp. An exponential for each of its terms would be slow, so the inputs are taken
in *runs* of neighbours, over which no output's cost varies by more than `MAX_RUN_RANGE`. Within a run the sum is an
ordinary product, scaled by the run's largest input and least cost. Only the runs' sums are added as exponentials.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from dsink.solvers.cpu.loops.anderson import S, U
from dsink.solvers.cpu.loops.arguments import RowArrays
from dsink.solvers.cpu.loops.grid_kernel import place_dense_source, place_dense_target, row_stride, stacked
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.simd import (
    LANES,
    Vector,
    aligned_zeros,
    at_least,
    at_most,
    exp,
    fma,
    largest,
    load,
    log,
    padded,
    splat,
    store,
    total,
)
from dsink.solvers.cpu.loops.workspace import Workspace
from dsink.solvers.geometry import Geometry
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import Precision

MAX_RUN_RANGE = 600.0  # What float64 flushes to zero is then below e ** -100 of the sum.
MAX_RUN = 16  # Shorter runs are more often negligible, and skipped.
NEGLIGIBLE = 50.0  # A term whose logarithm is this far below another's does not change their sum.
LOG_OF_ZERO = -1e30
FLOAT64 = Precision.of(np.float64)
NO_AXIS = -1
WORK_PER_TERM = 4  # A term takes about as long as this many multiplications of a slab.


class LogGridKernel(NamedTuple):
    """A `LoopKernel` in float64, for one slot and balanced pairs. Each iteration shifts its columns so that t is 1."""

    lengths: np.ndarray  # Of the axes. The next six have a row for each axis, and `stacked` lays out the matrices.
    costs: np.ndarray
    slopes: np.ndarray  # The most that a cost changes between neighbours.
    runs: np.ndarray  # The length of a run.
    least_costs: np.ndarray  # Row k has the least scaled cost from run k to each output.
    factors: np.ndarray  # K, divided by its largest entry from the same run to the same output.
    weighted: np.ndarray  # The same times C.
    cost_ranges: np.ndarray
    g: np.ndarray
    grids: np.ndarray  # The result of a product, a grid to work in, and the product's input.
    line: np.ndarray  # The exponentials of the inputs along one line of the grid, each divided by its run's largest.
    peaks: np.ndarray  # Each run's largest input.

    @classmethod
    def of(cls, geometry: Geometry) -> "LogGridKernel":
        costs = geometry.axis_costs()
        lengths = np.array([len(cost) for cost in costs])
        room = padded(geometry.cost.bins) + LANES
        return cls(
            lengths=lengths,
            costs=stacked(costs, np.float64),
            slopes=np.array([np.abs(np.diff(cost)).max(initial=0) for cost in costs]),
            runs=np.zeros(len(costs), np.int64),
            least_costs=stacked(costs, np.float64),
            factors=stacked(costs, np.float64),
            weighted=stacked(costs, np.float64),
            cost_ranges=reduce(np.add.outer, [cost.max(axis=0) for cost in costs]).ravel(),
            g=aligned_zeros((room,), np.float64),
            grids=aligned_zeros((3, room), np.float64),
            line=aligned_zeros((padded(int(lengths.max())),), np.float64),
            peaks=np.zeros(lengths.max()),
        )

    def place_source(self, work: Workspace, sources: RowArrays, source: int) -> int:
        return place_dense_source(work, sources, source, len(self.cost_ranges))

    def place_of(self, number: int, source_bin: int) -> int:
        return source_bin

    def fill(self, work: Workspace, n: int, targets: RowArrays, target: np.ndarray, scale: float) -> None:
        for axis, length in enumerate(self.lengths):
            stride = row_stride(length)
            run = int(min(1 + MAX_RUN_RANGE / (scale * self.slopes[axis]), MAX_RUN))
            self.runs[axis] = run
            for first in range(0, length, run):
                for j in range(0, stride, LANES):
                    least = splat(self.g, np.inf)
                    for k in range(first, min(first + run, length)):
                        least = at_most(least, load(self.costs[axis], k * stride + j) * scale)
                    store(self.least_costs[axis], first // run * stride + j, least)
                    for k in range(first, min(first + run, length)):
                        cost = load(self.costs[axis], k * stride + j)
                        factor = exp(least - cost * scale)
                        store(self.factors[axis], k * stride + j, factor)
                        store(self.weighted[axis], k * stride + j, factor * cost)

    def place_targets(self, work: Workspace, n: int, targets: RowArrays, rule: Rule) -> int:
        return place_dense_target(work, n, targets, self.cost_ranges)

    def iterate(self, work: Workspace, n: int, m: int, rule: Rule) -> int:
        _apply_to_source(self, work, n, NO_AXIS)
        b_dot_g = splat(self.g, 0.0)
        for j in range(0, n, LANES):
            b = load(work.b, j)
            g = 0.0 - load(self.grids, j)
            b_dot_g = fma(b, g, b_dot_g)
            store(self.g, j, g)
            store(work.t, j, 1.0)
            store(work.v, j, b)
            store(self.grids[2], j, _log(b) + g)
        _apply(self, n, NO_AXIS)
        for i in range(0, n, LANES):
            log_s = load(self.grids, i) + load(work.absorbed, i)
            store(work.states, S * n + i, exp(at_most(log_s, FLOAT64.max_potential)))
        work.slots[0].shift = total(b_dot_g)
        return WORK_PER_TERM * n * self.lengths.sum()

    def transport_costs(self, work: Workspace, n: int, m: int) -> None:
        sums = splat(self.g, 0.0)
        for axis in range(len(self.lengths)):
            _apply_to_source(self, work, n, axis)
            for j in range(0, n, LANES):
                sums = fma(load(work.b, j), exp(load(self.grids, j) + load(self.g, j)), sums)
        work.slots[0].cost = total(sums)


@inlined
def _log(x: Vector) -> Vector:
    """The logarithm, or about LOG_OF_ZERO for what is too small to have one."""
    shortfall = 1.0 - at_most(x, FLOAT64.tiny) / FLOAT64.tiny
    return fma(shortfall, LOG_OF_ZERO, log(at_least(x, FLOAT64.tiny)))


@compiled
def _apply_to_source(kernel: LogGridKernel, work: Workspace, n: int, weighted_axis: int) -> None:
    for i in range(0, n, LANES):
        store(kernel.grids[2], i, _log(load(work.states, U * n + i)) + load(work.absorbed, i))
    _apply(kernel, n, weighted_axis)


@compiled
def _apply(kernel: LogGridKernel, n: int, weighted_axis: int) -> None:
    """From x in the last of `grids`, put log(K exp(x)) in the first, with zeros in the padding.

    The weighted axis uses K * C.
    """
    axes = len(kernel.lengths)
    given = kernel.grids[2]
    for axis in range(axes):
        matrix = kernel.weighted[axis] if axis == weighted_axis else kernel.factors[axis]
        out = kernel.grids[(axes - 1 - axis) % 2]
        _along_first_axis(kernel, axis, matrix, given, out)
        given = out
    for i in range(len(kernel.cost_ranges), n):
        given[i] = 0.0


@compiled
def _along_first_axis(kernel: LogGridKernel, axis: int, matrix: np.ndarray, given: np.ndarray, out: np.ndarray) -> None:
    """Apply `matrix` along the first axis, and make that axis the last, as the function of `grid_kernel.py` does."""
    length = kernel.lengths[axis]
    lines = len(kernel.cost_ranges) // length
    stride = row_stride(length)
    run = kernel.runs[axis]
    n_runs = (length + run - 1) // run
    least_costs = kernel.least_costs[axis]
    for line in range(lines):
        for number in range(n_runs):
            peak = -np.inf
            for k in range(number * run, min((number + 1) * run, length)):
                peak = max(peak, given[k * lines + line])
            for k in range(number * run, min((number + 1) * run, length)):
                kernel.line[k] = given[k * lines + line] - peak
            kernel.peaks[number] = peak
        for k in range(0, length, LANES):
            store(kernel.line, k, exp(at_most(load(kernel.line, k), 0.0)))

        for j in range(0, length, LANES):
            top = splat(out, -np.inf)  # No term of an output is larger than this.
            for number in range(n_runs):
                top = at_least(top, kernel.peaks[number] - load(least_costs, number * stride + j))
            sums = splat(out, 0.0)
            for number in range(n_runs):
                log_scale = kernel.peaks[number] - load(least_costs, number * stride + j) - top
                if largest(log_scale) < -(MAX_RUN_RANGE + NEGLIGIBLE):
                    continue
                run_sums = splat(out, 0.0)
                for k in range(number * run, min((number + 1) * run, length)):
                    run_sums = fma(load(matrix, k * stride + j), kernel.line[k], run_sums)
                sums = fma(run_sums, exp(log_scale), sums)
            store(out, line * length + j, log(at_least(sums, FLOAT64.tiny)) + top)
