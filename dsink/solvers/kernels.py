"""K as an operator on a batch of scalings, which has one pair a row."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from dsink.costs import Cost
from dsink.devices import Array, Device
from dsink.solvers.geometry import Geometry
from dsink.solvers.stopping import Precision

# These two times are counted in multiply-adds of a large matrix product.
BIN_UPDATE_WORK = 400  # The update of one bin between two products.
AXIS_PRODUCT_WORK = 2  # One multiply-add of the small product along an axis.


class DenseKernel(NamedTuple):
    """K as a matrix on the host. Each column's least cost is taken out, so that its largest entry is 1."""

    entries: np.ndarray
    weighted: np.ndarray  # K * C, entry by entry.
    shifts: np.ndarray  # The cost that was taken out of each column.
    cost_ranges: np.ndarray  # Of each column.

    @classmethod
    def of(cls, cost: np.ndarray, dtype: Any) -> "DenseKernel":
        """The kernel of a float64 block of C."""
        shifts = cost.min(axis=0)
        shifts = np.where(np.isfinite(shifts), shifts, 0.0)
        entries = np.exp(shifts - cost)
        entries = np.where(entries < Precision.of(dtype).tiny, 0.0, entries)  # Denormal numbers are slow.
        weighted = entries * np.where(entries > 0, cost, 0.0)
        return cls(entries.astype(dtype), weighted.astype(dtype), shifts, cost.max(axis=0) - shifts)

    def on_sources(self, which: Array) -> "DenseKernel":
        """The kernel on only some of its source bins."""
        return self._replace(entries=self.entries[which], weighted=self.weighted[which])

    def to_targets(self, u: Array) -> Array:
        return u @ self.entries

    def to_sources(self, v: Array) -> Array:
        return v @ self.entries.T

    def costs_to_targets(self, u: Array) -> Array:
        """The product with K * C. Times v, it adds up to the transport cost."""
        return u @ self.weighted


class SeparableKernel(NamedTuple):
    """K on a grid whose cost is a sum over its axes. It takes one small product an axis, and no d x d matrix.

    No axis's factor exceeds 1. So an entry of K that a flushed factor removes was itself below `tiny`, and what
    underflows between two axes is never magnified by a later one: `underflow_bound` holds as it does for a dense K.
    """

    factors: list[Array]  # Each axis's K, which is symmetric.
    weighted: list[Array]  # Each axis's K * C.
    shifts: np.ndarray  # These are zeros, since every bin is a source bin, and mass that stays there costs nothing.
    cost_ranges: np.ndarray  # Of each column of the whole C.
    multiply: Callable[..., Array]

    @classmethod
    def of(cls, geometry: Geometry, dtype: Any, device: Device) -> "SeparableKernel":
        costs = geometry.axis_costs()
        factors = [np.exp(-cost) for cost in costs]
        for factor in factors:
            factor[factor < Precision.of(dtype).tiny] = 0  # Denormal numbers are slow.
        cost_ranges = reduce(np.add.outer, [cost.max(axis=0) for cost in costs]).ravel()
        return cls(
            [device.upload(factor.astype(dtype)) for factor in factors],
            [device.upload((factor * cost).astype(dtype)) for factor, cost in zip(factors, costs, strict=True)],
            np.zeros(len(cost_ranges)),
            cost_ranges,
            device.multiply,
        )

    @staticmethod
    def is_faster(cost: Cost, source_bins: float, target_bins: float) -> bool:
        """Whether an iteration on the whole grid, axis by axis, beats one with a dense kernel of this size."""
        if not cost.axis_lengths:
            return False
        dense_work = source_bins * target_bins + BIN_UPDATE_WORK * (source_bins + target_bins) / 2
        return cost.bins * (AXIS_PRODUCT_WORK * sum(cost.axis_lengths) + BIN_UPDATE_WORK) < dense_work

    def to_targets(self, u: Array) -> Array:
        for axis, factor in enumerate(self.factors):
            u = self._along(axis, factor, u)
        return u

    def to_sources(self, v: Array) -> Array:
        return self.to_targets(v)

    def costs_to_targets(self, u: Array) -> Array:
        """K * C is a sum with one term for each axis, and the product rule builds it an axis at a time."""
        costs = self._along(0, self.weighted[0], u)
        for axis in range(1, len(self.factors)):
            u = self._along(axis - 1, self.factors[axis - 1], u)
            costs = self._along(axis, self.factors[axis], costs)
            costs = self._along(axis, self.weighted[axis], u, add_to=costs)
        return costs

    def _along(self, axis: int, matrix: Array, rows: Array, add_to: Array | None = None) -> Array:
        """Apply a symmetric `matrix` along one axis of each row's grid, without transposing the rows."""
        stride = math.prod(len(factor) for factor in self.factors[axis + 1 :])
        shape = (-1, len(matrix)) if stride == 1 else (-1, len(matrix), stride)
        factors = (rows.reshape(shape), matrix) if stride == 1 else (matrix, rows.reshape(shape))
        return self.multiply(*factors, None if add_to is None else add_to.reshape(shape)).reshape(rows.shape)


Kernel = DenseKernel | SeparableKernel
