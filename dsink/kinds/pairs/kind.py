"""The job that `paired` starts."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsink.kinds.base import JobKind, Sample
from dsink.kinds.pairs.tiles import PAIRS, PairTiles
from dsink.problem.pairs import ListedPairs
from dsink.problem.problem import Problem
from dsink.problem.sizing import power_of_two_below, row_sizes
from dsink.storage.copying import ExtraInput, IntegerArray
from dsink.storage.store import Store
from dsink.tiling import Tiling

KEPT_ENTRIES = 2**25  # A worker keeps rows with this many entries, since any tile of a list may use any row.
MAX_TILE_ENTRIES = 2**23  # The rows that a tile names then take about 100 MB.
MAX_TILE_SECONDS = 2.0
MIN_TILE_SECONDS = 0.01
MAX_DEFAULT_TILES = 50_000  # More would make too many files.


@dataclass(frozen=True)
class ListOfPairs(JobKind):
    """The pairs that the user lists, in that order. A tile is a run of consecutive ones."""

    pairs: ListedPairs

    name = "pairs"
    tiles = PairTiles
    solver = "dsink.kinds.pairs.solve:ListSolver"
    max_tile = 2**20
    bytes_per_listed_pair = 16

    def least_tiling(self, shape: tuple[int, int], against_itself: bool, tile: int) -> Tiling:
        return Tiling((self.pairs.declared or len(self.pairs), 1), tile, mirrored=False)

    def manifest_fields(self, problem: Problem, tile: int | None) -> dict[str, Any]:
        return {"tile": tile or self._default_tile(problem), "options": {PAIRS: len(self.pairs)}}

    def extra_inputs(self) -> list[ExtraInput]:
        array = IntegerArray((len(self.pairs), 2), self.pairs.blocks)
        return [ExtraInput(PAIRS, {PAIRS: array}, self.pairs.digest, self.pairs.access)]

    def sample(self, problem: Problem, side: int) -> Sample:
        """Pairs that share few rows are slower, so this is a real part of the list, from its middle."""
        count = min(side**2, math.ceil(2 * MAX_TILE_ENTRIES / _entries_per_pair(problem)), len(self.pairs))
        start = (len(self.pairs) - count) // 2
        pairs = self.pairs.between(start, start + count)
        if problem.y is None:
            used, renumbered = np.unique(pairs, return_inverse=True)
            return Sample(ListOfPairs(ListedPairs.held(renumbered)), used, None)
        (x, sources), (y, targets) = (np.unique(column, return_inverse=True) for column in pairs.T)
        return Sample(ListOfPairs(ListedPairs.held(np.column_stack([sources, targets]))), x, y)

    @staticmethod
    def why_not_extensible(store: Store) -> str:
        return "holds a list of pairs, which cannot be extended; give the new pairs to paired"

    def _default_tile(self, problem: Problem) -> int:
        """A size that gives the workers tiles to share. The values' bits depend on it, so the machine plays no part."""
        count = len(self.pairs)
        entries_per_pair = _entries_per_pair(problem)
        # The last term allows for pairs that share no row, and so are slow.
        size = min(
            MAX_TILE_SECONDS / problem.pair_seconds, MAX_TILE_ENTRIES / entries_per_pair, max(count / 2048, 8192)
        )
        quick_size = min(size, MIN_TILE_SECONDS / problem.pair_seconds)
        entries = math.prod(problem.x.place_shape) * sum(rows.stats.entries for rows in problem.collections)
        if entries > KEPT_ENTRIES and not problem.spec.is_between_clouds:  # A tile may then have to read every row.
            size = max(size, sum(map(len, problem.collections)) / 16)
        size = max(min(size, max(count / 16, quick_size)), count / MAX_DEFAULT_TILES, 1)
        return min(power_of_two_below(size), self.max_tile, count)


def _entries_per_pair(problem: Problem) -> float:
    """How many numbers the two rows of a typical pair have."""
    return math.prod(problem.x.place_shape) * (row_sizes(problem.x).mean() + row_sizes(problem.y or problem.x).mean())
