"""Checked rows that are held in memory, as an index holds its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dsink.access import PUBLIC, Access
from dsink.labels import numbered
from dsink.samples.annotations import Annotation
from dsink.samples.base import Collection, InputStats, stats_of_blocks
from dsink.samples.rows import Rows


@dataclass(frozen=True, eq=False)
class LoadedRows:
    """A `Collection` of either kind that is on a cost's bins already. No change to the user's arrays affects it."""

    block: Rows
    name: str
    ids: Sequence[str] | None = None
    annotations: Sequence[Annotation] | None = None
    access: Access = PUBLIC

    @classmethod
    def of(cls, rows: Collection) -> "LoadedRows":
        return cls(Rows.joined([*rows.blocks()]), rows.name, rows.ids, rows.annotations, rows.access)

    def followed_by(self, rows: "LoadedRows") -> "LoadedRows":
        """These rows and then those, which must have ids if these do. If only those do, these get their positions."""
        ids = rows.ids and [*(self.ids or map(str, range(len(self)))), *rows.ids]
        annotations = self.annotations and [*self.annotations, *(rows.annotations or ())]
        access = Access.shared([self.access, rows.access])
        return LoadedRows(Rows.joined([self.block, rows.block]), self.name, ids, annotations, access)

    @property
    def place_shape(self) -> tuple[int, ...]:
        return self.block.points[0].shape[1:] if self.block.points else ()

    @property
    def sizes(self) -> np.ndarray:
        """The number of filled bins, or of points, in each row."""
        return self.block.sizes

    @cached_property
    def stats(self) -> InputStats:
        return stats_of_blocks(self.blocks())

    def __len__(self) -> int:
        return len(self.block)

    def describe_row(self, row: int) -> str:
        return f"{numbered('row', row, self.ids)} of {self.name}"

    def blocks(self) -> Iterator[Rows]:
        yield self.block
