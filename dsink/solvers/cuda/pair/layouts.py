"""What each layout of K needs on the card: its numbers, its rows, and the memory of a block."""

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dsink.costs import Points
from dsink.devices import Array, Device
from dsink.solvers.base import PairBatch
from dsink.solvers.cuda.launch import ROW_GROUP, WARP, round_up
from dsink.solvers.cuda.pair.variants import LOG_OF_ZERO, SOURCE_ARRAYS, Variant
from dsink.solvers.geometry import Geometry, block_entries
from dsink.solvers.point_forms import form_of, term_count
from dsink.solvers.stopping import Precision

PACK_BYTES = 16
ROUNDING_BYTES = 16 * PACK_BYTES  # Each of a block's arrays is rounded up to whole packs.
FREQUENT_SOURCE_ARRAYS = 18  # Those that every iteration uses.
GRID_ARRAYS = 5  # That a grid's layout works in.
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


class Layout(NamedTuple):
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
    elif variant.layout == "points":
        assert isinstance(geometry.cost, Points)
        terms = term_count(geometry.cost)
        threads = np.maximum(n, m)
        height = round_up(n, WARP)
        own = (height + round_up(m, WARP)) * (terms + POINT_ARRAYS) + 2 * terms
        frequent = np.minimum(own + SOURCE_ARRAYS * height, MAX_POINT_SHARED_BYTES // variant.itemsize)
    else:
        places = math.prod(round_up(length, pack) for length in geometry.cost.axis_lengths)
        threads = np.full(np.shape(n), places // pack)
        height = np.full(np.shape(n), round_up(places, ROW_GROUP))
        own = GRID_ARRAYS * height
        frequent = own + np.where(height <= 1024, FREQUENT_SOURCE_ARRAYS * height, 0)
    return PairSize(
        threads,
        variant.fixed_shared_bytes + frequent * variant.itemsize,
        (own + SOURCE_ARRAYS * height) * variant.itemsize + ROUNDING_BYTES,
    )


def whole_layout(variant: Variant, geometry: Geometry, device: Device) -> Layout | None:
    """The layout for every bin, which the card keeps. There is none if the card has no room for all of C."""
    if variant.layout != "matrix":
        return device.cached(geometry, (variant.layout, variant.dtype), partial(_grid, variant, geometry, device))
    whole = geometry.whole_on(device, variant.dtype)
    return None if whole is None else _matrix(whole, device)


def layouts_of(variant: Variant, batch: PairBatch, device: Device) -> Iterator[tuple[np.ndarray | slice, Layout]]:
    """Groups of the batch's pairs, each with a layout that covers its bins."""
    if whole := whole_layout(variant, batch.geometry, device):
        yield slice(None), whole
        return
    for which, source_bins, target_bins in batch.compact_groups(block_entries(device)):
        layout = _matrix(batch.geometry.block_on(device, source_bins, target_bins, variant.dtype), device)
        yield which, layout._replace(source_bins=source_bins, target_bins=target_bins)


def point_layout(variant: Variant, geometry: Geometry, points: np.ndarray, device: Device) -> Layout:
    """As `PointCosts` in point_costs.cuh reads it. The points stay in float64 until a block has centred them."""
    cost = geometry.cost
    assert isinstance(cost, Points)
    scaled = (points * cost.scale_for(geometry.reg)).ravel()
    shape = np.array([points.shape[1], term_count(cost), form_of(cost)], np.int32)
    return Layout(device.upload(scaled.view(variant.dtype)), device.upload(shape))


def _matrix(cost: Array, device: Device) -> Layout:
    return Layout(cost, device.upload(np.array([cost.shape[1]], np.int32)))


def _grid(variant: Variant, geometry: Geometry, device: Device) -> Layout:
    """As `GridLayout` in grid_kernel.cuh reads it. A place that only pads an axis never has mass."""
    pack = PACK_BYTES // variant.itemsize
    costs = [np.pad(axis, (0, -len(axis) % pack), "edge") for axis in geometry.axis_costs()]
    parts = [reduce(np.add.outer, [cost.max(axis=0) for cost in costs])]
    for cost in costs:
        if variant.layout == "log_grid":
            parts += [cost, np.log(cost, where=cost > 0, out=np.full_like(cost, LOG_OF_ZERO))]
            continue
        factor = np.exp(-cost)
        factor[factor < Precision.of(variant.dtype).tiny] = 0
        parts += [factor, factor * cost]
    numbers = np.concatenate([part.ravel() for part in parts]).astype(variant.dtype)
    shape = np.array([len(costs), parts[0].size, *geometry.cost.axis_lengths], np.int32)
    return Layout(device.upload(numbers), device.upload(shape))
