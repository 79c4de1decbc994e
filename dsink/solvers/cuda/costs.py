"""The cost as a CUDA kernel reads it, so that no block need be copied out of one that the card already has."""

from typing import Any

import numpy as np

from dsink.devices import Device
from dsink.solvers.geometry import Geometry


def placed_cost(
    geometry: Geometry, device: Device, first_bins: np.ndarray, second_bins: np.ndarray, is_reversed: bool
) -> tuple[tuple[Any, ...], np.ndarray, np.ndarray]:
    """A float64 array with the cost between these bins, its stride for each side, and the bins' places in it.

    The first bins are the source's, unless it `is_reversed`.
    """
    cost = geometry.whole_on(device, np.float64)
    if cost is None:
        cost = geometry.block_on(device, *((second_bins, first_bins) if is_reversed else (first_bins, second_bins)))
        first_bins = np.arange(len(first_bins))
        second_bins = np.arange(len(second_bins))
    strides = (1, cost.shape[1]) if is_reversed else (cost.shape[1], 1)
    return (cost, *map(np.int64, strides)), first_bins.astype(np.int32), second_bins.astype(np.int32)
