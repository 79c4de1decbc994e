"""A source's Laplacian, and the energy of a residual in it. `second_order.py` has the method.

The factorisation eliminates one bin after another. A bin's *pivot* is the sum of its weights to the bins that are left,
and its *shares* are those weights over the pivot. Each bin passes its residual on to the later ones in those shares,
and the energy is the sum of what each passes on, squared, over its pivot. Nothing is subtracted while the factors are
found, so they keep their relative accuracy however nearly singular the Laplacian is.
"""

from typing import Any, NamedTuple

import numpy as np

from dsink.solvers.cpu.loops.arguments import RowArrays
from dsink.solvers.cpu.loops.blocks import ONE_SLOT, add_rows
from dsink.solvers.cpu.loops.jit import compiled, entry_point, inlined
from dsink.solvers.cpu.loops.simd import (
    LANES,
    aligned_zeros,
    at_least,
    at_most,
    fma,
    largest,
    load,
    padded,
    smallest,
    splat,
    store,
    total,
)

MAX_FACTORISED_BINS = 640  # Larger factors would push the slab out of the cache.
BAND_ROWS = 8  # This many rows of the cost stay in the first-level cache while the others pass by.

# How the present source's Laplacian is known.
UNKNOWN = 0
BY_DIAGONAL = 1
BY_FACTORS = 2

SOURCE = np.dtype(
    [
        ("form", np.int64),
        ("last", np.int64),  # The last place with mass.
        ("ground", np.int64),  # The heaviest place. It changes places with the last, and is never eliminated.
        ("mass_root", np.float64),  # The root of the energy of a, which bounds that of any error relative to a.
    ]
)


class Laplacian(NamedTuple):
    """What a stage knows of its sources' Laplacians, and the memory for the present one."""

    overlaps: np.ndarray  # Between all the bins of the cost. It is empty if no source is to be factorised.
    bins: np.ndarray  # The bin of the cost for each of the stage's source bins.
    known_resistances: np.ndarray  # For each entry of the sources. It is empty if there are none.
    bins_per_pair: int  # A source repays its factorisation if it has a pair for this many of its bins.
    source: np.ndarray  # One record with the fields of SOURCE.
    resistances: np.ndarray  # If there are factors, these are the inverse roots of the pivots.
    shares: np.ndarray  # It is flat, with a row for each place.
    starts: np.ndarray  # Where each row begins.
    pivots: np.ndarray
    weights: np.ndarray

    @classmethod
    def allocate(cls, n: int, dtype: Any) -> "Laplacian":
        """Room for sources of up to `n` bins, of which nothing is known."""
        resistances, pivots, weights = aligned_zeros((3, padded(n)), dtype)
        return cls(
            overlaps=np.zeros((0, 0), np.float32),
            bins=np.zeros(0, np.int64),
            known_resistances=np.zeros(0, dtype),
            bins_per_pair=0,
            source=np.zeros(1, SOURCE),
            resistances=resistances,
            shares=np.zeros(0, dtype),
            starts=np.zeros(padded(n), np.int64),
            pivots=pivots,
            weights=weights,
        )


@inlined
def repays_factors(support: Any, pairs: Any, bins_per_pair: int) -> Any:
    """Whether a source that fills `support` bins and has this many `pairs` should be factorised."""
    return (support <= MAX_FACTORISED_BINS) & (support <= bins_per_pair * pairs)


@compiled
def place_laplacian(
    laplacian: Laplacian, sources: RowArrays, source: int, pairs: int, a: np.ndarray, spare: np.ndarray, n: int
) -> None:
    """Prepare for a source that has this many `pairs`. Its masses `a` are in the order of its support."""
    first = sources.indptr[source]
    support = sources.indptr[source + 1] - first
    record = laplacian.source[0]
    record.last = support - 1
    if repays_factors(support, pairs, laplacian.bins_per_pair):
        record.form = BY_FACTORS
        _place_weights(laplacian, sources.bins[first:], a, spare, n)
        _eliminate(laplacian, n)
    elif len(laplacian.known_resistances):
        record.form = BY_DIAGONAL
        for i in range(n):
            laplacian.resistances[i] = laplacian.known_resistances[first + i] if i < support else 0.0
    else:
        record.form = UNKNOWN
        return
    for i in range(0, n, LANES):
        store(spare, i, load(a, i))
    record.mass_root = energy_root(laplacian, spare, n)
    if not record.mass_root < np.inf:
        record.form = UNKNOWN


@compiled
def energy_root(laplacian: Laplacian, residual: np.ndarray, n: int) -> float:
    """The root of a residual's energy, or of a bound on it. It overwrites the `residual`."""
    record = laplacian.source[0]
    if record.form == BY_FACTORS:
        residual[record.ground] = residual[record.last]
        for first in range(0, n, LANES):
            store(laplacian.weights, first, load(residual, first))
            _add_block(laplacian, first, residual, 0, first, n)
    squares = splat(residual, 0.0)
    for i in range(0, n, LANES):
        term = load(residual, i) * load(laplacian.resistances, i)
        squares = fma(term, term, squares)
    return np.sqrt(total(squares))


