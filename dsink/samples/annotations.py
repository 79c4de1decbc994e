"""Facts about a collection's samples that no solver uses: a table of their columns, and how they were prepared."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec


class Preparation(msgspec.Struct, frozen=True):
    """What the user asked to be done to a sample's points. The fields are keys in a store."""

    max_points: int | None = None
    seed: int = 0
    asinh: float | None = None


class Annotations(msgspec.Struct, frozen=True):
    """The fields are keys in a store.

    Attributes
    ----------
    columns
        Under each name, a number, a text, a truth value or None for each sample.
    prepared
        In order, how many consecutive samples were prepared in each way.
    """

    columns: dict[str, list[Any]]
    prepared: list[tuple[int, Preparation]]

    def __len__(self) -> int:
        return sum(count for count, _ in self.prepared)

    @classmethod
    def joined(cls, parts: Sequence["Annotations"]) -> "Annotations":
        """The samples of `parts`, one after another. A column that a part lacks has None there."""
        names = dict.fromkeys(name for part in parts for name in part.columns)
        columns = {
            name: [value for part in parts for value in part.columns.get(name) or [None] * len(part)] for name in names
        }
        return cls(columns, _runs([way for part in parts for way in part.preparations()]))

    def preparations(self) -> list[Preparation]:
        """One for each sample."""
        return [way for count, way in self.prepared for _ in range(count)]

    def take(self, which: Sequence[int]) -> "Annotations":
        ways = self.preparations()
        columns = {name: [values[at] for at in which] for name, values in self.columns.items()}
        return Annotations(columns, _runs([ways[at] for at in which]))


def _runs(ways: Sequence[Preparation]) -> list[tuple[int, Preparation]]:
    return [(len([*run]), way) for way, run in groupby(ways)]
