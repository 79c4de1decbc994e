"""Arrays that stay in their files until their rows are wanted."""

import math
import uuid
from typing import Any

import numpy as np

from dsink.arrays import BLOCK_ENTRIES, FROM_FILE, SPAN_BYTES
from dsink.errors import InputError

MAX_LENGTH = 2**36  # Dask lists an array's chunks before anything else can look at its shape.


def lazy_file(stored: Any, stored_chunks: tuple[int, ...] | None = None) -> Any:
    """A Zarr or HDF5 array, or xarray's view of one, as a Dask array, which `computed` reads in this process."""
    if max(stored.shape, default=0) > MAX_LENGTH:
        raise InputError(f"an array of {max(stored.shape):,} rows or columns is past the limit of {MAX_LENGTH:,}")
    import dask.array  # It is slow to load, and most inputs do without it.

    # Each Dask chunk holds whole rows, and whole stored chunks too unless those run far down the array.
    stored_chunks = stored_chunks or stored.chunks
    chunk_rows = stored_chunks[0] if stored_chunks else 1
    width = max(1, math.prod(stored.shape[1:]))
    rows = min(max(1, BLOCK_ENTRIES // width // chunk_rows) * chunk_rows, max(1, SPAN_BYTES // 8 // width))
    chunks = (rows, *stored.shape[1:])[: len(stored.shape)]
    meta = np.empty((0,) * len(stored.shape), stored.dtype)
    return dask.array.from_array(stored, chunks=chunks, name=FROM_FILE + uuid.uuid4().hex, getitem=_read, meta=meta)


def _read(stored: Any, index: tuple[slice, ...]) -> np.ndarray:
    return np.asarray(stored[index])
