"""Where a text table's header and data begin. A doubt is asked about, and no line of data is skipped in silence."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dsink.errors import InputError, warn
from dsink.labels import are_named_alike, from_cell, is_positional, listed
from dsink.readers.columns import is_label_heading
from dsink.readers.hints import NONE, Hints
from dsink.readers.text.lines import Line
from dsink.readers.text.notation import CellKind, count, is_padded, is_text, kind_of, marks_of, number

UNLIKELY_RUN = 8  # This many numbers are not in order by chance.


@dataclass(frozen=True)
class Layout:
    """What the head of a file, which is its first few hundred lines, shows.

    Attributes
    ----------
    body
        The lines of data in the head.
    names
        One heading for each column, or None if there is no header.
    columns
        The cells of `body`, column by column.
    """

    header: Line | None
    body: list[Line]
    names: list[str] | None
    columns: list[list[str]]

    @classmethod
    def of(cls, path: Path, head: list[Line], hints: Hints) -> "Layout":
        header, body = _find_header(path, head, hints) if hints.header is None else _given_header(path, head, hints)
        if not body:
            raise InputError(f"{path} has no row of numbers")
        names = None if header is None else _headings(path, header, body, hints)
        width = _usual_width(body) if names is None else len(names)
        columns = [[line.cells[at] if at < len(line.cells) else "" for line in body] for at in range(width)]
        return cls(header, body, names, columns)

    @property
    def start(self) -> int:
        """The number of the first line of data."""
        return self.body[0].number

    def report_skipped(self, path: Path, head: list[Line], hints: Hints) -> None:
        """Warn of any line above the data that could be data too."""
        header = self.header
        skipped = [line for line in head if line.number < self.start and line is not header]
        doubtful = [line for line in skipped if self._could_be_data(line, hints)]
        if doubtful:
            first = doubtful[0]
            more = f", and {len(doubtful) - 1} more" if len(doubtful) > 1 else ""
            warn(
                f"{path}: skipped line {first.number} ({listed(first.cells)}){more} as a title or a comment. If it is "
                f"data, fill every cell and remove any #; if it names the columns, give "
                f"{hints.flag('header', first.number)}"
            )
        if header and hints.header is None and _header_could_be_data(header, self.body):
            warn(
                f"{path}: line {header.number} ({listed(header.cells)}) is taken for the header. If it is data, give "
                f"{hints.flag('header', NONE)}; if not, {hints.flag('header', header.number)} silences this"
            )

    def _could_be_data(self, line: Line, hints: Hints) -> bool:
        if self.header and line.number < self.header.number:
            return hints.header is None and is_mostly_numbers(line, len(self.columns))
        if line.is_comment:
            return is_mostly_numbers(line, len(self.columns))
        if hints.header == NONE:
            return count(CellKind.NUMBER, line.cells) > 0
        return self.header is None or kind_of(line.cells[0]) is CellKind.TEXT


def is_mostly_numbers(line: Line, width: int) -> bool:
    """Whether numbers fill half of a table's width, as they would in a row of data."""
    return 2 * count(CellKind.NUMBER, line.cells) >= width


def _headings(path: Path, header: Line, body: list[Line], hints: Hints) -> list[str]:
    width = _usual_width(body)
    names = [from_cell(cell) for cell in _uncommented(header)]
    if names[0] == "#":
        names = names[1:] if len(names) > width else ["", *names[1:]]
    if len(names) == width - 1 and count(CellKind.TEXT, (line.cells[-1] for line in body)) == len(body):
        names.append("")
    if len(names) == width - 1 and names[0] and _can_be_ids([line.cells[0] for line in body], width):
        names.insert(0, "")  # R leaves out the heading of the ids.
    if len(names) < width:
        raise InputError(
            f"line {header.number} of {path} has {len(names)} headings, but the rows below have {width} cells; "
            f"give {hints.flag('header', 'LINE')}, {hints.flag('header', NONE)} or {hints.flag('separator')}"
        )
    return names


def _can_be_ids(cells: list[str], width: int) -> bool:
    # Two columns of digits under one heading may be one column with decimal commas.
    numbered = width > 2 and len(set(cells)) == len(cells) and all(cell.strip().isdecimal() for cell in cells)
    return numbered or is_text(cells)


def _usual_width(lines: Sequence[Line]) -> int:
    widths = Counter(len(line.cells) for line in lines)
    return max(widths, key=lambda width: (widths[width], width))


def _uncommented(line: Line) -> list[str]:
    """The cells of a line without its comment mark, since NumPy writes a header as a comment."""
    first, *others = line.cells
    return others if line.is_comment and first == "#" and others else [first.removeprefix("# "), *others]


def _from_first_numbers(lines: list[Line]) -> list[Line]:
    """The lines from the first that is mostly numbers, or marks such as NA in their place."""
    counts = [sum(kind_of(cell) is not CellKind.TEXT for cell in line.cells if cell.strip()) for line in lines]
    least = max(1, max(counts, default=0) / 2)
    return next((lines[at:] for at, found in enumerate(counts) if found >= least and not lines[at].is_comment), [])


def _given_header(path: Path, head: list[Line], hints: Hints) -> tuple[Line | None, list[Line]]:
    if hints.header == NONE:
        return None, _from_first_numbers(head)
    for at, line in enumerate(head):
        if str(line.number) == str(hints.header):
            below = head[at + 1 :]
            while below and _is_subheading(below[0].cells):
                below = below[1:]
            return line, below
    raise InputError(
        f"{hints.flag('header')} must be none, or the number of a line near the top of {path}, not {hints.header!r}"
    )


