"""A text file as numbered lines of cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from dsink.errors import InputError
from dsink.readers.files import open_text, parsing
from dsink.readers.hints import Hints
from dsink.readers.text.notation import CellKind, count

SEPARATORS = ("\t", ";", ",", "|", " ")  # A tie goes to the earlier, which is less likely to be part of a number.
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
SPACED_CELL = re.compile(r'"([^"]*)"(?=\s|$)|(\S+)', re.ASCII)
DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[\r\n]*')  # Excel's convention for a first line.


class TextLine(NamedTuple):
    """A line that is not blank. Empty cells at its end are left out."""

    number: int
    cells: list[str]
    is_comment: bool


@contextmanager
def reading(path: Path, hints: Hints) -> Iterator[IO[str]]:
    """An open text file. Any fault in decoding or splitting it becomes a short message."""
    with parsing(path, "a table", csv.Error, LookupError), open_text(path, hints.encoding) as file:
        try:
            yield file
        except UnicodeError as error:
            raise InputError(
                f"{path} is not {hints.encoding or 'UTF-8'} text ({error}); "
                "save it as CSV UTF-8, or give --encoding, such as cp1252 or utf-16"
            ) from None


def opening_lines(path: Path, hints: Hints) -> list[str]:
    """The first few lines that are not blank, from which the kind of file and its separator are judged."""
    with reading(path, hints) as file:
        return [*islice(filter(str.strip, file), 40)]


def find_separator(opening: list[str], hints: Hints) -> str:
    """The separator that is given or declared, or else the one that yields the most numbers, or pairs."""
    if hints.separator:
        separator = SEPARATOR_NAMES.get(hints.separator, hints.separator)
        if len(separator) != 1:
            raise InputError(f"{hints.flag('separator')} must be one character, tab or space, not {separator!r}")
        return separator
    if opening and (declared := DECLARED_SEPARATOR.fullmatch(opening[0])):
        return declared[1]

    def numbers(separator: str, may_hold_tabs: bool = True) -> int:
        rows = (next(csv.reader([line[:2000]], delimiter=separator, skipinitialspace=True)) for line in opening)
        rows = (cells for cells in rows if may_hold_tabs or not any("\t" in cell.strip() for cell in cells))
        return sum(1 if hints.role == "pairs" else count(CellKind.NUMBER, cells) for cells in rows if len(cells) > 1)

    # Where tabs part numbers, a cell with a tab in it shows that the line was cut at a list such as 17;317.
    has_tabs = numbers("\t") > 0
    found = {separator: numbers(separator, may_hold_tabs=not has_tabs) for separator in SEPARATORS}
    # Cutting 1,5;2,5 at its commas, or 1, 2, 3 at its spaces, also yields some numbers.
    return next(separator for separator in SEPARATORS if 2 * found[separator] >= max(found.values()))


def split_at_spaces(text: str) -> list[str]:
    return [quoted or bare for quoted, bare in SPACED_CELL.findall(text)]


def read_lines(path: Path, separator: str, hints: Hints) -> Iterator[TextLine]:
    with reading(path, hints) as file:
        if separator == " ":
            yield from as_lines(enumerate(map(split_at_spaces, file), 1), is_spaced=True)
        else:
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
            yield from as_lines((reader.line_num, cells) for cells in reader)


def as_lines(rows: Iterable[tuple[int, list[str]]], is_spaced: bool = False) -> Iterator[TextLine]:
    """Numbered rows of cells, less the blank ones. A comment begins with "# ", so `#,a,b` is not one."""
    for number, cells in rows:
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            is_mark = cells[0] == "#" and (is_spaced or len(cells) == 1)
            yield TextLine(number, cells, is_mark or cells[0].startswith(("# ", "sep=")))
