"""A table as its file holds it, before anything says whether it is histograms, clouds or pairs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from dsink.headings import is_annotation, is_id_heading
from dsink.labels import as_text, shortened
from dsink.readers.hints import Hints
from dsink.readers.text.notation import MISSING, CellKind, is_amount, is_padded, kind_of


class ColumnKind(Enum):
    NUMBERS = "numbers"
    TEXT = "text"
    PADDED = "holds numbers with leading zeros, as ids do"
    MIXED = "is only partly numbers"
    BLANK = "is empty"

    @classmethod
    def of(cls, cells: Sequence[str]) -> "ColumnKind":
        filled = [cell for cell in {*cells} if not MISSING.fullmatch(cell.strip())]
        numbers = sum(kind_of(cell) is CellKind.NUMBER for cell in filled)
        if not filled:
            return cls.MIXED if any(map(str.strip, cells)) else cls.BLANK
        if numbers == len(filled):
            return cls.PADDED if is_padded(filled) else cls.NUMBERS
        return cls.MIXED if numbers or 2 * sum(map(is_amount, filled)) > len(filled) else cls.TEXT


class Column(NamedTuple):
    """A column of labels. Row i holds `values[codes[i]]`, or nothing if its code is -1."""

    codes: np.ndarray
    values: np.ndarray

    def texts(self) -> list[str]:
        return np.array([*as_text(self.values), ""], object)[self.codes].tolist()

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


class TableContents(NamedTuple):
    """Some columns of numbers as a matrix, which stays on disk if it is large, and some columns of labels."""

    values: Any
    labels: dict[int, Column]
    lines: np.ndarray | None = None  # The line of each row in a text file.


class RawTable(ABC):
    """Text, a sheet, Parquet or a DataFrame. Columns go by their positions.

    Attributes
    ----------
    origin
        The file, or what else messages call the table.
    kinds
        What each column holds. In a text file that is known only for the first lines, until `read` has seen the rest.
    height
        The number of rows, if the file declares it.
    """

    origin: object
    headings: list[str] | None
    kinds: list[ColumnKind]
    height: int | None = None

    @property
    def index(self) -> list[str] | None:
        """The names that a DataFrame has for its rows, unless they only count."""
        return None

    @property
    def first_filled(self) -> int:
        """The first column that is not empty."""
        return next((at for at, kind in enumerate(self.kinds) if kind is not ColumnKind.BLANK), 0)

    @abstractmethod
    def first_cells(self, at: int) -> list[str]:
        """The top of a column, as it is written."""

    @abstractmethod
    def read(self, numbers: Sequence[int], labels: Sequence[int]) -> TableContents: ...

    @abstractmethod
    def cell_blocks(self, places: Sequence[int], rows: int) -> Iterator[list[np.ndarray]]:
        """Some columns as they are, about `rows` rows at a time."""

    def typed(self, column: Column, as_written: bool = False) -> Column:
        """In a format without types, labels with their gaps, and unless `as_written` as numbers or truth values."""
        return column

    def place_of(self, row: int) -> str:
        """Where one of the `first_cells` is, for a message."""
        return f"in row {row + 1}"

    def share_of_words(self, at: int) -> float:
        """How many of the first cells that are filled are neither numbers nor amounts, such as ND."""
        cells = [cell for cell in self.first_cells(at) if not MISSING.fullmatch(cell.strip())]
        words = sum(kind_of(cell) is CellKind.TEXT and not is_amount(cell) for cell in cells)
        return words / len(cells) if cells else 1.0

    def names_rows(self, at: int) -> bool:
        """Whether there is such a column, of text that never repeats."""
        if at >= len(self.kinds) or self.kinds[at] is not ColumnKind.TEXT:
            return False
        cells = self.first_cells(at)
        return len({*cells}) == len(cells)

    def is_read_as_numbers(self, at: int, hints: Hints) -> bool:
        """Whether a column holds numbers or must, since the user chose it. To choose them all is to choose no label."""
        if self.kinds[at] is ColumnKind.NUMBERS or hints.columns is None:
            return self.kinds[at] is ColumnKind.NUMBERS
        is_spare = self.kinds[at] is ColumnKind.BLANK or hints.keeps_every_column
        return not is_spare or self.fault(at) is not None

    def fault(self, at: int, among_features: bool = False, may_be_labels: bool = True) -> str | None:
        """Why a column that is not plain numbers cannot be left out as labels either."""
        kind = self.kinds[at]
        heading = self.headings[at] if self.headings else ""
        if kind in (ColumnKind.NUMBERS, ColumnKind.TEXT):
            return None
        is_headed_as_labels = bool(heading or kind is ColumnKind.BLANK) and is_annotation(heading, among_features)
        holds_labels = kind is not ColumnKind.MIXED or is_id_heading(heading) or self.share_of_words(at) >= 1 / 2
        if is_headed_as_labels and holds_labels and may_be_labels:
            return None
        if kind is not ColumnKind.MIXED:
            return kind.value
        cells = self.first_cells(at)
        odd = next((row for row, cell in enumerate(cells) if kind_of(cell) is not CellKind.NUMBER), None)
        if odd is None:
            return f'holds numbers as text, such as "{shortened(cells[0])}", which must be converted'
        return f'{kind.value}: it holds "{shortened(cells[odd].strip())}" {self.place_of(odd)}'
