"""A job that has no store yet."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dsink.kinds import TILES
from dsink.kinds.base import JobKind
from dsink.problem.limits import require_cost_memory, require_tile_count
from dsink.problem.problem import Problem
from dsink.problem.settings import Settings, positive_count
from dsink.samples.base import Collection
from dsink.storage.copying import NewInputs
from dsink.storage.files import Files
from dsink.storage.manifest import Manifest
from dsink.storage.space import require_room
from dsink.storage.store import Store
from dsink.tiling import Tiling


@dataclass(frozen=True)
class NewJob:
    """A problem with the kind of job that is to be run on it. `tile` is the one that the user gave, if any."""

    problem: Problem
    kind: JobKind
    tile: int | None
    max_iter: int

    @classmethod
    def checked(
        cls,
        kind: JobKind,
        x: Collection,
        y: Collection | None,
        cost: Any,
        settings: Settings,
        tile: int | None,
        max_iter: int,
        files: Files | None,
    ) -> "NewJob":
        """Read and check every input, so that a bad one is refused before a store is made among `files`."""
        tile = positive_count(tile, "tile", kind.max_tile)
        shape = len(x), len(x if y is None else y)
        least = kind.least_tiling(shape, y is None, tile or kind.max_tile)
        require_tile_count(least)
        if files is not None:
            rows, columns = least.shape
            needed = rows * columns * (np.dtype(settings.dtype).itemsize + kind.bytes_per_listed_pair)
            require_room(files, f"a {rows:,} x {columns:,} matrix", needed, replacing=True)
        problem = Problem.of(x, y, cost, settings)
        require_cost_memory(problem.spec.cost)
        job = cls(problem, kind, tile, max_iter)
        require_tile_count(job.tiling)
        return job

    @cached_property
    def inputs(self) -> NewInputs:
        return NewInputs(self.problem, self.kind.extra_inputs())

    @cached_property
    def manifest(self) -> Manifest:
        fields = self.kind.manifest_fields(self.problem, self.tile)
        fields |= {"pair_seconds": self.pair_seconds, "tile_given": bool(self.tile)}
        extra_hashes = {extra.name: extra.digest for extra in self.inputs.extras}
        return Manifest.of(self.problem, self.kind.name, self.max_iter, extra_hashes, **fields)

    @property
    def pair_seconds(self) -> float:
        return self.kind.pair_seconds(self.problem)

    @property
    def tiling(self) -> Tiling:
        return self.kind.tiles.tiling_of(self.manifest)

    def store_at(self, files: Files) -> Store:
        """The store as it would be. Nothing is written."""
        return Store(files, self.manifest, TILES)
