"""A source's slow modes, and the products with them. `acceleration/preconditioner.py` has the method."""

from typing import Any, NamedTuple

import numpy as np

from dsink.solvers.acceleration.preconditioner import DAMPING, MIN_SQUARED_LENGTH, MODES
from dsink.solvers.cpu.loops.blocks import ONE_SLOT, add_rows, row_products
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.simd import LANES, aligned_zeros, fma, load, splat, store, total


class Modes(NamedTuple):
    vectors: np.ndarray  # It is flat, and has `MODES` rows as long as the source.
    starts: np.ndarray  # Where each row begins.
    gains: np.ndarray  # Row k is what a unit of mode k in a step adds to each mode.
    parts: np.ndarray  # Of the last field that was projected, its part in each mode.
    additions: np.ndarray

    @classmethod
    def allocate(cls, n: int, dtype: Any) -> "Modes":
        return cls(
            vectors=aligned_zeros((MODES * n,), dtype),
            starts=np.zeros(MODES, np.int64),
            gains=aligned_zeros((MODES, MODES), dtype),
            parts=aligned_zeros((MODES,), dtype),
            additions=aligned_zeros((MODES,), dtype),
        )


@compiled
def project(modes: Modes, state: np.ndarray, field: int, n: int) -> None:
    """Set `parts` from the field that begins at `field`, which is already weighted by a."""
    for mode in range(0, MODES, LANES):
        store(modes.parts, mode, row_products(modes.vectors, modes.starts, mode, state, field, n, ONE_SLOT))


@compiled
def add_gains(modes: Modes, state: np.ndarray, field: int, n: int) -> None:
    """Add the gains times `parts`, as a sum of modes, to the field that begins at `field`."""
    for first in range(0, MODES, LANES):
        additions = splat(state, 0.0)
        for mode in range(MODES):
            additions = fma(load(modes.gains, mode * MODES + first), modes.parts[mode], additions)
        store(modes.additions, first, additions)
        add_rows(modes.vectors, modes.starts, first, state, field, n, ONE_SLOT, modes.additions)


@compiled
def place_basis(modes: Modes, basis: np.ndarray, source_bins: np.ndarray, a: np.ndarray, n: int) -> None:
    """Make the basis orthonormal on a source, and orthogonal to a constant. A vector that adds nothing becomes 0."""
    for mode in range(MODES):
        modes.starts[mode] = mode * n
        vector = modes.vectors[mode * n : (mode + 1) * n]
        mean = 0.0
        for i in range(n):
            vector[i] = basis[mode, source_bins[i]] if a[i] > 0 else 0.0
            mean += a[i] * vector[i]
        first_squared_length = _inner_product(vector, vector, a, n)
        for i in range(0, n, LANES):
            store(vector, i, load(vector, i) - mean)
        for earlier in range(mode):
            other = modes.vectors[earlier * n :]
            part = _inner_product(vector, other, a, n)
            for i in range(0, n, LANES):
                store(vector, i, fma(load(other, i), -part, load(vector, i)))
        squared_length = _inner_product(vector, vector, a, n)
        scale = 1 / np.sqrt(squared_length) if squared_length > MIN_SQUARED_LENGTH * first_squared_length else 0.0
        for i in range(0, n, LANES):
            store(vector, i, load(vector, i) * scale)


@inlined
def _inner_product(left: np.ndarray, right: np.ndarray, a: np.ndarray, n: int) -> float:
    sums = splat(a, 0.0)
    for i in range(0, n, LANES):
        sums = fma(load(left, i) * load(a, i), load(right, i), sums)
    return total(sums)


@compiled
def rates_to_gains(gains: np.ndarray) -> None:
    """Replace the matrix J by inverse(I - J / (1 + DAMPING)) - I, by Gauss-Jordan elimination."""
    for row in range(MODES):
        for column in range(MODES):
            gains[row, column] = (row == column) - gains[row, column] / (1 + DAMPING)
    for pivot in range(MODES):
        inverse = 1 / gains[pivot, pivot]
        gains[pivot, pivot] = 1.0
        for column in range(MODES):
            gains[pivot, column] *= inverse
        for row in range(MODES):
            if row != pivot:
                ratio = gains[row, pivot]
                gains[row, pivot] = 0.0
                for column in range(MODES):
                    gains[row, column] -= ratio * gains[pivot, column]
    for mode in range(MODES):
        gains[mode, mode] -= 1
