"""A job's inputs named as files, the way that the command line gives them."""

import math
import re
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from dsink.errors import InputError
from dsink.labels import as_text, listed
from dsink.problem.tables import FileName

if TYPE_CHECKING:
    from dsink.readers import Table


@dataclass(frozen=True, kw_only=True)
class Sources:
    """
    Parameters
    ----------
    against
        A second collection. Bins with names are matched by name. Without it, the input is compared with itself.
    cost
        A file that holds the d x d ground cost.
    grid
        The bins' grid, such as 28x28. A stack of 2-D images needs none.
    spacing
        The distance between the grid's bins: one number, or one an axis, such as 1x1x2.5.
    points
        A file that holds the coordinates of each bin.
    features
        Measure the cost between the input's own columns.
    features_from
        Which collection --features measures. For test rows against training rows, give `against`.
    metric
        For a grid or points, euclidean unless given; for features, cosine. One of euclidean, sqeuclidean,
        cityblock, cosine and correlation.
    transpose
        The inputs have one histogram a column.
    header
        The number of the line that names a text table's columns, or `none`. Needed only if dsink asks.
    id_column
        The name or number, from 1, of a text table's column of ids, or `none`. Needed only if dsink asks.
    separator
        What separates a text table's cells: a character, `tab` or `space`. Without it, it is detected.
    decimal
        The decimal mark, `.` or `,`, of any text table whose numbers can be read both ways, such as 1,234.
    encoding
        The encoding of the text tables, if it is not UTF-8.
    """

    against: FileName | None = None
    cost: FileName | None = None
    grid: str | None = None
    spacing: str | None = None
    points: FileName | None = None
    features: bool = False
    features_from: Literal["input", "against"] | None = None
    metric: str | None = None
    transpose: bool = False
    header: int | str | None = None
    id_column: int | str | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def load(self, input: str) -> dict[str, Any]:
        """`x`, `y` and `cost`, as `pairwise` takes them. Says on standard error what each collection holds."""
        given = [f"--{name}" for name in ("cost", "grid", "points", "features") if getattr(self, name)]
        if len(given) > 1:
            raise InputError(f"{' and '.join(given)} each give the cost; keep one")
        x = self.collection(input)
        y = None if self.against is None else self.collection(self.against)
        return {"x": x, "y": y, "cost": self._cost(x.data.shape[1:])}

    def collection(self, path: str) -> "Table":
        from dsink.api.inputs import read

        layout = {name: getattr(self, name) for name in ("header", "id_column", "separator", "decimal", "encoding")}
        table = read(path, transpose=self.transpose, **layout)
        if len(table.data.shape) > 1:
            rows, *bins = table.data.shape
            histograms = _counted(f"{rows:,} histogram{'s' * (rows != 1)}", table.row_names)
            size = f"{math.prod(bins):,} bins" + (f" ({' x '.join(map(str, bins))})" if len(bins) > 1 else "")
            print(f"{path}: {histograms} of {_counted(size, table.column_names)}", file=sys.stderr, flush=True)
        return table

    def _cost(self, bin_shape: tuple[int, ...]) -> Any:
        from dsink.costs import Features, Grid, Points
        from dsink.readers import Hints, read

        metric: dict[str, Any] = {} if self.metric is None else {"metric": self.metric}
        hints: dict[str, Any] = {"decimal": self.decimal, "encoding": self.encoding, "bins": math.prod(bin_shape)}
        if self.spacing is not None and (self.cost or self.points or self.features):
            raise InputError("--spacing applies only to a grid; leave it out")
        if self.features_from and not self.features:
            raise InputError("--features-from applies only to --features; give both or neither")
        if self.cost:
            if metric:
                raise InputError("--metric does not apply to --cost, which is used as given; leave it out")
            return read(self.cost, Hints(role="cost", **hints))
        if self.points:
            return Points(read(self.points, Hints(role="points", **hints)), **metric)
        if self.features:
            return Features(source={"input": "x", "against": "y"}.get(self.features_from or ""), **metric)
        if self.grid is None and len(bin_shape) != 2:
            return None
        shape = bin_shape if self.grid is None else _axes(self.grid, int, "--grid")
        return Grid(shape, spacing=1 if self.spacing is None else _axes(self.spacing, float, "--spacing"), **metric)


def _counted(what: str, names: Any) -> str:
    return what if names is None else f"{what} [{listed(as_text(names[:2]))}{', ...' * (len(names) > 2)}]"


def _axes(text: str, number: type, flag: str) -> list[Any]:
    # A comma separates whole numbers. In a spacing it may be a decimal mark, so it is refused there.
    separators = "[xX*\N{MULTIPLICATION SIGN},]" if number is int else "[xX*\N{MULTIPLICATION SIGN}]"
    try:
        return [number(part) for part in re.split(separators, text)]
    except ValueError:
        example = "28x28" if number is int else "1x2.5"
        raise InputError(f"{flag} must be one number for each axis, such as {example}, not {text!r}") from None
