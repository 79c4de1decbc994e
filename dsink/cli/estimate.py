"""The command that looks ahead."""

import json as json_format
import time
from dataclasses import asdict, replace
from typing import Annotated

from cyclopts import Parameter

import dsink
from dsink.api.options import Execution, Storing, as_keywords
from dsink.cli.exits import DONE
from dsink.cli.jobs import ExecutionFlags, OutFlag, SettingFlags, SourceFlags, StoringFlags
from dsink.cli.sources import Sources
from dsink.errors import InputError
from dsink.problem.settings import Settings


def estimate(
    input: str,
    /,
    *,
    out: OutFlag | None = None,
    lams: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    json: bool = False,
    sources: SourceFlags = Sources(),
    settings: SettingFlags = Settings(),
    storing: StoringFlags = Storing(),
    execution: ExecutionFlags = Execution(),
) -> int:
    """Show the pairs, disk, memory and time that `run` would take, and what other values of lam would give.

    Parameters
    ----------
    input
        A collection or a job file, as for `run`.
    out
        Accepted so that a `run` command can be tried as it is. Nothing is written.
    lams
        The values of lam to compare, such as 5 20 50, or `none`.
    json
        Print one JSON object.
    """
    chosen, began = _numbers(lams), time.perf_counter()
    function, inputs = dsink.estimate, sources.load(input)
    loading = time.perf_counter() - began  # `run` too must import its libraries and read its files
    found = function(**inputs, lams=chosen, **as_keywords(settings, storing, execution))
    choices = tuple(replace(choice, seconds=choice.seconds + loading) for choice in found.choices)
    found = replace(found, seconds=found.seconds + loading, choices=choices)
    print(json_format.dumps(asdict(found)) if json else found)
    return DONE


def _numbers(words: list[str] | None) -> list[float] | None:
    try:
        return words and [float(word) for word in " ".join(words).replace(",", " ").split() if word != "none"]  # type: ignore[return-value]
    except ValueError:
        raise InputError(f"--lams must be numbers, such as 5 20 50, or none, not {' '.join(words or ())!r}") from None
