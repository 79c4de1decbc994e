"""From the arguments that a user gave to a checked problem."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from dsink import readers
from dsink.api.clouds import Clouds, collection_of
from dsink.arrays import dense_array
from dsink.costs.base import Cost
from dsink.costs.metrics import METRICS
from dsink.errors import InputError
from dsink.labels import are_missing, row_labels
from dsink.problem.labeled_cost import LabeledCost
from dsink.problem.neighborhood import Neighborhood
from dsink.problem.pairs import ListedPairs
from dsink.problem.problem import Problem
from dsink.problem.settings import Negatives, PairsAre, Settings, UnknownBins, one_of
from dsink.readers import Hints, is_path
from dsink.readers.hints import Role, Selection
from dsink.readers.pairs import read_pairs
from dsink.samples.base import Collection
from dsink.samples.clouds import CloudCollection
from dsink.samples.histograms import CLOUDS_ADVICE, Histograms
from dsink.samples.loaded import LoadedRows


def read(
    path: Any,
    *,
    transpose: bool = False,
    header: int | str | None = None,
    id_column: int | str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    columns: Selection | None = None,
    drop_columns: Selection | None = None,
    rows: Selection | None = None,
    drop_rows: Selection | None = None,
    channel: str | None = None,
    role: Role = "histograms",
) -> readers.Table:
    """Read a file as a table, to give as a collection, as a cost or to `Points`.

    `pairwise` takes a path too. Use this function to see what is read, or to set the option that an error
    names: the flag `--drop-columns` is the argument `drop_columns`, and so on.

    Parameters
    ----------
    path
        A file or folder in any format that `pairwise` takes, or a DataFrame, AnnData or DataArray. `FILE:NAME` picks
        an array or a sheet in a file that holds several.
    transpose
        The file has one histogram a column. The other options describe the file as it is, before it is transposed.
    header
        The number, from 1, of the line that names the columns of a text table or a sheet, or "none".
    id_column
        The name or the number, from 1, of the column that holds the ids, or "none".
    separator
        What separates the cells of a text table: a character, "tab" or "space". Without it, it is detected.
    decimal
        The decimal mark, "." or ",", of a text table whose numbers can be read both ways, such as 1,234.
    encoding
        The encoding of a text file, if it is not UTF-8.
    columns
        The columns that hold the values, in order: names, numbers from 1, ranges that include both ends ("b:e",
        "2:5", "3:"), and patterns ("px*", or a compiled regular expression). Give a list, or one string with commas.
        Columns that are chosen are never in doubt.
    drop_columns
        The columns to leave out, given in the same way.
    rows, drop_rows
        The same for the rows of values.
    channel
        What is the mass in colour images: "brightness", "red", "green" or "blue".
    role
        "points" or "cost" if that is what the file holds. It decides which columns are in doubt.

    Returns
    -------
    Table
        Its `data` holds the values, and `row_names` and `column_names` their labels, or None. A large file stays on
        disk until `data` is used, and `shape` gives its size.

    Raises
    ------
    InputError
        If the file cannot be read, can be read in two ways, or has a column or a row that may not be data. The
        message names the option that settles it.

    Warns
    -----
    DsinkWarning
        If a row or a column of totals is left out, or a folder holds files that are not read.

    Examples
    --------
    >>> import dsink, pathlib
    >>> _ = pathlib.Path("birds.csv").write_text("site,year,robin,wren\\nwood,2024,3,1\\nfield,2025,0,2\\n")
    >>> table = dsink.read("birds.csv", drop_columns="year")
    >>> table.row_names, table.column_names
    (['wood', 'field'], ['robin', 'wren'])
    >>> table.data
    array([[3., 1.],
           [0., 2.]])
    """
    hints = Hints(
        header=header,
        id_column=id_column,
        separator=separator,
        decimal=decimal,
        encoding=encoding,
        role=one_of(role, "role", Role),
        transpose=transpose,
        columns=columns,
        drop_columns=drop_columns,
        rows=rows,
        drop_rows=drop_rows,
        channel=channel,
    )
    return readers.read(path, hints)


def build_problem(
    x: Any,
    y: Any = None,
    *,
    cost: Any = None,
    ids: Any = None,
    y_ids: Any = None,
    settings: Settings = Settings(),
    tile: int | None = None,
    k: int | None = None,
    radius: float | None = None,
    candidates: Any = None,
    negatives: Negatives = "error",
    unknown_bins: UnknownBins = "error",
) -> Problem:
    """Read and check the inputs of `pairwise`, or with `k`, `radius` or `candidates` those of `neighbors`."""
    settings = Settings.within(settings)
    wanted = None if candidates is None else Neighborhood()
    if k is not None or radius is not None:
        wanted = Neighborhood.of(k, radius)
    if is_path(candidates):
        candidates = readers.read(candidates, Hints(role="cost")).data  # Positions are no more judged than costs.
    sources, targets, cost = read_inputs(x, y, cost, ids, y_ids, negatives, unknown_bins)
    return Problem.of(sources, targets, cost, settings, tile, wanted, candidates)


def build_paired_problem(
    x: Any,
    y: Any,
    *,
    pairs: Any,
    pairs_are: PairsAre | None,
    pairs_header: int | str | None,
    settings: Settings,
    tile: int | None,
    **reading: Any,
) -> Problem:
    """Read and check the inputs of `paired`. `reading` has the other arguments of `read_inputs`."""
    settings = Settings.within(settings)
    require_list(pairs, pairs_are, pairs_header)
    sources, targets, cost = read_inputs(x, y, **reading)
    if pairs is not None:
        listed = read_pairs(pairs, sources, targets, pairs_are, pairs_header)
    elif targets is None:
        raise InputError("paired needs a list of pairs (--pairs), or y (--against) to meet x row by row")
    else:
        listed = ListedPairs.row_by_row(sources, targets)
    return Problem.of_pairs(sources, targets, cost, settings, tile, listed)


def require_list(pairs: Any, pairs_are: PairsAre | None, pairs_header: int | str | None) -> None:
    """Refuse the options of a list of pairs, if they are wrong or there is no list."""
    if pairs is None and (pairs_are, pairs_header) != (None, None):
        raise InputError(
            "pairs_are and pairs_header apply only to a list of pairs; give one (--pairs), or leave them out"
        )
    if pairs_are is not None:
        one_of(pairs_are, "pairs_are", PairsAre)


def read_inputs(
    x: Any, y: Any, cost: Any, ids: Any, y_ids: Any, negatives: Negatives, unknown_bins: UnknownBins
) -> tuple[Collection, Collection | None, Any]:
    """Both collections and their cost. The cost is read first, since whatever it names in a table is a bin."""
    if y is None and y_ids is not None:
        raise InputError("y_ids labels the rows of y, but there is no y; use ids")
    cost = cost if _holds_clouds(x) else read_cost(cost, "x")
    names = bin_names_of(cost)
    sources = collection(x, "x", ids, negatives, unknown_bins, names)
    if are_missing(names) and isinstance(sources, Histograms):
        names = sources.bin_names
    return sources, None if y is None else collection(y, "y", y_ids, negatives, unknown_bins, names), cost


def _holds_clouds(source: Any) -> bool:
    first = source[0] if isinstance(source, list | tuple) and source else source
    return isinstance(first, Clouds) or (isinstance(first, CloudCollection | LoadedRows) and bool(first.place_shape))


def read_cost(given: Any, rows: str) -> Any:
    """The cost of the histograms `rows`: a path, a DataFrame or a DataArray as a table, and any other as it is."""
    if isinstance(given, str) and given in METRICS and not os.path.exists(given):
        raise InputError(
            f"only clouds take a metric's name as their cost, and {rows} was read as histograms; for those, give the "
            f"metric to Grid, Points or Features. {CLOUDS_ADVICE}"
        )
    has_names = is_path(given) or hasattr(given, "columns") or hasattr(given, "indexes")
    return readers.read(given, Hints(role="cost")) if has_names else given


def bin_names_of(cost: Any) -> Sequence[str] | None:
    if isinstance(cost, readers.Table):
        return cost.column_names if are_missing(cost.row_names) else cost.row_names
    return cost.names if isinstance(cost, Cost | LabeledCost) else None


def collection(
    source: Any,
    name: str,
    ids: Any = None,
    negatives: Negatives = "error",
    unknown_bins: UnknownBins = "error",
    bin_names: Sequence[str] | None = None,
) -> Collection:
    """Anything that `pairwise` takes as `x`, as a collection that messages call `name`. The job has `bin_names`."""
    clips_negatives = one_of(negatives, "negatives", Negatives) == "clip"
    ignores_unknown = one_of(unknown_bins, "unknown_bins", UnknownBins) == "ignore"
    if isinstance(source, Histograms | CloudCollection | LoadedRows):  # An estimator has read it already.
        return source
    if isinstance(source, list | tuple) and _holds_clouds(source):
        source = Clouds(source)
    if isinstance(source, Clouds):
        if clips_negatives:
            raise InputError("negatives applies only to histograms, since a coordinate may be negative; leave it out")
        if ignores_unknown:
            raise InputError("unknown_bins applies only to histograms, since clouds have no bins; leave it out")
        return collection_of(source, name, ids)
    table = readers.read(source, Hints(bin_names=bin_names))
    ids = table.row_names if ids is None else ids
    return Histograms.of(
        table.source, name, ids, table.column_names, table.if_negative, clips_negatives, ignores_unknown, table.origin
    )


def is_one_histogram(given: Any, bin_shape: tuple[int, ...]) -> bool:
    """Whether what stands for some rows is a single one: a dict, a flat array or list, or an image of `bin_shape`."""
    if isinstance(given, Mapping):
        return True
    shape = tuple(getattr(given, "shape", ()))
    if isinstance(given, list | tuple):
        with suppress(ValueError, TypeError):  # A ragged list is refused later.
            shape = np.shape(given)
    return len(shape) == 1 or (len(shape) > 1 and shape == bin_shape)


def one_histogram(given: Any, name: str) -> readers.Table:
    """A single histogram as a table of one row. The index of a Series, or the keys of a dict, name its bins."""
    if isinstance(given, Mapping):
        return readers.Table(dense_array([[*given.values()]], name), None, [*given])
    values = dense_array(given, name)
    if values.ndim == 0:
        raise InputError(f"{name} must be a histogram, not the single number {values}")
    bin_names = row_labels(given) if values.ndim == 1 else None
    # A row cut from a sparse matrix keeps its two axes, and is not an image of height 1.
    is_sparse_row = sparse.issparse(given) and values.ndim == 2 and len(values) == 1
    return readers.Table(values if is_sparse_row else values[None], None, bin_names)
