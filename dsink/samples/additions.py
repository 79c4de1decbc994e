"""Which of some rows are new to a collection that is to grow by them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, islice, pairwise

import numpy as np

from dsink.access import Access
from dsink.errors import InputError
from dsink.labels import are_missing, key, listed, numbered
from dsink.samples.annotations import Annotation
from dsink.samples.base import Collection, InputStats, stats_of_blocks
from dsink.samples.rows import Rows


@dataclass(frozen=True, eq=False)
class SomeRows:
    """The rows of a collection at which `is_kept` is true. They are still read a block at a time."""

    whole: Collection
    is_kept: np.ndarray
    ids: Sequence[str] | None

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def access(self) -> Access:
        return self.whole.access

    @property
    def place_shape(self) -> tuple[int, ...]:
        return self.whole.place_shape

    @property
    def annotations(self) -> Sequence[Annotation] | None:
        return self.whole.annotations and [*compress(self.whole.annotations, self.is_kept)]

    @cached_property
    def stats(self) -> InputStats:
        return stats_of_blocks(self.blocks())

    def __len__(self) -> int:
        return int(self.is_kept.sum())

    def describe_row(self, row: int) -> str:
        return f"{numbered('row', row, self.ids)} of those in {self.name} that are new"

    def blocks(self) -> Iterator[Rows]:
        start = 0
        for block in self.whole.blocks():
            rows = np.flatnonzero(self.is_kept[start : start + len(block)])
            start += len(block)
            if len(rows):
                yield block.take(rows)


def new_rows(
    rows: Collection, count: int, ids: Sequence[str] | None, blocks: Callable[[], Iterable[Rows]], owner: str
) -> Collection | None:
    """Those of `rows` that `owner` lacks, or None if it has them all. It has `count` rows, in `blocks`, with `ids`.

    A row is there if its id and its content are. Rows without ids are all new, unless they begin with every old row.
    """
    new_ids: Sequence[str] | None
    if rows.ids is not None and not (are_missing(rows.ids) and are_missing(ids)):
        is_new = _are_new(rows, rows.ids, ids or [*map(str, range(count))], blocks, owner)
        new_ids = [*compress(rows.ids, is_new)]
    elif not are_missing(ids):
        raise InputError(f"the rows of {owner} have ids, and the new rows have none; give them ids too")
    else:
        is_new = np.ones(len(rows), bool)
        if 1 < count <= len(rows) and all(
            map(bytes.__eq__, _digests(blocks()), islice(_digests(rows.blocks()), count))
        ):
            is_new[:count] = False
        # Numbers from 0 are what pandas writes for rows that have no ids, so they go on from the old ones.
        new_ids = ids and [*map(str, range(count, count + int(is_new.sum())))]
    if not is_new.any():
        return None
    return rows if is_new.all() and new_ids == rows.ids else SomeRows(rows, is_new, new_ids)


def _are_new(
    rows: Collection, ids: Sequence[str], old_ids: Sequence[str], blocks: Callable[[], Iterable[Rows]], owner: str
) -> np.ndarray:
    shared = {*map(key, ids)} & {*map(key, old_ids)}
    is_new = np.array([key(label) not in shared for label in ids])
    if shared:
        there = {
            (key(label), digest)
            for label, digest in zip(old_ids, _digests(blocks()), strict=True)
            if key(label) in shared
        }
        given = zip(ids, _digests(rows.blocks()), is_new, strict=True)
        if clashing := [label for label, digest, new in given if not new and (key(label), digest) not in there]:
            raise InputError(
                f"{owner} already has other rows with the ids {listed(clashing)}; give the new rows ids of their own, "
                "or to correct a row, begin a new store"
            )
    return is_new


def _digests(blocks: Iterable[Rows]) -> Iterator[bytes]:
    """A hash of each row's content."""
    for block in blocks:
        places = np.ascontiguousarray(block.places)
        for (start, stop), total in zip(pairwise(block.weights.indptr), block.totals, strict=True):
            parts = places[start:stop], block.weights.data[start:stop], total
            yield hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()
