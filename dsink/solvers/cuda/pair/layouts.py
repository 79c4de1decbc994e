"""What each layout of K needs on the card: its numbers, its rows, and the memory of a block."""

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dsink.costs import Points
from dsink.devices import Array, Device
from dsink.solvers.acceleration.preconditioner import MODES
from dsink.solvers.base import PairBatch
from dsink.solvers.cuda.launch import ROW_GROUP, WARP, round_up
from dsink.solvers.cuda.pair.variants import LOG_OF_ZERO, MATRIX_BITS, SOURCE_ARRAYS, STORE_ARRAYS, Variant
from dsink.solvers.geometry import Geometry, block_entries
from dsink.solvers.point_forms import form_of, scale_for, term_count
from dsink.solvers.stopping import Precision

PACK_BYTES = 16
ROUNDING_BYTES = 16 * PACK_BYTES  # Each of a block's arrays is rounded up to whole packs.
FREQUENT_SOURCE_ARRAYS = 18  # Those that every iteration uses.
GRID_ARRAYS = 4  # That a grid's layout works in.
TILE_SIDE = 8  # Of tensor.cuh.
POINT_ARRAYS = 4  # That a sample needs at most, beside its points.
MAX_POINT_SHARED_BYTES = 16 * 1024  # Larger samples are read through the cache, which has what shared memory leaves.


class DeviceRows(NamedTuple):
    """`Rows` of state.cuh."""

    starts: Array
    bins: Array
    masses: Array
    totals: Array

    @classmethod
    def of(cls, rows: sparse.csr_array, device: Device, dtype: Any, bins: np.ndarray | None = None) -> "DeviceRows":
        """With `bins`, each bin becomes its position among those. Without, the card keeps the rows while they live."""
        if bins is None:
            return device.cached(rows, ("rows", dtype), partial(cls._upload, rows, device, dtype, rows.indices))
        return cls._upload(rows, device, dtype, np.searchsorted(bins, rows.indices))

    @classmethod
    def _upload(cls, rows: sparse.csr_array, device: Device, dtype: Any, bins: np.ndarray) -> "DeviceRows":
        totals = rows.sum(axis=1)
        masses = rows.data / np.repeat(totals, np.diff(rows.indptr))
        arrays = rows.indptr.astype(np.int64), bins.astype(np.int32, copy=False), masses.astype(dtype), totals
        return cls(*map(device.upload, arrays))


class KernelLayout(NamedTuple):
    """The two arguments from which a block makes its kernel, and the bins that they cover, if not all."""

    numbers: Array
    shape: Array
    source_bins: np.ndarray | None = None
    target_bins: np.ndarray | None = None


class PairSize(NamedTuple):
    """What a block needs for a pair. The fields are arrays if the supports' sizes were."""

    threads: Any  # That would each have one place to work on.
    shared_bytes: Any  # That would hold all that an iteration uses.
    scratch_bytes: Any  # That is enough however little shared memory there is.


