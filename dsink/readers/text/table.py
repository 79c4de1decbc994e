"""CSV, TSV and other tables of text, as spreadsheets and scripts in any country save them."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from dsink.arrays import BLOCK_ENTRIES
from dsink.errors import InputError
from dsink.labels import from_cell, key, shortened
from dsink.readers.files import refuse_name
from dsink.readers.foreign import refuse_foreign_text
from dsink.readers.hints import Hints
from dsink.readers.raw import Column, ColumnKind, RawTable, TableContents
from dsink.readers.selection import Axis
from dsink.readers.table import Table
from dsink.readers.text.layout import find_layout, holds_data
from dsink.readers.text.lines import TextLine, find_separator, opening_lines, read_lines
from dsink.readers.text.notation import MISSING, NOTATIONS, TO_PYTHON, is_padded, marks_of, number
from dsink.readers.text.vectors import read_vectors, vector_format
from dsink.samples.source import stack

HEAD_LINES = range(40, 400)  # The layout is judged from this many lines: the fewer, the longer they are.
HEAD_CELLS = 100_000


def open_text_table(path: Path, name: str | None, hints: Hints) -> "TextTable | Table":
    """A table or word vectors, in a text file that may be gzipped."""
    refuse_name(path, name)
    if hints.decimal not in (None, *NOTATIONS):
        raise InputError(f"--decimal must be . or , and not {hints.decimal!r}")
    opening = opening_lines(path, hints)
    if hints.role not in ("clouds", "pairs"):
        refuse_foreign_text(path, opening, hints)
        if sizes := vector_format(path, opening, hints):
            return read_vectors(path, sizes, hints)
    separator = find_separator(opening, hints)
    return TextTable(path, partial(read_lines, path, separator, hints), separator, hints)


class TextTable(RawTable):
    """`lines` starts a new reading of the file. `separator` is None for a sheet, whose numbers have decimal points."""

    def __init__(
        self, path: Path, lines: Callable[[], Iterator[TextLine]], separator: str | None, hints: Hints
    ) -> None:
        self.path = path
        self.origin = path
        self.lines = lines
        self.separator = separator
        self.hints = hints
        self.layout = find_layout(path, self._head(), hints, self._count_lines)
        self.headings = self.layout.headings
        self.width = self.layout.width
        self.kinds = [ColumnKind.of(self.first_cells(at)) for at in range(self.width)]
        if 2 * self.kinds.count(ColumnKind.PADDED) > self.width:  # The numbers are written in a fixed width.
            self.kinds = [ColumnKind.NUMBERS if kind is ColumnKind.PADDED else kind for kind in self.kinds]

    def _head(self) -> list[TextLine]:
        head = []
        cells = 0
        for line in islice(self.lines(), HEAD_LINES.stop):
            head.append(line)
            cells += len(line.cells)
            if cells > HEAD_CELLS and len(head) >= HEAD_LINES.start:
                break
        return head

    def _count_lines(self, first: int) -> int:
        return sum(line.number >= first and not line.is_comment for line in self.lines())

    def first_cells(self, at: int) -> list[str]:
        return [line.cells[at] if at < len(line.cells) else "" for line in self.layout.body]

    def place_of(self, row: int) -> str:
        advice = "" if row else f" (if that line holds units or headings, give {self.hints.flag('header', 'LINE')})"
        return f"on line {self.layout.body[row].number}{advice}"

    def _body(self) -> Iterator[TextLine]:
        """The lines of data, each as wide as the table."""
        header = self.layout.header
        start = self.layout.body[0].number
        for line in self.lines():
            if line.number < start or not holds_data(line, self.width, self.hints):
                continue
            if header and line.cells == header.cells and not marks_of(line.cells[0]):
                raise InputError(f"line {line.number} of {self.origin} repeats the header; delete that line")
            if len(line.cells) > self.width:
                fix = f"put quotes around any cell that contains {self.separator!r}" if self.separator else "clear them"
                raise InputError(
                    f"line {line.number} of {self.origin} has {len(line.cells)} cells, and the table has {self.width} "
                    f"columns; {fix}"
                )
            line.cells.extend([""] * (self.width - len(line.cells)))
            yield line

    def cell_blocks(self, places: Sequence[int], rows: int) -> Iterator[list[np.ndarray]]:
        cells = ([from_cell(line.cells[at]) for at in places] for line in self._body())
        while block := [*islice(cells, rows)]:
            yield [*np.array(block, object).T]

    def read(self, numbers: Sequence[int], labels: Sequence[int]) -> TableContents:
        self._value_places = numbers
        self._pick_values = itemgetter(*numbers, 0)  # The extra cell makes even one value a tuple.
        distinct: dict[int, dict[str, int]] = {at: {} for at in labels}
        codes = {at: array("i") for at in labels}
        lines = array("q")
        body = self._body()

        def blocks() -> Iterator[np.ndarray]:
            while True:
                values = array("d")
                wordy = [at for at, kind in enumerate(self.kinds) if kind in (ColumnKind.TEXT, ColumnKind.BLANK)]
                for line in islice(body, max(1, BLOCK_ENTRIES // len(numbers))):
                    values.extend(self._numbers(line))
                    lines.append(line.number)
                    for at, known in distinct.items():
                        codes[at].append(known.setdefault(line.cells[at], len(known)))
                    for at in wordy:
                        if not line.cells[at][:1].isalpha() and marks_of(line.cells[at]):
                            self.kinds[at] = ColumnKind.MIXED
                if not values:
                    return
                yield np.frombuffer(values).reshape(-1, len(numbers))

        values = np.concatenate([*blocks()]) if self.hints.role == "clouds" else stack(blocks())
        columns = {at: Column(np.array(codes[at]), np.array([*map(from_cell, distinct[at])], object)) for at in labels}
        return TableContents(values, columns, np.array(lines))

    def typed(self, column: Column, as_written: bool = False) -> Column:
        merged: dict[str, int] = {}  # Cells that differ only in spaces or in how accents are stored are one label.
        places = [
            -1 if MISSING.fullmatch(cell) else merged.setdefault(key(cell), len(merged)) for cell in column.values
        ]
        column = Column(np.array(places, np.int32)[column.codes], np.array([*merged], object))
        if as_written or is_padded(merged):
            return column
        if all(label.lower() in ("true", "false") for label in merged):
            return column._replace(values=np.array([label.lower() == "true" for label in merged]))
        if not all(map(marks_of, merged)):
            return column
        marks = {*NOTATIONS}.intersection(*map(marks_of, merged))
        mark = marks.pop() if len(marks) == 1 else self._decimal_mark
        return column._replace(values=np.array([number(label, mark) for label in merged], float))

    def _numbers(self, line: TextLine) -> list[float]:
        cells = self._pick_values(line.cells)[:-1]
        text = "".join(cells)
        mark = self._decimal_mark if "." in text or "," in text else "."
        # Python's own parser is many times faster, but takes 1_000 for a number.
        if "_" not in text and ("," if mark == "." else ".") not in text:
            with suppress(ValueError):
                return [*map(float, cells if mark == "." else (cell.replace(",", ".") for cell in cells))]
        values = [number(cell, mark) for cell in cells]
        return [
            self._gap(line, column, mark) if value is None else value
            for column, value in zip(self._value_places, values, strict=True)
        ]

    def _gap(self, line: TextLine, column: int, mark: str) -> float:
        """A cell that is no number is refused. Among clouds a gap is NaN, since its column may describe samples."""
        cell = shortened(line.cells[column].strip())
        if self.hints.role == "clouds" and MISSING.fullmatch(cell):
            return np.nan
        axis = Axis(self.origin, "column", self.headings, self.width, self.hints)
        flag = self.hints.flag
        if marks_of(cell):
            fault = f'holds "{cell}", but the decimal mark elsewhere is "{mark}"; use one notation throughout'
        else:
            fault = f'holds "{cell}", which is not a number; correct it' if cell else "is empty; write 0 for no mass"
            fault += ", or delete the line if it is a note. To leave out that column, give "
            fault += flag("drop-columns", axis.term(column))
            if column == 0 and self.hints.role != "clouds":
                fault += f", or {flag('id-column', 1)} if it holds the ids"
        raise InputError(f"line {line.number}, {axis.describe(column)} of {self.origin} {fault}")

    @cached_property
    def _decimal_mark(self) -> str:
        """The mark in the first number that can be read in only one way. 1.234 and 1,234 can be read in two."""
        if self.separator is None:
            return "."
        doubtful: dict[str, tuple[int, str]] = {}
        has_whole = False
        for line in self._body():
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
            f'line {place} of {self.origin} holds "{cell}", and no other number shows the decimal mark; '
            f"give --decimal . to read it as {point}, or --decimal , to read it as {comma}"
        )
