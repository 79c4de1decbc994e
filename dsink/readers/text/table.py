"""CSV, TSV and other tables of text, as spreadsheets and scripts in any country save them."""

import csv
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from dsink.arrays import BLOCK_ENTRIES
from dsink.errors import InputError, warn
from dsink.labels import from_cell, listed, shortened
from dsink.readers.columns import assign_columns, headed_as_labels
from dsink.readers.files import parsing, refuse_name
from dsink.readers.foreign import refuse_foreign_text, refuse_geo
from dsink.readers.hints import Hints
from dsink.readers.review import review, with_first_column_as_ids
from dsink.readers.selection import Axis, select
from dsink.readers.table import Table
from dsink.readers.text.layout import Layout, is_doubtful_header, is_mostly_numbers
from dsink.readers.text.lines import Line, find_separator, opening_lines, read_lines
from dsink.readers.text.notation import NOTATIONS, TO_PYTHON, CellKind, count, is_padded, is_text, marks_of, number
from dsink.readers.text.vectors import read_vectors, vector_format
from dsink.samples.source import stack

HEAD_LINES = range(40, 400)  # The layout is judged from this many lines: the fewer, the longer they are.
HEAD_CELLS = 100_000


def read_text(path: Path, name: str | None, hints: Hints) -> Table:
    """A table or word vectors, in a text file that may be gzipped."""
    refuse_name(path, name)
    with reading_text(path, hints):
        opening = opening_lines(path, hints)
        refuse_foreign_text(path, opening)
        if sizes := vector_format(path, opening, hints):
            return select(read_vectors(path, sizes, hints), path, hints)
        lines, separator = text_lines(path, hints)
        try:
            return TextTable(path, lines, separator, hints).read()
        except InputError:
            refuse_geo(path, opening)
            raise


@contextmanager
def reading_text(path: Path, hints: Hints) -> Iterator[None]:
    """Turn any fault in decoding or splitting a text file into a short message."""
    if hints.decimal not in (None, *NOTATIONS):
        raise InputError(f"--decimal must be . or , and not {hints.decimal!r}")
    with parsing(path, "a table", csv.Error, LookupError):
        try:
            yield
        except UnicodeError as error:
            raise InputError(
                f"{path} is not {hints.encoding or 'UTF-8'} text ({error}); "
                "save it as CSV UTF-8, or give --encoding, such as cp1252 or utf-16"
            ) from None


def text_lines(path: Path, hints: Hints) -> tuple[Callable[[], Iterator[Line]], str]:
    """What starts a new reading of a text table, and the separator of its cells."""
    separator = find_separator(opening_lines(path, hints), hints)
    return partial(read_lines, path, separator, hints), separator


