"""Two collections, and the distance between their rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dsink.problem.labeled_cost import LabeledCost
from dsink.problem.labeled_metric import LabeledMetric
from dsink.problem.limits import require_solvable
from dsink.problem.settings import Settings
from dsink.problem.sizing import pair_seconds, row_sizes, tile_for
from dsink.problem.spec import DistanceSpec
from dsink.samples.base import Collection
from dsink.samples.clouds import CloudCollection
from dsink.samples.histograms import Histograms
from dsink.samples.inputs import HeldInputs
from dsink.samples.loaded import LoadedRows
from dsink.samples.rows import Rows


@dataclass(frozen=True)
class Problem:
    """One collection against itself, if `y` is None, or against another. Both are on the cost's bins."""

    x: Collection
    y: Collection | None
    spec: DistanceSpec
    labeled_cost: LabeledCost

    @classmethod
    def of(cls, x: Collection, y: Collection | None, cost: Any, settings: Settings, loads: bool = False) -> "Problem":
        """Read and check every row, and resolve the cost that the user gave. If it `loads`, the rows stay in memory."""
        labeled_cost = _labeled(cost, x, y, settings)
        placed = [labeled_cost.place(rows) for rows in (x, y) if rows is not None]
        x, *others = map(LoadedRows.of, placed) if loads else placed
        spec = labeled_cost.spec(settings)
        require_solvable(spec, x, *others)
        return cls(x, others[0] if others else None, spec, labeled_cost)

    @property
    def collections(self) -> list[Collection]:
        return [self.x] if self.y is None else [self.x, self.y]

    def held(self) -> HeldInputs:
        """All the rows, in memory."""
        x, *y = (Rows.joined([*rows.blocks()]) for rows in self.collections)
        return HeldInputs(x, y[0] if y else None)

    @property
    def shape(self) -> tuple[int, int]:
        """That of the whole matrix, whichever of its pairs are wanted."""
        return len(self.x), len(self.y or self.x)

    @property
    def bins(self) -> int:
        """The number of the cost's bins, or of the features of clouds."""
        return self.x.place_shape[0] if self.spec.is_between_clouds else self.spec.cost.bins

    @cached_property
    def pair_seconds(self) -> float:
        return pair_seconds(self.spec, self.x, self.y or self.x)

    @property
    def square_tile(self) -> int:
        """The default tile of the whole matrix."""
        return tile_for(self.spec, row_sizes(self.x), row_sizes(self.y or self.x))


def _labeled(cost: Any, x: Collection, y: Collection | None, settings: Settings) -> LabeledCost:
    if isinstance(cost, LabeledCost):
        return cost
    if isinstance(x, CloudCollection):
        return LabeledMetric.of_clouds(x, y, cost, settings.value)
    assert isinstance(x, Histograms)
    return LabeledCost.of(x, y, cost)
