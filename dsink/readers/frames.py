"""pandas' DataFrames."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from dsink.errors import InputError, warn
from dsink.extras import optional
from dsink.labels import as_text, is_positional, listed, shortened
from dsink.readers.columns import assign_columns, headed_as_labels, is_label_heading
from dsink.readers.hints import NONE, Hints
from dsink.readers.review import review
from dsink.readers.selection import Axis, select
from dsink.readers.table import Table
from dsink.readers.text.notation import CellKind, count, is_padded

NUMERIC = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")  # As pandas infers types.
FRAME = "the DataFrame"
JUDGED_CELLS = 400


def from_frame(frame: Any, hints: Hints, origin: object = FRAME) -> Table:
    """Columns of numbers are bins. The ids are the index, or if that only counts, the first column of labels."""

    def values_at(places: list[int]) -> Any:
        return values_of(frame if places == [*range(frame.shape[1])] else frame.iloc[:, places])

    return from_columns(frame, frame.index, lambda at: frame.iloc[:, at], values_at, hints, origin)


def from_columns(
    frame: Any,
    index: Any,
    column_at: Callable[[int], Any],
    values_at: Callable[[list[int]], Any],
    hints: Hints,
    origin: object,
) -> Table:
    """As `from_frame`, for columns that may be on disk.

    `frame` gives the headings and the types. `column_at` gives one column as a Series, and `values_at`
    gives several as a matrix.
    """
    ids = None if is_positional(map(str, index)) else as_text(index)
    headings = as_text(frame.columns)
    if ids and hints.id_column not in (*headings, NONE):
        hints = replace(hints, id_column=None)  # It means the index, which is a column once the frame is saved as text.
    axis = Axis(origin, "column", headings, len(headings), hints)
    chosen = set(axis.chosen() or range(axis.count))
    kinds = [dtype.kind for dtype in frame.dtypes]
    others = [at for at, kind in enumerate(kinds) if kind not in "biuf"]
    text = {at for at in others if _holds_labels(column_at(at), axis, at, is_wanted=at in chosen)}
    # A frame's owner can move labels to its index, but a file is taken as it comes.
    labels = sorted(text if origin is FRAME else text.union(headed_as_labels(axis)))
    first_cells = as_text(column_at(0).iloc[:JUDGED_CELLS]) if 0 in labels else []
    columns = assign_columns(axis, labels, text, first_cells=first_cells, has_index=ids is not None)
    if columns.ids is not None:
        ids = as_text(column_at(columns.ids))
    try:
        data = values_at(columns.values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{origin} is not a table of numbers: {shortened(str(error), 200)}") from None
    if data.shape[1] != len(columns.values):  # The one column of values holds a vector in each row.
        return select(Table(data, ids), origin, replace(hints, columns=None, drop_columns=None))
    booleans = [axis.name(at) for at in columns.values if kinds[at] == "b"]
    if 0 < 2 * len(booleans) < len(columns.values) and hints.columns is None:
        warn(
            f"{origin}: True counts as 1 in {listed(booleans)}; if those are labels, give {hints.flag('drop-columns')}"
        )
    table = Table(data, ids, [axis.name(at) for at in columns.values])
    return review(table, columns, first_cells=lambda: as_text(column_at(0)), is_file=origin is not FRAME)


def _holds_labels(column: Any, axis: Axis, at: int, is_wanted: bool) -> bool:
    """Whether a column of objects holds labels. One that is wanted, and holds numbers as text, is refused."""
    if optional("pandas", "formats").api.types.infer_dtype(column) in NUMERIC or not len(column):
        return False
    if np.ndim(column.iloc[0]):
        return False
    cells = as_text(column.iloc[:JUDGED_CELLS])
    if 2 * count(CellKind.NUMBER, cells) <= len(cells) or is_padded(cells) or is_label_heading(axis.name(at)):
        return True
    if not is_wanted or str(axis.hints.id_column) in (axis.name(at), str(at + 1)):
        return True
    raise InputError(
        f'column "{shortened(axis.name(at))}" of {axis.origin} holds numbers as text, such as "{shortened(cells[0])}"; '
        f"convert it to numbers, or if they are labels, make it the index or give "
        f"{axis.hints.flag('id-column', at + 1)} or {axis.hints.flag('drop-columns', axis.term(at))}"
    )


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
