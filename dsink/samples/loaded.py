"""Checked rows that are held in memory, as an index holds its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from dsink.access import PUBLIC, Access
from dsink.labels import numbered
from dsink.samples.annotations import Annotation
from dsink.samples.base import Block, Collection, InputStats, stats_of_blocks


@dataclass(frozen=True, eq=False)
class LoadedRows:
    """A `Collection` of either kind that is on a cost's bins already. No change to the user's arrays affects it."""

    block: Block
    name: str
    ids: Sequence[str] | None = None
    annotations: Sequence[Annotation] | None = None
    access: Access = PUBLIC

    @classmethod
    def of(cls, rows: Collection) -> "LoadedRows":
        return cls(joined_blocks([*rows.blocks()]), rows.name, rows.ids, rows.annotations, rows.access)

    def followed_by(self, rows: "LoadedRows") -> "LoadedRows":
        """These rows and then those, which must have ids if these do. If only those do, these get their positions."""
        ids = rows.ids and [*(self.ids or map(str, range(len(self)))), *rows.ids]
        annotations = self.annotations and [*self.annotations, *(rows.annotations or ())]
        access = Access.shared([self.access, rows.access])
        return LoadedRows(joined_blocks([self.block, rows.block]), self.name, ids, annotations, access)

    @property
    def place_shape(self) -> tuple[int, ...]:
        return () if self.block.points is None else self.block.points.shape[1:]

    @property
    def sizes(self) -> np.ndarray:
        """The number of filled bins, or of points, in each row."""
        return np.diff(self.block.weights.indptr)

    @cached_property
    def stats(self) -> InputStats:
        return stats_of_blocks(self.blocks())

    def __len__(self) -> int:
        return len(self.block.totals)

    def describe_row(self, row: int) -> str:
        return f"{numbered('row', row, self.ids)} of {self.name}"

    def blocks(self) -> Iterator[Block]:
        yield self.block


def joined_blocks(blocks: Sequence[Block]) -> Block:
    """The rows of `blocks`, one after another."""
    if len(blocks) == 1:
        return blocks[0]
    totals = np.concatenate([block.totals for block in blocks])
    if blocks[0].points is None:
        return Block(sparse.vstack([block.weights for block in blocks], "csr"), totals)
    points = np.concatenate([block.places for block in blocks])
    weights = np.concatenate([block.weights.data for block in blocks])
    ends = np.cumsum(np.concatenate([[0], *(np.diff(block.weights.indptr) for block in blocks)]))
    return Block.of_clouds(points, weights, ends, totals)
