"""The job that `neighbors` starts."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from dsink.devices import require_memory
from dsink.kinds.base import JobKind
from dsink.kinds.neighbors.candidates import CANDIDATES, as_extra_input, checked_candidates
from dsink.kinds.neighbors.tiles import NeighborTiles
from dsink.problem.neighborhood import MAX_BAND_ROWS, Neighborhood
from dsink.problem.problem import Problem
from dsink.problem.sizing import ENTRIES_PER_AXIS_BIN, row_sizes
from dsink.storage.copying import ExtraInput
from dsink.storage.store import Store
from dsink.tiling import Tiling

GRIDS_PER_BOUND = 8  # Finding the bound of a row takes about this many arrays as large as the grid.
MIN_BAND_ROWS = 64  # Fewer would not repay a solver's set-up.
MIN_BANDS = 8


@dataclass(frozen=True)
class NeighborSearch(JobKind):
    """Each row's nearest. A tile is a *band*: some consecutive rows of x against all of y."""

    wanted: Neighborhood
    candidates: sparse.csr_array | None = None  # A mask of the only pairs that are ranked.

    name = "neighbors"
    tiles = NeighborTiles
    solver = "dsink.kinds.neighbors.solve:SearchSolver"
    prunes = True

    @classmethod
    def of(
        cls, wanted: Neighborhood, candidates: Any, shape: tuple[int, int], against_itself: bool
    ) -> "NeighborSearch":
        """Check the candidates that the user gave. With those, neither k nor a radius is needed."""
        if candidates is not None:
            candidates = checked_candidates(candidates, shape, against_itself)
            if wanted == Neighborhood():
                wanted = Neighborhood(int(np.diff(candidates.indptr).max()))
        wanted.require_candidates(shape[1] - against_itself)
        return cls(wanted, candidates)

    def least_tiling(self, shape: tuple[int, int], against_itself: bool, tile: int) -> Tiling:
        return Tiling((shape[0], 1), tile, mirrored=False)

    def manifest_fields(self, problem: Problem, tile: int | None) -> dict[str, Any]:
        height = tile or _default_height(problem)
        _require_bound_memory(problem, min(height, len(problem.x)))
        return {"tile": height, "options": self.wanted._asdict()}

    def extra_inputs(self) -> list[ExtraInput]:
        return [] if self.candidates is None else [as_extra_input(self.candidates)]

    @staticmethod
    def why_not_extensible(store: Store) -> str | None:
        if CANDIDATES not in store.manifest.hashes:
            return None
        return "ranks only given candidates, and new rows have none; search the larger collection instead"


def _default_height(problem: Problem) -> int:
    rows, columns = problem.shape
    square = problem.square_tile
    if problem.spec.is_between_clouds and not problem.spec.has_mean_bound:
        height = max(square**2 // columns, 1)  # Every pair is solved, so a band has as many as a square tile.
    else:
        height = min(max(math.ceil(rows / MIN_BANDS), MIN_BAND_ROWS), MAX_BAND_ROWS)
    height = min(square, height)
    if rows > 2 * height:  # A multiple of four bands keeps two or four workers busy to the end.
        height = math.ceil(rows / (4 * math.ceil(rows / height / 4)))
    return height


def _require_bound_memory(problem: Problem, height: int) -> None:
    """The bound of a well-filled row on a large grid has two float32 for every bin."""
    spec = problem.spec
    bins = spec.cost.bins
    support = row_sizes(problem.y or problem.x).mean()
    if spec.has_dual_bound and spec.cost.is_separable and support**2 > ENTRIES_PER_AXIS_BIN * bins:
        what = f"bounding {height:,} rows on a grid of {bins:,} bins"
        require_memory(8 * (height + GRIDS_PER_BOUND) * bins, what, "use a smaller tile or grid", on_worker=True)
