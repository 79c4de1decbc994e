"""The commands that build an index and query it."""

import sys
from typing import Annotated, Any

from cyclopts import Parameter

import dsink
from dsink.api.options import as_keywords
from dsink.cli.exits import DONE, FLAGGED
from dsink.cli.flags import VALUES, KFlag, SearchSettings, SourceFlags, StoreFlag
from dsink.cli.sources import Sources
from dsink.errors import InputError


def index(
    input: str,
    /,
    *,
    out: StoreFlag,
    add: bool = False,
    overwrite: bool = False,
    max_iter: int | None = None,
    sources: SourceFlags = Sources(),
    settings: Annotated[SearchSettings, VALUES] = SearchSettings(),
) -> int:
    """Prepare a collection for `dsink query`, and save it with its cost and settings.

    Parameters
    ----------
    input
        A collection or a job file, as for `run`.
    add
        Add the input to the index that is in the store, which has the cost and the settings.
    overwrite
        Replace the dsink store that is there.
    max_iter
        A limit on the iterations of each solver on one pair; 10,000 unless given.
    """
    if add:
        if overwrite or max_iter or settings != SearchSettings():
            raise InputError("--add keeps the index and its settings; leave out --overwrite and the flags for values")
        sources.require_no_cost()
        built = dsink.Index.open(out)
        built.add(_rows_for(built, sources, input), **_given_leniency(sources))
    elif sources.against:
        raise InputError("an index has one collection; leave out --against, and give the other to `dsink query`")
    else:
        inputs = sources.load(input)
        del inputs["y"]
        built = dsink.Index.build(**inputs, out=out, overwrite=overwrite, max_iter=max_iter, **as_keywords(settings))
    print(f"{built.path}: an index of {len(built):,} rows, by {built.value}")
    return DONE


def query(
    store: str,
    new: str,
    /,
    *,
    k: KFlag = None,
    radius: float | None = None,
    out: Annotated[str | None, Parameter(name=["--out", "-o"])] = None,
    overwrite: bool = False,
    sources: SourceFlags = Sources(),
) -> int:
    """Print the rows of an index that are nearest to each new row, with tabs between the columns.

    Parameters
    ----------
    store
        The index's store, which has the cost and the settings. Nothing is written to it.
    new
        The new rows, as `run` reads them.
    k
        How many neighbours each row gets. With --radius, it is the most.
    radius
        The largest value at which a row counts as a neighbour.
    out
        Write the answer to this file instead, in any format that `export` has for neighbours.
    overwrite
        Replace that file if it exists.
    """
    from dsink.analysis.lists import print_list
    from dsink.analysis.outputs import checked_path

    sources.require_no_cost()
    if out is not None:
        checked_path(out, overwrite)
    opened = dsink.Index.open(store)
    found = opened.query(_rows_for(opened, sources, new), k, radius, **_given_leniency(sources))
    if out is None:
        print_list(sys.stdout, [found._graph.edges()], found._graph.samples, "\t")
    else:
        print(f"wrote {found.export(out, overwrite=overwrite)[0]}")
    return FLAGGED if found.status().pairs_failed else DONE


def _rows_for(index: "dsink.Index", sources: Sources, path: str) -> Any:
    contents = index._contents
    return sources.collection(path, contents.labeled_cost.names, contents.rows.annotations)


def _given_leniency(sources: Sources) -> dict[str, Any]:
    """A flag that is left at its default gives way to the index's own setting."""
    return {name: setting for name, setting in sources.leniency.items() if setting != "error"}