def _is_subheading(cells: list[str]) -> bool:
    """Whether a line holds units or more headings. An id beside nothing but NA is damaged data instead."""
    has_words = count(CellKind.TEXT, cells[1:]) or kind_of(cells[0]) is CellKind.GAP or "-" in cells
    return bool(has_words) and not count(CellKind.NUMBER, cells)


def _find_header(path: Path, head: list[Line], hints: Hints) -> tuple[Line | None, list[Line]]:
    """The header, if there is one, and the lines of data."""
    body = _from_first_numbers(head)
    if not body:
        return None, body
    above = head[: len(head) - len(body)]
    width = _usual_width(body)
    body = [line for line in body if not line.is_comment or is_mostly_numbers(line, width)]

    def filled(line: Line) -> int:
        return 1 + sum(bool(cell.strip()) for cell in _uncommented(line)[1:])

    def could_be_header(line: Line) -> bool:
        """A title or a note fills fewer cells than a header, and a comment that fills more is prose."""
        return filled(line) == width if line.is_comment else 2 * filled(line) > width or filled(line) == width - 1

    ranks = {line.number: (filled(line), not line.is_comment) for line in above if could_be_header(line)}
    headers = [line for line in above if line.number in ranks and ranks[line.number] == max(ranks.values())]
    if _is_header_of_numbers(body):
        headers = [*(line for line in headers if ranks[line.number] == (width, True)), body[0]]
    if len(headers) > 1:
        first, second = (line.number for line in headers[:2])
        raise InputError(
            f"lines {first} and {second} of {path} could each be the header; "
            f"give {hints.flag('header', first)} or {hints.flag('header', second)}"
        )
    if headers:
        return headers[0], [line for line in head if line.number > headers[0].number and not line.is_comment]
    if hints.role == "histograms" and is_doubtful_header(body):
        raise InputError(
            f"line {body[0].number} of {path} holds {listed(body[0].cells)}, which could be headings or a "
            f"histogram; give --header {body[0].number} or --header none"
        )
    # A short row of numbers is damaged data, unless it gives the table's sizes.
    numeric = [line for line in above if count(CellKind.NUMBER, line.cells) == len(line.cells)]
    return None, [line for line in numeric if line.cells[1:] != [str(width - 1)]] + body


def _is_header_of_numbers(body: list[Line]) -> bool:
    """Whether its first cell shows that the first row of numbers names the columns, as wavelengths do."""
    if len(body) < 2 or len(body[0].cells) < 2:
        return False
    corner, *first = body[0].cells
    below = [line.cells[0] for line in body[1:]]
    if 2 * count(CellKind.NUMBER, first) <= len(first):
        return False
    if corner.strip() == "#":
        return True
    if not corner.strip():
        return all(cell.strip() for cell in below) and _can_be_ids(below, 3)
    if kind_of(corner) is CellKind.NUMBER:
        return len(first) + 2 == _usual_width(body[1:]) and count(CellKind.TEXT, below) == len(below)
    padded = is_padded(first) and not any(is_padded(line.cells[1:]) for line in body[1:])
    return padded or (is_label_heading(corner.strip()) and len(set(first)) == len(first))


def _header_could_be_data(header: Line, body: list[Line]) -> bool:
    """Whether a header holds numbers that are neither in order nor marked as names by the cell before them."""
    corner, *cells = (cell.strip() for cell in header.cells)
    numbers = count(CellKind.NUMBER, cells)
    if 2 * numbers <= len(cells):
        return numbers > 0 and any(map(str.isdigit, corner)) and are_named_alike(corner, body[0].cells[0])
    if is_padded(cells) or _is_ordered(_steps(header)) or is_positional(cells):
        return False
    has_corner = len(header.cells) == _usual_width(body) and corner != ""
    return has_corner or len(set(cells)) < len(cells)


def is_doubtful_header(body: list[Line]) -> bool:
    """Whether the first row of numbers is unlike the next ones in a way that a header would be."""
    if len(body) < 2:
        return False
    cells = [cell.strip() for cell in body[0].cells]
    corner, *below = (line.cells[0] for line in body)
    if len(cells) > 1 and is_positional(cells):
        return True
    first, second = (_steps(line) for line in body[:2])
    if kind_of(corner) is CellKind.TEXT and len(set(cells)) == len(cells) and not are_named_alike(corner, below[0]):
        stands_out = len(below) > 1 and are_named_alike(*below[:2])
        is_round = np.allclose(first, first.round(1), rtol=0)  # Ids and the steps of an axis are round numbers.
        if (is_round and (stands_out or _is_ordered(first))) or not count(CellKind.TEXT, below):
            return True
    if not _is_ordered(first):
        return False
    if np.allclose(first, first[0]):
        return not (_is_ordered(second) and np.allclose(second, second[0]))
    is_computed = max(map(len, cells[1:])) > 15  # Nobody heads a column with a float's every digit.
    return len(first) + 1 >= UNLIKELY_RUN and not _is_ordered(second) and not is_computed


def _steps(line: Line) -> np.ndarray:
    """The differences between the successive numbers on a line."""
    values = [number(cell, marks[0]) for cell in line.cells if (marks := marks_of(cell))]
    return np.diff(np.nan_to_num(np.array(values, float), posinf=0, neginf=0))


def _is_ordered(steps: np.ndarray) -> bool:
    return len(steps) > 1 and bool((steps > 0).all() or (steps < 0).all())
