"""A cost together with the shape and the names of its bins, so that later rows can be placed on the same bins."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from dsink.costs import Cost, Features, Grid, Matrix, Points
from dsink.errors import InputError
from dsink.labels import BinNames, are_missing, listed
from dsink.problem.alignment import align, match
from dsink.problem.settings import Settings
from dsink.problem.spec import DistanceSpec
from dsink.samples.base import Collection
from dsink.samples.histograms import CLOUDS_ADVICE, CellPlaces, Histograms, Origin
from dsink.samples.loaded import LoadedRows

COST = "the cost"
MIN_POINTS_PER_FEATURE = 5  # An image that is this many times as tall as it is wide may be a cloud of points.
# A name with one number, or one range. Longer numbers, as those of genes, are accessions and imply no order.
ONE_QUANTITY = re.compile(r"\D*\d{1,4}(\.\d+)?( ?- ?[\d.]+)?\D*")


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
    """

    cost: Cost
    shape: tuple[int, ...]
    names: Sequence[str] | None
    kept: np.ndarray | None = None
    owner: str = COST
    median: float | None = None
    _specs: dict[Settings, DistanceSpec] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", None if self.names is None else BinNames.of(self.names))

    @classmethod
    def of(cls, x: Histograms, y: Collection | None, given: Any) -> "LabeledCost":
        """The cost that the user gave for `x` and `y`, with its bins.

        A cost that names its bins is kept whole, so that its median does not depend on the collections.
        """
        if isinstance(given, Features):
            return cls._from_features(x, None if y is None else _as_histograms(y, x.name), given)
        if given is None and x.origin.cells is not None and (placed := cls._from_cells(x, x.origin.cells)):
            return placed
        cost, names = _fixed_cost(given, x)
        if isinstance(cost, Grid):
            _require_order(x)
        if (
            names is not None
            and x.bin_names is not None
            and match(x.bin_names, names, x.name, COST, x.ignores_unknown) is not None
        ):
            return cls(cost, (cost.bins,), names)
        _require_fit(cost, x)
        if not are_missing(names):
            return cls(cost, x.bin_shape, names)
        return cls(cost, x.bin_shape, x.bin_names, owner=x.name)

    @classmethod
    def _from_cells(cls, x: Histograms, cells: CellPlaces) -> "LabeledCost | None":
        """The cost that a DataArray's coordinates give, less the cells that are always NaN. None for a plain grid."""
        kept = np.flatnonzero(x.filled_somewhere())
        if not x.origin.coordinates and len(kept) == x.bins:
            return None
        if not x.origin.coordinates:
            image_shape(x.bin_shape, x.origin, x.name)  # This refuses a stack that may be clouds.
        if not len(kept):
            raise InputError(f"every cell of {x.name} is NaN; give it some masses")
        cost = Points(cells.points[kept], cells.metric)
        cost.coordinate_names = cells.names
        cost.access = x.access
        return cls(cost, x.bin_shape, None, kept if len(kept) < x.bins else None, x.name)

    @classmethod
    def _from_features(cls, x: Histograms, y: Histograms | None, features: Features) -> "LabeledCost":
        rows = y if features.source == "y" else x
        if rows is None:
            raise InputError("Features is to be measured on y (--against), but there is none")
        if y is not None and features.source is None:
            raise InputError(
                "Features can measure either collection, and the values differ; for test rows against training rows "
                "give Features(source='y') (--features-from against), and for the first give 'x' (input)"
            )
        cost, kept = features.measure(rows)
        return cls(cost, rows.bin_shape, rows.bin_names, kept if len(kept) < rows.bins else None, rows.name)

    @cached_property
    def digest(self) -> str:
        return self.cost.digest()

    def for_later_rows(self, owner: str, median: float) -> "LabeledCost":
        """The cost as an index keeps it. Messages say that the bins are `owner`'s, unless the cost named them."""
        return replace(self, owner=COST if self.owner == COST else owner, median=median)

    def place(self, given: Collection) -> Collection:
        """The rows on these bins: by name, or by position if neither side has names."""
        if isinstance(given, LoadedRows):
            return given
        rows = align(_as_histograms(given, self.owner), self.names, self.owner)
        if rows.bins != math.prod(self.shape) or _layouts_differ(rows.bin_shape, self.shape):
            raise InputError(
                f"the rows of {rows.name} have shape {rows.bin_shape}, and the bins of {self.owner} {self.shape}; "
                "they must share their bins"
            )
        self._require_same_cells(rows)
        return rows if self.kept is None else replace(rows, kept=self.kept)

    def _require_same_cells(self, rows: Histograms) -> None:
        """Refuse a DataArray whose coordinates put its cells elsewhere than those of another, as if it were flipped."""
        cells = rows.origin.cells
        if cells is None or not isinstance(self.cost, Points) or self.cost.coordinate_names != cells.names:
            return
        places = cells.points if self.kept is None else cells.points[self.kept]
        if not np.allclose(places, self.cost.coordinates, rtol=1e-6, atol=0):
            raise InputError(
                f"the coordinates {listed(cells.names)} of {rows.name} are not those of {self.owner}; put it on the "
                "same cells, as with reindex_like or interp_like"
            )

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
        return Grid(image_shape(x.bin_shape, x.origin, x.name)), None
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
    cost.access = given.origin.access
    rows = given.row_names
    columns = given.column_names
    places = match(rows, columns, "the cost's rows", "its columns") if rows and columns else None
    if places is None:
        return cost, columns if are_missing(rows) else rows
    if places.min() < 0:
        name = listed([rows[places.argmin()]])
        raise InputError(f"the cost has a row {name} but no such column; name both axes alike")
    cost = Matrix(cost.values[:, places])
    cost.access = given.origin.access
    return cost, rows


