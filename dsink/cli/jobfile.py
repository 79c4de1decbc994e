"""Job files: TOML whose keys are the command line's flags."""

import os
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

from dsink.api.options import Execution, Storing
from dsink.cli.sources import Sources
from dsink.errors import InputError
from dsink.problem.clusters import described_cluster
from dsink.problem.settings import Settings
from dsink.problem.tables import FileName, checked_table

BUNDLES = (Sources, Settings, Storing, Execution)
KEYS: dict[str, Any] = {
    "input": FileName,
    "out": FileName,
    "k": int,
    **{field.name: field.type for bundle in BUNDLES for field in fields(bundle)},
    "cluster": str | dict,
}


def is_job_file(name: str) -> bool:
    return name.lower().endswith(".toml") and not os.path.isdir(name)


def read_job(name: str) -> dict[str, Any]:
    """The keys that a job file gives, with their paths made absolute."""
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
    if isinstance(cluster := job.get("cluster"), dict):
        if strays := [key for key in cluster if key.replace("-", "_") in KEYS.keys() - {"workers"}]:
            raise InputError(f"{', '.join(strays)} is below [cluster] in {name}; move it above that line")
        job["cluster"] = described_cluster(cluster, f"[cluster] of {name}", str(path.parent))
    return job
