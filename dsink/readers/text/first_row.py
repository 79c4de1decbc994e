"""Whether a table's first row of numbers names its columns, as wavelengths do. The answer is None if it is in doubt."""

from collections.abc import Callable

import numpy as np

from dsink.doubts import UNLIKELY_RUN, is_evenly_spaced, is_ordered
from dsink.headings import is_annotation, is_id_heading, is_summary
from dsink.labels import are_named_alike, is_positional
from dsink.readers.hints import Hints
from dsink.readers.text.notation import CellKind, count, is_padded, is_text, kind_of, marks_of, number


def can_be_ids(cells: list[str], width: int = 3) -> bool:
    # Two columns of digits under one heading may be one column with decimal commas.
    numbered = width > 2 and len(set(cells)) == len(cells) and all(cell.strip().isdecimal() for cell in cells)
    return numbered or is_text(cells)


def is_header_of_numbers(rows: list[list[str]], hints: Hints, count_rows: Callable[[], int] | None) -> bool | None:
    """`count_rows` gives how many rows follow in the whole file. It is None if there is another header above."""
    margin = min(next(at for at, cell in enumerate(row) if cell.strip()) for row in rows)
    top, *body = ([cell.strip() for cell in row[margin:]] for row in rows)
    corner, *cells = top
    below = [row[0] for row in body]
    if not body or 2 * count(CellKind.NUMBER, top) < len(cells):
        return False
    if corner in ("", "#"):
        return all(below) and can_be_ids(below)
    if len(top) + 1 == len(body[0]) and marks_of(corner) and count(CellKind.TEXT, below) == len(below):
        return True  # R leaves out the heading of the ids.
    if is_padded(cells[:1]) and not any(is_padded(row[1:]) for row in body):
        return True
    if kind_of(corner) is CellKind.TEXT and cells and is_summary(cells[-1]) and marks_of(body[0][-1]):
        return True  # A crosstab has its margins.

    first = _numbers(top)
    has_corner = kind_of(corner) is CellKind.TEXT
    heads_numbers = has_corner and not count(CellKind.TEXT, below)
    is_in_order = len(first) > 2 and is_ordered(first)
    is_counting = is_positional(cells if has_corner else top)
    if count_rows and hints.role == "cost":
        # The costs are square, and the zeros of their diagonal show on which line they begin.
        starts_lower = not any(row[at] for at, row in enumerate(map(_numbers, body)) if at < len(row))
        could_be = is_in_order or is_counting or starts_lower or has_corner
        return heads_numbers or (could_be and count_rows() == len(_numbers(body[0])))
    if count_rows and hints.bins and (heads_numbers or is_counting):
        return count_rows() == hints.bins
    if has_corner and (verdict := _by_corner(corner, cells, below, is_in_order, hints)) is not False:
        return verdict
    if is_counting and len(first) > 1 and not has_corner:
        # pandas heads columns so, and writes a decimal point in every float.
        return (hints.role != "histograms" and all("." in cell for row in body for cell in row)) or None
    if not is_in_order or hints.role != "histograms":
        return False
    others = [_numbers(row) for row in body]
    ordered = sum(is_ordered(numbers, np.less_equal) for numbers in others)
    # A short row is often in order by chance, so one that is also even, or above all the rest, stands out among such.
    stands_out = is_evenly_spaced(np.array(first)) or min(first) > max(map(max, filter(None, others)), default=0)
    if stands_out and (ordered < len(body) or (has_corner and not are_named_alike(corner, below[0]))):
        return None
    return None if not ordered or (len(first) >= UNLIKELY_RUN and 4 * ordered < len(body)) else False


def _by_corner(corner: str, cells: list[str], below: list[str], is_in_order: bool, hints: Hints) -> bool | None:
    """What is shown by a word at the start of the row, which could head the ids or be one of them."""
    bins = {*(hints.bin_names or ())}
    if not cells or (hints.role == "points" and corner in bins):
        return False
    is_counting = len(cells) > 1 and is_positional(cells)
    if is_annotation(corner) and not is_summary(corner):
        is_sorted_as_text = len(cells) > 9 and cells == sorted({*cells})
        return is_id_heading(corner) or is_counting or is_in_order or is_sorted_as_text or {*cells} <= bins or None
    if are_named_alike(corner, below[0]):
        return False
    if (is_counting and len(cells) > 3) or (is_positional(["0", *cells]) and len(cells) > 4):
        return True
    stands_out = len(below) > 1 and all(are_named_alike(below[0], other) for other in below)
    return None if (stands_out or not count(CellKind.TEXT, below)) and len({*cells}) == len(cells) else False


def _numbers(cells: list[str]) -> list[float]:
    return [number(cell, marks[0]) or 0 for cell in cells if (marks := marks_of(cell))]
