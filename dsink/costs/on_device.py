"""Blocks of a cost between coordinates, computed on a GPU, so that only the coordinates are uploaded."""

from typing import Any

import numpy as np

from dsink.devices import Array, Device

PRODUCT_DIMENSIONS = 16  # From this many coordinates on, a matrix product is faster than taking differences.
CANCELLATION_SHARE = 1e-6  # A squared distance under this share of a squared length has lost its digits in a product.
BYTES_PER_DIFFERENCE = 64  # This counts the temporaries.


def distances_on(
    device: Device, owner: object, points: np.ndarray, rows: np.ndarray, columns: np.ndarray, metric: str
) -> Array:
    """The `euclidean`, `sqeuclidean` or `cityblock` distances between some of the points, in float64.

    The device keeps the points for as long as `owner` lives, if it has room.
    """
    if points.nbytes <= device.batch_bytes:
        uploaded = device.cached(owner, "points", lambda: device.upload(points))
        first = uploaded[device.upload(rows)]
        second = uploaded[device.upload(columns)]
    else:
        first = device.upload(points[rows])
        second = device.upload(points[columns])
    if metric == "cityblock" or points.shape[1] < PRODUCT_DIMENSIONS:
        block = _summed_differences(device.xp, first, second, squared=metric != "cityblock")
    else:
        block = _squares_by_product(device, first, second)
    return device.xp.sqrt(block) if metric == "euclidean" else block


def _summed_differences(xp: Any, first: Array, second: Array, squared: bool) -> Array:
    total = xp.zeros((len(first), len(second)))
    for axis in range(first.shape[1]):
        differences = first[:, axis, None] - second[:, axis]
        total += differences * differences if squared else xp.abs(differences)
    return total


def _squares_by_product(device: Device, first: Array, second: Array) -> Array:
    """Where two points nearly coincide the product cancels, so those entries are taken from differences."""
    centre = first.mean(axis=0)
    left = first - centre
    right = second - centre
    squared_lengths = (left * left).sum(axis=1, keepdims=True)
    squares = (-2 * left) @ right.T + squared_lengths + (right * right).sum(axis=1)
    rows, columns = device.xp.nonzero(squares <= CANCELLATION_SHARE * squared_lengths)
    step = max(1, device.batch_bytes // (BYTES_PER_DIFFERENCE * first.shape[1]))
    for start in range(0, len(rows), step):
        i = rows[start : start + step]
        j = columns[start : start + step]
        differences = first[i] - second[j]
        squares[i, j] = (differences * differences).sum(axis=1)
    return squares
