"""Which columns of a table hold its ids, and which its values. Text, workbooks, Parquet and DataFrames share this."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from dsink.errors import InputError, warn
from dsink.labels import listed, shortened
from dsink.readers.files import note_left_out
from dsink.readers.hints import NONE
from dsink.readers.selection import Axis

# Files have always been read as having labels in an outer column with one of these headings, and must stay so.
# A word such as "name" can as well head a bin, so only an ID_HEADING can spare the warning. Add nothing here:
# `review` judges every other column by its values.
ID_HEADING = re.compile(r"(?i:(.*[ _.-])?ids?|(row|col)[ _.]?names?|index|unnamed: 0)|.*[a-z]I[dD]")
LABEL_WORD = re.compile(
    r"(.*[ _.-])?names?|sample|barcode|cell|gene|word|token|doc(ument)?|file(name)?|patient|subject|label|class|target",
    re.IGNORECASE,
)
MIN_SHUFFLED_IDS = 12  # Fewer counts than this often differ from each other by chance.


class Columns(NamedTuple):
    """The parts that the columns of a table play, by position."""

    axis: Axis
    ids: int | None
    values: list[int]
    text: Collection[int]


def is_label_heading(heading: str) -> bool:
    return bool(ID_HEADING.fullmatch(heading) or LABEL_WORD.fullmatch(heading))


def headed_as_labels(axis: Axis) -> list[int]:
    """The first and the last column, if they are headed like labels."""
    ends = (0, axis.count - 1) if axis.count > 1 else ()
    return [at for at in ends if is_label_heading(axis.name(at))]


def _are_plainly_ids(heading: str, cells: Sequence[str]) -> bool:
    """Whether a first column of numbers could hardly be a bin, so that it can be taken for the ids with no warning."""
    if not ID_HEADING.fullmatch(heading) or len(set(cells)) < len(cells):
        return not heading
    if heading.casefold() not in ("id", "ids", "index"):  # Only these can be words that are counted.
        return True
    are_whole = all(cell.strip().isdecimal() for cell in cells)
    return are_whole and (len(cells) >= MIN_SHUFFLED_IDS or sorted(cells, key=float) == [*cells])


def given_id_column(axis: Axis) -> int | None:
    """The position of the column that the user named as the ids."""
    given = axis.hints.id_column
    if given is None or given == NONE:
        return None
    if axis.names and str(given) in axis.names and not isinstance(given, int):
        return axis.names.index(str(given))
    if str(given).isdecimal() and 1 <= int(given) <= axis.count:
        return int(given) - 1
    names = f", or one of {listed(axis.names)}" if axis.names else ""
    raise InputError(
        f"{axis.origin} has no column {shortened(repr(given))}; give {axis.hints.flag('id-column')} a number from 1 to "
        f"{axis.count}, none{names}"
    )


def assign_columns(
    axis: Axis,
    labels: Sequence[int],
    text: Collection[int],
    *,
    first_cells: Sequence[str],
    empty: Collection[int] = (),
    has_index: bool = False,
) -> Columns:
    """Apply the user's options to what a reader found, and warn of each column that is left out unasked.

    Parameters
    ----------
    labels
        The columns that seem to hold labels, with the best to take for ids first.
    text
        Those of them that cannot be values, because they do not hold plain numbers.
    first_cells
        Some cells of the first column that is not empty, as they are written.
    empty
        The columns that hold nothing.
    has_index
        The ids are already known, from a DataFrame's index.
    """
    hints = axis.hints
    chosen = axis.chosen() or range(axis.count)
    is_explicit = hints.columns is not None
    first = min({*range(axis.count)} - {*empty}, default=0)
    plain_ids = {first} if _are_plainly_ids(axis.name(first), first_cells) else set()
    not_labels = axis.dropped() | ({*chosen} - {*text} - plain_ids if is_explicit else set())
    labels = [at for at in labels if at not in not_labels]
    ids = given_id_column(axis)
    if hints.id_column is not None:
        labels = [at for at in labels if at in text]
    elif labels and not has_index:
        ids = labels[0]
    left_out = {ids, *labels, *empty}
    values = [at for at in chosen if at not in left_out]
    if not values:
        raise InputError(f"{axis.origin} has no column of numbers")

    for at in labels:
        if at not in text and at in chosen and not (at == ids and at in plain_ids):
            _warn_of_numeric_labels(axis, at, ids)
    unused = {at for at in labels if at in text} | {at for at in empty if axis.name(at) or first < at < values[-1]}
    unused = unused.intersection(chosen) - {ids}
    headings = [axis.name(at) or f"column {at + 1}" for at in sorted(unused)]
    note_left_out(axis.origin, "columns that hold labels or nothing", headings)
    return Columns(axis, ids, values, text)


def _warn_of_numeric_labels(axis: Axis, at: int, ids: int | None) -> None:
    flag = axis.hints.flag
    if at == ids:
        outcome = "is taken for the ids"
        confirmation = flag("id-column", axis.name(at) or at + 1)
    else:
        outcome = "is left out as labels"
        confirmation = flag("drop-columns", axis.term(at))
    correction = flag("id-column", NONE if ids in (None, at) else axis.name(ids) or ids + 1)
    warn(
        f"{axis.origin}: {axis.describe(at)} holds numbers, but {outcome} because of its heading. If it holds values, "
        f"give {correction} or choose {flag('columns')}; if not, {confirmation} silences this"
    )
