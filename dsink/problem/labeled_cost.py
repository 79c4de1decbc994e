"""A cost together with the bins that it is for. Once made, it means the same for any rows that come later."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dsink.costs import Cost, Features, Grid, Matrix
from dsink.errors import InputError, warn
from dsink.labels import is_positional, listed
from dsink.problem.alignment import align, match
from dsink.problem.settings import Settings
from dsink.problem.spec import DistanceSpec
from dsink.samples.histograms import Histograms

COST = "the cost"


@dataclass(frozen=True, eq=False)
class LabeledCost:
    """Given as a job's cost, it freezes the cost, its median and the bins at those of the job that made it."""

    cost: Cost
    shape: tuple[int, ...]  # of one row, before any bin is left out
    names: Sequence[str] | None
    kept: np.ndarray | None = None  # the bins that have a cost, if not all
    owner: str = COST  # whose bins these are, for messages
    _measures: dict[Settings, DistanceSpec] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, x: Histograms, y: Histograms | None, given: Any) -> "LabeledCost":
        """A cost that names its bins is kept whole, so that its median does not depend on the collections."""
        if isinstance(given, LabeledCost):
            return given
        if isinstance(given, Features):
            return cls._measured(x, y, given)
        cost, names = _fixed_cost(given, x)
        if names is not None and x.bin_names is not None and match(x.bin_names, names, x.name, COST) is not None:
            return cls(cost, (cost.bins,), names)
        _require_fit(cost, x)
        if names is not None and not is_positional(names):
            return cls(cost, x.bin_shape, names)
        return cls(cost, x.bin_shape, x.bin_names, owner=x.name)

    @classmethod
    def _measured(cls, x: Histograms, y: Histograms | None, features: Features) -> "LabeledCost":
        rows = y if features.source == "y" else x
        if rows is None:
            raise InputError("Features is to be measured on y (--against), but there is none")
        if y is not None and features.source is None:
            warn(
                "Features is measured on the first collection. To match a matrix of the second against itself, "
                "give Features(source='y') (--features-from against); give 'x' (input) to silence this"
            )
        cost, kept = features.measure(rows)
        if len(kept) < rows.bins:
            warn(f"{rows.bins - len(kept):,} of {rows.bins:,} bins are empty in every row and are left out")
        return cls(cost, rows.bin_shape, rows.bin_names, kept if len(kept) < rows.bins else None, rows.name)

    def place(self, rows: Histograms) -> Histograms:
        """`rows` on these bins: by name where both have names, and otherwise by position."""
        rows = align(rows, self.names, self.owner)
        if rows.bins != math.prod(self.shape) or _clash(rows.bin_shape, self.shape):
            raise InputError(
                f"the rows of {rows.name} have shape {rows.bin_shape}, and the bins of {self.owner} {self.shape}; "
                "they must share their bins"
            )
        if rows.placement is not None and self.owner != COST:
            absent = np.setdiff1d(np.arange(rows.bins), rows.placement.places)
            if len(absent):
                names = listed([rows.placement.names[at] for at in absent])
                warn(f"{rows.name} lacks bins of {self.owner}, which are taken as empty: {names}")
        return rows if self.kept is None else replace(rows, kept=self.kept)

    def spec(self, settings: Settings) -> DistanceSpec:
        """Remembered, because the median of many points takes seconds."""
        if settings not in self._measures:
            self._measures[settings] = DistanceSpec.of(self.cost, settings)
        return self._measures[settings]


def _fixed_cost(given: Any, x: Histograms) -> tuple[Cost, Sequence[str] | None]:
    if given is None and len(x.bin_shape) == 2:
        return Grid(x.bin_shape), None
    if given is None or isinstance(given, str | type):
        raise InputError(
            f"{x.name} has shape {(len(x), *x.bin_shape)}, and only a stack of 2-D images needs no cost; give a "
            f"{x.bins} x {x.bins} array (--cost), Grid(shape) (--grid), Points(coordinates) (--points) "
            "or Features() (--features)"
        )
    if isinstance(given, Cost):
        return given, given.names
    if not hasattr(given, "column_names"):
        return Matrix(given), None
    cost, rows, columns = Matrix(given.data), given.row_names, given.column_names
    places = match(rows, columns, "the cost's rows", "its columns") if rows and columns else None
    if places is None:
        return cost, columns if not rows or is_positional(rows) else rows
    if places.min() < 0:
        raise InputError(f'the cost has a row "{rows[places.argmin()]}" but no such column; name both axes alike')
    return Matrix(cost.values[:, places]), rows


def _require_fit(cost: Cost, x: Histograms) -> None:
    if cost.bins != x.bins:
        fix = (
            "give --transpose if the histograms are columns"
            if cost.bins == len(x)
            else "each row must be one histogram"
        )
        raise InputError(
            f"the cost is for {cost.bins:,} bins, but {x.name} has {len(x):,} rows of {x.bins:,} bins; {fix}"
        )
    if isinstance(cost, Grid) and _clash(cost.shape, x.bin_shape):
        raise InputError(
            f"the grid has shape {cost.shape}, but the rows of {x.name} have shape {x.bin_shape}; "
            "give that shape, or flatten the rows if the grid is right"
        )


def _clash(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes of as many bins lay them out differently. A flat shape fits any other."""
    axes = [[length for length in shape if length > 1] for shape in (first, second)]
    return min(map(len, axes)) > 1 and axes[0] != axes[1]
