"""A list of the pairs to solve. It may be larger than memory, so it is only ever read a block at a time."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

BLOCK_PAIRS = 2**19
KEPT_LIST_ENTRIES = 2**25  # A worker keeps rows with this many entries, since any tile of a list may use any row.


@dataclass(frozen=True, eq=False)
class ListedPairs:
    """Each of the `blocks` has a line for each of some pairs, with its positions in x and in y, as int64."""

    blocks: Callable[[], Iterator[np.ndarray]]

    @classmethod
    def row_by_row(cls, count: int) -> "ListedPairs":
        def blocks() -> Iterator[np.ndarray]:
            for start in range(0, count, BLOCK_PAIRS):
                yield np.arange(start, min(start + BLOCK_PAIRS, count)).repeat(2).reshape(-1, 2)

        return cls(blocks)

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
