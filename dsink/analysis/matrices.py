"""What exports and plots need of a stored matrix, and reading it a band at a time. A band is some whole rows."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

MAX_BAND_ENTRIES = 2**24


class StoredMatrix(Protocol):
    """The part of `dsink.Result` that this package uses. It cannot import that class, which is a layer above."""

    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def value(self) -> str: ...
    @property
    def reg(self) -> float | None: ...
    @property
    def row_ids(self) -> np.ndarray: ...
    @property
    def column_ids(self) -> np.ndarray: ...
    def __getitem__(self, key: Any) -> Any: ...


def band_height(width: int, tile: int) -> int:
    """The height of a tile, so that each tile is read once, unless that would take too much memory."""
    return max(1, min(tile, MAX_BAND_ENTRIES // width))


def bands(matrix: StoredMatrix, tile: int, zero_diagonal: bool = False) -> Iterator[tuple[slice, np.ndarray]]:
    """Each band from the top down, with the slice of rows that it holds."""
    height = band_height(matrix.shape[1], tile)
    for top in range(0, matrix.shape[0], height):
        band = matrix[top : top + height]
        if zero_diagonal:
            np.fill_diagonal(band[:, top:], 0)
        yield slice(top, top + len(band)), band


def above_diagonal(matrix: StoredMatrix, tile: int) -> Iterator[np.ndarray]:
    """SciPy's condensed form, in consecutive pieces."""
    height = band_height(matrix.shape[1], tile)
    for top in range(0, matrix.shape[0], height):
        band = matrix[top : top + height, top:]
        yield band[np.triu(np.ones(band.shape, bool), 1)]
