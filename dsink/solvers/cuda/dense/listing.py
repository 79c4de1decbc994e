"""A *listing*: the pairs that take part in a product. The card fills it, so a pair that has stopped costs nothing.

Its rows are in *groups*, which each share one K: a group for each source if K is trimmed to the source's support, and
otherwise a single one. A pair joins its group by taking the next free row.
"""

from typing import Any, NamedTuple

import numpy as np

from dsink.devices import Array
from dsink.solvers.cuda.dense.launch import Launcher


class Listing(NamedTuple):
    """`pairs`, `targets` and `u` have an entry or a row for each group and each row that it has room for."""

    counts: Array  # The number of rows in use in each group.
    pairs: Array
    targets: Array
    u: Array
    height: int  # The host knows that no count is above this.

    @classmethod
    def empty(cls, groups: int, height: int, n: int, launch: Launcher) -> "Listing":
        """Room for `height` pairs in each group."""
        pairs, targets = launch.integers(2, groups, height)
        return cls(launch.upload(np.zeros(groups, np.int32)), pairs, targets, launch.empty(groups, height, n), height)

    @property
    def size(self) -> int:
        """The number of rows in a product."""
        return len(self.counts) * self.height

    @property
    def to_read(self) -> tuple[Any, ...]:
        """The LISTING_PARAMETERS of listing.cuh."""
        return self.counts, self.pairs, self.targets, self.u.shape[1], self.height

    @property
    def to_fill(self) -> tuple[Any, ...]:
        """The last of the PART_PARAMETERS of progress.cuh."""
        return self.counts, self.pairs, self.targets, self.u, self.u.shape[1]

    def counted(self, launch: Launcher) -> "Listing":
        """The same listing with its true height. This waits for the card."""
        return self._replace(height=int(launch.device.download(self.counts).max()))
