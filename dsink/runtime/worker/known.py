"""What need not be solved again when a tile is retried, or has grown."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dsink.errors import DamagedStoreError
from dsink.problem.flags import Flag
from dsink.storage.matrix import Contents
from dsink.storage.records import ERROR_ENTRY
from dsink.storage.tiles import Tiles
from dsink.tiling import Tile


class Known(NamedTuple):
    """What a tile has from a first try or from before an extension, and a mask of the pairs that are left."""

    contents: Contents
    unsolved: np.ndarray

    @classmethod
    def of(cls, tiles: Tiles[Contents], tile: Tile, retry: bool) -> "Known":
        """A `retry` leaves the pairs that did not converge too."""
        unsolved = tiles.tiling.pairs(tile)
        distances = np.full(unsolved.shape, np.nan, tiles.layouts["distances"].dtype)
        flags = np.zeros(unsolved.shape, np.uint8)
        errors = np.empty(0, ERROR_ENTRY)
        if tiles.record(tile, whole=False):
            with suppress(DamagedStoreError):  # The whole tile is then solved again.
                old_distances = tiles.read("distances", tile, whole=False)
                old_flags = tiles.read("flags", tile, whole=False)
                old_errors = tiles.read_errors(tile)
                known = np.s_[: old_flags.shape[0], : old_flags.shape[1]]
                distances[known] = old_distances
                flags[known] = old_flags
                unsolved[known] &= retry & (old_flags == Flag.NOT_CONVERGED)
                errors = old_errors[~unsolved[old_errors["row"], old_errors["column"]]]
        return cls(Contents(distances, flags, errors), unsolved)

    def merged_with(self, new: Contents) -> Contents:
        """The whole tile, given the contents of its unsolved pairs."""
        return Contents(
            np.where(self.unsolved, new.distances, self.contents.distances),
            np.where(self.unsolved, new.flags, self.contents.flags),
            np.concatenate([self.contents.errors, new.errors]),
        )
