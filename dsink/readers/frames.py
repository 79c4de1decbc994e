"""DataFrames of pandas, Polars, Arrow and Dask."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from dsink.extras import optional
from dsink.headings import is_annotation
from dsink.labels import as_text, is_positional
from dsink.readers.files import parsing
from dsink.readers.raw import Column, ColumnKind, RawTable, TableContents

NUMERIC = ("integer", "floating", "mixed-integer-float", "decimal")  # As pandas infers types.
FIRST_CELLS = 400


class FrameTable(RawTable):
    """`keys` names any columns that may be levels of the index."""

    def __init__(self, frame: Any, origin: object, keys: Sequence[str] = ()) -> None:
        frame = frame if hasattr(frame, "iloc") else frame.to_pandas()
        frame = frame.compute() if hasattr(type(frame), "compute") else frame
        if levels := [name for name in keys if name in frame.index.names and name not in frame.columns]:
            frame = frame.reset_index(levels)
        self.frame = frame
        self.origin = origin
        self.headings = as_text(frame.columns)

    @cached_property
    def kinds(self) -> list[ColumnKind]:  # type: ignore[override]
        types = [dtype.kind for dtype in self.frame.dtypes]
        are_all_truths = {*types}.isdisjoint("iuf")  # Presence and absence are masses too, but not beside counts.
        kinds = [
            ColumnKind.NUMBERS if kind in "iuf" or (kind == "b" and are_all_truths) else _kind_of(self.column(at))
            for at, kind in enumerate(types)
        ]
        for at in {0, len(types) - 1} if types else ():  # pandas reads a spare separator as a column of NaN.
            if types[at] == "f" and is_annotation(str(self.frame.columns[at])) and self.column(at).isna().all():
                kinds[at] = ColumnKind.BLANK
        return kinds

    @cached_property
    def index(self) -> list[str] | None:
        index = self._index()
        if hasattr(index, "step") and (index.start, index.step) == (0, 1):
            return None
        is_left_over = index.name is None and index.dtype.kind in "iu" and self.names_rows(0)  # As after a sort.
        return None if is_left_over or is_positional(map(str, index)) else as_text(index)

    def _index(self) -> Any:
        return self.frame.index

    def column(self, at: int) -> Any:
        return self.frame.iloc[:, at]

    def values(self, places: Sequence[int]) -> Any:
        return values_of(self.frame if [*places] == [*range(self.frame.shape[1])] else self.frame.iloc[:, places])

    def first_cells(self, at: int) -> list[str]:
        return as_text(self.column(at).iloc[:FIRST_CELLS])

    def read(self, numbers: Sequence[int], labels: Sequence[int]) -> TableContents:
        try:
            values = self.values(numbers)
        except (TypeError, ValueError):
            for at in numbers:  # This finds the column to name.
                with parsing(f'column "{self.frame.columns[at]}" of {self.origin}', "numbers", TypeError):
                    values_of(self.column(at).to_frame())
                    if np.ndim(self.column(at).iloc[0]):
                        raise TypeError(
                            "it holds lists, which are read only from a table with no other numbers"
                        ) from None
            raise
        return TableContents(values, {at: labels_of(self.column(at)) for at in labels})

    def cell_blocks(self, places: Sequence[int], rows: int) -> Iterator[list[np.ndarray]]:
        columns = [np.asarray(self.column(at)) for at in places]
        return ([cells[start : start + rows] for cells in columns] for start in range(0, len(self.frame), rows))


def _kind_of(column: Any) -> ColumnKind:
    """What a column holds whose type is not one of numbers. Numbers as text are refused, unless they are labels."""
    if not len(column) or isinstance(column.iloc[0], np.ndarray | list):
        return ColumnKind.NUMBERS
    if column.dtype == object and optional("pandas", "formats").api.types.infer_dtype(column) in NUMERIC:
        return ColumnKind.NUMBERS
    kind = ColumnKind.TEXT if column.dtype.kind in "mM" else ColumnKind.of(as_text(labels_of(column).values))
    if column.dtype.name == "category" and kind in (ColumnKind.NUMBERS, ColumnKind.PADDED):
        return (
            ColumnKind.TEXT if kind is ColumnKind.PADDED or is_annotation(str(column.name), True) else ColumnKind.MIXED
        )
    return ColumnKind.MIXED if kind is ColumnKind.NUMBERS else kind


def labels_of(column: Any) -> Column:
    try:
        codes, values = column.factorize()
    except TypeError:  # Lists and dicts cannot be hashed.
        codes, values = column.map(str).factorize()
    return Column(codes, values.to_numpy(object if values.dtype.kind in "mM" else None))


def values_of(frame: Any) -> Any:
    """A frame of numbers, or of one column of vectors, as an array. It is sparse if any column is."""
    if frame.shape[1] == 1 and len(frame) and np.ndim(frame.iloc[0, 0]) == 1:
        return np.stack(frame.iloc[:, 0].tolist())
    if not any(hasattr(dtype, "fill_value") for dtype in frame.dtypes):
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes):
            values = frame.to_numpy()
            if values.dtype != object:  # Booleans beside numbers give objects.
                return values
        return frame.astype("Float64").to_numpy(np.float64, na_value=np.nan)
    rows, masses = zip(*(_entries(column.array) for _, column in frame.items()), strict=True)
    ends = np.cumsum([0, *map(len, rows)])
    return sparse.csc_array((np.concatenate(masses, dtype=np.float64), np.concatenate(rows), ends), frame.shape)


def _entries(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """Where a column of a sparse frame has mass, and how much."""
    # pandas fills a frame that it makes from a SciPy matrix of floats with NaN, where that had zeros.
    if hasattr(column, "sp_index") and not column.fill_value > 0 and not column.fill_value < 0:
        return column.sp_index.to_int_index().indices, column.sp_values
    values = np.asarray(column, np.float64)
    return np.flatnonzero(values), values[values != 0]
