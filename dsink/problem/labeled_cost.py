"""A cost together with the shape and the names of its bins, so that later rows can be placed on the same bins."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from dsink.costs import Cost, Features, Grid, Matrix
from dsink.errors import InputError, warn
from dsink.labels import BinNames, is_positional, listed
from dsink.problem.alignment import align, match
from dsink.problem.settings import Settings
from dsink.problem.spec import DistanceSpec
from dsink.samples.base import Collection
from dsink.samples.histograms import CLOUDS_ADVICE, Histograms
from dsink.samples.loaded import LoadedRows

COST = "the cost"
# A cost may stand for "forbidden" if it is at least this large, and this many times the usual costs.
MIN_FORBIDDING_COST = 9999
MIN_FORBIDDING_RATIO = 1000
MIN_POINTS_PER_FEATURE = 5  # An image that is this many times as tall as it is wide may be a cloud of points.


@dataclass(frozen=True, eq=False)
class LabeledCost:
    """A cost and its bins. Given as the cost of another job, it fixes the cost, its median and the bins.

    Attributes
    ----------
    shape
        The shape of one histogram, before any bin is left out.
    names
        The bins' names, if they have any.
    kept
        The indices of the bins that have a cost, or None if all have.
    owner
        What messages call the source of the bins, such as "the cost" or "the store".
    median
        The cost's median, if a store has fixed it.
    needs_names
        Whether earlier rows named the bins in another order than the cost's, so that unnamed ones could follow either.
    """

    cost: Cost
    shape: tuple[int, ...]
    names: Sequence[str] | None
    kept: np.ndarray | None = None
    owner: str = COST
    median: float | None = None
    needs_names: bool = False
    _specs: dict[Settings, DistanceSpec] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", BinNames.of(self.names))

    @classmethod
    def of(cls, x: Histograms, y: Collection | None, given: Any) -> "LabeledCost":
        """The cost that the user gave for `x` and `y`, with its bins.

        A cost that names its bins is kept whole, so that its median does not depend on the collections.
        """
        if isinstance(given, Features):
            return cls._from_features(x, None if y is None else _as_histograms(y, x.name), given)
        cost, names = _fixed_cost(given, x)
        if isinstance(cost, Matrix):
            _warn_of_huge_costs(cost)
        if (
            names is not None
            and x.bin_names is not None
            and match(x.bin_names, names, x.name, COST, x.ignores_unknown) is not None
        ):
            return cls(cost, (cost.bins,), names)
        _require_fit(cost, x)
        if names is not None and not is_positional(names):
            return cls(cost, x.bin_shape, names)
        return cls(cost, x.bin_shape, x.bin_names, owner=x.name)

    @classmethod
    def _from_features(cls, x: Histograms, y: Histograms | None, features: Features) -> "LabeledCost":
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

    def place(self, given: Collection) -> Collection:
        """The rows on these bins: by name where both have names, and otherwise by position."""
        if isinstance(given, LoadedRows):
            return given
        rows = align(_as_histograms(given, self.owner), self.names, self.owner)
        if rows.bins != math.prod(self.shape) or _layouts_differ(rows.bin_shape, self.shape):
            raise InputError(
                f"the rows of {rows.name} have shape {rows.bin_shape}, and the bins of {self.owner} {self.shape}; "
                "they must share their bins"
            )
        if self.needs_names and rows.placement is None and is_positional(rows.bin_names or ()):
            raise InputError(
                f"the earlier rows and the cost name their bins in different orders, and {rows.name} has no names, so "
                f"it could follow either; name the bins of {rows.name} too"
            )
        if _has_unused_names(self.names, rows):
            otherwise = ", or if it is the same, give the cost without names" if self.owner == COST else ""
            warn(
                f"the bins of {self.owner} have names ({listed(self.names or ())}), but those of {rows.name} have "
                f"none, so they are matched by position; name them if their order may differ{otherwise}"
            )
        if rows.placement is not None and self.owner != COST:
            absent = np.setdiff1d(np.arange(rows.bins), rows.placement.places)
            if len(absent):
                names = listed([rows.placement.names[at] for at in absent])
                warn(f"{rows.name} lacks bins of {self.owner}, which are taken as empty: {names}")
        return rows if self.kept is None else replace(rows, kept=self.kept)

    def spec(self, settings: Settings) -> DistanceSpec:
        """The cost with `settings` resolved. It is cached, because the median of a large matrix takes seconds."""
        if settings not in self._specs:
            self._specs[settings] = DistanceSpec.of(self.cost, settings, self.median)
        return self._specs[settings]


def _as_histograms(rows: Collection, owner: str) -> Histograms:
    if not isinstance(rows, Histograms):
        raise InputError(
            f"{rows.name} holds clouds of points, but {owner} has bins; give every collection as dsink.Clouds, or none"
        )
    return rows


def _fixed_cost(given: Any, x: Histograms) -> tuple[Cost, Sequence[str] | None]:
    """A cost that does not depend on the values in `x`, and the names of its bins."""
    if given is None and len(x.bin_shape) == 2:
        height, width = x.bin_shape
        if height >= MIN_POINTS_PER_FEATURE * max(width, 2):
            warn(
                f"{x.name} is read as {len(x):,} images of {height:,} x {width:,} pixels. {CLOUDS_ADVICE}. If they are "
                f"images, cost=dsink.Grid(({height}, {width})) (--grid {height}x{width}) silences this"
            )
        return Grid(x.bin_shape), None
    if given is None or isinstance(given, str | type):
        raise InputError(
            f"{x.name} has shape {(len(x), *x.bin_shape)}, and only a stack of 2-D images needs no cost; give a "
            f"{x.bins} x {x.bins} array (--cost), Grid(shape) (--grid), Points(coordinates) (--points) "
            f"or Features() (--features). {CLOUDS_ADVICE}"
        )
    if isinstance(given, Cost):
        return given, given.names
    if not hasattr(given, "column_names"):
        return Matrix(given), None
    cost = Matrix(given.data)
    rows = given.row_names
    columns = given.column_names
    places = match(rows, columns, "the cost's rows", "its columns") if rows and columns else None
    if places is None:
        return cost, columns if not rows or is_positional(rows) else rows
    if places.min() < 0:
        name = listed([rows[places.argmin()]])
        raise InputError(f"the cost has a row {name} but no such column; name both axes alike")
    return Matrix(cost.values[:, places]), rows


def _warn_of_huge_costs(cost: Matrix) -> None:
    """Warn if the largest finite costs lie so far above all the others that they probably stand for "forbidden"."""
    largest = cost.ceiling()
    if largest < MIN_FORBIDDING_COST:
        return
    usual = max(row.max(where=row < largest / 10, initial=0) for row in cost.values)
    if 0 < usual * MIN_FORBIDDING_RATIO <= largest:
        warn(
            f"the cost jumps from {usual:g} to entries of up to {largest:g}. If those forbid a move, write inf "
            "instead: a finite cost can inflate the median and reg, and can keep pairs from converging"
        )


def _has_unused_names(names: Sequence[str] | None, rows: Histograms) -> bool:
    """Whether the job's bins have names, but `rows` goes by position. Numbers in order from 0 or 1 are not names."""
    if names is None or rows.placement is not None or is_positional(names) or is_positional(chain("0", names)):
        return False
    return is_positional(rows.bin_names or ())


def _require_fit(cost: Cost, x: Histograms) -> None:
    if cost.bins != x.bins:
        fix = "each row must be one histogram"
        if cost.bins == len(x):
            fix = "give --transpose if the histograms are columns"
        raise InputError(
            f"the cost is for {cost.bins:,} bins, but {x.name} has {len(x):,} rows of {x.bins:,} bins; {fix}"
        )
    if isinstance(cost, Grid) and _layouts_differ(cost.shape, x.bin_shape):
        raise InputError(
            f"the grid has shape {cost.shape}, but the rows of {x.name} have shape {x.bin_shape}; "
            "give that shape, or flatten the rows if the grid is right"
        )


def _layouts_differ(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes with the same number of bins have different axes. A flat shape fits any other."""
    axes = [[length for length in shape if length > 1] for shape in (first, second)]
    return min(map(len, axes)) > 1 and axes[0] != axes[1]
