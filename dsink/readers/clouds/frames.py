"""A DataFrame as a table with one point a row."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dsink.errors import warn
from dsink.extras import optional
from dsink.labels import as_text, shortened
from dsink.readers.clouds.table import Column, PointTable, feature_places
from dsink.readers.files import parsing
from dsink.readers.frames import JUDGED_CELLS, NUMERIC, values_of
from dsink.readers.hints import Hints
from dsink.readers.selection import Axis
from dsink.readers.table import Table
from dsink.readers.text.notation import CellKind, count, is_padded


def from_frame(frame: Any, origin: object, keys: Sequence[str], hints: Hints) -> PointTable:
    """A pandas, Polars, Arrow or Dask table. A key may also be a level of the index."""
    frame = frame.to_pandas() if hasattr(frame, "to_pandas") else frame
    frame = frame.compute() if hasattr(type(frame), "compute") else frame
    if levels := [name for name in keys if name in frame.index.names and name not in frame.columns]:
        frame = frame.reset_index(levels)
    axis = Axis(origin, "column", as_text(frame.columns), frame.shape[1], hints)
    is_numeric = [_holds_numbers(column, hints) for _, column in frame.items()]
    places = feature_places(axis, is_numeric, keys)
    others = frame.iloc[:, [at for at in range(axis.count) if at not in places]]
    if hints.columns is None:
        _warn_of_numbers_as_text(others, origin, keys)
    with parsing(origin, "a table of numbers", TypeError):
        points = values_of(frame.iloc[:, places])
    names = [axis.name(at) for at in places] if points.shape[1] == len(places) else None  # Or a column of vectors.
    table = PointTable.of_array(Table(points, None, names), origin, Hints(), columns_of(others))
    return table._replace(may_hold_labels=hints.columns is None)


def _holds_numbers(column: Any, hints: Hints) -> bool:
    """Truth values count only if they are chosen, and categories never do."""
    if column.dtype.kind in "biuf":
        return column.dtype.kind != "b" or hints.columns is not None
    if column.dtype != object or not len(column):
        return column.dtype == object
    kind = optional("pandas", "formats").api.types.infer_dtype(column)
    return (kind in NUMERIC and kind != "boolean") or isinstance(column.iloc[0], np.ndarray | list)


def _warn_of_numbers_as_text(others: Any, origin: object, keys: Sequence[str]) -> None:
    """Warn of a feature that a decimal comma or a stray word has turned into text."""
    for name, column in others.items():
        if str(name) in keys or column.dtype.kind != "O" or column.dtype.name == "category":
            continue
        cells = as_text(column.iloc[:JUDGED_CELLS])
        is_varied = 2 * len({*cells}) > len(cells) and not all(cell.isdecimal() for cell in cells)
        if is_varied and 2 * count(CellKind.NUMBER, cells) > len(cells) and not is_padded(cells):
            warn(
                f'column "{shortened(str(name))}" of {origin} holds numbers as text, such as "{shortened(cells[0])}", '
                "and is left out; convert it to numbers if it is a feature"
            )


def columns_of(frame: Any) -> dict[str, Column]:
    columns = {}
    for name, column in frame.items():
        with suppress(TypeError):  # A column of lists cannot name or describe a sample.
            codes, values = column.factorize()
            columns[as_text([name])[0]] = Column(codes, values.to_numpy(object if values.dtype.kind in "mM" else None))
    return columns
