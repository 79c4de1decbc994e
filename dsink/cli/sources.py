"""A job's inputs named as files, the way that the command line gives them."""

import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from dsink.errors import InputError
from dsink.labels import are_missing, as_text, counted, listed
from dsink.problem.job_tables import FileName
from dsink.problem.settings import Negatives, UnknownBins

if TYPE_CHECKING:
    from dsink.readers import Hints, Table
    from dsink.samples.annotations import Annotation

# These options describe the collections. With `cost_` or `points_` before them, they describe that file.
LAYOUT_OPTIONS = ("transpose", "header", "id_column", "separator", "columns", "drop_columns", "rows", "drop_rows")
# The first of these apply only to clouds, and the second to both clouds and histograms. No other applies to clouds.
CLOUD_OPTIONS = ("by", "clouds", "weights", "asinh", "max_points", "seed", "annotations", "compensate")
SHARED_OPTIONS = ("header", "separator", "decimal", "encoding", "columns", "drop_columns", "rows", "drop_rows")
# These choose a matrix's columns and its cost, which a command that adds to a store or queries it takes from there.
COST_OPTIONS = ("against", "cost", "grid", "spacing", "periodic", "points", "features", "features_from", "metric")


@dataclass(frozen=True, kw_only=True)
class Sources:
    """The flags that name a job's files and say how to read them.

    Parameters
    ----------
    against
        A second collection. Bins with names are matched by name. Without it, the input is compared with itself.
    by
        The input has one point a row, and this column names each point's sample. In an .h5ad file it is a column of
        obs, and FILE:obsm/X_pca picks the coordinates. Repeat the flag if several columns name a sample together.
    clouds
        The input is a folder with one sample of points in each file: .fcs, .parquet, .npy or a text table.
    weights
        With --by or --clouds, the column that holds each point's mass.
    asinh
        With --by or --clouds, a cofactor: each coordinate x becomes asinh(x / cofactor).
    max_points
        With --by or --clouds, keep at most this many random points of each sample. This is an approximation.
    seed
        Fixes the points that --max-points draws, and the permutations of a test.
    annotations
        With --by or --clouds, the columns that describe each sample, to carry along for an export to .h5ad.
    compensate
        With --clouds, apply each FCS file's own spillover matrix.
    cost
        A file that holds the d x d ground cost.
    grid
        The bins' grid, such as 28x28. A stack of 2-D images needs none.
    spacing
        The distance between the grid's bins: one number, or one an axis, such as 1x1x2.5.
    periodic
        Each axis of the grid wraps round, as hue or the time of day does.
    points
        A file that holds the coordinates of each bin.
    features
        Measure the cost between the input's own columns.
    features_from
        Which of two collections --features measures. For test rows against training rows, give `against`.
    metric
        For a grid or points, euclidean unless given; for features, cosine; with --by or --clouds, sqeuclidean,
        or euclidean under energy.
        One of euclidean, sqeuclidean, cityblock, cosine, correlation and haversine.
    transpose
        The inputs have one histogram a column.
    header
        The number of the line that names the columns of a text table or a sheet, or `none`. Needed only if dsink asks.
    id_column
        The name or number, from 1, of a table's column of ids, or `none`. Needed only if dsink asks.
    separator
        What separates a text table's cells: a character, `tab` or `space`. Without it, it is detected.
    decimal
        The decimal mark, `.` or `,`, of any text table whose numbers can be read both ways, such as 1,234.
    encoding
        The encoding of the text tables, if it is not UTF-8.
    columns
        The columns that hold the values: names, numbers from 1, ranges such as `b:e` or `2:5`, and patterns such as
        `px*`, with commas between them. They are the file's columns, before any --transpose.
    drop_columns
        The columns to leave out, given in the same way.
    rows
        The rows to keep, given in the same way.
    drop_rows
        The rows to leave out, given in the same way.
    channel
        What is the mass in colour images.
    negatives
        `clip` takes a negative value as 0, which suits spectra with a noisy baseline.
    unknown_bins
        `ignore` drops the mass in bins that the cost lacks, such as words with no vector.
    cost_transpose
        As --transpose, for the file of --cost.
    cost_header
        As --header, for the file of --cost.
    cost_id_column
        As --id-column, for the file of --cost.
    cost_separator
        As --separator, for the file of --cost.
    cost_columns
        As --columns, for the file of --cost.
    cost_drop_columns
        As --drop-columns, for the file of --cost.
    cost_rows
        As --rows, for the file of --cost.
    cost_drop_rows
        As --drop-rows, for the file of --cost.
    points_transpose
        As --transpose, for the file of --points.
    points_header
        As --header, for the file of --points.
    points_id_column
        As --id-column, for the file of --points.
    points_separator
        As --separator, for the file of --points.
    points_columns
        As --columns, for the file of --points.
    points_drop_columns
        As --drop-columns, for the file of --points.
    points_rows
        As --rows, for the file of --points.
    points_drop_rows
        As --drop-rows, for the file of --points.
    """

    against: FileName | None = None
    by: list[str] | None = None
    clouds: bool = False
    weights: str | None = None
    asinh: float | None = None
    max_points: int | None = None
    seed: int = 0
    annotations: list[str] | None = None
    compensate: Annotated[bool, Parameter(negative="--no-compensate")] = True
    cost: FileName | None = None
    grid: str | None = None
    spacing: str | None = None
    periodic: bool = False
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
    columns: list[str] | None = None
    drop_columns: list[str] | None = None
    rows: list[str] | None = None
    drop_rows: list[str] | None = None
    channel: Literal["brightness", "red", "green", "blue"] | None = None
    negatives: Negatives = "error"
    unknown_bins: UnknownBins = "error"
    cost_transpose: bool = False
    cost_header: int | str | None = None
    cost_id_column: int | str | None = None
    cost_separator: str | None = None
    cost_columns: list[str] | None = None
    cost_drop_columns: list[str] | None = None
    cost_rows: list[str] | None = None
    cost_drop_rows: list[str] | None = None
    points_transpose: bool = False
    points_header: int | str | None = None
    points_id_column: int | str | None = None
    points_separator: str | None = None
    points_columns: list[str] | None = None
    points_drop_columns: list[str] | None = None
    points_rows: list[str] | None = None
    points_drop_rows: list[str] | None = None

    def load(self, input: str) -> dict[str, Any]:
        """The arguments of `pairwise` that these flags give. Says on standard error what each file holds."""
        given = [f"--{name}" for name in ("cost", "grid", "points", "features") if getattr(self, name)]
        if len(given) > 1:
            raise InputError(f"{' and '.join(given)} each give the cost; keep one")
        self._check_flags()
        paths = [input] if self.against is None else [input, self.against]
        collections, cost = self._clouds_and_metric(paths) if self._reads_clouds else self._histograms_and_cost(paths)
        return {"x": collections[0], "y": collections[1] if collections[1:] else None, "cost": cost, **self.leniency}

    @property
    def leniency(self) -> dict[str, Any]:
        """The arguments that say what to do with masses which would otherwise be refused."""
        return {"negatives": self.negatives, "unknown_bins": self.unknown_bins}

    def pairs(self, path: str | None) -> Any:
        """The list of pairs in a file, if one is named."""
        from dsink.readers.pairs import PairSource

        return None if path is None else PairSource(path, self.encoding)

    def require_no_cost(self) -> None:
        for name in COST_OPTIONS:
            if getattr(self, name):
                raise InputError(f"the store's cost and columns stay as they are; leave out --{name.replace('_', '-')}")

    def collection(self, path: str, bin_names: Sequence[str] | None, kept: "Sequence[Annotation] | None") -> Any:
        """Read rows for a store that has these bins and samples, and say what they are."""
        from dsink.problem.preparation import shared_preparation
        from dsink.readers import read

        self._check_flags()
        if not self._reads_clouds:
            return _reported(path, read(path, self._hints("", channel=self.channel, bin_names=bin_names)))
        sources = self
        if kept:  # These steps cannot be taken once the files are read, or save memory if they are taken at once.
            wanted = shared_preparation(kept)
            sources = replace(sources, weights=self.weights or wanted.weights)
            sources = replace(sources, compensate=self.compensate and wanted.compensated is not False)
            if self.max_points is None:
                sources = replace(sources, max_points=wanted.max_points, seed=self.seed or wanted.seed)
        return sources._clouds_and_metric([path])[0][0]

    def _check_flags(self) -> None:
        for option in (field.name for field in fields(self) if getattr(self, field.name) != field.default):
            flag = f"--{option.replace('_', '-')}"
            role, _, layout = option.partition("_")
            if self._reads_clouds and option not in ("against", "metric", *CLOUD_OPTIONS, *SHARED_OPTIONS):
                raise InputError(f"{flag} applies only to histograms, and not with --by or --clouds; leave it out")
            if not self._reads_clouds and option in CLOUD_OPTIONS:
                raise InputError(f"{flag} applies only to samples of points; give --by or --clouds too")
            if role in ("cost", "points") and layout and not getattr(self, role):
                raise InputError(f"{flag} applies only to --{role}; give both or neither")
        if self.clouds and self.by is not None:
            raise InputError("--clouds takes each file for one sample, and --by splits one table; keep one")

    @property
    def _reads_clouds(self) -> bool:
        return self.clouds or self.by is not None

    def _hints(self, prefix: str, **hints: Any) -> "Hints":
        from dsink.readers import Hints

        layout = {option: getattr(self, prefix + option) for option in LAYOUT_OPTIONS}
        return Hints(decimal=self.decimal, encoding=self.encoding, **layout, **hints)

    def _clouds_and_metric(self, paths: Sequence[str]) -> tuple[list[Any], str | None]:
        from dsink.api.clouds import checked_preparation, summary, wrapped
        from dsink.readers.clouds.samples import from_files, from_table

        keys: dict[str, Any] = {"by": self.by or (), "weights": self.weights, "annotations": self.annotations}
        hints = self._hints("", role="clouds", compensate=self.compensate, **keys)
        preparation = checked_preparation(self.max_points, self.seed, self.asinh, self.weights)
        collections = []
        with hints.for_several_files() as hints:
            for path in paths:
                rows = (
                    from_files(path, hints, preparation) if self.clouds else from_table(path, None, hints, preparation)
                )
                collections.append(wrapped(rows))
                print(f"{path}: {summary(collections[-1])}", file=sys.stderr, flush=True)
        return collections, self.metric

    def _histograms_and_cost(self, paths: Sequence[str]) -> tuple[list[Any], Any]:
        from dsink.api.inputs import bin_names_of
        from dsink.readers import Draft

        with self._hints("", channel=self.channel).for_several_files() as hints:
            drafts = [Draft(path, hints) for path in paths]
            cost, report = self._cost(drafts[0].table)
            names = bin_names_of(cost)
            tables = []
            for path, draft in zip(paths, drafts, strict=True):
                tables.append(_reported(path, draft.settled(names)))
                names = tables[0].column_names if are_missing(names) else names
        if report:
            _reported(*report)
        return tables, cost

    def _cost(self, x: "Table") -> tuple[Any, "tuple[str, Table, str, str] | None"]:
        """The cost, and what to report of its file."""
        from dsink.costs import Features, Grid, Points
        from dsink.problem.labeled_cost import image_shape
        from dsink.readers import read

        bin_shape = x.shape[1:]
        metric: dict[str, Any] = {} if self.metric is None else {"metric": self.metric}
        if (self.spacing is not None or self.periodic) and (self.cost or self.points or self.features):
            raise InputError(f"{'--periodic' if self.periodic else '--spacing'} applies only to a grid; leave it out")
        if self.features_from and not self.features:
            raise InputError("--features-from applies only to --features; give both or neither")
        if self.cost:
            if metric:
                raise InputError("--metric does not apply to --cost, which is used as given; leave it out")
            cost = read(self.cost, self._hints("cost_", role="cost"))
            return cost, (self.cost, cost, "row", "cost")
        if self.points:
            points = read(
                self.points, self._hints("points_", role="points", bins=math.prod(bin_shape), bin_names=x.column_names)
            )
            return Points(points, **metric), (self.points, points, "point", "coordinate")
        if self.features:
            return Features(source={"input": "x", "against": "y"}.get(self.features_from or ""), **metric), None
        if self.grid is None and (len(bin_shape) != 2 or not (metric or self.spacing or self.periodic)):
            return None, None
        shape = image_shape(bin_shape, x.origin, "the input") if self.grid is None else _axes(self.grid, int, "--grid")
        spacing = 1 if self.spacing is None else _axes(self.spacing, float, "--spacing")
        return Grid(shape, spacing=spacing, periodic=self.periodic, **metric), None


