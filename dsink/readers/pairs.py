"""Reading a source as a list of pairs: two columns of positions or of ids. It is only ever held a block at a time."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from dsink.arrays import row_blocks
from dsink.errors import InputError
from dsink.headings import UNNAMED, heads_pairs
from dsink.labels import BinNames, are_missing, as_text, is_positional, key, listed, shortened
from dsink.problem.pairs import BLOCK_PAIRS, ListedPairs
from dsink.problem.settings import PairsAre
from dsink.readers.dispatch import access_of, is_path, open_source, origin_of
from dsink.readers.hints import Hints
from dsink.readers.raw import RawTable
from dsink.readers.text.table import TextTable
from dsink.samples.base import Collection

Blocks = Callable[[], Iterator[list[np.ndarray]]]

HEADINGS = ("row", "column")  # Among more than two columns, these hold the pairs. dsink's own lists have them.
JUDGED_PAIRS = 1000  # This many at a time are tried both as ids and as positions, until one reading fails.
UNKNOWN = -1
REPEATED = -2  # The place of an id that several rows have.


@dataclass(frozen=True)
class PairSource:
    """A list of pairs with what the command line says of its file."""

    source: Any
    encoding: str | None = None


@dataclass(frozen=True)
class _Side:
    """The collection to which one column of the list refers."""

    rows: Collection

    @cached_property
    def has_ids(self) -> bool:
        return not are_missing(self.rows.ids)

    @cached_property
    def _places(self) -> dict[str, int]:
        ids = BinNames(self.rows.ids or ())
        return ids.places | dict.fromkeys(ids.repeated, REPEATED)

    def positions(self, cells: np.ndarray, by_id: bool) -> np.ndarray:
        """The row that each cell names, or a negative number. A collection without ids goes by position."""
        if by_id and self.has_ids:
            return np.array([self._places.get(key(cell), UNKNOWN) for cell in as_text(cells.tolist())], np.int64)
        numbers = cells if cells.dtype.kind in "iu" else _as_numbers(cells)
        is_row = (numbers >= 0) & (numbers < len(self.rows))
        if numbers.dtype.kind == "f":
            is_row &= numbers == np.floor(numbers)
        positions = np.where(is_row, numbers, 0).astype(np.int64)
        positions[~is_row] = UNKNOWN
        return positions

    def fault(self, cell: Any, place: int, by_id: bool) -> str:
        """Why a cell names no row, and the fix."""
        name = self.rows.name
        text = shortened(as_text([cell])[0])
        if place == REPEATED:
            return f'"{text}", which is the id of several rows of {name}; make the ids unique, or give positions'
        if by_id and self.has_ids:
            return f'"{text}", which is not the id of a row of {name}; correct it, or drop that pair'
        ids = "" if self.has_ids else f", since {name} has no ids"
        return f'"{text}", which is not a row of {name}; give a position from 0 to {len(self.rows) - 1:,}{ids}'


def read_pairs(
    given: Any, x: Collection, y: Collection | None, are: PairsAre | None = None, header: int | str | None = None
) -> ListedPairs:
    """The list as positions in x and in y, or in x alone. A pair that names no row is refused when it is read."""
    given = given if isinstance(given, PairSource) else PairSource(given)
    origin = origin_of(given.source) if is_path(given.source) else "pairs"
    hints = Hints(role="pairs", header=header, encoding=given.encoding)
    sides = [_Side(x)] * 2 if y is None else [_Side(x), _Side(y)]
    opened = open_source(given.source, hints, origin)
    if isinstance(opened, TextTable) and not opened.headings and hints.header is None:
        opened = _with_header(opened, sides)
    elif hints.header is not None and not isinstance(opened, TextTable):
        raise InputError("pairs_header (--pairs-header) applies only to a list in a text file or a sheet; leave it out")
    shape = (opened.height,) if isinstance(opened, RawTable) else getattr(opened.data, "shape", ())
    declared = shape[0] if shape else None
    cells = _cells_of_table(opened) if isinstance(opened, RawTable) else _cells_of_array(opened.data, origin)
    if next(cells(), None) is None:
        raise InputError(f"{origin} holds no pair; give at least one")

    @cache
    def holds_ids() -> bool:
        """This may read the whole list, so it waits until the list's size has been checked."""
        return _holds_ids(cells, sides, origin, isinstance(opened, TextTable)) if are is None else are == "ids"

    def blocks() -> Iterator[np.ndarray]:
        by_id = holds_ids()
        count = 0
        for columns in cells():
            block = _positions(sides, columns, by_id)
            if block.min() < 0:
                pair, at = np.argwhere(block < 0)[0]
                fault = sides[at].fault(columns[at][pair], block[pair, at], by_id)
                raise InputError(f"pair {count + pair:,} of {origin} has {fault}")
            count += len(block)
            yield block

    return ListedPairs(blocks, access_of(given.source), declared)


