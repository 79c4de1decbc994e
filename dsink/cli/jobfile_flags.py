"""Lets a job file stand for a command's input or store, and for the flags that are not given."""

from typing import Any

from cyclopts import ArgumentCollection, Token

from dsink.errors import InputError

PLACES = {"input": "input", "store": "out"}  # a command's first argument, and the key that gives it
PLACEMENT = {"cluster", "workers"}  # a flag for either sets aside the file's choice of both


def apply_job_file(app: Any, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    by_name = {argument.field_info.name: argument for argument in arguments if not argument.children}
    first = next((name for name in PLACES if name in by_name and by_name[name].tokens), None)
    if first is None:
        return
    from dsink.cli.jobfile import is_job_file, read_job

    name = by_name[first].tokens[0].value
    if not is_job_file(name):
        return
    job = read_job(name)
    if PLACES[first] not in job:
        raise InputError(f"{name} has no out; give the store instead of the job file")
    if first == "input" and "k" in job and "k" not in by_name:
        raise InputError(f"{name} gives k, so it is a neighbour search; start it with `dsink neighbors`")
    by_name[first].tokens.clear()
    given = {key for key, argument in by_name.items() if argument.tokens}
    if given & PLACEMENT:
        given |= PLACEMENT
    # Of a command on a store, only the flags that say how to run come from the file.
    from_file = job if first == "input" else {"store": job["out"]} | _execution(job)
    for key, value in from_file.items():
        if key in by_name and key not in given:
            by_name[key].append(Token(keyword=key, source=name, implicit_value=value))


def _execution(job: dict[str, Any]) -> dict[str, Any]:
    from dsink.api.options import Execution, as_keywords

    return {key: job[key] for key in as_keywords(Execution()) if key in job}
