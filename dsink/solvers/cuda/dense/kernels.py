"""K on the card. If a batch uses most of the bins, K is built on all of them, and kept for the whole job.

A *coarse* product takes its factors in TF32, which has 11 bits. A *fine* one is as accurate as the job's precision.
A K that is rounded once, to the nearest, is the exact K of a cost that differs by at most COARSE_STEP.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from dsink.devices import Array, Device
from dsink.solvers.base import PairBatch, PairGroup
from dsink.solvers.cuda.costs import placed_cost
from dsink.solvers.cuda.dense.launch import Launcher
from dsink.solvers.cuda.launch import round_up
from dsink.solvers.geometry import Geometry, block_entries
from dsink.solvers.kernels import SeparableKernel
from dsink.solvers.stopping import Precision, StoppingRule

ALIGNMENT = 32  # The rows of every product are a multiple of this long. The padding is bins with no mass.
MIN_WHOLE_SHARE = 0.5  # A batch that uses less of K than this gains from a kernel of its own.
COARSE_STEP = 2**-11  # Rounding to TF32 moves a number by at most this share of itself.
MAX_ROUNDED_SHARE = 0.75  # A rounded K may use this share of an objective's absolute tolerance.


class MatrixKernel(NamedTuple):
    """K as a matrix, or as a stack with one for each source. Each column's least cost is taken out of it.

    A coarse kernel is rounded. A value would be too rough from one rounded matrix, so a second term is added to it.
    """

    entries: Array
    weighted: Array | None  # K * C, if the value is a transport cost.
    remainder: Array | None  # What rounding took from `weighted` or, if there is none, from `entries`.
    multiply: Callable[..., Array]

    @property
    def has_exact_t(self) -> bool:
        """Whether t takes the remainder, which s never does."""
        return self.remainder is not None and self.weighted is None

    def to_targets(self, u: Array) -> Array:
        t = self.multiply(u, self.entries)
        return self.multiply(u, self.remainder, t) if self.has_exact_t else t

    def to_sources(self, v: Array) -> Array:
        return self.multiply(v, self.entries.swapaxes(-1, -2))

    def costs_to_targets(self, u: Array) -> Array:
        costs = self.multiply(u, self.weighted)
        return costs if self.remainder is None else self.multiply(u, self.remainder, costs)

    def trimmed(self, bins: Array, launch: Launcher) -> "MatrixKernel":
        """A stack of the rows that each row of `bins` names."""

        def gathered(matrix: Array | None) -> Array | None:
            if matrix is None:
                return None
            m = matrix.shape[1]
            stack = launch.empty(*bins.shape, m)
            launch("gather_rows", bins.size, m, matrix, bins, m, stack)
            return stack

        return MatrixKernel(gathered(self.entries), gathered(self.weighted), gathered(self.remainder), self.multiply)


Kernel = MatrixKernel | SeparableKernel


class Kernels(NamedTuple):
    """K between a group's bins, for each kind of product."""

    fine: Kernel
    coarse: MatrixKernel | None
    columns: Array  # Each column's shift and its cost range, in float64.
    shape: tuple[int, int]  # With the padding.


def kernels_for(
    batch: PairBatch, stop: StoppingRule, with_coarse: bool, launch: Launcher
) -> Iterator[tuple[PairGroup, Kernels]]:
    """Groups of pairs, each with the kernels that they share."""
    geometry = batch.geometry
    bins = geometry.cost.bins
    n, m = map(len, batch.used_bins())
    is_faster_by_axes = SeparableKernel.is_faster(geometry.cost, n, m) and not with_coarse
    is_separable = is_faster_by_axes or not batch.fits_dense_kernel().all()
    max_entries = max_kernel_entries(launch.device, launch.dtype, stop, with_coarse)
    if is_separable or (bins**2 <= max_entries and (geometry.keeps_whole or MIN_WHOLE_SHARE * bins**2 <= n * m)):
        every_bin = np.arange(bins)
        group = PairGroup(np.arange(batch.size), every_bin, every_bin)
        yield group, whole_kernels(geometry, is_separable, stop, with_coarse, launch)
    else:
        for group in batch.compact_groups(max_entries // 2):
            yield group, _built(geometry, group.source_bins, group.target_bins, stop, with_coarse, launch)


def max_kernel_entries(device: Device, dtype: np.dtype, stop: StoppingRule, with_coarse: bool) -> int:
    matrices = (1 + stop.transport) * (1 + with_coarse) + with_coarse
    return device.batch_bytes // (matrices * dtype.itemsize)


def whole_kernels(
    geometry: Geometry, is_separable: bool, stop: StoppingRule, with_coarse: bool, launch: Launcher
) -> Kernels:
    """The kernels on every bin, which the card keeps."""
    if is_separable:
        return launch.device.cached(geometry, ("separable", launch.dtype), partial(_separable, geometry, launch))
    every_bin = np.arange(geometry.cost.bins)
    key = "kernels", launch.dtype, stop.transport, with_coarse, _has_remainder(stop)
    return launch.device.cached(
        geometry, key, partial(_built, geometry, every_bin, every_bin, stop, with_coarse, launch)
    )


def _has_remainder(stop: StoppingRule) -> bool:
    return stop.transport or MAX_ROUNDED_SHARE * stop.absolute < COARSE_STEP


def _separable(geometry: Geometry, launch: Launcher) -> Kernels:
    kernel = SeparableKernel.of(geometry, launch.dtype, launch.device)
    columns = launch.device.upload(np.column_stack([kernel.shifts, kernel.cost_ranges]))
    return Kernels(kernel, None, columns, (len(columns), len(columns)))


def _built(
    geometry: Geometry,
    source_bins: np.ndarray,
    target_bins: np.ndarray,
    stop: StoppingRule,
    with_coarse: bool,
    launch: Launcher,
) -> Kernels:
    """The cost may be too large for the card in float64, so K is built some columns at a time."""
    device = launch.device
    source_bins, target_bins = (
        np.pad(bins, (0, round_up(len(bins), ALIGNMENT) - len(bins)), "edge") for bins in (source_bins, target_bins)
    )
    n = len(source_bins)
    m = len(target_bins)

    def allocated(is_coarse: bool) -> MatrixKernel:
        weighted = launch.empty(n, m) if stop.transport else None
        remainder = launch.empty(n, m) if is_coarse and _has_remainder(stop) else None
        return MatrixKernel(launch.empty(n, m), weighted, remainder, partial(device.multiply, coarse=is_coarse))

    kernels = {is_coarse: allocated(is_coarse) for is_coarse in {False, with_coarse}}
    columns = device.xp.empty((m, 2))
    tiny = Precision.of(launch.dtype).tiny
    step = max(block_entries(device) // n, 1)
    for start in range(0, m, step):
        # Where the cost is symmetric its rows serve as its columns, and are faster to read.
        part = target_bins[start : start + step]
        cost, *places = placed_cost(geometry, device, source_bins, part, geometry.cost.symmetric)
        given = *cost, *map(device.upload, places), n, m, start, tiny
        for is_coarse, kernel in kernels.items():
            matrices = kernel.entries, *launch.optional(kernel.weighted), *launch.optional(kernel.remainder)
            launch("build_kernel", len(part), n, *given, is_coarse, *matrices, columns)
    return Kernels(kernels[False], kernels.get(True), columns, (n, m))