def image_shape(shape: tuple[int, ...], origin: Origin, name: str) -> tuple[int, ...]:
    """The shape of each row in a stack that is given no grid, unless it may be something other than images."""
    height, width = shape
    grid = f"cost=dsink.Grid(({height}, {width})) (--grid {height}x{width})"
    if origin.coordinates:
        raise InputError(
            f"{name} has the coordinates {listed(origin.coordinates)}, so its cells may not lie 1 apart on a plane. "
            "dsink uses a latitude and a longitude, or two positions, if no metric is named; for any other, give the "
            f"cells' places as Points (--points), or {grid} to ignore the coordinates"
        )
    is_tall = height >= MIN_POINTS_PER_FEATURE * max(width, 2) or (width in (2, 3) and height > width + 1)
    is_wide = height in (2, 3) and width >= 2 * MIN_POINTS_PER_FEATURE * height
    if (is_tall or is_wide) and not origin.are_images:
        raise InputError(
            f"each row of {name} is {height:,} x {width:,}, and could be an image or a cloud of points. "
            f"{CLOUDS_ADVICE}. If they are images, give {grid}"
        )
    return shape


def _require_order(x: Histograms) -> None:
    """Refuse bins that would lie on a grid out of order: numbers that are shuffled, or names sorted as text."""
    given = [*(x.bin_names or ())]
    names = [name for name in given if re.search(r"\d", name)]  # A bin such as "other" may stand beside them.
    if x.origin.is_order_chosen or len(names) < max(3, len(given) - 2):
        return
    try:
        ordered = sorted(names, key=float)
    except ValueError:
        is_series = len({re.sub(r"[\d\W]", "", name) for name in names}) == 1
        # Two numbers in a name may be a row and a column, which have more than one natural order.
        has_one_order = names == sorted(names) or all(ONE_QUANTITY.fullmatch(name) for name in names)
        ordered = sorted(names, key=_numbers_in) if is_series and has_one_order else names
    if names not in (ordered, ordered[::-1]):
        raise InputError(
            f"the bins of {x.name} are in the order {listed(names, 6)}, and would lie on the grid so; sort them by "
            "their numbers, or choose the order with --columns (columns= in dsink.read), where ':' keeps this one"
        )


def _numbers_in(name: str) -> list[float]:
    return [*map(float, re.findall(r"(?:^-)?\d+(?:\.\d+)?", name))]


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