def with_control(inputs: dict[str, Any], control: str | None) -> dict[str, Any]:
    """What `Sources.load` gave, with the sample whose id is `control` taken out of x and made y."""
    if control is None:
        return inputs
    if inputs["y"] is not None:
        raise InputError("--control and --against each give the control; keep one")
    ids = getattr(inputs["x"], "ids", None)
    if ids is None:
        raise InputError("--control applies only to samples of points; give --by or --clouds too")
    if control not in ids or len(ids) == 1:
        raise InputError(f"--control must be one of several samples, and the input has {listed(ids, 8)}")
    return inputs | {"x": inputs["x"][[label != control for label in ids]], "y": inputs["x"][control]}


def _reported(path: str, table: "Table", row_noun: str = "histogram", column_noun: str = "bin") -> "Table":
    """Print a line such as `x.csv: 3 histograms ["a", "b", ...] of 12 bins`, and return the table."""
    if not table.shape:
        return table
    height, *row_shape = table.shape
    size = counted(math.prod(row_shape), column_noun)
    if len(row_shape) > 1:
        size += f" ({' x '.join(map(str, row_shape))})"
    rows = counted(height, row_noun) + _first_names(table.row_names)
    print(f"{path}: {rows} of {size}{_first_names(table.column_names)}", file=sys.stderr, flush=True)
    return table


def _first_names(names: Any) -> str:
    if names is None:
        return ""
    more = ", ..." if len(names) > 2 else ""
    return f" [{listed(as_text(names[:2]))}{more}]"


def _axes(text: str, number: type, flag: str) -> list[Any]:
    """The numbers in a flag such as 28x28."""
    # A comma separates whole numbers. In a spacing it may be a decimal mark, so it is refused there.
    separators = "[xX*\N{MULTIPLICATION SIGN},]" if number is int else "[xX*\N{MULTIPLICATION SIGN}]"
    try:
        return [number(part) for part in re.split(separators, text)]
    except ValueError:
        example = "28x28" if number is int else "1x2.5"
        raise InputError(f"{flag} must be one number for each axis, such as {example}, not {text!r}") from None
