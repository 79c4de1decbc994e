"""Finding the rows that a list of pairs names, by their positions or by their ids."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dsink.errors import InputError, warn
from dsink.labels import BinNames, are_named_alike, as_text, is_positional, key, shortened
from dsink.problem.pairs import ListedPairs
from dsink.readers.pairs import Columns, GivenPairs
from dsink.samples.base import Collection

JUDGED_PAIRS = 1000  # The first so many decide whether a list holds ids or positions.
UNKNOWN = -1
REPEATED = -2  # The place of an id that several rows have.


@dataclass(frozen=True)
class _Side:
    """The collection to which one column of the list refers."""

    rows: Collection

    @cached_property
    def has_ids(self) -> bool:
        return self.rows.ids is not None and not is_positional(self.rows.ids)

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


def listed_pairs(given: GivenPairs, x: Collection, y: Collection | None) -> ListedPairs:
    """The list as positions in x and in y, or in x alone. A pair that names no row is refused when it is read."""
    first_side = _Side(x)
    sides = first_side, first_side if y is None else _Side(y)
    opening = next(given.blocks(), None)
    if opening is None:
        raise InputError(f"{given.origin} holds no pair; give at least one")
    # A text file's first line may be a header, so the lines after it decide.
    judged = slice(given.is_text_file and len(opening[0]) > 1, JUDGED_PAIRS)
    by_id = _holds_ids(given, sides, (opening[0][judged], opening[1][judged]))
    skipped = int(given.is_text_file and _begins_with_header(sides, opening, by_id))

    def blocks() -> Iterator[np.ndarray]:
        count = 0
        for number, whole in enumerate(given.blocks()):
            columns = whole if number else (whole[0][skipped:], whole[1][skipped:])
            block = _positions(sides, columns, by_id)
            if block.min() < 0:
                pair, at = np.argwhere(block < 0)[0]
                fault = sides[at].fault(columns[at][pair], block[pair, at], by_id)
                raise InputError(f"pair {count + pair:,} of {given.origin} has {fault}")
            count += len(block)
            yield block

    return ListedPairs(blocks)


def _positions(sides: tuple[_Side, _Side], columns: Columns, by_id: bool) -> np.ndarray:
    return np.column_stack([side.positions(cells, by_id) for side, cells in zip(sides, columns, strict=True)])


def _holds_ids(given: GivenPairs, sides: tuple[_Side, _Side], columns: Columns) -> bool:
    """Text is ids and numbers are positions, unless only the other reading fits. In a text file, ids come first."""
    named = [cells for side, cells in zip(sides, columns, strict=True) if side.has_ids]
    if not named:
        return False
    is_text = any(isinstance(cells[0], str | bytes) for cells in named)
    if is_text and not given.is_text_file:
        return True
    as_ids, as_positions = (_positions(sides, columns, by_id) for by_id in (True, False))
    unknown_ids, unknown_positions = (np.count_nonzero(found == UNKNOWN) for found in (as_ids, as_positions))
    if not unknown_ids and not unknown_positions and (as_ids != as_positions).any():
        reading, other = ("ids", "positions, in an .npy file") if is_text else ("positions", "ids, as text")
        warn(f"the numbers in {given.origin} could be ids or positions, and are read as {reading}; or give {other}")
    if is_text:
        return bool(unknown_ids <= unknown_positions)
    return bool(unknown_positions and not unknown_ids)


def _begins_with_header(sides: tuple[_Side, _Side], columns: Columns, by_id: bool) -> bool:
    """Whether the first line names no row, and is unlike the next. Otherwise it is a pair, if a mistaken one."""
    top = columns[0][:1], columns[1][:1]
    if len(columns[0]) < 2 or (_positions(sides, top, by_id) != UNKNOWN).any():
        return False
    is_as_pandas_heads = is_positional(cells[0] for cells in top)
    return is_as_pandas_heads or not any(_are_alike(cells[0], cells[1]) for cells in columns)


def _are_alike(first: str, second: str) -> bool:
    are_numbers = np.isfinite(_as_numbers(np.array([first, second], object)))
    return bool(are_numbers.all()) if are_numbers.any() else are_named_alike(first, second)


def _as_numbers(cells: np.ndarray) -> np.ndarray:
    """Each cell as a float, or NaN if it is no number. True and False are none, since they suggest a mask."""
    if cells.dtype.kind == "b":
        return np.full(len(cells), np.nan)
    try:
        return cells.astype(np.float64)
    except (TypeError, ValueError):
        return np.array([np.nan]) if len(cells) == 1 else np.concatenate([*map(_as_numbers, cells[:, None])])
