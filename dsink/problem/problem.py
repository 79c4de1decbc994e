"""Two collections, the distance between their rows, and the tiles of their matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from dsink.access import Access
from dsink.problem.candidates import checked_candidates
from dsink.problem.labeled_cost import LabeledCost
from dsink.problem.labeled_metric import LabeledMetric
from dsink.problem.limits import require_cost_memory, require_size, require_solvable, require_tile_count
from dsink.problem.neighborhood import Neighborhood
from dsink.problem.pairs import ListedPairs
from dsink.problem.settings import Settings, positive_count
from dsink.problem.sizing import list_tile_for, pair_seconds, row_sizes, search_tiling, tile_for
from dsink.problem.spec import DistanceSpec
from dsink.samples.base import Collection
from dsink.samples.clouds import CloudCollection
from dsink.samples.histograms import Histograms
from dsink.tiling import (
    MAX_TILE,
    MAX_TILE_PAIRS,
    Tiling,
)


@dataclass(frozen=True)
class Problem:
    """One collection against itself, if `y` is None, or against another."""

    x: Collection
    y: Collection | None
    spec: DistanceSpec
    tiling: Tiling
    labeled_cost: LabeledCost
    wanted: Neighborhood | None = None  # This is set if only each row's nearest are wanted.
    candidates: sparse.csr_array | None = None  # A mask of the only pairs that a search ranks.
    pairs: ListedPairs | None = None  # This is set if only these are wanted. The tiling is then that of the list.

    @classmethod
    def of(
        cls,
        x: Collection,
        y: Collection | None,
        cost: Any,
        settings: Settings,
        tile: int | None,
        wanted: Neighborhood | None = None,
        candidates: Any = None,
    ) -> "Problem":
        """Read and check every input, so that a bad one is refused before a store is made."""
        tile = positive_count(tile, "tile", MAX_TILE)
        shape = len(x), len(x if y is None else y)
        width = 1 if wanted is not None or candidates is not None else shape[1]  # A search keeps only lists.
        least_bytes = np.dtype(settings.dtype).itemsize * shape[0] * width
        require_size(Tiling((shape[0], width), tile or MAX_TILE, mirrored=y is None and width > 1), least_bytes)
        labeled_cost, x, y = placed_on_cost(x, y, cost)
        targets = x if y is None else y
        spec = labeled_cost.spec(settings)
        require_cost_memory(spec.cost)
        require_solvable(spec, x, y)

        size = tile or tile_for(spec, row_sizes(x), row_sizes(targets))
        tiling = Tiling(shape, size, mirrored=y is None and labeled_cost.cost.symmetric)
        if candidates is not None:
            candidates = checked_candidates(candidates, shape, against_itself=y is None)
            if wanted == Neighborhood():
                wanted = Neighborhood(int(np.diff(candidates.indptr).max()))
        if wanted is not None:
            wanted.require_candidates(shape[1] - (y is None))
            tiling = search_tiling(tiling, tile, spec, row_sizes(targets).mean())
        require_tile_count(tiling)
        return cls(x, y, spec, tiling, labeled_cost, wanted, candidates)

    @classmethod
    def of_pairs(
        cls, x: Collection, y: Collection | None, cost: Any, settings: Settings, tile: int | None, pairs: ListedPairs
    ) -> "Problem":
        """As `of`, for a list of pairs."""
        tile = positive_count(tile, "tile", MAX_TILE_PAIRS)
        if pairs.declared:
            require_size(Tiling((pairs.declared, 1), tile or MAX_TILE_PAIRS, mirrored=False), 20 * pairs.declared)
        count = len(pairs)
        labeled_cost, x, y = placed_on_cost(x, y, cost)
        spec = labeled_cost.spec(settings)
        require_cost_memory(spec.cost)
        require_solvable(spec, x, y)
        tiling = Tiling((count, 1), tile or list_tile_for(spec, x, y, count), mirrored=False)
        require_tile_count(tiling)
        return cls(x, y, spec, tiling, labeled_cost, pairs=pairs)

    @property
    def shape(self) -> tuple[int, int]:
        """That of the whole matrix, whichever of its pairs are wanted."""
        return len(self.x), len(self.y or self.x)

    @property
    def bins(self) -> int:
        """The number of the cost's bins, or of the features of clouds."""
        return self.x.place_shape[0] if self.spec.is_between_clouds else self.spec.cost.bins

    @property
    def access(self) -> Access:
        """Who may read all the files that the job's store copies."""
        parts = (self.x, self.y, self.spec.cost, self.pairs)
        return Access.shared(part.access for part in parts if part is not None)

    @property
    def pair_seconds(self) -> float:
        return pair_seconds(self.spec, self.x, self.x if self.y is None else self.y)


def placed_on_cost(x: Collection, y: Collection | None, cost: Any) -> tuple[LabeledCost, Collection, Collection | None]:
    """The cost that the user gave, and both collections on its bins."""
    labeled_cost = _labeled(cost, x, y)
    return labeled_cost, labeled_cost.place(x), None if y is None else labeled_cost.place(y)


def _labeled(cost: Any, x: Collection, y: Collection | None) -> LabeledCost:
    if isinstance(cost, LabeledCost):
        return cost
    if isinstance(x, CloudCollection):
        return LabeledMetric.of_clouds(x, y, cost)
    assert isinstance(x, Histograms)
    return LabeledCost.of(x, y, cost)