def _with_header(table: TextTable, sides: Sequence[_Side]) -> TextTable:
    """The table with the header that its first line plainly is, if it is one. A title above the header is skipped."""
    lines = table.layout.body
    top = next((line for line in lines if len(line.cells) > 1), lines[0])
    cells = [cell.strip() for cell in top.cells]
    columns = [np.array([cell], object) for cell in cells]
    found = [
        side.positions(cell, by_id)[0] for side, cell in zip(sides, columns, strict=False) for by_id in (True, False)
    ]
    names_rows = any(place != UNKNOWN for place in found)
    # Above sample_3 and sample_4, a line of sample_1 and sample_2 may be a pair whose rows are gone.
    stems = [{re.sub(r"\d+", "0", cell.strip()) for cell in line.cells} for line in (top, lines[-1])]
    are_words = heads_pairs(cells) and stems[0] != stems[1]
    are_numbers = np.isfinite(_as_numbers(np.array([*cells, *lines[-1].cells], object)))
    is_above_numbers = are_numbers[len(cells) :].all() and not any(side.has_ids for side in sides)
    if {*cells} == {*HEADINGS} or (
        not names_rows and not are_numbers[: len(cells)].any() and (are_words or is_above_numbers)
    ):
        return TextTable(table.path, table.lines, table.separator, replace(table.hints, header=top.number))
    is_as_pandas_heads = is_positional(cells) and table.separator != " " and len(lines) > 1
    if top is lines[0] and names_rows and not is_as_pandas_heads:
        return table
    raise InputError(
        f"line {lines[0].number} of {table.origin} holds {listed(lines[0].cells)}, which could be a pair, a header or "
        "a title; give --pairs-header (pairs_header=) the number of the last line above the pairs, or none"
    )


def _cells_of_table(table: RawTable) -> Blocks:
    places = _chosen_columns(table.headings or [*map(str, range(len(table.kinds)))], table.origin)
    return lambda: (columns for columns in table.cell_blocks(places, BLOCK_PAIRS) if len(columns[0]))


def _cells_of_array(source: Any, origin: object) -> Blocks:
    if fields := getattr(getattr(source, "dtype", None), "names", None):
        columns = [source[fields[at]] for at in _chosen_columns(fields, origin)]
        return lambda: (
            [cells[start : start + BLOCK_PAIRS] for cells in columns] for start in range(0, len(source), BLOCK_PAIRS)
        )
    if not isinstance(getattr(source, "dtype", None), np.dtype):
        # As objects, the positions of one collection stay numbers beside the ids of another.
        source = np.array([*source] if hasattr(source, "__iter__") else source, object)
    if 0 in source.shape:
        return lambda: iter(())
    if len(source.shape) != 2 or source.shape[1] != 2:
        hint = "; numpy.column_stack makes that of two lists" if source.shape[:1] == (2,) else ""
        raise InputError(f"{origin} has shape {source.shape}, but must be M x 2, with one pair a row{hint}")
    return lambda: ([*np.asarray(block).T] for _, block in row_blocks(source, BLOCK_PAIRS))


def _chosen_columns(headings: Sequence[str], origin: object) -> list[int]:
    """Where the two columns of the pairs are."""
    if all(heading in headings for heading in HEADINGS):
        return [headings.index(heading) for heading in HEADINGS]
    places = [at for at, heading in enumerate(headings) if len(headings) == 2 or not UNNAMED.fullmatch(heading)]
    if len(places) != 2:
        raise InputError(
            f"{origin} must have two columns, and has {len(headings):,} ({listed(headings)}); keep only those of the "
            'pairs, or head them "row" and "column"'
        )
    return places


def _positions(sides: Sequence[_Side], columns: Sequence[np.ndarray], by_id: bool) -> np.ndarray:
    return np.column_stack([side.positions(cells, by_id) for side, cells in zip(sides, columns, strict=True)])


def _holds_ids(cells: Blocks, sides: Sequence[_Side], origin: object, is_text_file: bool) -> bool:
    """Text is ids. Numbers are whichever of ids and positions they fit, and are refused if both fit and differ."""
    differ = False
    for columns in cells():
        named = [column for side, column in zip(sides, columns, strict=True) if side.has_ids]
        if not named or (not is_text_file and any(isinstance(column[0], str | bytes) for column in named)):
            return bool(named)
        for start in range(0, len(columns[0]), JUDGED_PAIRS):
            some = [column[start : start + JUDGED_PAIRS] for column in columns]
            as_ids, as_positions = (_positions(sides, some, by_id) for by_id in (True, False))
            unknown_ids, unknown_positions = (np.count_nonzero(found == UNKNOWN) for found in (as_ids, as_positions))
            # Positions would hardly skip row 0. These may as well be ids, some of whose rows are gone.
            if not unknown_positions and 0 < 2 * unknown_ids < as_ids.size and as_positions.all():
                differ = True
            elif unknown_ids or unknown_positions:
                return bool(unknown_ids < unknown_positions)
            differ |= bool((as_ids != as_positions).any())
    if differ:
        raise InputError(
            f"the numbers in {origin} could be ids or positions, which name different rows; give --pairs-are ids or "
            "--pairs-are positions (pairs_are=)"
        )
    return False


def _as_numbers(cells: np.ndarray) -> np.ndarray:
    """Each cell as a float, or NaN if it is no number. True and False are none, since they suggest a mask."""
    if cells.dtype.kind == "b":
        return np.full(len(cells), np.nan)
    try:
        return cells.astype(np.float64)
    except (TypeError, ValueError):
        return np.array([np.nan]) if len(cells) == 1 else np.concatenate([*map(_as_numbers, cells[:, None])])
