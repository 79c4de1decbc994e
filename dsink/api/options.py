"""The options that say how a job runs and how it is stored.

The public functions gather their arguments into these groups, and the command line makes a flag of each field, with
the help written here. The options that decide a job's values are in `dsink.problem.settings`.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from dsink.errors import InputError
from dsink.problem.cluster_tables import MAX_WORKERS
from dsink.problem.settings import one_of, positive_count

DeviceName = Literal["auto", "cpu", "gpu"]
Place = str | os.PathLike[str]  # A path or a URL.


@dataclass(frozen=True, kw_only=True)
class Execution:
    """Where a job runs, and how long its solvers try.

    Parameters
    ----------
    max_iter
        A limit on the iterations of each solver on one pair; 10,000 for a new job. A larger number on a
        finished store retries the pairs that did not converge.
    cluster
        A Dask scheduler's address. Without it, dsink starts workers on this machine.
    workers
        How many workers to start on this machine. Without it, one for each GPU, or else for each core.
    device
        Where each worker solves. `auto` uses a GPU if the worker has one, unless the job is very small.
    progress
        Whether to show progress on standard error.
    """

    max_iter: int | None = None
    cluster: Any = None
    workers: int | None = None
    device: DeviceName = "auto"
    progress: bool | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Execution":
        """The checked options among a function's arguments, as plain Python values."""
        workers = positive_count(arguments["workers"], "workers")
        if workers and workers > MAX_WORKERS:
            raise InputError(
                f"workers is {workers:,}, and the limit is {MAX_WORKERS:,}; more than one a core gain nothing"
            )
        return cls(
            max_iter=positive_count(arguments["max_iter"], "max_iter"),
            cluster=arguments.get("cluster"),
            workers=workers,
            device=one_of(arguments["device"], "device", DeviceName),
            progress=arguments["progress"],
        )


@dataclass(frozen=True, kw_only=True)
class Storing:
    """How a new job's store is made.

    Parameters
    ----------
    overwrite
        Replace the dsink store that is there, instead of resuming it.
    tile
        The side of a tile: the square of pairs that is solved, stored and resumed as a unit. Without it, the side
        is chosen from the data. For a list of pairs, it is their number.
    """

    overwrite: bool = False
    tile: int | None = None


def as_keywords(*groups: Any) -> dict[str, Any]:
    """The fields of some groups of options, as keyword arguments for a public function."""
    return {field.name: getattr(group, field.name) for group in groups for field in fields(group)}
