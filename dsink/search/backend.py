"""Where a search finds its bounds and selects among them: on a GPU, by the `search` kernel, or else on the host."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from dsink.devices import CPU, Array, Device
from dsink.solvers.array import bounds, smallest
from dsink.solvers.base import CheckCancelled
from dsink.solvers.cuda import search as cuda
from dsink.solvers.cuda.launch import SEARCH
from dsink.solvers.geometry import WHOLE_BINS, Geometry
from dsink.solvers.kernels import SeparableKernel


class DualBounds(Protocol):
    """What bounds some rows against any others. `solvers/array/bounds.py` has the method."""

    def __getitem__(self, part: slice) -> "DualBounds":
        """The bounds of some consecutive rows."""

    def against(self, others: Any, check_cancelled: CheckCancelled) -> Array:
        """A bound for each of these rows against each of `others`, which are of the same class."""


def has_dense_bounds(geometry: Geometry, support: float) -> bool:
    """Whether the bound of a row that fills about this many bins can be kept over every bin."""
    return geometry.cost.bins <= WHOLE_BINS or SeparableKernel.is_faster(geometry.cost, support, support)


class SearchBackend(NamedTuple):
    """The bounds stay on `device`, and only the places of the chosen candidates come back."""

    device: Device

    @classmethod
    def on(cls, device: Device) -> "SearchBackend":
        """The backend of a search whose pairs are solved on this device."""
        return cls(device if SEARCH in device.kernels else CPU)

    def dual_bounds(self, rows: sparse.csr_array, geometry: Geometry, as_targets: bool, is_dense: bool) -> DualBounds:
        if self.device.is_host:
            return (bounds.DenseDualBounds if is_dense else bounds.SparseDualBounds)(rows, geometry, as_targets)
        kind = cuda.CudaDenseBounds if is_dense else cuda.CudaSparseBounds
        return self.device.run(lambda: kind(self.device, rows, geometry, as_targets))

    def lower_bounds(
        self,
        queries: DualBounds,
        candidates: DualBounds,
        offsets: tuple[np.ndarray, np.ndarray],
        skipped: np.ndarray,
        check_cancelled: CheckCancelled,
    ) -> Array:
        """The `combined_bounds` of each query against each candidate."""

        def work() -> Array:
            sides = queries.against(candidates, check_cancelled), candidates.against(queries, check_cancelled)
            if self.device.is_host:
                return bounds.combined_bounds(*sides, *offsets, skipped)
            return cuda.combined_bounds(self.device, *sides, *offsets, skipped)

        return self.device.run(work)

    def shortlist(
        self, matrix: Array, rows: np.ndarray, limits: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `take_smallest` of `solvers/array/smallest.py`, with the entries that equal a limit too.

        After their rows and their columns come the entries themselves, or on a GPU -inf.
        """
        with np.errstate(over="ignore"):
            limits = np.nextafter(limits.astype(matrix.dtype), np.inf)
        if not self.device.is_host:
            row, column = self.device.run(lambda: cuda.take_smallest(self.device, matrix, rows, limits, count))
            return row, column, np.full(len(row), -np.inf)
        row, column = smallest.smallest_places(matrix, rows, limits, count)
        entries = matrix[row, column].astype(np.float64)
        matrix[row, column] = np.inf
        return row, column, entries
