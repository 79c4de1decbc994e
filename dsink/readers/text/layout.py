"""Where a text table's header and data begin. A line that could be either is refused."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from dsink.errors import InputError
from dsink.labels import are_named_alike, from_cell, key, listed
from dsink.readers.hints import NONE, Hints
from dsink.readers.text.first_row import can_be_ids, is_header_of_numbers
from dsink.readers.text.lines import TextLine
from dsink.readers.text.notation import CellKind, count, kind_of, marks_of


class TextLayout(NamedTuple):
    """What the head of a file, which is its first few hundred lines, shows. `body` has the lines of data in it."""

    header: TextLine | None
    body: list[TextLine]
    headings: list[str] | None

    @property
    def width(self) -> int:
        return len(self.headings) if self.headings else _usual_width(self.body)


def find_layout(path: Path, head: list[TextLine], hints: Hints, count_lines: Callable[[int], int]) -> TextLayout:
    """`count_lines` gives how many lines the file has from a given one on, for a cost or points that must fit."""
    given = hints.header or next((line.number for line in head if _holds_keys(line, hints.keys)), None)
    header: TextLine | None
    if given not in (None, NONE):
        header, body = _given_header(path, head, str(given), hints)
    elif hints.role == "pairs":
        header, body = _header_of_pairs(head, may_have_one=given is None)
    elif given == NONE:
        header = None
        body = [*dropwhile(lambda line: line.is_comment or not count(CellKind.NUMBER, line.cells), head)]
    else:
        header, body = _found_header(path, head, hints, count_lines)
    width = _usual_width(body)
    body = [line for line in body if holds_data(line, width, hints)]
    if not body:
        raise InputError(f"{path} has no row of {'pairs' if hints.role == 'pairs' else 'numbers'}")
    return TextLayout(header, body, header and _headings(path, header, body, hints))


def holds_data(line: TextLine, width: int, hints: Hints) -> bool:
    """A comment that numbers fill as they would a row of data is taken for one, and is then refused for its name."""
    return not line.is_comment or (hints.role != "pairs" and _is_mostly_numbers(line, width))


def _is_mostly_numbers(line: TextLine, width: int) -> bool:
    return 2 * count(CellKind.NUMBER, line.cells) >= width


def _usual_width(lines: Sequence[TextLine]) -> int:
    widths = Counter(len(line.cells) for line in lines)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _holds_keys(line: TextLine, keys: Sequence[str]) -> bool:
    return bool(keys) and {*map(key, keys)} <= {key(from_cell(cell)) for cell in _uncommented(line)}


def _uncommented(line: TextLine) -> list[str]:
    """The cells of a line without its comment mark, since NumPy writes a header as a comment."""
    first, *others = line.cells
    return others if line.is_comment and first == "#" and others else [first.removeprefix("# "), *others]


def _headings(path: Path, header: TextLine, body: list[TextLine], hints: Hints) -> list[str]:
    width = _usual_width(body)
    names = [from_cell(cell) for cell in _uncommented(header)]
    if names[0] == "#":
        names = names[1:] if len(names) > width else ["", *names[1:]]
    is_one_short = len(names) == width - 1
    if is_one_short and names[0] and can_be_ids([line.cells[0] for line in body], width):
        names.insert(0, "")  # R leaves out the heading of the ids.
    elif is_one_short and count(CellKind.TEXT, (line.cells[-1] for line in body)) == len(body):
        names.append("")
    if len(names) < width:
        raise InputError(
            f"line {header.number} of {path} has {len(names)} headings, but the rows below have {width} cells; "
            f"give {hints.flag('header', 'LINE')} or {hints.flag('header', NONE)}, or correct the separators"
        )
    return names


def _given_header(path: Path, head: list[TextLine], given: str, hints: Hints) -> tuple[TextLine, list[TextLine]]:
    for at, line in enumerate(head):
        if str(line.number) == given:
            below = head[at + 1 :]
            while below and hints.role != "pairs" and _is_subheading(below[0].cells, below[1:]):
                below = below[1:]
            return line, below
    raise InputError(
        f"{hints.flag('header')} must be none, or the number of a line near the top of {path}, not {hints.header!r}"
    )


def _is_subheading(cells: list[str], below: list[TextLine]) -> bool:
    """Whether a line holds units or more headings. An id beside nothing but NA is damaged data instead."""
    above_numbers = [
        cell for cell, lower in zip(cells, below[0].cells if below else (), strict=False) if marks_of(lower)
    ]
    has_words = count(CellKind.TEXT, above_numbers) or kind_of(cells[0]) is CellKind.GAP or "-" in cells
    is_named_like_a_row = (
        bool(below) and count(CellKind.TEXT, cells[:1]) and are_named_alike(cells[0], below[0].cells[0])
    )
    return bool(has_words) and not count(CellKind.NUMBER, cells) and not is_named_like_a_row


def _header_of_pairs(head: list[TextLine], may_have_one: bool) -> tuple[TextLine | None, list[TextLine]]:
    """More than two columns need a header. With two, only the rows that the first line names can tell."""
    lines = [line for line in head if not line.is_comment]
    if may_have_one and _usual_width(lines) > 2:
        lines = lines[next(at for at, line in enumerate(lines) if len(line.cells) > 1) :]
        return lines[0], lines[1:]
    return None, lines


def _found_header(
    path: Path, head: list[TextLine], hints: Hints, count_lines: Callable[[int], int]
) -> tuple[TextLine | None, list[TextLine]]:
    """The header, if there is one, and the lines of data. They begin where numbers, or marks such as NA, abound."""
    counts = [sum(kind_of(cell) is not CellKind.TEXT for cell in line.cells if cell.strip()) for line in head]
    least = max(1, max(counts, default=0) / 2)
    first = next((at for at, found in enumerate(counts) if found >= least and not head[at].is_comment), len(head))
    above = head[:first]
    body = [line for line in head[first:] if not line.is_comment]
    if not body:
        return None, body
    width = _usual_width(body)

    def rank(line: TextLine) -> tuple[int, bool]:
        return 1 + sum(bool(cell.strip()) for cell in _uncommented(line)[1:]), not line.is_comment

    def could_be_header(line: TextLine) -> bool:
        """A title or a note fills fewer cells than a header, and a comment that fills more is prose."""
        filled, _ = rank(line)
        return filled == width if line.is_comment else 2 * filled > width or filled == width - 1

    best = max(map(rank, filter(could_be_header, above)), default=None)
    headers = [line for line in above if could_be_header(line) and rank(line) == best]
    count_rows = None if headers else partial(count_lines, body[0].number + 1)
    is_header = is_header_of_numbers([line.cells for line in body], hints, count_rows)
    if is_header:
        headers = [*(headers if best == (width, True) else ()), body[0]]
    if len(headers) > 1:
        flags = " or ".join(hints.flag("header", line.number) for line in headers[:2])
        raise InputError(
            f"lines {headers[0].number} and {headers[1].number} of {path} could each be the header; give {flags}"
        )
    if headers:
        doubtful = [line for line in above if line.number < headers[0].number and _is_mostly_numbers(line, width)]
        doubtful += [line for line in headers if not is_header and _begins_like_data(line, body)]
    else:
        doubtful = [line for line in above if _is_mostly_numbers(line, width) or _begins_like_data(line, body)]
        doubtful += body[:1] * (is_header is None)
    if doubtful:
        line = doubtful[0]
        raise InputError(
            f"line {line.number} of {path} holds {listed(line.cells)}, which could be data, headings or a title; give "
            f"{hints.flag('header', (headers or doubtful)[0].number)} or {hints.flag('header', NONE)}, or delete it"
        )
    return (headers[0], head[head.index(headers[0]) + 1 :]) if headers else (None, head[first:])


def _begins_like_data(line: TextLine, body: list[TextLine]) -> bool:
    """Whether a line above the data is a damaged row: it is all numbers, or has an id like the next row's."""
    corner = line.cells[0].strip()
    is_id = kind_of(corner) is CellKind.TEXT and any(map(str.isdigit, corner)) and not line.is_comment
    has_numbers = count(CellKind.NUMBER, line.cells)
    is_row = is_id and are_named_alike(corner, body[0].cells[0]) and (has_numbers or len(line.cells) == 1)
    return bool(is_row) or has_numbers == len(line.cells)
