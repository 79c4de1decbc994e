"""Which sources of a stage get the second-order bound, and by which of the two ways in `second_order.py`."""

from functools import partial

import numpy as np

from dsink.solvers.base import PairBatch
from dsink.solvers.cpu.loops.laplacian import Laplacian, find_spreads, repays_factors
from dsink.solvers.cpu.loops.simd import aligned, padded
from dsink.solvers.geometry import Geometry
from dsink.solvers.second_order import overlaps_from, overlaps_under_metric, resistances_by_trace

# A batch repays the overlaps if its plans have this many entries for each entry that finding them reads.
PLAN_ENTRIES_PER_READ = 0.25
METRIC_READS = 64  # Under a metric, an overlap takes as long as this many reads.
BINS_PER_PAIR = 4  # A source repays its factorisation if it has a pair for this many of its bins.
BINS_PER_NEAR_PAIR = 12  # A search's first pairs have small tolerances, and none is dropped, so they gain more.
MIN_TRACE_PAIRS = 8  # A source's two products with the overlaps must be repaid by this many plans of their size.


def laplacian_for(pairs: PairBatch, source_bins: np.ndarray, empty: Laplacian) -> Laplacian:
    """The `empty` one, with all that these pairs repay. The choice depends on them alone, and so do their bits."""
    geometry = pairs.geometry
    bins = geometry.cost.bins
    entries = pairs.plan_entries()
    if entries.sum() < PLAN_ENTRIES_PER_READ * bins**2 * (METRIC_READS if geometry.cost.is_metric else bins):
        return empty
    overlaps = geometry.derived("overlaps", partial(overlaps_of, geometry))
    supports = np.diff(pairs.sources.indptr)
    count = pairs.sources.shape[0]
    dtype = empty.shares.dtype

    laplacian = empty
    are_nearest = pairs.hints is not None and np.isinf(pairs.hints.source_limits).all()
    bins_per_pair = BINS_PER_NEAR_PAIR if are_nearest else BINS_PER_PAIR
    is_factorised = repays_factors(supports, np.bincount(pairs.source, minlength=count), bins_per_pair)
    if is_factorised.any():
        shares = aligned(padded(int(supports[is_factorised].max())) ** 2, dtype)
        laplacian = laplacian._replace(overlaps=overlaps, bins=source_bins, bins_per_pair=bins_per_pair, shares=shares)
    by_trace = ~is_factorised & (np.bincount(pairs.source, entries, count) >= MIN_TRACE_PAIRS * bins**2)
    if by_trace.any():
        rows = pairs.sources[by_trace]
        resistances = np.full(pairs.sources.nnz, np.inf, dtype)
        dense = resistances_by_trace(rows.astype(np.float32).toarray(), overlaps)
        resistances[np.repeat(by_trace, supports)] = dense[
            np.repeat(np.arange(len(dense)), supports[by_trace]), rows.indices
        ]
        laplacian = laplacian._replace(known_resistances=resistances)
    return laplacian


def overlaps_of(geometry: Geometry) -> np.ndarray:
    """The overlap of every two bins, in float32."""
    bins = geometry.cost.bins
    if geometry.cost.is_metric:
        return overlaps_under_metric(geometry)
    side = padded(bins)
    cost = aligned(side**2, np.float32).reshape(side, side)
    cost[:bins, :bins] = geometry.whole
    cost[bins:] = 0
    cost[:, bins:] = cost[:, :1]
    spreads = np.empty_like(cost)
    find_spreads(cost, spreads)
    return overlaps_from(spreads[:bins, :bins], geometry)
