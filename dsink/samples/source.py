"""Matrices that are too large to load, read from disk a block of rows at a time."""

import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from scipy import sparse

from dsink import arrays
from dsink.errors import InputError

MAX_LOADED_ENTRIES = 2**22  # A matrix with more stored entries than this stays on disk.


@dataclass(frozen=True, eq=False)
class RowSource:
    """A matrix on disk. Slicing it gives consecutive rows as a CSR array, which is all that a job needs.

    Attributes
    ----------
    nnz
        About how many entries are stored. It sizes the blocks.
    read
        Gives the rows from a start to a stop.
    convert
        Turns the whole CSR array into the form that `load` returns, such as a dense array.
    """

    shape: tuple[int, int]
    nnz: int
    read: Callable[[int, int], Any]
    convert: Callable[[sparse.csr_array], Any] = sparse.csr_array

    dtype = np.dtype(np.float64)
    ndim = 2

    def __getitem__(self, rows: slice) -> sparse.csr_array:
        start, stop, _ = rows.indices(self.shape[0])
        return sparse.csr_array(self.read(start, stop))

    def load(self) -> Any:
        """The whole matrix, in memory."""
        return self.convert(self[:])

    def loaded_if_small(self) -> Any:
        """The matrix in memory, unless it has more than `MAX_LOADED_ENTRIES` entries."""
        return self.load() if self.nnz <= MAX_LOADED_ENTRIES else self

    def take(self, rows: np.ndarray | None, columns: np.ndarray | None) -> "RowSource":
        """The rows and the columns at these positions. None stands for all."""
        height = self.shape[0] if rows is None else len(rows)
        width = self.shape[1] if columns is None else len(columns)

        def read(start: int, stop: int) -> sparse.csr_array:
            if rows is None:
                block = self[start:stop]
            else:
                wanted = rows[start:stop]
                runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
                block = sparse.vstack([self[run[0] : run[-1] + 1] for run in runs], "csr")
            return block if columns is None else block[:, columns]

        return replace(self, shape=(height, width), nnz=self.nnz * height // self.shape[0], read=read)

    def transpose(self) -> "RowSource":
        """The columns as rows. The first read of a part copies the matrix, column by column, to a temporary file."""

        @cache
        def strips() -> list[RowSource]:
            scratch = _ScratchFile()
            blocks = arrays.row_blocks(self, arrays.rows_per_block(self))
            return [scratch.add(block.T) for _, block in blocks]

        def read(start: int, stop: int) -> Any:
            if stop - start == self.shape[1]:
                return self[:].T
            return sparse.hstack([strip[start:stop] for strip in strips()], "csr")

        return replace(self, shape=self.shape[::-1], read=read)


def from_compressed(values: Any, indices: Any, row_ends: Any, width: int) -> RowSource:
    """A CSR matrix whose three arrays are on disk, in anything that can be sliced."""

    def read(start: int, stop: int) -> sparse.csr_array:
        ends = row_ends[start : stop + 1]
        entries = slice(int(ends[0]), int(ends[-1]))
        return sparse.csr_array((values[entries], indices[entries], ends - ends[0]), (stop - start, width))

    return RowSource((len(row_ends) - 1, width), len(values), read)


def stack(blocks: Iterable[np.ndarray]) -> np.ndarray | RowSource:
    """Dense blocks of rows as one matrix: an array if it is small, and otherwise a copy in a temporary file."""
    blocks = iter(blocks)
    held: list[np.ndarray] = []
    for block in blocks:
        held.append(block)
        if sum(part.size for part in held) > MAX_LOADED_ENTRIES:
            return _stack_on_disk(chain(held, blocks))
    return np.concatenate(held)


def _stack_on_disk(blocks: Iterator[np.ndarray]) -> RowSource:
    scratch = _ScratchFile()
    parts = [scratch.add(block) for block in blocks]
    if len({part.shape[1] for part in parts}) > 1:
        raise ValueError("its rows differ in length")
    starts = np.cumsum([0] + [part.shape[0] for part in parts])

    def read(start: int, stop: int) -> sparse.csr_array:
        overlapping = np.flatnonzero((starts[:-1] < stop) & (starts[1:] > start))
        return sparse.vstack([parts[at][max(start - starts[at], 0) : stop - starts[at]] for at in overlapping], "csr")

    shape = (int(starts[-1]), parts[0].shape[1])
    return RowSource(shape, sum(part.nnz for part in parts), read, sparse.csr_array.toarray)


class _ScratchFile:
    """A temporary file of sparse matrices. The system deletes it when it closes, even if the process is killed."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, block: Any) -> RowSource:
        """Append a matrix, and return the source that reads it back."""
        matrix = sparse.csr_array(block)
        values, indices, row_ends = (self._append(part) for part in (matrix.data, matrix.indices, matrix.indptr))
        return from_compressed(values, indices, row_ends, matrix.shape[1])

    def _append(self, values: np.ndarray) -> "_StoredArray":
        try:
            with self._lock:
                offset = self._file.seek(0, 2)
                self._file.write(values.data)
                self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot copy the input to {tempfile.gettempdir()} ({error.strerror}); set TMPDIR to a larger disk"
            ) from None
        return _StoredArray(self, offset, values.dtype, len(values))

    def read(self, offset: int, size: int) -> bytearray:
        buffer = bytearray(size)
        if sys.platform != "win32":  # Forked processes share the file's position, so none may move it to read.
            os.preadv(self._file.fileno(), [buffer], offset)
            return buffer
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(buffer)
        return buffer


@dataclass(frozen=True)
class _StoredArray:
    """A flat array in a scratch file. It is not mapped, because mapped pages count as the process's memory."""

    file: _ScratchFile
    offset: int
    dtype: np.dtype
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> np.ndarray:
        size = self.dtype.itemsize
        buffer = self.file.read(self.offset + part.start * size, (part.stop - part.start) * size)
        return np.frombuffer(buffer, self.dtype)
