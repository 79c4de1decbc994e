"""CSV, TSV and other tables of text, as spreadsheets and scripts in any country save them."""

import csv
import re
from array import array
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from dsink.errors import InputError, warn
from dsink.labels import from_cell
from dsink.readers.files import note_left_out, open_text, parsing, refuse_name
from dsink.readers.table import Table
from dsink.readers.text.layout import NONE, Hints, Layout, Line, is_doubtful_header
from dsink.readers.text.notation import NOTATIONS, TO_PYTHON, Kind, count, is_padded, marks_of, number

SEPARATORS = ("\t", ";", ",", "|", " ")  # a tie goes to the earlier, which is less likely to be part of a number
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
HEAD_LINES, HEAD_CELLS = range(40, 400), 100_000  # the layout is judged from this much of the file
SPACED_CELL = re.compile(r'"([^"]*)"(?=\s|$)|(\S+)', re.ASCII)
TOTAL = re.compile(r"(grand |row |column )?(totals?|totale|sum|summe|somme|suma|gesamt):?", re.I)


def read_text(path: Path, name: str | None, hints: Hints) -> Table:
    refuse_name(path, name)
    with parsing(path, "a table", csv.Error, LookupError):
        try:
            return _without_totals(path, TextTable(path, hints).read())
        except UnicodeError as error:
            raise InputError(
                f"{path} is not {hints.encoding or 'UTF-8'} text ({error}); "
                "save it as CSV UTF-8, or give --encoding, such as cp1252 or utf-16"
            ) from None


