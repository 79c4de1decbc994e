"""The commands for collections that are too large for a matrix, or that grow."""

from typing import Annotated

from cyclopts import Parameter

import dsink
from dsink.api.options import Execution, SearchSettings, Storing, as_keywords
from dsink.cli.jobs import ExecutionFlags, OutFlag, SourceFlags, StoringFlags, conclude, leave, shown
from dsink.cli.sources import Sources
from dsink.errors import InputError

COST_FLAGS = ("against", "cost", "grid", "spacing", "points", "features", "features_from", "metric")


def neighbors(
    input: str,
    /,
    *,
    k: Annotated[int, Parameter(name=["--k", "-k"])],
    out: OutFlag,
    detach: bool = False,
    sources: SourceFlags = Sources(),
    settings: Annotated[SearchSettings, Parameter(name="*", group="Values")] = SearchSettings(),
    storing: StoringFlags = Storing(),
    execution: ExecutionFlags = Execution(),
) -> int:
    """Find each row's nearest, without solving most pairs. The same command on the same store resumes it.

    Parameters
    ----------
    input
        A collection or a job file, as for `run`.
    k
        How many neighbours each row gets.
    out
        The store to write.
    detach
        Run in the background, as `submit` does.
    """
    job = {**sources.load(input), "k": k, "out": out, **as_keywords(settings, storing)}
    if detach:
        return leave(dsink.submit_neighbors(**job, **as_keywords(execution)))
    return conclude(dsink.neighbors(**job, **as_keywords(shown(execution))))


def extend(
    store: str,
    new: str,
    /,
    *,
    sources: SourceFlags = Sources(),
    execution: ExecutionFlags = Execution(),
) -> int:
    """Add rows to a finished matrix, and solve only the new pairs. The same command again resumes it.

    Parameters
    ----------
    store
        The matrix's store, which has the cost and the settings.
    new
        The rows to add, as `run` reads them.
    """
    if given := [name for name in COST_FLAGS if getattr(sources, name)]:
        raise InputError(f"the store's cost and columns stay as they are; leave out --{given[0].replace('_', '-')}")
    return conclude(dsink.extend(store, sources.collection(new), **as_keywords(shown(execution))))
