"""The commands that turn a store into a file."""

from typing import Any, Literal

import dsink
from dsink.cli.exits import DONE
from dsink.errors import InputError


def export(
    store: str,
    file: str,
    /,
    *,
    form: Literal["matrix", "condensed", "long"] = "matrix",
    zero_diagonal: bool = False,
    annotate: str | None = None,
    key: str | None = None,
    partial: bool = False,
    overwrite: bool = False,
) -> int:
    """Write a matrix, a neighbour graph, a list of pairs or a test, and its ids, for another tool.

    Parameters
    ----------
    store
        The store to read.
    file
        Its ending picks the format: .npy, .csv, .tsv, .csv.gz, .tsv.gz, .parquet or .h5ad. For neighbours:
        .h5ad, .npz, .csv, .tsv or .parquet. For pairs, any of a matrix's but .h5ad. For a test, text or .parquet.
    form
        `condensed` is SciPy's form, for .npy. `long` has a line for each pair, for text and Parquet.
    zero_diagonal
        Write 0 in place of each row's value against itself.
    annotate
        An .h5ad file of the same cells. FILE is then a copy of it with the matrix added.
    key
        The name in an .h5ad file: `distances` for a matrix and `neighbors` for a graph, unless given.
    partial
        Write NaN for the pairs that are not solved yet, instead of refusing.
    overwrite
        Replace FILE if it exists.
    """
    result = dsink.open(store, partial=partial)
    options: dict[str, Any] = {"annotate": annotate, "overwrite": overwrite}
    if key is not None:
        options["key"] = key
    if isinstance(result, dsink.Result):
        options |= {"form": form, "zero_diagonal": zero_diagonal}
    elif isinstance(result, dsink.Pairs | dsink.PermutationTest):
        if form == "condensed" or zero_diagonal or annotate or key:
            raise InputError(f"{store} holds {_held_by(result)}, to which only --partial and --overwrite apply")
        options = {"overwrite": overwrite}
    elif form != "matrix" or zero_diagonal:
        raise InputError(f"{store} holds neighbours, to which --form and --zero-diagonal do not apply; leave them out")
    written = result.export(file, **options)
    status = result.status()
    missing = status.pairs_failed + status.pairs_total - status.pairs_done
    message = f"wrote {', '.join(map(str, written))}"
    if missing:
        message += f"; {missing:,} pairs have no value and are NaN"
    print(message)
    return DONE


def plot(
    store: str, file: str, /, *, clustered: bool = False, groups: str | None = None, overwrite: bool = False
) -> int:
    """Draw a heat map of a matrix of any size, finished or not.

    Parameters
    ----------
    store
        The store to read.
    file
        A .png, .pdf or .svg file.
    clustered
        Put similar rows side by side, and draw their tree.
    groups
        Colour the rows by a column that describes each sample of clouds, such as a diagnosis.
    overwrite
        Replace FILE if it exists.
    """
    result = dsink.open(store)
    if not isinstance(result, dsink.Result):
        raise InputError(f"{store} holds {_held_by(result)}, and only a matrix can be plotted")
    result.plot(file, clustered=clustered, groups=groups, overwrite=overwrite)
    print(f"wrote {file}")
    return DONE


def _held_by(result: Any) -> str:
    contents = {dsink.Neighbors: "neighbours", dsink.Pairs: "a list of pairs", dsink.PermutationTest: "a test"}
    return contents[type(result)]
