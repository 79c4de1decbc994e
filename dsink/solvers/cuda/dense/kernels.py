"""K on the card. If a batch uses most of the bins, K is built on all of them, and kept for the whole job."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from dsink.solvers.base import PairBatch, PairGroup
from dsink.solvers.cuda.costs import placed_cost
from dsink.solvers.cuda.dense.launch import Launcher
from dsink.solvers.cuda.launch import round_up
from dsink.solvers.geometry import Geometry, block_entries
from dsink.solvers.kernels import DenseKernel, Kernel, SeparableKernel
from dsink.solvers.stopping import Precision

ALIGNMENT = 8  # cuBLAS is fastest on rows whose length is a multiple of this. The padding is bins with no mass.
MIN_WHOLE_SHARE = 0.75  # A batch that uses less of K than this gains from a kernel of its own.


def kernels_for(batch: PairBatch, transport: bool, launch: Launcher) -> Iterator[tuple[PairGroup, Kernel]]:
    """Groups of pairs, each with the kernel that they share. Only a `transport` cost needs K * C."""
    device = launch.device
    geometry = batch.geometry
    bins = geometry.cost.bins
    n, m = map(len, batch.used_bins())
    max_entries = device.batch_bytes // ((1 + transport) * launch.dtype.itemsize)
    if SeparableKernel.is_faster(geometry.cost, n, m) or not batch.fits_dense_kernel().all():
        key = "separable kernel", launch.dtype
        yield (
            _on_every_bin(batch),
            device.cached(geometry, key, partial(SeparableKernel.of, geometry, launch.dtype, device)),
        )
    elif MIN_WHOLE_SHARE * bins**2 <= n * m and bins**2 <= max_entries:
        whole = _on_every_bin(batch)
        build = partial(_built, geometry, whole, transport, launch)
        yield whole, device.cached(geometry, ("dense kernel", launch.dtype, transport), build)
    else:
        for group in batch.compact_groups(max_entries // 2):
            yield group, _built(geometry, group, transport, launch)


def widths_of(kernel: Kernel) -> tuple[int, int]:
    """The lengths of u and of v, with their padding."""
    return kernel.entries.shape if isinstance(kernel, DenseKernel) else (len(kernel.shifts),) * 2


def _on_every_bin(batch: PairBatch) -> PairGroup:
    every_bin = np.arange(batch.geometry.cost.bins)
    return PairGroup(np.arange(batch.size), every_bin, every_bin)


def _built(geometry: Geometry, group: PairGroup, transport: bool, launch: Launcher) -> DenseKernel:
    """The cost may be too large for the card in float64, so K is built some columns at a time."""
    device = launch.device
    source_bins, target_bins = (
        np.pad(bins, (0, round_up(len(bins), ALIGNMENT) - len(bins)), "edge")
        for bins in (group.source_bins, group.target_bins)
    )
    n = len(source_bins)
    entries = launch.empty(len(target_bins), n)
    weighted = launch.empty(len(target_bins), n) if transport else entries
    columns = device.xp.empty((len(target_bins), 2))
    tiny = launch.dtype.type(Precision.of(launch.dtype).tiny)
    step = max(block_entries(device) // n, 1)
    for start in range(0, len(target_bins), step):
        part = slice(start, start + step)
        # Where the cost is symmetric its rows serve as its columns, and are faster to read.
        cost, *places = placed_cost(geometry, device, source_bins, target_bins[part], geometry.cost.symmetric)
        results = entries[part], weighted[part], transport, columns[part]
        launch("build_kernel", len(places[1]), n, *cost, *map(device.upload, places), n, tiny, *results)
    shifts, cost_ranges = device.download(columns).T
    return DenseKernel(entries.T, weighted.T, shifts, cost_ranges, device.multiply)
