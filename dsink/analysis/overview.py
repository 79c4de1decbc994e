"""A matrix of any size reduced to the pixels of a picture, and an order of its rows that shows clusters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy
from scipy import sparse
from scipy.spatial.distance import cdist, squareform

from dsink.analysis.matrices import StoredMatrix
from dsink.tiling import Tile, Tiling

MAX_CLUSTERED_ROWS = 4096  # A larger matrix is ordered by a sample of half as many rows.
LANDMARKS = 64  # The number of random columns by whose values such a matrix's rows are compared.
ROWS_PER_STEP = 2048  # How many rows are compared with the sample at once, which bounds the memory.

Orders = tuple[np.ndarray, np.ndarray]  # The positions of the rows, and of the columns, in the order to draw them.


class Overview(NamedTuple):
    """For each pixel, which covers a block of pairs: their mean value, and the shares unfinished and flagged."""

    means: np.ndarray
    unfinished: np.ndarray
    flagged: np.ndarray


class Pooling(NamedTuple):
    """The pixels that a tile's rows or columns fall in, and the matrix that sums those of each pixel."""

    pixels: np.ndarray
    summing: sparse.csr_array


def overview(
    read: Callable[[Tile], np.ndarray], tiling: Tiling, done: np.ndarray, orders: Orders, pixels: int
) -> Overview:
    """Reduce a matrix to at most `pixels` a side. It reads each tile in the mask `done` once, one at a time."""
    row_pixels = _pixel_of_each(orders[0], pixels)
    column_pixels = _pixel_of_each(orders[1], pixels)
    row_poolings = _poolings(row_pixels, tiling.size)
    column_poolings = _poolings(column_pixels, tiling.size)
    pairs = np.outer(np.bincount(row_pixels), np.bincount(column_pixels))
    sums, finished, flagged = np.zeros((3, *pairs.shape))

    def add(values: np.ndarray, rows: Pooling, columns: Pooling) -> None:
        block = np.ix_(rows.pixels, columns.pixels)
        finished[block] += np.outer(rows.summing.sum(axis=1), columns.summing.sum(axis=1))
        is_flagged = np.isnan(values)
        if is_flagged.any():
            flagged[block] += rows.summing @ is_flagged @ columns.summing.T
            values = np.where(is_flagged, 0, values)
        sums[block] += rows.summing @ values @ columns.summing.T

    for row, column in np.argwhere(done).tolist():
        values = read(Tile(row, column))
        add(values, row_poolings[row], column_poolings[column])
        if tiling.mirrored and row != column:
            add(values.T, row_poolings[column], column_poolings[row])
    means = np.divide(sums, finished - flagged, out=np.full(pairs.shape, np.nan), where=finished > flagged)
    return Overview(means, 1 - finished / pairs, flagged / pairs)


def _pixel_of_each(order: np.ndarray, pixels: int) -> np.ndarray:
    return np.argsort(order) * min(pixels, len(order)) // len(order)


def _poolings(pixel_of_each: np.ndarray, tile_size: int) -> list[Pooling]:
    """A pooling for each tile along one side of the matrix."""
    poolings = []
    for start in range(0, len(pixel_of_each), tile_size):
        pixels, which = np.unique(pixel_of_each[start : start + tile_size], return_inverse=True)
        summing = sparse.csr_array((np.ones(len(which)), (which, np.arange(len(which)))))
        poolings.append(Pooling(pixels, summing))
    return poolings


def clustered_orders(matrix: StoredMatrix, against_itself: bool) -> tuple[Orders, np.ndarray | None]:
    """The leaves of a hierarchical clustering, for the rows and the columns, and its tree if that has every row."""
    hierarchy = scipy.cluster.hierarchy  # SciPy loads this on first use, which keeps opening a result quick.
    rows, columns = matrix.shape
    if against_itself and 1 < rows <= MAX_CLUSTERED_ROWS:
        distances = _without_nan(matrix[:, :])
        condensed = squareform((distances + distances.T) / 2, checks=False)
        condensed -= condensed.min(initial=0)  # A divergence can be negative, and a linkage must not be.
        tree = hierarchy.linkage(condensed, "average")
        order = hierarchy.leaves_list(tree)
        return (order, order), tree
    row_order = _order_by_landmarks(matrix[:, _random_positions(columns, LANDMARKS)])
    if against_itself:
        return (row_order, row_order), None
    return (row_order, _order_by_landmarks(matrix[_random_positions(rows, LANDMARKS)].T)), None


def _order_by_landmarks(distances: np.ndarray) -> np.ndarray:
    """Cluster a sample of the rows by their distances to the landmarks, and put each other row beside its nearest."""
    if len(distances) < 2:
        return np.arange(len(distances))
    distances = _without_nan(distances)
    sample = distances[_random_positions(len(distances), MAX_CLUSTERED_ROWS // 2)]
    sample = sample[scipy.cluster.hierarchy.leaves_list(scipy.cluster.hierarchy.linkage(sample, "ward"))]
    nearest = [
        cdist(distances[start : start + ROWS_PER_STEP], sample).argmin(axis=1)
        for start in range(0, len(distances), ROWS_PER_STEP)
    ]
    return np.argsort(np.concatenate(nearest), kind="stable")


def _random_positions(length: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(length, min(length, most), replace=False))


def _without_nan(values: np.ndarray) -> np.ndarray:
    """The values, with their mean in place of each pair that has none."""
    known = np.isfinite(values)
    return np.where(known, values, values[known].mean() if known.any() else 0)
