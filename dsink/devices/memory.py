"""Refusing work that cannot fit in the memory which this process may use."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import psutil
from rich import filesize

from dsink.errors import InputError

UNCHECKED_BYTES = 2**27  # Any process has room for this much, so a small call reads no limits.
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

_workers_are_elsewhere: ContextVar[bool] = ContextVar("workers_are_elsewhere", default=False)


class MemoryLimit(NamedTuple):
    """One limit on this process's memory, in bytes."""

    origin: str  # The words before its size in a message.
    size: int
    used: int  # By this process, as the limit counts it.

    @property
    def room(self) -> int:
        return self.size - self.used

    def __str__(self) -> str:
        return f"{self.origin} {filesize.decimal(self.size)}"


def memory_limit() -> MemoryLimit:
    """The limit that leaves the least room: that of the machine, the container, the Slurm job or `ulimit`."""
    process = psutil.Process()
    usage = process.memory_info()
    resident = usage.rss - getattr(usage, "shared", 0)  # The pages of mapped files can be dropped.
    limits = [_machine_limit(resident)]
    if sys.platform == "linux":
        limits += [MemoryLimit("this Slurm job has", size, resident) for size in _slurm_limits()]
        limits += [MemoryLimit("this container (cgroup) has", size, resident) for size in _cgroup_limits()]
        for flag, resource, used in (
            ("-v", psutil.RLIMIT_AS, usage.vms),
            ("-d", psutil.RLIMIT_DATA, usage.data),
            ("-m", psutil.RLIMIT_RSS, resident),
        ):
            limits.append(MemoryLimit(f"`ulimit {flag}` allows", process.rlimit(resource)[0], used))
    return min((limit for limit in limits if limit.size > 0), key=lambda limit: limit.room)


def _machine_limit(used: int) -> MemoryLimit:
    return MemoryLimit("this machine has", psutil.virtual_memory().total, used)


def _slurm_limits() -> list[int]:
    """What the job was given on this node. Slurm may enforce that with no cgroup, by polling."""
    if "SLURMD_NODENAME" not in os.environ:  # The shell that `salloc` starts is not on the job's node.
        return []
    with suppress(KeyError, ValueError):
        return [int(os.environ["SLURM_MEM_PER_NODE"]) * 2**20]
    with suppress(KeyError, ValueError):
        return [int(os.environ["SLURM_MEM_PER_CPU"]) * int(os.environ["SLURM_CPUS_ON_NODE"]) * 2**20]
    return []


def _cgroup_limits() -> list[int]:
    """Those of this process's cgroup and of each above it. A container may see its own as the root."""
    paths = []
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            own = Path(group.lstrip("/"))
            for level in (own, *own.parents):
                if not controllers:  # This is version 2.
                    paths += [CGROUP_ROOT / level / name for name in ("memory.max", "memory.high")]
                elif "memory" in controllers.split(","):
                    paths.append(CGROUP_ROOT / "memory" / level / "memory.limit_in_bytes")
    limits = []
    for path in paths:
        with suppress(OSError, ValueError):  # A cgroup without a limit has "max".
            limits.append(int(path.read_text()))
    return limits


@contextmanager
def workers_elsewhere(are_elsewhere: bool) -> Iterator[None]:
    """Say whether a job will be solved on other machines, which this process's limits do not bind."""
    token = _workers_are_elsewhere.set(are_elsewhere)
    try:
        yield
    finally:
        _workers_are_elsewhere.reset(token)


def require_memory(size: float, what: str, fix: str, on_worker: bool = False) -> None:
    """Refuse `what` if this process has no room for `size` more bytes.

    If it is a worker that needs them, and the workers are elsewhere, one is taken to be as large as this machine.
    """
    if size <= UNCHECKED_BYTES:
        return
    limit = _machine_limit(0) if on_worker and _workers_are_elsewhere.get() else memory_limit()
    if size > limit.room:
        in_use = f", of which {filesize.decimal(limit.used)} is in use" if size <= limit.size else ""
        raise InputError(f"{what} needs {filesize.decimal(int(size))} of memory, and {limit}{in_use}; {fix}")


def describe_exhaustion(error: MemoryError) -> str:
    """The message for an allocation that failed, though no check foresaw it."""
    detail = f" ({error})" if str(error) else ""
    return f"memory ran out{detail}, and {memory_limit()}; allow more, or use fewer workers or a smaller input"