@inlined
def _add_block(laplacian: Laplacian, first: int, row: np.ndarray, start: int, column: int, n: int) -> None:
    """Add the `LANES` rows of shares from `first` on, times their weights, to the `row` that begins at `start`.

    The columns before `column` are left out.
    """
    shares = laplacian.shares[column:]
    add_rows(shares, laplacian.starts, first, row, start + column, n - column, ONE_SLOT, laplacian.weights)


@compiled
def _place_weights(laplacian: Laplacian, bins: np.ndarray, a: np.ndarray, masses: np.ndarray, n: int) -> None:
    """Choose the ground, and fill each row with the graph's weights, from the vector that has its diagonal on."""
    record = laplacian.source[0]
    record.ground = 0
    for i in range(n):
        if a[i] > a[record.ground]:
            record.ground = i
    places = laplacian.starts  # It is not yet needed for the rows.
    for i in range(n):
        place = record.ground if i >= record.last else record.last if i == record.ground else i
        places[i] = laplacian.bins[bins[place]]
        masses[i] = a[place] if i <= record.last else 0.0
    for i in range(n):
        overlaps = laplacian.overlaps[places[i]]
        row = laplacian.shares[i * n :]
        for k in range(i // LANES * LANES, n):
            row[k] = overlaps[places[k]]
        for k in range(i // LANES * LANES, n, LANES):
            store(row, k, load(row, k) * load(masses, k) * masses[i])
    for i in range(n):
        laplacian.starts[i] = i * n


@compiled
def _eliminate(laplacian: Laplacian, n: int) -> None:
    """Turn the weights into shares. Each row then takes in the later ones of its block, so a block applies at once."""
    shares = laplacian.shares
    weights = laplacian.weights
    last = laplacian.source[0].last
    for k in range(n):
        own_block = k // LANES * LANES
        row = shares[k * n :]
        store(weights, own_block, 0.0)
        for i in range(k):
            weights[i] = laplacian.pivots[i] * shares[i * n + k]
        for first in range(0, k, LANES):
            _add_block(laplacian, first, shares, k * n, own_block, n)
        for i in range(own_block, k + 1):
            row[i] = 0.0
        sums = splat(row, 0.0)
        for i in range(own_block, n, LANES):
            sums = sums + load(row, i)
        pivot = total(sums)
        laplacian.pivots[k] = pivot
        laplacian.resistances[k] = 1 / np.sqrt(pivot) if k < last else 0.0
        inverse = 1 / pivot if k < last else 0.0
        for i in range(own_block, n, LANES):
            store(row, i, load(row, i) * inverse)
    for k in range(n - 1, -1, -1):
        own_block = k // LANES * LANES
        store(weights, own_block, load(shares, k * n + own_block))
        _add_block(laplacian, own_block, shares, k * n, own_block, n)


@entry_point
def find_spreads(cost: np.ndarray, spreads: np.ndarray) -> None:
    """Set the spread of each two rows of the cost. Each of its sides is a whole number of vectors long."""
    for band in range(0, len(cost), BAND_ROWS):
        for k in range(0, band + BAND_ROWS, 2):
            for i in range(band, band + BAND_ROWS, 2):
                _two_by_two(cost, i, k, spreads)


@inlined
def _two_by_two(cost: np.ndarray, i: int, k: int, spreads: np.ndarray) -> None:
    """The spreads of the rows i and i + 1 against k and k + 1. Each load then serves two differences."""
    width = cost.shape[1]
    low_00 = low_01 = low_10 = low_11 = splat(cost, np.inf)
    high_00 = high_01 = high_10 = high_11 = splat(cost, -np.inf)
    for j in range(0, width, LANES):
        first = load(cost, i * width + j)
        second = load(cost, (i + 1) * width + j)
        other = load(cost, k * width + j)
        low_00, high_00 = _widened(low_00, high_00, first - other)
        low_10, high_10 = _widened(low_10, high_10, second - other)
        other = load(cost, (k + 1) * width + j)
        low_01, high_01 = _widened(low_01, high_01, first - other)
        low_11, high_11 = _widened(low_11, high_11, second - other)
    spreads[i, k] = spreads[k, i] = largest(high_00) - smallest(low_00)
    spreads[i, k + 1] = spreads[k + 1, i] = largest(high_01) - smallest(low_01)
    spreads[i + 1, k] = spreads[k, i + 1] = largest(high_10) - smallest(low_10)
    spreads[i + 1, k + 1] = spreads[k + 1, i + 1] = largest(high_11) - smallest(low_11)


@inlined
def _widened(low: Any, high: Any, vector: Any) -> tuple[Any, Any]:
    return at_most(low, vector), at_least(high, vector)
