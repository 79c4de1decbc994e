"""Parquet files and folders of them. A large one is read a few columns at a time, which is how it is stored."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dsink.extras import optional
from dsink.labels import natural_order
from dsink.readers.files import parsing, refuse_name, require_shape
from dsink.readers.frames import FrameTable, values_of
from dsink.readers.hints import Hints
from dsink.samples import source

VECTORS_PER_BATCH = 256


def open_parquet(path: Path, name: str | None, hints: Hints) -> FrameTable:
    refuse_name(path, name)
    with _reading(path):
        table = _LargeParquet(path)
        if hints.role != "pairs":
            require_shape((table.height, len(table.fields)), path, is_held=hints.role == "clouds")
        if hints.role == "clouds" or table.entries() <= source.MAX_LOADED_ENTRIES:
            return FrameTable(table.dataset.to_table().to_pandas(), path, hints.keys)
        return table


def _reading(path: Path) -> Any:
    return parsing(path, "Parquet", optional("pyarrow", "formats").ArrowException, TypeError)


class _LargeParquet(FrameTable):
    """Its `frame` has the headings and the types, and no rows."""

    height: int

    def __init__(self, path: Path) -> None:
        self.path = path
        found = optional("pyarrow.parquet", "formats").ParquetDataset(_for_arrow(path), pre_buffer=False)
        # Dask numbers its parts 0, 1, 2 and so on, and Arrow would put 10 before 2.
        parts = sorted(found.fragments, key=lambda part: natural_order(part.path))
        if not parts:
            raise ValueError("it holds no Parquet file")
        datasets = optional("pyarrow.dataset", "formats")
        filesystem = found.filesystem if path.is_dir() else None  # Asked for that of an open file, Arrow crashes.
        self.dataset = datasets.FileSystemDataset(parts, found.schema, parts[0].format, filesystem)
        self.index_names = (found.schema.pandas_metadata or {}).get("index_columns", [])
        self.fields = [field for field in found.schema if field.name not in self.index_names]
        self.height = sum(part.metadata.num_rows for part in parts)
        super().__init__(found.schema.empty_table().to_pandas(), path)

    def entries(self) -> int:
        """How many values the file holds, if each of its vectors is as long as the first."""
        vectors = [at for at in range(len(self.fields)) if self.height and self._holds_vectors(at)]
        return self.height * (len(self.fields) + sum(np.size(self.column(at).iloc[0]) for at in vectors))

    def _index(self) -> Any:
        with _reading(self.path):
            stored = [name for name in self.index_names if isinstance(name, str)]
            return self.dataset.to_table(stored).to_pandas().index

    def column(self, at: int) -> Any:
        """Of a column of vectors, which may be most of the file, only the start is read."""
        frame = next(self._batches([at], VECTORS_PER_BATCH)) if self._holds_vectors(at) else self._frame([at])
        return frame.iloc[:, 0]

    def values(self, places: Sequence[int]) -> Any:
        if len(places) == 1 and self._holds_vectors(places[0]):
            batches = self._batches(places, VECTORS_PER_BATCH)
            return source.stack(np.asarray(values_of(batch), np.float64) for batch in batches)

        @_reading(self.path)
        def read(start: int, stop: int) -> np.ndarray:
            return np.asarray(values_of(self._frame(places[start:stop])), np.float64).T

        shape = (len(places), self.height)
        # A column of integers that has gaps is read as floats, so the type is known only from the values.
        declared = values_of(self.frame.iloc[:, places]).dtype

        def convert(rows: Any) -> np.ndarray:
            return rows.toarray() if np.isnan(rows.data).any() else rows.toarray().astype(declared, copy=False)

        return source.RowSource(shape, shape[0] * shape[1], read, convert).transpose()

    def cell_blocks(self, places: Sequence[int], rows: int) -> Iterator[list[np.ndarray]]:
        return ([np.asarray(cells) for _, cells in batch.items()] for batch in self._batches(places, rows))

    def _holds_vectors(self, at: int) -> bool:
        return hasattr(self.fields[at].type, "value_field")

    def _frame(self, places: Sequence[int]) -> Any:
        with _reading(self.path):
            table = self.dataset.to_table([self.fields[at].name for at in places], use_threads=False)
            return table.replace_schema_metadata().to_pandas()  # pandas' metadata describes every column, and is slow.

    def _batches(self, places: Sequence[int], rows: int) -> Iterator[Any]:
        parquet = optional("pyarrow.parquet", "formats")
        with _reading(self.path):
            for name in self.dataset.files if self.path.is_dir() else [_for_arrow(self.path)]:
                with parquet.ParquetFile(name, buffer_size=2**20, pre_buffer=False) as file:
                    for batch in file.iter_batches(rows, columns=[self.fields[at].name for at in places]):
                        yield batch.replace_schema_metadata().to_pandas()


def _for_arrow(path: Path) -> Any:
    """A folder as it is, and a file opened, since Arrow takes a name as text only if it is UTF-8."""
    return path if path.is_dir() else optional("pyarrow", "formats").OSFile(os.fsencode(path))
