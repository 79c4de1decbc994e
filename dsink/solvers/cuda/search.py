"""`array/bounds.py` and `array/smallest.py` on a GPU, in cuBLAS products and the kernels of search.cu."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from dsink.devices import Array, Device
from dsink.solvers.array.bounds import (
    BOUND_ROUNDING,
    MAX_POTENTIAL,
    SELF_ITERATIONS,
    TINY_ENTRY,
    dense_parts,
    product_rounding,
    self_groups,
    whole_kernel,
)
from dsink.solvers.base import CheckCancelled
from dsink.solvers.cuda.costs import placed_cost
from dsink.solvers.cuda.launch import MIN_ENTRIES_PER_THREAD, SEARCH, kernel_on, row_threads
from dsink.solvers.geometry import Geometry, block_entries
from dsink.solvers.kernels import SeparableKernel
from dsink.solvers.rows import renumbered

SHARED_BYTES = 8192  # This holds a block's sums and a `Selection`.
MAX_PLANE_BINS = 4096  # A row's g is found on this many bins at a time, which any card's shared memory holds.

CONSTANTS = {
    "SHARED_BYTES": SHARED_BYTES,
    "SELF_ITERATIONS": SELF_ITERATIONS,
    "TINY_ENTRY": TINY_ENTRY,
    "MAX_POTENTIAL": MAX_POTENTIAL,
    "BOUND_ROUNDING": BOUND_ROUNDING,
}


class CudaDenseBounds:
    def __init__(self, device: Device, rows: sparse.csr_array, geometry: Geometry, as_targets: bool) -> None:
        xp = device.xp
        bins = geometry.cost.bins
        apply_kernel: Callable[[Array], Array]
        if SeparableKernel.is_faster(geometry.cost, bins, bins):
            apply_kernel = SeparableKernel.of(geometry, np.float64, device).to_targets
        else:
            key = "kernel of the bounds", as_targets and not geometry.cost.symmetric
            kernel = device.cached(geometry, key, lambda: device.upload(whole_kernel(geometry, as_targets)))
            apply_kernel = partial(device.multiply, right=kernel)
        self.device = device
        self.masses = xp.empty(rows.shape, dtype="float32")
        self.coefficients = xp.empty(rows.shape, dtype="float32")
        for part, masses in dense_parts(rows):
            launch = partial(_launch, device, masses.shape)
            a = device.upload(masses)
            f = xp.empty(a.shape)
            u = a
            for done in range(SELF_ITERATIONS):
                u = apply_kernel(u)
                launch("dense_self_step", a, np.int32(bins), np.int32(done == 0), f, u)
            sizes = np.int32(bins), np.float64(product_rounding(bins))
            launch("dense_planes", a, f, u, apply_kernel(u), *sizes, self.coefficients[part], self.masses[part])

    def __getitem__(self, part: slice) -> "CudaDenseBounds":
        some = copy(self)
        some.masses = self.masses[part]
        some.coefficients = self.coefficients[part]
        return some

    def against(self, others: "CudaDenseBounds", check_cancelled: CheckCancelled) -> Array:
        check_cancelled()
        return self.device.multiply(self.coefficients, others.masses.T)


class CudaSparseBounds:
    def __init__(self, device: Device, rows: sparse.csr_array, geometry: Geometry, as_targets: bool) -> None:
        xp = device.xp
        rows = rows if rows.has_sorted_indices else rows.sorted_indices()
        self.device = device
        self.geometry = geometry
        self.as_targets = as_targets and not geometry.cost.symmetric
        self.bins, own_bins = renumbered(rows.indices)
        self.indptr = device.upload(rows.indptr.astype(np.int64))
        self.indices = device.upload(own_bins.astype(np.int32))
        self.masses = device.upload(rows.data)
        self.u = xp.empty(rows.nnz)
        self.sums = xp.empty((rows.shape[0], 2))  # Each row's a.f, and the total of its u.

        is_whole = geometry.whole_on(device, np.float64) is not None
        for which, bins, _ in self_groups(rows, geometry, geometry.cost.bins**2 if is_whole else block_entries(device)):
            part = slice(which[0], which[-1] + 1)
            indptr = rows.indptr[part.start : part.stop + 1].astype(np.int64)
            entries = slice(indptr[0], indptr[-1])
            cost, places, _ = self._cost(bins, bins)
            places = places[renumbered(rows.indices[entries])[1]]
            own_rows = device.upload(indptr - indptr[0]), device.upload(places), self.masses[entries]
            results = xp.empty(len(places)), self.u[entries], self.sums[part]
            shape = len(which), MIN_ENTRIES_PER_THREAD * len(places) // len(which)
            _launch(device, shape, "sparse_self_scaling", *cost, *own_rows, *results)

    def __getitem__(self, part: slice) -> "CudaSparseBounds":
        some = copy(self)
        some.indptr = self.indptr[part.start : part.stop + 1]
        some.sums = self.sums[part]
        return some

    def against(self, others: "CudaSparseBounds", check_cancelled: CheckCancelled) -> Array:
        device = self.device
        n_bins = len(self.bins)
        bounds = device.xp.empty((len(self.sums), len(others.sums)))
        own_rows = self.indptr, self.indices, self.u, self.sums, np.int32(n_bins)
        other_rows = others.indptr, others.indices, others.masses, np.int32(len(others.sums))
        step = max(1, min(block_entries(device) // n_bins, MAX_PLANE_BINS))
        for start in range(0, len(others.bins), step):
            check_cancelled()
            cost, *places = self._cost(self.bins, others.bins[start : start + step])
            width = len(places[1])
            kernel = device.xp.empty((n_bins, width))
            _launch(device, kernel.shape, "kernel_block", *cost, *map(device.upload, places), np.int32(width), kernel)
            arguments = *own_rows, kernel, np.int32(start), np.int32(width), *other_rows, bounds
            shape = len(bounds), max(width, len(others.sums))
            _launch(device, shape, "add_sparse_bounds", *arguments, shared_bytes=8 * width)
        return bounds

    def _cost(self, own_bins: np.ndarray, other_bins: np.ndarray) -> tuple[tuple[Any, ...], np.ndarray, np.ndarray]:
        return placed_cost(self.geometry, self.device, own_bins, other_bins, is_reversed=self.as_targets)


def combined_bounds(
    device: Device,
    from_sources: Array,
    from_targets: Array,
    source_offsets: np.ndarray,
    target_offsets: np.ndarray,
    skipped: np.ndarray,
) -> Array:
    shape = from_sources.shape
    bounds = device.xp.empty(shape)
    numbers = device.upload(np.concatenate([source_offsets, target_offsets, np.clip(skipped, -1, shape[1])]))
    arguments = from_sources, from_targets, numbers, *map(np.int32, shape), bounds
    _launch(device, shape, f"combine_{from_sources.dtype}", *arguments)
    return bounds


def take_smallest(
    device: Device, matrix: Array, rows: np.ndarray, limits: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    width = matrix.shape[1]
    count = min(count, width)
    columns = device.xp.empty((len(rows), count), dtype="int32")
    numbers = device.upload(np.concatenate([rows, limits]))
    _launch(device, (len(rows), width), "take_smallest", matrix, np.int32(width), numbers, np.int32(count), columns)
    columns = device.download(columns)
    is_taken = columns >= 0
    return np.repeat(rows, np.count_nonzero(is_taken, axis=1)), columns[is_taken].astype(np.int64)


def _launch(
    device: Device, shape: tuple[int, ...], name: str, *arguments: Any, shared_bytes: int = SHARED_BYTES
) -> None:
    """Run a kernel with a block for each row of an array of this shape."""
    rows, width = shape
    kernel = kernel_on(device, SEARCH, name, np.float64, **CONSTANTS)
    kernel((rows,), (row_threads(width),), arguments, shared_mem=shared_bytes)
