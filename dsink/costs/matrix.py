"""A cost given entry by entry."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from dsink.arrays import dense_array, real_array
from dsink.costs.base import Cost
from dsink.costs.median import streamed_median
from dsink.devices import require_memory
from dsink.errors import InputError

BAND_ENTRIES = 2**16  # A band of rows stays in the cache while it is checked.
MIN_BAND_ROWS = 32  # A narrower band's mirror image would use little of each line of the cache.
FORBIDDING_RATIO = 100
ROUNDING_SHARE = 1e-5  # This share of the median is a tenth of what the promise allows, and above float32's rounding.


class Matrix(Cost):
    """A d x d array. An infinite entry forbids that move.

    If Features made it, `features` is the metric, and `source` the collection measured.
    """

    def __init__(self, values: Any, features: str | None = None, source: str = "x") -> None:
        self.features = features
        self.source = source
        if sparse.issparse(values):
            raise InputError(
                "cost is sparse, and an entry left out could mean a free move or a forbidden one; "
                "give a dense array with 0 or inf there"
            )
        values = real_array(values, "cost")
        if len(values.shape) != 2 or values.shape[0] != values.shape[1] or not values.shape[0]:
            raise InputError(
                f"cost has shape {values.shape}, but must be square, with a row and a column for each bin; "
                "give the bins' coordinates as Points (--points)"
            )
        self.bins = values.shape[0]
        if not (isinstance(values, np.ndarray) and values.dtype == np.float64 and values.flags.c_contiguous):
            require_memory(8 * self.bins**2, f"a {self.bins:,} x {self.bins:,} cost", "use Grid or Points")
        self.values = dense_array(values, "cost")
        if not self.values.min() >= 0:
            self._round_up_to_zero()
        self.max_diagonal = float(self.values.diagonal().max())
        self._ceiling = 0.0
        for band in self._bands():
            part = self.values[band]
            highest = float(part.max())
            if highest == np.inf:
                self.has_infinite = True
                highest = float(part.max(where=part < np.inf, initial=0))
            self._ceiling = max(self._ceiling, highest)
            # Distances that come from a matrix product differ from their mirror images by rounding.
            mirror = self.values[:, band].T
            if self.symmetric and not np.array_equal(part, mirror):
                self.symmetric = np.allclose(part, mirror, rtol=1e-6, atol=0)

    def _round_up_to_zero(self) -> None:
        """Take negative entries as 0 if they are as small as rounding, as those of 1 - V @ V.T are, or refuse them."""
        row, column = np.unravel_index(self.values.argmin(), self.values.shape)
        least = self.values[row, column]
        if not least >= -ROUNDING_SHARE * self.median():
            raise InputError(
                f"cost[{row}, {column}] is {least:g}; every cost must be 0 or more, or inf to forbid the move"
            )
        require_memory(8 * self.bins**2, f"a copy of the {self.bins:,} x {self.bins:,} cost", "set its negatives to 0")
        self.values = np.maximum(self.values, 0)

    def _bands(self) -> Iterator[slice]:
        step = max(MIN_BAND_ROWS, BAND_ENTRIES // self.bins)
        return (slice(start, start + step) for start in range(0, self.bins, step))

    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.values[np.ix_(rows, columns)]

    def median(self) -> float:
        picks = np.random.default_rng(0).integers(self.values.size, size=min(self.values.size // 16, 2**18))
        return streamed_median([lambda: ((self.values[band], 1) for band in self._bands())], self.values.flat[picks])

    def entry_far_below(self, median: float) -> float:
        """The largest entry below the median, if it is so far below that the median may stand for "forbidden", or 0."""
        largest = 0.0
        for band in self._bands():
            largest = max(largest, float(self.values[band].max(where=self.values[band] < median, initial=0)))
            if FORBIDDING_RATIO * largest > median:
                return 0.0
        return largest

    def ceiling(self) -> float:
        return self._ceiling

    def description(self) -> dict[str, Any]:
        return {"kind": "matrix", "features": self.features} | ({} if self.source == "x" else {"source": self.source})

    def arrays(self) -> dict[str, np.ndarray]:
        return {"values": self.values}
