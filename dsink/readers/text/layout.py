"""Where a text table's header, ids and numbers are. What the file leaves in doubt is asked, never guessed."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from dsink.errors import InputError
from dsink.labels import from_cell, is_positional, listed
from dsink.readers.text.notation import ID_HEADING, Kind, count, is_padded, kind_of, marks_of, number

NONE = "none"
UNLIKELY_RUN = 8  # this many numbers are not in order by chance


@dataclass(frozen=True)
class Hints:
    """What is known about a text table besides its contents. `Sources` describes the first five."""

    header: int | str | None = None
    id_column: int | str | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    role: Literal["histograms", "cost", "points"] = "histograms"
    bins: int | None = None  # of the histograms that a cost or points are for

    def advice(self, flags: str, edit: str) -> str:
        """The flags about layout describe the collections, so a doubt about another file is settled in it."""
        return f"give {flags}" if self.role == "histograms" else edit


class Line(NamedTuple):
    number: int
    cells: list[str]  # without the empty ones at the end


@dataclass(frozen=True)
class Layout:
    """What the head of a file shows."""

    path: Path
    hints: Hints
    start: int  # the first line of data
    names: list[str] | None  # one for each column
    columns: list[list[str]]  # the data in the head

    @classmethod
    def of(cls, path: Path, head: list[Line], hints: Hints) -> "Layout":
        header, body = _given_header(path, head, hints.header) or _find_header(path, head, hints)
        if not body:
            raise InputError(f"{path} has no row of numbers")
        width, names = _usual_width(body), None
        if header:
            names = [from_cell(cell) for cell in _uncommented(header.cells)]
            if len(names) == width - 1 and count(Kind.TEXT, (line.cells[-1] for line in body)) == len(body):
                names.append("")
            if len(names) == width - 1 and names[0] and _can_be_ids([line.cells[0] for line in body], width):
                names.insert(0, "")  # R leaves out the heading of the ids
            if len(names) < width:
                raise InputError(
                    f"line {header.number} of {path} has {len(names)} headings, but the rows below have {width} "
                    "cells; " + hints.advice("--header LINE, --header none or --separator", "correct that line")
                )
            width = len(names)
        columns = [[line.cells[at] if at < len(line.cells) else "" for line in body] for at in range(width)]
        return cls(path, hints, body[0].number, names, columns)

    def describe(self, column: int) -> str:
        return f"column {column + 1}" + (f' ("{self.names[column]}")' if self.names and self.names[column] else "")

    def given_ids(self) -> int | None:
        given = self.hints.id_column
        if given is None or given == NONE:
            return None
        if self.names and str(given) in self.names and not isinstance(given, int):
            return self.names.index(str(given))
        if str(given).isdecimal() and 1 <= int(given) <= len(self.columns):
            return int(given) - 1
        raise InputError(
            f"{self.path} has no column {given!r}; give --id-column a number from 1 to {len(self.columns)}, none"
            + (f", or one of {listed(self.names)}" if self.names else "")
        )

    def label_columns(self) -> list[int]:
        """The columns that are not bins, with the best to take for ids first."""
        texts = [at for at, cells in enumerate(self.columns) if count(Kind.TEXT, cells) > count(Kind.NUMBER, cells)]
        if self.hints.id_column is not None:
            given = self.given_ids()
            return texts if given is None else [given, *(at for at in texts if at != given)]
        ends = {0, len(self.columns) - 1} if len(self.columns) > 1 else set()
        padded = [at for at, cells in enumerate(self.columns) if is_padded(cells)]
        named = [at for at in ends if self.names and ID_HEADING.fullmatch(self.names[at])]
        corner = [0] if self.names and not self.names[0] else []
        found = {*texts, *named, *corner, *(padded if 2 * len(padded) <= len(self.columns) else [])}
        return sorted(
            (at for at in found if not self.is_blank(at)),
            key=lambda at: (len(set(self.columns[at])) < len(self.columns[at]), at not in named + corner, at),
        )

    def is_blank(self, column: int) -> bool:
        return not any(cell.strip() for cell in self.columns[column])

    def refuse_numbered_rows(self, data: np.ndarray) -> None:
        """Refuse a first column of numbers that could as well be ids. `data` begins with it."""
        first, others = data[:, 0], data[:, 1:]
        if self.hints.id_column is not None or len(data) < 2 or not others.size:
            return
        if self.names and _of_a_series(*self.names[:2]):
            return
        rising, counting = (np.diff(first) > 0).all(), (np.diff(first) == 1).all()
        if self.hints.role != "histograms":
            doubtful = self.names is not None and counting and len(data) > 2
        elif self.names is None:
            doubtful = (counting and len(data) > 2) or (rising and len(data) >= UNLIKELY_RUN)
            doubtful = doubtful and not (np.diff(others[:, 0]) > 0).all()
        elif _could_be_ids(first):
            alike = np.mean([_could_be_ids(column) for column in others.T[:100]]) > 0.5
            doubtful = rising or not alike or first.min() > others.max() or len(data) >= UNLIKELY_RUN
        else:
            doubtful = rising and len(data) > 3
        if doubtful:
            raise InputError(
                f"{self.describe(0)} of {self.path} holds {listed(self.columns[0][:3])}..., which could be ids or "
                "values; "
                + self.hints.advice(
                    "--id-column 1 or --id-column none", "head it id if they are ids, or else like its neighbours"
                )
            )


def _of_a_series(*names: str) -> bool:
    """Whether two names are like bin1 and bin2, geneA and geneB, or x and y."""
    first, second = (re.sub(r"[\d.,]+", "", name.strip().casefold()) for name in names)
    return first[:3] == second[:3] or first[:-1] == second[:-1]


def _could_be_ids(values: np.ndarray) -> bool:
    return bool((values == np.floor(values)).all()) and len(np.unique(values)) == len(values)


def _can_be_ids(cells: list[str], width: int) -> bool:
    # Two columns of digits under one heading may be one column with decimal commas.
    numbered = width > 2 and len(set(cells)) == len(cells) and all(cell.strip().isdecimal() for cell in cells)
    return numbered or count(Kind.TEXT, cells) > count(Kind.NUMBER, cells)


def _usual_width(lines: Sequence[Line]) -> int:
    widths = Counter(len(line.cells) for line in lines)
    return max(widths, key=lambda width: (widths[width], width))


def _uncommented(cells: list[str]) -> list[str]:
    """NumPy writes a header as a comment."""
    return cells[1:] if cells[0] == "#" and len(cells) > 1 else [cells[0].removeprefix("# "), *cells[1:]]


def _from_first_numbers(lines: list[Line]) -> list[Line]:
    """The lines from the first that is mostly numbers, or marks such as NA in their place."""
    counts = [sum(kind_of(cell) is not Kind.TEXT for cell in line.cells if cell.strip()) for line in lines]
    least = max(1, max(counts, default=0) / 2)
    return next((lines[at:] for at, found in enumerate(counts) if found >= least and not _is_comment(lines[at])), [])


def _is_comment(line: Line) -> bool:
    return line.cells[0] == "#" or line.cells[0].startswith("# ")


def _given_header(path: Path, head: list[Line], given: int | str | None) -> tuple[Line | None, list[Line]] | None:
    if given is None:
        return None
    if given == NONE:
        return None, _from_first_numbers(head)
    for at, line in enumerate(head):
        if str(line.number) == str(given):
            below = head[at + 1 :]
            while below and _is_subheading(below[0].cells):
                below = below[1:]
            return line, below
    raise InputError(f"--header must be none, or the number of a line near the top of {path}, not {given!r}")


def _is_subheading(cells: list[str]) -> bool:
    """Units, or a second row of headings. An id beside nothing but NA is damaged data."""
    marks = count(Kind.TEXT, cells[1:]) or kind_of(cells[0]) is Kind.GAP or "-" in cells
    return bool(marks) and not count(Kind.NUMBER, cells)


def _find_header(path: Path, head: list[Line], hints: Hints) -> tuple[Line | None, list[Line]]:
    body = _from_first_numbers(head)
    if not body:
        return None, body
    above, width = head[: len(head) - len(body)], _usual_width(body)

    def fullness(line: Line) -> tuple[int, bool]:
        return 1 + sum(bool(cell.strip()) for cell in _uncommented(line.cells)[1:]), not _is_comment(line)

    # A title or a note fills fewer cells than a header, and a comment that fills more is prose.
    fitting = [
        line
        for line in above
        if (2 * fullness(line)[0] > width or fullness(line)[0] == width - 1)
        and not (_is_comment(line) and fullness(line)[0] != width)
    ]
    headers = [line for line in fitting if fullness(line) == max(map(fullness, fitting))]
    if _is_header_of_numbers(body):
        headers = [*(line for line in headers if fullness(line) == (width, True)), body[0]]
    if len(headers) > 1:
        first, second = (line.number for line in headers[:2])
        raise InputError(
            f"lines {first} and {second} of {path} could each be the header; "
            + hints.advice(f"--header {first} or --header {second}", "delete the one that is not")
        )
    if headers:
        return headers[0], [line for line in head if line.number > headers[0].number and not _is_comment(line)]
    if hints.role == "histograms" and is_doubtful_header(body):
        raise InputError(
            f"line {body[0].number} of {path} holds {listed(body[0].cells)}, which could be headings or a "
            f"histogram; give --header {body[0].number} or --header none"
        )
    # A short row of numbers is damaged data, unless it is the sizes with which word2vec begins.
    numeric = [line for line in above if count(Kind.NUMBER, line.cells) == len(line.cells)]
    return None, [line for line in numeric if line.cells[1:] != [str(width - 1)]] + body


def _is_header_of_numbers(body: list[Line]) -> bool:
    """Whether the corner shows that the first row of numbers names the columns: positions, times, wavelengths."""
    if len(body) < 2 or len(body[0].cells) < 2:
        return False
    (corner, *first), below = body[0].cells, [line.cells[0] for line in body[1:]]
    if 2 * count(Kind.NUMBER, first) <= len(first):
        return False
    if not corner.strip():
        return all(cell.strip() for cell in below) and _can_be_ids(below, 3)
    if kind_of(corner) is Kind.NUMBER:
        return len(first) + 2 == _usual_width(body[1:]) and count(Kind.TEXT, below) == len(below)
    padded = is_padded(first) and not any(is_padded(line.cells[1:]) for line in body[1:])
    return padded or (ID_HEADING.fullmatch(corner.strip()) is not None and len(set(first)) == len(first))


def is_doubtful_header(body: list[Line]) -> bool:
    """Whether the first row of numbers is unlike the next ones in a way that a header would be."""
    if len(body) < 2:
        return False
    cells, (corner, *below) = [cell.strip() for cell in body[0].cells], [line.cells[0] for line in body]
    if len(cells) > 1 and is_positional(cells):
        return True
    first, second = (_steps(line) for line in body[:2])
    if kind_of(corner) is Kind.TEXT and len(set(cells)) == len(cells) and not _of_a_series(corner, below[0]):
        stands_out = len(below) > 1 and _of_a_series(*below[:2])
        is_round = np.allclose(first, first.round(1), rtol=0)  # as ids and the steps of an axis are
        if (is_round and (stands_out or _is_ordered(first))) or not count(Kind.TEXT, below):
            return True
    if not _is_ordered(first):
        return False
    if np.allclose(first, first[0]):
        return not (_is_ordered(second) and np.allclose(second, second[0]))
    return len(first) + 1 >= UNLIKELY_RUN and not _is_ordered(second)


def _steps(line: Line) -> np.ndarray:
    values = [number(cell, marks[0]) for cell in line.cells if (marks := marks_of(cell))]
    return np.diff(np.nan_to_num(np.array(values, float), posinf=0, neginf=0))


def _is_ordered(steps: np.ndarray) -> bool:
    return len(steps) > 1 and bool((steps > 0).all() or (steps < 0).all())
