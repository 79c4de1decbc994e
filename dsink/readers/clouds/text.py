"""A text table or a sheet with one point a row. Unlike a table of histograms, it keeps its columns of labels."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dsink.errors import InputError, warn
from dsink.labels import from_cell, is_positional, key, listed, shortened
from dsink.readers.clouds.table import Column, PointTable, feature_places
from dsink.readers.hints import NONE, Hints
from dsink.readers.selection import Axis
from dsink.readers.text.layout import Layout
from dsink.readers.text.lines import Line
from dsink.readers.text.notation import GAP, CellKind, count, is_padded, is_text, marks_of, number
from dsink.readers.text.table import TextCells

MAX_CONVERTED_LABELS = 100_000  # A column with more distinct cells than this does not describe samples.


class PointsInText(TextCells):
    """`keys` names the column that groups the points, the one that weighs them, or both."""

    def __init__(
        self, path: Path, lines: Callable[[], Iterator[Line]], separator: str | None, hints: Hints, keys: Sequence[str]
    ) -> None:
        super().__init__(path, lines, separator, hints)
        self.keys = keys
        header = hints.header or self._header_line()
        self.layout = Layout.of(path, self.head, replace(hints, header=header))
        self.layout.report_skipped(path, self.head, replace(hints, header=header))
        self.axis = Axis(path, "column", self.layout.names, self.width, hints)
        self.choose_values(feature_places(self.axis, [*map(self._holds_numbers, self.layout.columns)], keys))

    def read(self) -> PointTable:
        names = self.layout.names
        labelled = [at for at in range(self.width) if names and names[at] and at not in self.value_places]
        distinct: dict[int, dict[str, int]] = {at: {} for at in labelled}
        codes = {at: array("i") for at in labelled}
        values = array("d")
        lines = array("q")
        for line in self.body():
            values.extend(self.numbers(line))
            lines.append(line.number)
            for at, known in distinct.items():
                codes[at].append(known.setdefault(line.cells[at], len(known)))
        points = np.frombuffer(values).reshape(-1, len(self.value_places))
        others = {self.axis.name(at): self._column(at, np.array(codes[at]), [*distinct[at]]) for at in labelled}
        features = names and [names[at] for at in self.value_places]
        return PointTable(self.path, points, features, others, self.hints.columns is None, np.array(lines))

    def other_number(self, line: Line, column: int, mark: str) -> float:
        """A gap is NaN. It may be in a column that describes samples, and is otherwise refused with its sample."""
        cell = line.cells[column].strip()
        if GAP.fullmatch(cell):
            return np.nan
        fault = f'but the decimal mark elsewhere is "{mark}"; use one notation throughout'
        if not marks_of(cell):
            fault = "which is not a number; correct it, or choose the features with columns= (--columns)"
        raise InputError(
            f'line {line.number}, {self.axis.describe(column)} of {self.path} holds "{shortened(cell)}", {fault}'
        )

    def _header_line(self) -> int | None:
        """The line that has the keys, or else pandas' numbers for columns. None leaves the search to `Layout`."""
        for line in self.head:
            if self.keys and {*map(key, self.keys)} <= {key(from_cell(cell)) for cell in line.cells}:
                return line.number
        if len(self.head) < 2 or not is_positional(self.head[0].cells):
            return None
        first, second = self.head[:2]
        if not all(cell.strip().lstrip("-").isdecimal() for cell in second.cells):
            return first.number
        if self.hints.header is None:
            warn(
                f"{self.path}: line {first.number} ({listed(first.cells)}) is taken for a point. If it is a header, "
                f"give --header {first.number}; if not, --header {NONE} silences this"
            )
        return None

    def _holds_numbers(self, cells: list[str]) -> bool:
        if self.hints.columns is not None:
            return not is_text(cells)
        return not is_text(cells) and not is_padded(cells) and count(CellKind.NUMBER, cells) > 0

    def _column(self, at: int, codes: np.ndarray, cells: list[str]) -> Column:
        """The cells as numbers if they all are, and otherwise as text. The ids of samples stay as they are written."""
        labels = [key(from_cell(cell)) for cell in cells]
        is_missing = np.array([label.upper() in ("", "NA", "N/A", "#N/A", "NAN", "<NA>", "NULL") for label in labels])
        distinct, merged = np.unique(np.array(labels, object), return_inverse=True)  # "a" and "a " are one label.
        column = Column(np.where(is_missing, -1, merged)[codes], distinct)
        is_key = key(self.axis.name(at)) in map(key, self.keys)
        if is_key or len(distinct) > MAX_CONVERTED_LABELS or is_padded(labels):
            return column
        gaps = {label for label, missing in zip(labels, is_missing, strict=True) if missing}
        if all(label in gaps or label.lower() in ("true", "false") for label in distinct):
            return column._replace(values=np.array([label.lower() == "true" for label in distinct]))
        numbers = [np.nan if label in gaps else number(label, self.decimal_mark) for label in distinct]
        return column if None in numbers else column._replace(values=np.array(numbers))
