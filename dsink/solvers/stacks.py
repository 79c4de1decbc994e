"""Pairs that each have their own block of the cost, stacked in float64 for the solvers that work in the log domain."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dsink.devices import Array, Device
from dsink.solvers.base import PairBatch
from dsink.solvers.rows import Row

HOST_STACK_ENTRIES = 2**19  # A CPU is fastest on a stack that its cache can keep.
BYTES_PER_STACK_ENTRY = 64  # This counts the temporaries.
FORBIDDEN_COST = 1e300  # It replaces an infinite cost, so that a forbidden move adds 0 to a sum, and not NaN.


class Stack(NamedTuple):
    """Pairs on a device, padded to one shape as `Row.padded` does it."""

    a: Array  # pairs x n
    b: Array  # pairs x m
    cost: Array  # pairs x n x m
    offset: Array

    @classmethod
    def of(cls, batch: PairBatch, device: Device) -> "Stack":
        a = Row.padded(batch.sources, batch.source)
        b = Row.padded(batch.targets, batch.target)
        cost = batch.geometry.blocks_on(device, a.bins, b.bins)
        return cls(device.upload(a.masses), device.upload(b.masses), cost, device.upload(batch.offset))


def similar_sizes(batch: PairBatch, device: Device) -> Iterator[np.ndarray]:
    """Groups of pairs that need little padding, each small enough to stack on the device, or else a single pair."""
    max_entries = HOST_STACK_ENTRIES if device.is_host else device.batch_bytes // BYTES_PER_STACK_ENTRY
    n, m = batch.support_sizes()
    group: list[int] = []
    widest = 0
    for k in np.lexsort((m, n)):
        tallest = int(n[k])
        widest = max(widest, int(m[k]))
        if group and (len(group) + 1) * tallest * widest > max_entries:
            yield np.array(group)
            group = []
            widest = int(m[k])
        group.append(k)
    if group:
        yield np.array(group)


def softmax(xp: Any, logs: Array, axis: int) -> tuple[Array, Array]:
    """exp(logs) scaled to sum 1 along `axis`, and the logarithm of what it summed to."""
    top = xp.max(logs, axis=axis, keepdims=True)
    weights = logs - top
    xp.exp(weights, out=weights)
    sums = weights.sum(axis=axis, keepdims=True)
    weights /= sums
    return weights, (top + xp.log(sums)).squeeze(axis)
