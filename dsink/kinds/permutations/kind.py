"""The job that `permutation_test` starts."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsink.devices import require_memory
from dsink.errors import InputError
from dsink.kinds.base import JobKind, Sample
from dsink.kinds.permutations.tiles import PermutationTiles
from dsink.problem.problem import Problem
from dsink.problem.settings import checked_seed, positive_count
from dsink.problem.sizing import ENTRIES_PER_SECOND, row_sizes
from dsink.samples.base import Collection
from dsink.samples.clouds import CloudCollection
from dsink.storage.store import Store

MAX_PERMUTATIONS = 10**7
BYTES_PER_POOLED_COST = 32  # A worker holds the costs among a sample's and the control's points, and their kernel.
TILE_SECONDS = 2.0
MIN_TILES = 8
MAX_DEFAULT_TILES = 20_000  # More would make too many files.


@dataclass(frozen=True)
class Permutations(JobKind):
    """A tile is some consecutive samples, each with all of its permutations."""

    permutations: int
    seed: int

    name = "permutations"
    tiles = PermutationTiles
    solver = "dsink.kinds.permutations.solve:PermutationSolver"

    @classmethod
    def of(cls, permutations: Any, seed: Any, x: Collection, y: Collection | None) -> "Permutations":
        """Check the arguments that the user gave, and that the points can be dealt again."""
        count = positive_count(0 if permutations is None else permutations, "permutations", MAX_PERMUTATIONS)
        assert count is not None
        if y is None or len(y) != 1:
            raise InputError(
                f"a permutation test needs one control, and y has {len(y or ()):,} samples; give y as Clouds of one "
                "sample (--control or --against)"
            )
        for rows in (x, y):
            _require_even_clouds(rows)
        return cls(count, checked_seed(seed))

    def manifest_fields(self, problem: Problem, tile: int | None) -> dict[str, Any]:
        pooled = sum(rows.stats.largest_support for rows in problem.collections)
        what = f"the costs among the {pooled:,} points of a sample and the control"
        require_memory(BYTES_PER_POOLED_COST * pooled**2, what, "give max_points (--max-points)", on_worker=True)
        count = len(problem.x)
        size = max(min(TILE_SECONDS / self.pair_seconds(problem), count / MIN_TILES), count / MAX_DEFAULT_TILES)
        return {"tile": tile or min(math.ceil(size), self.max_tile), "options": vars(self).copy()}

    def pair_seconds(self, problem: Problem) -> float:
        sizes = [row_sizes(rows).mean() for rows in problem.collections]
        pooled_entries = sum(sizes) ** 2
        entries = pooled_entries * problem.spec.relative_time
        if problem.spec.settings.value == "energy":
            entries = min(sizes) ** 2  # Only the costs within the smaller part are read.
        return float(pooled_entries + self.permutations * entries) / ENTRIES_PER_SECOND

    def sample(self, problem: Problem, side: int) -> Sample:
        """One sample's permutations may take minutes, so a small job has fewer."""
        fewer = replace(self, permutations=min(self.permutations, 2 * side**2))
        return super().sample(problem, side)._replace(kind=fewer)

    @staticmethod
    def why_not_extensible(store: Store) -> str:
        return "holds a permutation test, which cannot be extended; test the new samples in a store of their own"


def _require_even_clouds(rows: Collection) -> None:
    if not isinstance(rows, CloudCollection):
        raise InputError(
            f"a permutation test deals points, and {rows.name} was read as histograms; give it as dsink.Clouds "
            "(--by or --clouds)"
        )
    for row, cloud in enumerate(rows.clouds):
        if cloud.masses is not None and np.ptp(cloud.masses[cloud.support]):
            raise InputError(
                f"the points of {rows.describe_row(row)} have unequal weights, so they cannot be dealt again; leave "
                "out the weights (--weights)"
            )
