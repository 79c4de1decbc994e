"""The commands that solve."""

from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter

import dsink
from dsink.api.options import Execution, Storing, as_keywords
from dsink.cli.exits import DONE, FLAGGED
from dsink.cli.sources import Sources
from dsink.problem.settings import Settings

SourceFlags = Annotated[Sources, Parameter(name="*", group="Inputs and cost")]
SettingFlags = Annotated[Settings, Parameter(name="*", group="Values")]
StoringFlags = Annotated[Storing, Parameter(name="*", group="Store")]
ExecutionFlags = Annotated[Execution, Parameter(name="*", group="Execution", negative=None)]
OutFlag = Annotated[str, Parameter(name=["--out", "-o"], group="Store")]


def run(
    input: str,
    /,
    *,
    out: OutFlag,
    sources: SourceFlags = Sources(),
    settings: SettingFlags = Settings(),
    storing: StoringFlags = Storing(),
    execution: ExecutionFlags = Execution(),
) -> int:
    """Compute a matrix into a store. The same command on the same store resumes it.

    Parameters
    ----------
    input
        One histogram a row, in a table, an array file, an .h5ad or .mtx file, or a folder of images.
        FILE:NAME picks an array in a container.
        Or a .toml job file, whose keys are these flags; a flag that is given overrides its key.
    out
        The store to write.
    """
    options = as_keywords(settings, storing, shown(execution))
    return conclude(dsink.pairwise(**sources.load(input), out=out, **options))


def submit(
    input: str,
    /,
    *,
    out: OutFlag,
    sources: SourceFlags = Sources(),
    settings: SettingFlags = Settings(),
    storing: StoringFlags = Storing(),
    execution: ExecutionFlags = Execution(),
) -> int:
    """Start what `run` does in the background, and return once the inputs are in the store.

    Parameters
    ----------
    input
        A collection or a job file, as for `run`.
    out
        The store to write.
    """
    return leave(dsink.submit(**sources.load(input), out=out, **as_keywords(settings, storing, execution)))


def leave(job: "dsink.Job") -> int:
    state = job.status().state
    print(f"{job.path}: {state}" + f"; follow it with `dsink status --watch {job.path}`" * (state != "complete"))
    return DONE


def resume(store: str, /, *, detach: bool = False, execution: ExecutionFlags = Execution()) -> int:
    """Finish a stopped job, from its store alone.

    Parameters
    ----------
    store
        The store, or a job file that names it and its cluster.
    detach
        Continue in the background, as `submit` does.
    """
    if detach:
        return leave(dsink.Job(store).resume(**as_keywords(execution)))
    return conclude(dsink.resume(store, **as_keywords(shown(execution))))


def shown(execution: Execution) -> Execution:
    return replace(execution, progress=execution.progress is not False)


def conclude(result: "dsink.Result | dsink.Neighbors") -> int:
    status = result.status()
    flagged = f"{status.pairs_failed:,} flagged" if status.pairs_failed else "none flagged"
    work = f"{status.pairs_total:,} pairs"
    if isinstance(result, dsink.Neighbors):
        work = f"{result.k} nearest, {result.pairs_solved:,} of {work} solved"
    print(f"{result.path}: {result.shape[0]:,} x {result.shape[1]:,}, {work}, {flagged}")
    return FLAGGED if status.pairs_failed else DONE