class TextTable:
    """Rows become numbers as they are read, so a file takes no more memory than its array."""

    def __init__(self, path: Path, hints: Hints) -> None:
        if hints.decimal not in (None, *NOTATIONS):
            raise InputError(f"--decimal must be . or , and not {hints.decimal!r}")
        self.path, self.hints = path, hints
        self.separator = SEPARATOR_NAMES.get(hints.separator or "", hints.separator) or self._find_separator()
        if len(self.separator) != 1:
            raise InputError(f"--separator must be one character, tab or space, not {hints.separator!r}")
        self.head = self._head()
        self.layout = Layout.of(path, self.head, hints)
        self.labels = self.layout.label_columns()
        self.width = len(self.layout.columns)
        # Blank in the head, so left out, but only if they stay blank.
        self.blanks = [at for at in range(self.width) if at not in self.labels and self.layout.is_blank(at)]
        self.bins = sorted(set(range(self.width)) - {*self.labels, *self.blanks})
        self._not_bins = sorted({*self.labels, *self.blanks}, reverse=True)

    def read(self) -> Table:
        if not self.bins:
            raise InputError(f"{self.path} has no column of numbers")
        layout, values = self.layout, array("d")
        id_column = self.labels[0] if self.labels and self.hints.id_column != NONE else None
        leading: list[str] = []  # the ids, or else the first column, which may yet turn out to hold them
        for line in self._body():
            values.extend(self._numbers(line))
            leading.append(from_cell(line.cells[id_column or 0]))
        data, bins = np.frombuffer(values).reshape(len(leading), -1), self.bins
        ids = None if id_column is None else leading
        if ids is None and bins[0] == 0 and len(bins) > 1:
            if self._begins_with_ids(data, leading):
                data, bins, ids = data[:, 1:], bins[1:], leading
            else:
                layout.refuse_numbered_rows(data)
        if layout.names is None and self._has_spare_row(data):
            return TextTable(self.path, replace(self.hints, header=layout.start)).read()
        unused = [at for at in self.labels if at != id_column] + [
            at for at in self.blanks if layout.names and layout.names[at]
        ]
        headings = (layout.names[at] if layout.names else f"column {at + 1}" for at in sorted(unused))
        note_left_out(self.path, "columns that hold labels or nothing", headings)
        return Table(data, ids, layout.names and [layout.names[at] for at in bins])

    def _begins_with_ids(self, data: np.ndarray, cells: list[str]) -> bool:
        if self.hints.role == "cost":
            return data.shape[1] == len(data) + 1
        return self.hints.id_column is None and is_padded(cells) and not is_padded(self.layout.columns[1])

    def _has_spare_row(self, data: np.ndarray) -> bool:
        """The shape of a cost or of points tells whether a first row of numbers is a header."""
        needed = {"histograms": None, "cost": data.shape[1], "points": self.hints.bins}[self.hints.role]
        body = [line for line in self.head if line.number >= self.layout.start]
        return len(data) - 1 == needed and is_doubtful_header(body)

    def _find_separator(self) -> str:
        with open_text(self.path, self.hints.encoding) as file:
            lines = [line[:2000] for line in islice(filter(str.strip, file), HEAD_LINES.start)]
        if lines and (declared := re.fullmatch(r'"?sep=(.)"?[\r\n]*', lines[0])):  # Excel's convention
            return declared[1]

        def numbers(separator: str) -> int:
            rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines)
            return sum(count(Kind.NUMBER, cells) for cells in rows if len(cells) > 1)

        found = {separator: numbers(separator) for separator in SEPARATORS}
        # Cutting 1,5;2,5 at its commas, or 1, 2, 3 at its spaces, also yields some numbers.
        return next(separator for separator in SEPARATORS if 2 * found[separator] >= max(found.values()))

    def _lines(self) -> Iterator[Line]:
        with open_text(self.path, self.hints.encoding) as file:
            if self.separator == " ":
                rows = (
                    (place, [quoted or bare for quoted, bare in SPACED_CELL.findall(text)])
                    for place, text in enumerate(file, 1)
                )
            else:
                reader = csv.reader(file, delimiter=self.separator, skipinitialspace=True)
                rows = ((reader.line_num, cells) for cells in reader)
            for place, cells in rows:
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    yield Line(place, cells)

    def _head(self) -> list[Line]:
        head, cells = [], 0
        with closing(self._lines()) as lines:  # type: ignore[type-var]
            for line in islice(lines, HEAD_LINES.stop):
                head.append(line)
                cells += len(line.cells)
                if cells > HEAD_CELLS and len(head) >= HEAD_LINES.start:
                    break
        return head

    def _body(self) -> Iterator[Line]:
        """The lines of data, each as wide as the table."""
        for line in self._lines():
            if line.number < self.layout.start or (len(line.cells) == 1 and line.cells[0].startswith("# ")):
                continue
            if len(line.cells) > self.width:
                raise InputError(
                    f"line {line.number} of {self.path} has {len(line.cells)} cells, and the table has {self.width} "
                    f"columns; put quotes around any cell that contains {self.separator!r}"
                )
            line.cells.extend([""] * (self.width - len(line.cells)))
            if filled := [at for at in self.blanks if line.cells[at].strip() and marks_of(line.cells[at])]:
                raise InputError(
                    f"{self.layout.describe(filled[0])} of {self.path} is empty until line {line.number}; "
                    "write 0 where there is no mass"
                )
            yield line

    def _bin_cells(self, line: Line) -> list[str]:
        cells = line.cells.copy()
        for at in self._not_bins:
            del cells[at]
        return cells

    def _numbers(self, line: Line) -> list[float]:
        cells = self._bin_cells(line)
        text = "".join(cells)
        mark = self._decimal_mark if "." in text or "," in text else "."
        # Python's own parser is many times faster, but takes 1_000 for a number.
        if "_" not in text and ("," if mark == "." else ".") not in text:
            with suppress(ValueError):
                return [*map(float, cells if mark == "." else (cell.replace(",", ".") for cell in cells))]
        values = [number(cell, mark) for cell in cells]
        if None in values:
            raise self._not_a_number(line, self.bins[values.index(None)], mark)
        return values  # type: ignore[return-value]

    def _not_a_number(self, line: Line, column: int, mark: str) -> InputError:
        cell = line.cells[column].strip()
        if marks_of(cell):
            fault = f'holds "{cell}", but the decimal mark elsewhere is "{mark}"; use one notation throughout'
        elif cell:
            fault = f'holds "{cell}", which is not a number; correct it, or delete the line if it is a note'
        else:
            fault = "is empty; write 0 where there is no mass, or delete the line if it is a note"
        if self.hints.role == "histograms" and cell and not marks_of(cell):
            if column == 0:
                fault += ". If that column holds ids, give --id-column 1"
            elif line.number == self.layout.start:
                fault += ". If the line holds units or headings, give --header LINE"
        return InputError(f"line {line.number}, {self.layout.describe(column)} of {self.path} {fault}")

    @cached_property
    def _decimal_mark(self) -> str:
        """As the first number that can be read in only one way has it. 1.234 and 1,234 can be read in two."""
        doubtful: dict[str, tuple[int, str]] = {}
        has_whole = False
        for line in self._body():
            for cell in self._bin_cells(line):
                if len(marks := marks_of(cell)) == 1:
                    return marks[0]
                if marks and (used := [mark for mark in NOTATIONS if mark in cell]):
                    doubtful.setdefault(used[0], (line.number, cell.strip()))
                else:
                    has_whole = has_whole or cell.strip() != "0"
        # Where points group thousands, cells are not separated by commas, and small numbers have no point.
        if "," not in doubtful and (
            not doubtful or self.separator in ", " or (self.separator != ";" and not has_whole)
        ):
            return "."
        if self.hints.decimal:
            return self.hints.decimal
        place, cell = doubtful.get(",") or doubtful["."]
        point, comma = (f"{float(cell.translate(TO_PYTHON[mark])):g}" for mark in NOTATIONS)
        raise InputError(
            f'line {place} of {self.path} holds "{cell}", and no other number shows the decimal mark; '
            f"give --decimal . to read it as {point}, or --decimal , to read it as {comma}"
        )


def _without_totals(path: Path, table: Table) -> Table:
    """Drop a last row or column that is headed as a total, and is one."""
    for what in ("a row of totals", "a column of totals"):
        data, names = table.data, table.row_names
        if names and len(names) > 2 and TOTAL.fullmatch(names[-1]):
            if np.allclose(data[:-1].sum(axis=0), data[-1], rtol=0.01):
                note_left_out(path, what, names[-1:])
                table = replace(table, data=data[:-1], row_names=names[:-1])
            else:
                notice = f'{path}: "{names[-1]}" is not the sum of the others, so it is kept as data'
                warn(notice)
        table = table.transposed()
    return table