class TextCells(ABC):
    """Turns lines of cells into numbers. A subclass finds the `layout`, and chooses the columns that hold values.

    `lines` starts a new reading of the file. `separator` is None for a workbook, whose numbers have decimal points.
    """

    layout: Layout

    def __init__(self, path: Path, lines: Callable[[], Iterator[Line]], separator: str | None, hints: Hints) -> None:
        self.path = path
        self.lines = lines
        self.separator = separator
        self.hints = hints
        self.head = self._head()

    @cached_property
    def width(self) -> int:
        return len(self.layout.columns)

    def choose_values(self, places: list[int]) -> None:
        self.value_places = places
        self._pick_values = itemgetter(*places, 0)  # The extra cell makes even one value a tuple.

    def _head(self) -> list[Line]:
        head = []
        cells = 0
        for line in islice(self.lines(), HEAD_LINES.stop):
            head.append(line)
            cells += len(line.cells)
            if cells > HEAD_CELLS and len(head) >= HEAD_LINES.start:
                break
        return head

    def _data_lines(self) -> Iterator[Line]:
        for line in self.lines():
            is_prose = line.is_comment and not is_mostly_numbers(line, self.width)
            if line.number >= self.layout.start and not is_prose:
                yield line

    def body(self) -> Iterator[Line]:
        """The lines of data, each as wide as the table."""
        header = self.layout.header
        for line in self._data_lines():
            if header and line.cells == header.cells and not marks_of(line.cells[0]):
                raise InputError(f"line {line.number} of {self.path} repeats the header; delete that line")
            if len(line.cells) > self.width:
                fix = f"put quotes around any cell that contains {self.separator!r}" if self.separator else "clear them"
                raise InputError(
                    f"line {line.number} of {self.path} has {len(line.cells)} cells, and the table has {self.width} "
                    f"columns; {fix}"
                )
            line.cells.extend([""] * (self.width - len(line.cells)))
            yield line

    def numbers(self, line: Line) -> list[float]:
        cells = self._pick_values(line.cells)[:-1]
        text = "".join(cells)
        mark = self.decimal_mark if "." in text or "," in text else "."
        # Python's own parser is many times faster, but takes 1_000 for a number.
        if "_" not in text and ("," if mark == "." else ".") not in text:
            with suppress(ValueError):
                return [*map(float, cells if mark == "." else (cell.replace(",", ".") for cell in cells))]
        values = [number(cell, mark) for cell in cells]
        return [
            self.other_number(line, column, mark) if value is None else value
            for column, value in zip(self.value_places, values, strict=True)
        ]

    @abstractmethod
    def other_number(self, line: Line, column: int, mark: str) -> float:
        """What a cell that is no number stands for. It raises if the table cannot have such a cell."""

    @cached_property
    def decimal_mark(self) -> str:
        """The mark in the first number that can be read in only one way. 1.234 and 1,234 can be read in two."""
        if self.separator is None:
            return "."
        doubtful: dict[str, tuple[int, str]] = {}
        has_whole = False
        for line in self.body():
            for cell in self._pick_values(line.cells)[:-1]:
                marks = marks_of(cell)
                if len(marks) == 1:
                    return marks[0]
                used = [mark for mark in marks if mark in cell]
                if used:
                    doubtful.setdefault(used[0], (line.number, cell.strip()))
                else:
                    has_whole = has_whole or cell.strip() != "0"
        # Where points group thousands, cells are not separated by commas, and small numbers have no point.
        points_are_decimal = self.separator in ", " or (self.separator != ";" and not has_whole)
        if not doubtful or ("," not in doubtful and points_are_decimal):
            return "."
        if self.hints.decimal:
            return self.hints.decimal
        place, cell = doubtful.get(",") or doubtful["."]
        point, comma = (f"{float(cell.translate(TO_PYTHON[mark])):g}" for mark in NOTATIONS)
        raise InputError(
            f'line {place} of {self.path} holds "{cell}", and no other number shows the decimal mark; '
            f"give --decimal . to read it as {point}, or --decimal , to read it as {comma}"
        )


