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
        self._ceiling = 0.0
        for band in self._bands():
            part = self.values[band]
            if not (part >= 0).all():
                row, column = np.argwhere(~(part >= 0))[0]
                raise InputError(
                    f"cost[{band.start + row}, {column}] is {part[row, column]:g}; "
                    "every cost must be 0 or more, or inf to forbid the move"
                )
            finite = np.isfinite(part)
            self.has_infinite = self.has_infinite or not finite.all()
            self._ceiling = max(self._ceiling, float(part.max(where=finite, initial=0)))
            # Distances that come from a matrix product differ from their mirror images by rounding.
            self.symmetric = self.symmetric and np.allclose(part, self.values[:, band].T, rtol=1e-6, atol=0)

    def _bands(self) -> Iterator[slice]:
        step = max(1, 2**20 // self.bins)
        return (slice(start, start + step) for start in range(0, self.bins, step))

    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.values[np.ix_(rows, columns)]

    def median(self) -> float:
        picks = np.random.default_rng(0).integers(self.values.size, size=min(self.values.size // 16, 2**18))
        return streamed_median(lambda: ((self.values[band], 1) for band in self._bands()), self.values.flat[picks])

    def ceiling(self) -> float:
        return self._ceiling

    def description(self) -> dict[str, Any]:
        return {"kind": "matrix", "features": self.features} | ({} if self.source == "x" else {"source": self.source})

    def arrays(self) -> dict[str, np.ndarray]:
        return {"values": self.values}
