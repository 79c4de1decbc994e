"""From the arguments that a user gave to a checked problem."""

from typing import Any

from dsink import readers
from dsink.api.options import Place
from dsink.errors import InputError
from dsink.problem.matrix import Problem
from dsink.problem.settings import Settings, positive_count
from dsink.readers import Hints, is_path
from dsink.samples.histograms import Histograms


def read(
    path: Place,
    *,
    transpose: bool = False,
    header: int | str | None = None,
    id_column: int | str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> readers.Table:
    """A file as a table with `data`, `row_names` and `column_names`, to give as x, y, a cost or `Points`.

    Parameters
    ----------
    path
        Any file or folder that `pairwise` takes. `FILE:NAME` picks an array in a container.
    transpose
        The file has one histogram a column.
    header, id_column, separator, decimal, encoding
        For a table of text, as the command line's flags of the same names. An error says when one is needed.
    """
    header, id_column = ("none" if str(given).lower() == "none" and given else given for given in (header, id_column))
    table = readers.read(path, readers.Hints(header, id_column, separator, decimal, encoding))
    return table.transposed() if transpose else table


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
) -> Problem:
    """Read and check the inputs of `pairwise`, or with `k` those of `neighbors`."""
    settings = Settings.within(settings)
    if y is None and y_ids is not None:
        raise InputError("y_ids labels the rows of y, but there is no y; use ids")
    k = positive_count(k, "k")
    sources = collection(x, "x", ids)
    targets = None if y is None else collection(y, "y", y_ids)
    return Problem.of(sources, targets, read_cost(cost), settings, tile, k)


def read_cost(given: Any) -> Any:
    """A path or a DataFrame as a table with its names. Any other cost as it is."""
    return readers.read(given, Hints(role="cost")) if is_path(given) or hasattr(given, "columns") else given


def collection(source: Any, name: str, ids: Any = None) -> Histograms:
    table = readers.read(source)
    ids = table.row_names if ids is None else ids
    return Histograms.of(table.data, name, ids, table.column_names, table.if_negative)