def pair_size(variant: Variant, geometry: Geometry, n: Any, m: Any) -> PairSize:
    """For a source with `n` bins and a target with `m`."""
    pack = PACK_BYTES // variant.itemsize
    if variant.layout == "matrix":
        threads = np.maximum(n, m)
        height = round_up(n, ROW_GROUP)
        own = round_up(m, pack) * (height + 3)
        frequent = own + FREQUENT_SOURCE_ARRAYS * height
    elif variant.is_on_points:
        assert isinstance(geometry.cost, Points)
        terms = term_count(geometry.cost)
        threads = np.maximum(n, m)
        height = round_up(n, WARP)
        own = (height + round_up(m, WARP)) * (terms + POINT_ARRAYS) + 2 * terms
        frequent = np.minimum(own + SOURCE_ARRAYS * height, MAX_POINT_SHARED_BYTES // variant.itemsize)
        if variant.layout == "point_strips":
            stored = np.maximum(height - pack * variant.block_threads(int(np.max(threads))), 0)
            frequent = frequent + np.where(stored > 0, STORE_ARRAYS * stored + 2 * height, 0)
    else:
        lengths = [round_up(length, _axis_multiple(variant)) for length in geometry.cost.axis_lengths]
        height = np.full(np.shape(n), math.prod(lengths))
        threads = height // pack
        own = (GRID_ARRAYS + variant.has_short_modes * MODES // 2) * height
        frequent = (GRID_ARRAYS + np.where(height <= 1024, FREQUENT_SOURCE_ARRAYS, 1)) * height
        frequent = frequent + sum(length**2 for length in lengths)
    return PairSize(
        threads,
        variant.fixed_shared_bytes + frequent * variant.itemsize,
        (own + SOURCE_ARRAYS * height) * variant.itemsize + ROUNDING_BYTES,
    )


def whole_layout(variant: Variant, geometry: Geometry, device: Device) -> KernelLayout | None:
    """The layout for every bin, which the card keeps. There is none if the card has no room for all of C."""
    if variant.layout != "matrix":
        return device.cached(geometry, (variant.layout, variant.dtype), partial(_grid, variant, geometry, device))
    whole = geometry.whole_on(device, variant.dtype)
    return None if whole is None else _matrix(whole, device)


def layouts_of(variant: Variant, batch: PairBatch, device: Device) -> Iterator[tuple[np.ndarray | slice, KernelLayout]]:
    """Groups of the batch's pairs, each with a layout that covers its bins."""
    if whole := whole_layout(variant, batch.geometry, device):
        yield slice(None), whole
        return
    for which, source_bins, target_bins in batch.compact_groups(block_entries(device)):
        layout = _matrix(batch.geometry.block_on(device, source_bins, target_bins, variant.dtype), device)
        yield which, layout._replace(source_bins=source_bins, target_bins=target_bins)


def point_layout(variant: Variant, geometry: Geometry, points: np.ndarray, device: Device) -> KernelLayout:
    """As `PointCosts` in point_costs.cuh reads it. The points stay in float64 until a block has centred them."""
    cost = geometry.cost
    assert isinstance(cost, Points)
    scaled = (points * scale_for(cost, geometry.reg)).ravel()
    shape = np.array([points.shape[1], term_count(cost), form_of(cost)], np.int32)
    return KernelLayout(device.upload(scaled.view(variant.dtype)), device.upload(shape))


def _matrix(cost: Array, device: Device) -> KernelLayout:
    return KernelLayout(cost, device.upload(np.array([cost.shape[1]], np.int32)))


def _axis_multiple(variant: Variant) -> int:
    """Each axis of a grid is padded to a multiple of this."""
    return TILE_SIDE if variant.layout == "tensor_grid" else PACK_BYTES // variant.itemsize


def _grid(variant: Variant, geometry: Geometry, device: Device) -> KernelLayout:
    """As `GridLayout` in grid_layout.cuh reads it. A place that only pads an axis never has mass."""
    costs = [np.pad(axis, (0, -len(axis) % _axis_multiple(variant)), "edge") for axis in geometry.axis_costs()]
    cost_ranges = reduce(np.add.outer, [cost.max(axis=0) for cost in costs])
    if variant.layout == "log_grid":
        matrices = [*costs, *(np.log(cost, where=cost > 0, out=np.full_like(cost, LOG_OF_ZERO)) for cost in costs)]
    else:
        # The scale goes in before the square, since K alone may underflow even in float64.
        factors = [(np.exp(-cost / 2) * 2 ** (MATRIX_BITS / 2)) ** 2 for cost in costs]
        factors = [np.where(factor < Precision.of(variant.dtype).tiny, 0, factor) for factor in factors]
        matrices = [*factors, *map(np.multiply, factors, costs)]
    parts = [cost_ranges, *matrices]
    if variant.layout == "tensor_grid":  # These are the bands of tensor_axes.cuh.
        parts = [part.reshape(-1, TILE_SIDE, part.shape[1]).swapaxes(1, 2) for part in parts]
    numbers = np.concatenate([part.ravel() for part in parts]).astype(variant.dtype)
    shape = np.array([len(costs), cost_ranges.size, *geometry.cost.axis_lengths], np.int32)
    return KernelLayout(device.upload(numbers), device.upload(shape))