class TextTable(TextCells):
    """A table of histograms, a cost or points. It is read a block at a time, so that it need not fit in memory."""

    def __init__(self, path: Path, lines: Callable[[], Iterator[Line]], separator: str | None, hints: Hints) -> None:
        super().__init__(path, lines, separator, hints)
        head = self.head
        self.layout = Layout.of(path, head, hints)
        self.width = len(self.layout.columns)
        if self._has_spare_row():
            hints = replace(hints, header=self.layout.start)
            self.layout = Layout.of(path, head, hints)
        self.layout.report_skipped(path, head, hints)
        self.axis = Axis(path, "column", self.layout.names, self.width, hints)
        # These columns are blank in the head. They are left out, but only if they stay blank.
        blank = {at for at, cells in enumerate(self.layout.columns) if not any(map(str.strip, cells))}
        self.blank = sorted(blank.intersection(self.axis.chosen() or blank))
        text = self._text_columns()
        first = min({*range(self.width)} - blank, default=0)
        labels = self._labels(text, blank, first)
        self.columns = assign_columns(self.axis, labels, text, first_cells=self.layout.columns[first], empty=blank)
        self.choose_values(self.columns.values)

    def read(self) -> Table:
        columns = self.columns
        leading: list[str] = []  # The ids, or else the first column, which may yet turn out to hold them.
        data = stack(self._blocks(leading))
        names = self.layout.names and [self.layout.names[at] for at in columns.values]
        table = Table(data, None if columns.ids is None else leading, names)
        self._warn_of_marked_rows(leading)
        if self._begins_with_padded_ids(leading):
            table, columns = with_first_column_as_ids(table, columns, leading)
        return review(table, columns, first_cells=lambda: leading, first_line=self.layout.start)

    def _has_spare_row(self) -> bool:
        """Whether the shape of a cost or of points shows that a first row of numbers is a header."""
        if self.hints.role == "histograms" or self.hints.header is not None or self.layout.names:
            return False
        body = self.layout.body
        columns = self.layout.columns
        has_corner = is_text(columns[0][:1]) and not count(CellKind.TEXT, columns[0][1:])
        # A cost's diagonal is zero, so it shows on which line the costs begin.
        diagonal = [cells[at + 1] for at, cells in enumerate(columns[: len(body) - 1])]
        starts_lower = self.hints.role == "cost" and {number(cell, ".") for cell in diagonal} == {0}
        if not (has_corner or starts_lower or is_doubtful_header(body)):
            return False
        rows = sum(1 for _ in self._data_lines()) - 1
        if self.hints.role == "points":
            return rows == self.hints.bins
        width = sum(not is_text(cells) and not is_padded(cells) and any(cells) for cells in columns)
        return rows == width or (has_corner and rows == width - 1)  # Below a corner, the first column may hold ids.

    def _text_columns(self) -> set[int]:
        """The columns that hold text, numbers with leading zeros, or under a label's heading mostly marks like NA."""
        cells = self.layout.columns
        text = {at for at in range(self.width) if is_text(cells[at])}
        if self.hints.id_column is not None:
            return text
        text |= {at for at in headed_as_labels(self.axis) if 2 * count(CellKind.NUMBER, cells[at]) < len(cells[at])}
        padded = {at for at in range(self.width) if is_padded(cells[at])}
        return text | padded if 2 * len(padded) <= self.width else text

    def _labels(self, text: set[int], blank: set[int], first: int) -> list[int]:
        """The columns that seem to hold labels, with the best to take for ids first. `first` is the first not blank."""
        unique = {at for at, cells in enumerate(self.layout.columns) if len(set(cells)) == len(cells)}
        headed = set(headed_as_labels(self.axis))
        if self.layout.names and not self.layout.names[first]:
            headed.add(first)
        return sorted((text | headed) - blank, key=lambda at: (at not in unique, at not in headed, at))

    def _warn_of_marked_rows(self, ids: list[str]) -> None:
        """Warn of the few rows that begin with #, which their author may have meant to leave out."""
        marked = [name for name in ids if name.startswith("#")]
        is_settled = self.hints.rows is not None or self.hints.drop_rows is not None
        if 0 < 2 * len(marked) < len(ids) and not self.columns.ids and not is_settled:
            warn(
                f"{self.path}: rows that begin with # are kept as data: {listed(marked)}. If they are comments, give "
                f"{self.hints.flag('drop-rows', '#*')}; if not, {self.hints.flag('rows', ':')} silences this"
            )

    def _begins_with_padded_ids(self, first_cells: list[str]) -> bool:
        """Whether a number such as 007, further down than the head, shows that the first column holds ids."""
        values = self.columns.values
        if self.columns.ids is not None or self.hints.id_column is not None or self.hints.columns is not None:
            return False
        return values[0] == 0 and len(values) > 1 and is_padded(first_cells) and not is_padded(self.layout.columns[1])

    def body(self) -> Iterator[Line]:
        for line in super().body():
            if filled := [at for at in self.blank if line.cells[at].strip() and marks_of(line.cells[at])]:
                raise InputError(
                    f"{self.axis.describe(filled[0])} of {self.path} is empty until line {line.number}; "
                    "write 0 where there is no mass"
                )
            yield line

    def _blocks(self, leading: list[str]) -> Iterator[np.ndarray]:
        """Yield the values, and add each line's id or first cell to `leading`."""
        width = len(self.columns.values)
        body = self.body()
        while True:
            values = array("d")
            for line in islice(body, max(1, BLOCK_ENTRIES // width)):
                values.extend(self.numbers(line))
                leading.append(from_cell(line.cells[self.columns.ids or 0]))
            if not values:
                return
            yield np.frombuffer(values).reshape(-1, width)

    def other_number(self, line: Line, column: int, mark: str) -> float:
        cell = shortened(line.cells[column].strip())
        flag = self.hints.flag
        if marks_of(cell):
            fault = f'holds "{cell}", but the decimal mark elsewhere is "{mark}"; use one notation throughout'
        elif not cell:
            fault = "is empty; write 0 where there is no mass, or delete the line if it is a note"
        else:
            fault = f'holds "{cell}", which is not a number; correct it, or delete the line if it is a note'
            if column == 0:
                fault += f". If that column holds ids, give {flag('id-column', 1)}"
            elif line.number == self.layout.start:
                fault += f". If the line holds units or headings, give {flag('header', 'LINE')}"
            else:
                fault += f". To leave out that column, give {flag('drop-columns', self.axis.term(column))}"
        raise InputError(f"line {line.number}, {self.axis.describe(column)} of {self.path} {fault}")
