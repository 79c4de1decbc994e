"""Parquet files and folders of them. A large one is read a few columns at a time, which is how it is stored."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dsink.extras import optional
from dsink.readers.files import parsing, refuse_name
from dsink.readers.frames import from_columns, from_frame, values_of
from dsink.readers.hints import Hints
from dsink.readers.table import Table
from dsink.samples import source

VECTORS_PER_BATCH = 256


def read_parquet(path: Path, name: str | None, hints: Hints) -> Table:
    refuse_name(path, name)
    with parsing(path, "Parquet", optional("pyarrow", "formats").ArrowException):
        file = _LargeParquet(path)
        if file.entries() <= source.MAX_LOADED_ENTRIES:
            return from_frame(whole_frame(path), hints, path)
        index = file.dataset.read([], use_pandas_metadata=True).to_pandas().index
        return from_columns(file.empty_frame, index, file.column_at, file.values_at, hints, path)


def whole_frame(path: Path) -> Any:
    return optional("pandas", "formats").read_parquet(_for_arrow(path))


def dataset_at(path: Path) -> Any:
    return optional("pyarrow.parquet", "formats").ParquetDataset(_for_arrow(path), pre_buffer=False)


def _for_arrow(path: Path) -> Any:
    """A folder as it is, and a file opened, since Arrow takes a name as text only if it is UTF-8."""
    return path if path.is_dir() else optional("pyarrow", "formats").OSFile(os.fsencode(path))


class _LargeParquet:
    """The columns of a Parquet dataset, by their positions in the DataFrame that it holds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.parquet = optional("pyarrow.parquet", "formats")
        self.dataset = dataset_at(path)
        index_names = (self.dataset.schema.pandas_metadata or {}).get("index_columns", [])
        self.fields = [field for field in self.dataset.schema if field.name not in index_names]
        self.height = sum(fragment.metadata.num_rows for fragment in self.dataset.fragments)

    @cached_property
    def empty_frame(self) -> Any:
        """A frame with the headings and the types, and no rows."""
        return self.dataset.schema.empty_table().to_pandas()

    def entries(self) -> int:
        """How many values the file holds, if each of its vectors is as long as the first."""
        vectors = [at for at in range(len(self.fields)) if self.height and self._holds_vectors(at)]
        return self.height * (len(self.fields) + sum(np.size(self.column_at(at).iloc[0]) for at in vectors))

    def column_at(self, at: int) -> Any:
        """A column as a Series. Of a column of vectors, which may be most of the file, only the start is read."""
        frame = next(self._batches(at)) if self._holds_vectors(at) else self._frame([at])
        return frame.iloc[:, 0]

    def values_at(self, places: list[int]) -> Any:
        if len(places) == 1 and self._holds_vectors(places[0]):
            return source.stack(np.asarray(values_of(batch), np.float64) for batch in self._batches(places[0]))

        @parsing(self.path, "Parquet", optional("pyarrow", "formats").ArrowException, TypeError)
        def read(start: int, stop: int) -> np.ndarray:
            return np.asarray(values_of(self._frame(places[start:stop])), np.float64).T

        shape = (len(places), self.height)
        # A column of integers that has gaps is read as floats, so the type is known only from the values.
        declared = values_of(self.empty_frame.iloc[:, places]).dtype

        def convert(rows: Any) -> np.ndarray:
            return rows.toarray() if np.isnan(rows.data).any() else rows.toarray().astype(declared, copy=False)

        return source.RowSource(shape, shape[0] * shape[1], read, convert).transpose()

    def _holds_vectors(self, at: int) -> bool:
        return hasattr(self.fields[at].type, "value_field")

    def _frame(self, places: list[int]) -> Any:
        table = self.dataset.read([self.fields[at].name for at in places], use_threads=False)
        return table.replace_schema_metadata().to_pandas()  # pandas' metadata describes every column, and is slow.

    def _batches(self, at: int) -> Iterator[Any]:
        for name in self.dataset.files if self.path.is_dir() else [_for_arrow(self.path)]:
            with self.parquet.ParquetFile(name, buffer_size=2**20, pre_buffer=False) as file:
                for batch in file.iter_batches(VECTORS_PER_BATCH, columns=[self.fields[at].name]):
                    yield batch.replace_schema_metadata().to_pandas()
