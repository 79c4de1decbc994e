"""Job files: TOML whose keys are the command line's flags. One can stand for a command's input or for its store."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from cyclopts import App, ArgumentCollection, Token

from dsink.api.options import Execution, Storing
from dsink.cli.sources import Sources
from dsink.errors import InputError
from dsink.problem.job_tables import FileName, checked_table
from dsink.problem.settings import PairsAre, Settings

OPTION_GROUPS = (Sources, Settings, Storing, Execution)
KEYS: dict[str, Any] = {  # The type of each key.
    "input": FileName,
    "out": FileName,
    "k": int,
    "pairs": FileName,
    "pairs_are": PairsAre,
    "pairs_header": int | str,
    "radius": float,
    "candidates": FileName,
    "control": str,
    "permutations": int,
    **{field.name: field.type for group in OPTION_GROUPS for field in fields(group)},
    "cluster": str | dict,
}
SEARCH_KEYS = ("k", "radius", "candidates")
CLUSTER_KEYS = {"cluster", "workers"}  # These exclude each other, so a flag for either overrides both keys.


def apply_job_file(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """If a command's first argument is a job file, fill in that argument, and every flag not given, from its keys.

    Cyclopts calls this after it has matched the command line's words to the arguments, as their tokens.
    """
    by_name = {argument.field_info.name: argument for argument in arguments if not argument.children}
    first = by_name.get("input", by_name.get("store"))
    if first is None or not first.tokens or not is_job_file(first.tokens[0].value):
        return
    name = first.tokens[0].value
    job = read_job(name)
    if "input" not in by_name:
        job = _keys_for_a_store(job, name)
    elif search_keys := [key for key in SEARCH_KEYS if key in job and key not in by_name]:
        raise InputError(f"{name} gives {search_keys[0]}, so it is a neighbour search; start it with `dsink neighbors`")
    elif "pairs" in job and "pairs" not in by_name:
        raise InputError(f"{name} gives a list of pairs; start it with `dsink paired`")
    elif {"control", "permutations"} & job.keys() - by_name.keys():
        raise InputError(f"{name} describes a permutation test; start it with `dsink permutation-test`")

    first.tokens.clear()
    given = {key for key, argument in by_name.items() if argument.tokens}
    if given & CLUSTER_KEYS:
        given |= CLUSTER_KEYS
    for key, value in job.items():
        if key in by_name and key not in given:
            by_name[key].append(Token(keyword=key, source=name, implicit_value=value))


def _keys_for_a_store(job: dict[str, Any], name: str) -> dict[str, Any]:
    """What a command on an existing store takes from a job file: the store, and the keys that say how to run."""
    if "out" not in job:
        raise InputError(f"{name} has no out; give the store instead of the job file")
    execution = {field.name: job[field.name] for field in fields(Execution) if field.name in job}
    return {"store": job["out"], **execution}


def is_job_file(name: str) -> bool:
    return name.lower().endswith(".toml") and not os.path.isdir(name)


def read_job(name: str) -> dict[str, Any]:
    """The keys that a job file gives, with their paths made absolute."""
    import tomllib  # These two are not at the top, so that --help does not load them.

    from dsink.problem.cluster_tables import described_cluster

    path = Path(name).expanduser().absolute()
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the job file {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{name} is not valid TOML: {error}. Text and paths go in straight quotes") from None
    job = checked_table(table, KEYS, name, str(path.parent))
    if "input" not in job:
        raise InputError(f'{name} names no collection; add a line such as input = "images.npy"')
    cluster = job.get("cluster")
    if isinstance(cluster, dict):
        # In TOML, every line after [cluster] belongs to that table. Only `workers` is a key of both.
        misplaced = [key for key in cluster if key.replace("-", "_") in KEYS and key != "workers"]
        if misplaced:
            raise InputError(f"{', '.join(misplaced)} is below [cluster] in {name}; move it above that line")
        job["cluster"] = described_cluster(cluster, f"[cluster] of {name}", str(path.parent))
    return job
