"""The resistances of `second_order.py`, found on the card and kept there for as long as their rows live."""

from functools import partial

import numpy as np

from dsink.devices import Array, Gpu
from dsink.solvers.base import PairBatch
from dsink.solvers.cuda.launch import LAPLACIAN, MAX_THREADS, ROW_THREADS, WARP, kernel_on, row_threads
from dsink.solvers.cuda.pair.launches import max_scratch_bytes
from dsink.solvers.cuda.pair.layouts import DeviceRows
from dsink.solvers.geometry import Geometry
from dsink.solvers.second_order import GAMMA_ROUNDING, OVERLAP_MARGIN, has_second_order, spread_rounding

MIN_PAIRS_PER_ROW = 32  # Rows with fewer pairs than this do not repay their resistances.
MAX_FACTORISED_BINS = 512
BINS_PER_TARGET = 0.5  # A source repays its factorisations if it has this many bins for each target, or fewer.
ROWS_PER_PROCESSOR = 2  # Of one launch. Each has its own scratch.
SHARED_BYTES = 2 * MAX_THREADS // WARP * 16 * 4  # For the sums over a block.

CONSTANTS = {
    "LAPLACIAN_THREADS": ROW_THREADS,
    "OVERLAP_MARGIN": OVERLAP_MARGIN,
    "GAMMA_ROUNDING": GAMMA_ROUNDING,
    "GOOD_GAMMA": 1 / 8,  # If the trace proves this much, factorising would gain little.
    "LOW_GAMMA_BITS": -9,  # The guesses of gamma lie between 2 to these two powers.
    "HIGH_GAMMA_BITS": -1,
    "GAMMA_TRIALS": 4,
}


def resistances_for(batch: PairBatch, pair_count: int, device: Gpu) -> Array | None:
    """A float32 number for each entry of the batch's sources, if `pair_count` of their pairs would repay them."""
    pays = pair_count >= MIN_PAIRS_PER_ROW * batch.sources.shape[0]
    if not (pays and has_second_order(batch) and LAPLACIAN in device.kernels):
        return None
    if batch.geometry.whole_on(device, np.float32) is None:
        return None
    most_factorised = min(int(BINS_PER_TARGET * batch.targets.shape[0]), MAX_FACTORISED_BINS)
    key = "resistances", batch.geometry
    return device.cached(batch.sources, key, partial(find_resistances, batch, most_factorised, device))


def find_resistances(batch: PairBatch, most_factorised: int, device: Gpu) -> Array:
    """A source that fills more than `most_factorised` bins gets only what the trace proves."""
    geometry = batch.geometry
    overlaps = device.cached(geometry, "overlaps", partial(_overlaps, geometry, device))
    rows = DeviceRows.of(batch.sources, device, "float32")
    sizes = np.diff(batch.sources.indptr)
    side = int(sizes.max(where=sizes <= most_factorised, initial=1))
    step = ROWS_PER_PROCESSOR * device.card.limits.processors
    step = max(min(step, max_scratch_bytes(device) // (4 * side**2)), 1)
    scratch = device.xp.empty((step, side, side), dtype="float32")
    resistances = device.xp.empty(batch.sources.nnz, dtype="float32")
    kernel = kernel_on(device, LAPLACIAN, "find_resistances", "float32", **CONSTANTS)
    threads = row_threads(4 * int(sizes.max()))
    for first in range(0, len(sizes), step):
        arguments = (
            rows.starts[first:], rows.bins, rows.masses, overlaps,
            np.int32(geometry.cost.bins), np.int32(side), scratch, resistances,
        )  # fmt: skip
        kernel((min(step, len(sizes) - first),), (threads,), arguments, shared_mem=SHARED_BYTES)
    return resistances


def _overlaps(geometry: Geometry, device: Gpu) -> Array:
    bins = geometry.cost.bins
    overlaps = device.xp.empty((bins, bins), dtype="float32")
    numbers = np.int32(bins), np.int32(geometry.cost.is_metric), np.float32(spread_rounding(geometry))
    kernel = kernel_on(device, LAPLACIAN, "find_overlaps", "float32", **CONSTANTS)
    kernel((bins,), (row_threads(bins),), (geometry.whole_on(device, np.float32), *numbers, overlaps))
    return overlaps
