"""A list of the pairs to solve. It may be larger than memory, so it is only ever read a block at a time."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from dsink.access import PUBLIC, Access
from dsink.errors import InputError
from dsink.labels import BinNames, listed, loosely
from dsink.samples.base import Collection

BLOCK_PAIRS = 2**19


@dataclass(frozen=True, eq=False)
class ListedPairs:
    """Each of the `blocks` has a line for each of some pairs, with its positions in x and in y, as int64."""

    blocks: Callable[[], Iterator[np.ndarray]]
    access: Access = PUBLIC
    declared: int | None = None  # How many there are, if the file says so before it is read.

    @classmethod
    def row_by_row(cls, x: Collection, y: Collection) -> "ListedPairs":
        """Each row of x with the row of y that has its id. If they share no id, rows meet by position."""
        partners = _partners(x, y)

        def blocks() -> Iterator[np.ndarray]:
            for start in range(0, len(partners), BLOCK_PAIRS):
                band = partners[start : start + BLOCK_PAIRS]
                yield np.column_stack([np.arange(start, start + len(band)), band])

        return cls(blocks)

    @classmethod
    def held(cls, pairs: np.ndarray) -> "ListedPairs":
        """M x 2 positions that are in memory."""
        return cls(partial(iter, [pairs]))

    def __len__(self) -> int:
        return self._count_and_digest[0]

    @property
    def digest(self) -> str:
        return self._count_and_digest[1]

    def between(self, start: int, stop: int) -> np.ndarray:
        """Some consecutive pairs, in memory."""
        parts = []
        first = 0
        for block in self.blocks():
            parts.append(block[max(start - first, 0) : stop - first].copy())
            first += len(block)
            if first >= stop:
                break
        return np.concatenate(parts)

    @cached_property
    def _count_and_digest(self) -> tuple[int, str]:
        """Found by reading the list once, which also refuses any pair that names no row."""
        digest = hashlib.sha256()
        count = 0
        for block in self.blocks():
            digest.update(np.ascontiguousarray(block, "<i8").data)
            count += len(block)
        return count, digest.hexdigest()


def _refuse_respelled(ours: Sequence[str], theirs: Sequence[str]) -> None:
    """Refuse ids that differ only as 1, 1.0 and 001 do, unless they are in the same order anyway."""
    first, second = ([loosely(label).lstrip("0") for label in ids] for ids in (ours, theirs))
    if first != second and not {*first}.isdisjoint(second):
        raise InputError(
            f"the ids of x ({listed(ours)}) and of y ({listed(theirs)}) differ only in how they are written; write "
            "them alike, or list the pairs (--pairs)"
        )


def _partners(x: Collection, y: Collection) -> np.ndarray:
    """For each row of x, the position of the row of y that it meets."""
    if (x.ids or y.ids) and (by_id := _partners_by_id(x, y)) is not None:
        return by_id
    if len(x) != len(y):
        raise InputError(
            f"x has {len(x):,} rows and y has {len(y):,}, so they cannot meet row by row; give them the same number, "
            "or list the pairs (--pairs)"
        )
    return np.arange(len(x))


def _partners_by_id(x: Collection, y: Collection) -> np.ndarray | None:
    """None if the ids leave the rows to meet by position. A side without ids is numbered from 0."""
    ours, theirs = (BinNames(rows.ids or map(str, range(len(rows)))) for rows in (x, y))
    shared = ours.places.keys() & theirs.places.keys()
    is_reordered = ours.keys != theirs.keys and ours.places.keys() == theirs.places.keys()
    if not (x.ids and y.ids):
        if is_reordered:
            raise InputError(
                "only one of x and y has ids, and they are the other's positions in another order, so the rows could "
                "meet by id or by position; give both ids, or list the pairs (--pairs)"
            )
    elif shared and ours.keys != theirs.keys:
        unmatched = [label for label in [*ours.places, *theirs.places] if label not in shared]
        if unmatched or ours.repeated or theirs.repeated:
            fault = (
                f"only one has {listed(unmatched)}"
                if unmatched
                else f"{listed(ours.repeated + theirs.repeated)} repeat"
            )
            raise InputError(
                f"x and y meet by their ids, but {fault}; keep the rows whose ids both have once, or list the pairs "
                "(--pairs)"
            )
        return np.array([theirs.places[label] for label in ours.keys])
    elif not shared:
        _refuse_respelled(ours, theirs)
    return None
