"""The command that says what a job would take, without running it."""

import json as json_format
import time
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from dsink.cli.exits import DONE
from dsink.cli.flags import JobFlags, KFlag, OutFlag
from dsink.cli.sources import with_control
from dsink.errors import InputError
from dsink.problem.settings import DEFAULT_PERMUTATIONS, PairsAre


def estimate(
    input: str,
    /,
    *,
    out: OutFlag | None = None,
    lams: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    pairs: str | None = None,
    pairs_are: PairsAre | None = None,
    pairs_header: int | str | None = None,
    paired: bool = False,
    k: KFlag = None,
    radius: float | None = None,
    candidates: str | None = None,
    control: str | None = None,
    permutations: int | None = None,
    json: bool = False,
    flags: JobFlags = JobFlags(),
) -> int:
    """Show the pairs, disk, memory and time that `run` would take, and what other values of lam would give.

    Parameters
    ----------
    input
        A collection or a job file, as for `run`.
    out
        Where the store would be, for the free space there. Nothing is written.
    lams
        The values of lam to compare, such as 5 20 50, or `none`.
    pairs
        A list of pairs. The estimate is then that of `dsink paired`.
    pairs_are
        What the list holds, if its numbers could be either.
    pairs_header
        The number of the line that heads the list, or `none`. Needed only if dsink asks.
    paired
        Estimate `dsink paired` without a list, in which the input meets --against row by row.
    k
        As for `dsink neighbors`. The estimate is then that of the search, and --value is divergence unless given.
    radius
        The same, for a search within a radius.
    candidates
        The same, for a search among candidates.
    control
        As for `dsink permutation-test`. The estimate is then that of the test, and --value is energy unless given.
    permutations
        The same.
    json
        Print one JSON object.
    """
    chosen_lams = _parse_lams(lams)
    # `run` too must import its libraries and read its files, so the time that this takes is added to the estimate.
    began = time.perf_counter()
    from dsink.api.estimate import estimate as estimate_job

    inputs = with_control(flags.load(input), control)
    inputs.update(permutations=permutations if permutations is not None or control is None else DEFAULT_PERMUTATIONS)
    inputs.update(pairs=flags.sources.pairs(pairs), pairs_are=pairs_are, pairs_header=pairs_header)
    inputs.update(paired=paired, k=k, radius=radius, candidates=candidates)
    loading_seconds = time.perf_counter() - began
    found = estimate_job(**inputs, out=out, lams=chosen_lams)._later_by(loading_seconds)
    print(json_format.dumps(asdict(found)) if json else found)
    return DONE


def _parse_lams(words: list[str] | None) -> list[float] | None:
    """The numbers after --lams, which spaces or commas separate. The word `none` stands for no number."""
    if words is None:
        return None
    text = " ".join(words)
    try:
        return [float(word) for word in text.replace(",", " ").split() if word != "none"]
    except ValueError:
        raise InputError(f"--lams must be numbers, such as 5 20 50, or none, not {text!r}") from None
