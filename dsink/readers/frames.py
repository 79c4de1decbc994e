"""pandas' DataFrames, and the Parquet files that hold them."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from dsink.errors import InputError
from dsink.extras import optional
from dsink.labels import as_text, is_positional
from dsink.readers.files import note_left_out, parsing, refuse_name
from dsink.readers.table import Table
from dsink.readers.text.notation import ID_HEADING, Kind, count, is_padded

NUMERIC = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")  # as pandas infers types


def read_parquet(path: Path, name: str | None) -> Table:
    refuse_name(path, name)
    pandas, arrow = optional("pandas", "formats"), optional("pyarrow", "formats")
    with parsing(path, "Parquet", arrow.ArrowException):
        frame = pandas.read_parquet(path)
    # A file, unlike a frame, cannot be told by its user which numbers are labels.
    for heading in {*frame.columns[:1], *frame.columns[-1:]} if frame.shape[1] > 1 else ():
        if ID_HEADING.fullmatch(str(heading)):
            frame[heading] = frame[heading].astype(str)
    return from_frame(frame, path)


def from_frame(frame: Any, source: object = "the DataFrame") -> Table:
    """Columns of numbers are bins. The ids are the index, or if that only counts, the first column of text."""
    ids: Any = as_text(frame.index)
    ids = None if is_positional(ids) else ids
    others = [at for at, dtype in enumerate(frame.dtypes) if dtype.kind not in "biuf"]
    labels = [at for at in others if _holds_labels(frame.iloc[:, at], source)]
    if labels:
        unused = labels if ids else labels[1:]
        ids = ids or as_text(frame.iloc[:, labels[0]])
        note_left_out(source, "columns that hold labels", frame.columns[unused])
        frame = frame.iloc[:, np.delete(np.arange(frame.shape[1]), labels)]
    try:
        if frame.shape[1] == 1 and len(frame) and np.ndim(frame.iloc[0, 0]) == 1:
            return Table(np.stack(frame.iloc[:, 0].tolist()), ids)  # a column of vectors
        return Table(_values(frame), ids, as_text(frame.columns))
    except (TypeError, ValueError) as error:
        raise InputError(f"{source} is not a table of numbers: {error}") from None


def _holds_labels(column: Any, source: object) -> bool:
    if optional("pandas", "formats").api.types.infer_dtype(column) in NUMERIC or not len(column):
        return False
    if np.ndim(column.iloc[0]):
        return False
    cells = as_text(column.iloc[:400])
    if 2 * count(Kind.NUMBER, cells) <= len(cells) or is_padded(cells) or ID_HEADING.fullmatch(str(column.name)):
        return True
    raise InputError(
        f'column "{column.name}" of {source} holds numbers as text, such as "{cells[0]}"; '
        "convert it to numbers, or make it the index if they are ids"
    )


def _values(frame: Any) -> Any:
    if not any(hasattr(dtype, "fill_value") for dtype in frame.dtypes):
        plain = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes)
        return frame.to_numpy() if plain else frame.astype("Float64").to_numpy(np.float64, na_value=np.nan)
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
