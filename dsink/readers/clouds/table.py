"""A table with one point a row, as every format gives it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dsink.arrays import in_memory, real_array
from dsink.devices import require_memory
from dsink.errors import InputError
from dsink.labels import as_text, key, listed, shortened
from dsink.readers.hints import Hints
from dsink.readers.selection import Axis, select
from dsink.readers.table import Table


class Column(NamedTuple):
    """A column that is not a feature. Row i holds `values[codes[i]]`, or nothing if its code is -1."""

    codes: np.ndarray
    values: np.ndarray

    @classmethod
    def of_numbers(cls, numbers: np.ndarray) -> "Column":
        values, codes = np.unique(numbers, return_inverse=True)
        return cls(np.where(np.isnan(numbers), -1, codes), values)

    def at(self, rows: np.ndarray) -> list[Any]:
        """These rows' values, as JSON can hold them."""
        return [None if code < 0 else plain(self.values[code]) for code in self.codes[rows].tolist()]


def plain(value: Any) -> Any:
    """A finite number, a truth value or a text. A whole number is an integer, however the table held it."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    return value if isinstance(value, int) else as_text([value])[0]


class PointTable(NamedTuple):
    """The columns of numbers that may be features, with their names if they have any, and the other columns."""

    origin: object
    points: np.ndarray
    names: Sequence[str] | None
    others: dict[str, Column]
    may_hold_labels: bool = False  # Whether nothing but their being numbers says that the columns are features.
    lines: np.ndarray | None = None  # The line of each row in a text file.

    @classmethod
    def of_array(cls, table: Table, origin: object, hints: Hints, others: dict[str, Column]) -> "PointTable":
        """The chosen columns of an array, in memory."""
        table = select(table, origin, hints)
        size = f"{' x '.join(f'{length:,}' for length in table.shape)} coordinates"
        require_memory(16 * math.prod(table.shape), f"{origin}, with {size},", "give rep= or columns= (--columns)")
        points = in_memory(real_array(table.data, str(origin)))
        names = None if table.column_names is None else as_text(table.column_names)
        return cls(origin, points[:, None] if points.ndim == 1 else points, names, others)

    def describe_row(self, row: int) -> str:
        return f"row {row} of {self.origin}" if self.lines is None else f"line {self.lines[row]} of {self.origin}"

    def without(self, places: Sequence[int]) -> "PointTable":
        """The table with the features at `places` among its other columns."""
        if not places:
            return self
        assert self.names is not None
        moved = {self.names[at]: Column.of_numbers(self.points[:, at]) for at in places if self.names[at]}
        names = [name for at, name in enumerate(self.names) if at not in places]
        return self._replace(points=np.delete(self.points, places, axis=1), names=names, others=self.others | moved)


def find_column(name: str, names: Sequence[str], origin: object) -> int:
    """The position of the column that `by` or `weights` names."""
    found = [at for at, heading in enumerate(names) if key(heading) == key(name)]
    if len(found) > 1:
        raise InputError(f'{origin} has {len(found)} columns named "{shortened(name)}"; rename all but one')
    if not found:
        alike_first = sorted(names, key=lambda heading: key(name).casefold() not in heading.casefold())
        choices = f"give one of {listed(alike_first, 8)}" if names else "its columns have no names"
        raise InputError(f'{origin} has no column "{shortened(name)}"; {choices}')
    return found[0]


def feature_places(axis: Axis, is_numeric: Sequence[bool], keys: Sequence[str]) -> list[int]:
    """The columns of numbers that the user's options leave, apart from `keys`, which group and weigh the points."""
    taken = {find_column(name, axis.names or (), axis.origin) for name in keys}
    chosen = [at for at in axis.chosen() or range(axis.count) if at not in taken]
    text = [at for at in chosen if not is_numeric[at]]
    if text and axis.wanted is not None:
        raise InputError(
            f"{axis.describe(text[0])} of {axis.origin} does not hold numbers; leave it out of columns= (--columns)"
        )
    if len(text) == len(chosen):
        raise InputError(f"{axis.origin} has no column of numbers to take as a feature")
    return [at for at in chosen if is_numeric[at]]
