"""The clusters that a job file's `[cluster]` table, or a dict given as `cluster=`, can describe."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from dsink.errors import InputError
from dsink.problem.job_tables import FileName, checked_table

MAX_WORKERS = 1024  # On one machine.

Count = Annotated[int, msgspec.Meta(ge=1)]


class ClusterTable(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """A checked `[cluster]` table. There is a subclass for each `kind`, whose fields are that kind's keys."""


class Local(ClusterTable, tag="local", frozen=True):
    """Workers that dsink starts as threads of the calling process."""

    workers: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORKERS)] | None = None


class Address(ClusterTable, tag="address", frozen=True, kw_only=True):
    """A running scheduler. What is not given here for TLS comes from Dask's own configuration."""

    address: str
    tls_ca_file: FileName | None = None
    tls_cert: FileName | None = None
    tls_key: FileName | None = None


class Slurm(ClusterTable, tag="slurm", frozen=True, kw_only=True):
    """Workers in Slurm jobs that dsink submits and cancels. `cores`, `memory` and `walltime` are those of one job."""

    cores: Count
    memory: str
    walltime: str = "01:00:00"
    queue: str | None = None
    account: str | None = None
    gpu: bool = False
    processes: Count | None = None
    min_jobs: Annotated[int, msgspec.Meta(ge=0)] = 0
    max_jobs: Count = 1
    # dsink asks for one Slurm job for each this many seconds of work that is left.
    seconds_per_job: Annotated[float, msgspec.Meta(gt=0)] = 60.0
    host: str | None = None
    interface: str | None = None
    directives: tuple[str, ...] = ()
    prologue: tuple[str, ...] = ()
    logs: FileName = "dsink-logs"


KINDS: dict[str, type[ClusterTable]] = {"local": Local, "address": Address, "slurm": Slurm}


def described_cluster(table: Mapping[str, Any], where: str, folder: str) -> ClusterTable:
    """The cluster that a table describes. Its `kind` may be left out for an address, and for a local cluster."""
    keys = dict(table)
    kind = keys.pop("kind", "address" if "address" in keys else "local")
    if not isinstance(kind, str) or kind not in KINDS:
        raise InputError(f"kind in {where} must be one of {', '.join(KINDS)}, not {kind!r}")
    fields = msgspec.structs.fields(KINDS[kind])
    where = f'{where} (kind = "{kind}")'
    # A default may be a relative path, so the defaults that are text are checked and located like the given keys.
    defaults = {field.name: field.default for field in fields if isinstance(field.default, str)}
    given = {key.replace("-", "_") for key in keys}
    keys |= {name: default for name, default in defaults.items() if name not in given}
    values = checked_table(keys, {field.name: field.type for field in fields}, where, folder)
    missing = [field.name for field in fields if field.required and field.name not in values]
    if missing:
        raise InputError(f"{where} needs {' and '.join(missing)}")
    return KINDS[kind](**values)
