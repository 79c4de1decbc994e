"""Which Python and Dask the other processes of a cluster have.

Near versions often work together, so a difference refuses nothing. It is named as the likely cause of a failure.
"""

import asyncio
import platform
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import dask
import distributed
from distributed import Security

ANSWER_SECONDS = 2.0


def mismatch(packages: Mapping[str, str | None]) -> str:
    """A clause to end a message about a process with these versions, as Dask lists them. Empty if they are ours."""
    here = {"python": platform.python_version(), "dask": dask.__version__, "distributed": distributed.__version__}
    ours = _deciding(here)
    theirs = _deciding(packages)
    different = [name for name in theirs if theirs[name] != ours[name]]
    if not different:
        return ""
    has, wanted = (" and ".join(f"{name} {versions[name]}" for name in different) for versions in (theirs, ours))
    return f"; it has {has}, and the job is run with {wanted}; install the same versions everywhere"


def _deciding(packages: Mapping[str, str | None]) -> dict[str, str]:
    """The versions that decide whether two processes understand each other. Python's patch level does not."""
    versions = {name: version for name in ("python", "dask", "distributed") if (version := packages.get(name))}
    if "python" in versions:
        versions["python"] = ".".join(versions["python"].split(".")[:2])
    return versions


def scheduler_mismatch(address: str, security: Security) -> str:
    """As `mismatch`, for a scheduler that a `Client` cannot talk to. Every release answers this one request."""

    async def ask() -> str:
        async with distributed.rpc(address, connection_args=security.get_connection_args("client")) as scheduler:
            return mismatch((await scheduler.versions())["packages"])

    # The thread is for a caller that has an event loop running, as in a notebook.
    with suppress(Exception), ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, asyncio.wait_for(ask(), ANSWER_SECONDS)).result()
    return ""
