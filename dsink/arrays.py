"""Checking that what a user passes as an array holds real numbers, and reading it a block of rows at a time."""

import math
import mmap
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from dsink.errors import InputError

BLOCK_ENTRIES = 2**21  # A large array is handed on in blocks of about this many entries.
SPAN_BYTES = 2**27  # Where an array's chunks are larger than a block, at most this much is read at a time.
FROM_FILE = "dsink-file-"  # This prefix marks a Dask array that reads a file which dsink opened.


class RaggedError(InputError):
    """What was given as an array is not rectangular, or does not hold numbers."""


def real_array(values: Any, name: str) -> Any:
    """`values` as something with a shape, a real dtype and row slices. Lazy arrays stay lazy."""
    if isinstance(values, np.ma.MaskedArray):
        if np.ma.is_masked(values):
            raise InputError(f"{name} has masked entries; fill them first, with .filled(0) if they are empty")
        values = values.data
    if not isinstance(getattr(values, "dtype", None), np.dtype) or values.dtype == object:
        try:
            values = np.asarray(values)
            values = values.astype(np.float64) if values.dtype == object else values
        except (TypeError, ValueError) as error:
            raise RaggedError(f"{name} must be a rectangular array of real numbers: {str(error).rstrip('.')}") from None
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {values.dtype}")
    return values


def dense_array(values: Any, name: str) -> np.ndarray:
    """`values` in memory, as float64."""
    return np.asarray(in_memory(real_array(values, name)), np.float64, order="C")


def kept_array(values: Any, name: str) -> np.ndarray:
    """As `dense_array`, but no later change to `values` reaches it. An array that cannot change is not copied."""
    is_frozen = isinstance(values, np.ndarray) and values.flags.owndata and not values.flags.writeable
    return np.array(in_memory(real_array(values, name)), np.float64, order="C", copy=None if is_frozen else True)


def in_memory(values: Any) -> np.ndarray:
    """A sparse, a lazy or a NumPy array as a NumPy array, with no needless copy."""
    values = computed(values)
    return values.toarray() if sparse.issparse(values) else np.asarray(values)


def computed(values: Any) -> Any:
    """A Dask array's values, or anything else as it is.

    A file that dsink opened never goes to the active Client, whose workers may not see it, or not exist yet.
    """
    if not hasattr(values, "compute"):
        return values
    layers = getattr(getattr(values, "dask", None), "layers", ())
    if any(str(layer).startswith(FROM_FILE) for layer in layers):
        return values.compute(scheduler="synchronous")
    return values.compute()


def rows_per_block(data: Any) -> int:
    """How many rows hold about `BLOCK_ENTRIES` stored entries."""
    per_row = data.nnz / data.shape[0] if hasattr(data, "nnz") else math.prod(data.shape[1:])
    return max(1, int(BLOCK_ENTRIES / max(per_row, 1)))


def row_blocks(data: Any, step: int) -> Iterator[tuple[int, Any]]:
    """Yield the first row's index and the values of each block of `step` rows, without loading the whole array."""
    chunk_rows = int(np.max((getattr(data, "chunks", None) or [1])[0]))
    block_bytes = step * math.prod(data.shape[1:]) * data.dtype.itemsize
    # Several blocks are read at once where they share a chunk, which would otherwise be decoded again for each.
    span = step * max(1, min(math.ceil(chunk_rows / step), SPAN_BYTES // block_bytes))
    for first in range(0, data.shape[0], span):
        part = computed(data[first : first + span])
        for start in range(0, min(span, data.shape[0] - first), step):
            yield first + start, part if span == step else part[start : start + step]
        _release_pages(data)


def _release_pages(data: Any) -> None:
    """Drop the pages read from a mapped file, which limits such as Slurm's count as this process's memory."""
    if isinstance(data, np.memmap) and data.mode in ("r", "r+", "w+"):  # Mode "c" would lose its changes.
        while isinstance(data, np.ndarray):
            data = data.base
        if isinstance(data, mmap.mmap) and sys.platform != "win32":
            data.madvise(mmap.MADV_DONTNEED)
