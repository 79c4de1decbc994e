"""A Dask client of a cluster that is running."""

import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask.threaded
import distributed.utils
from distributed import Client, Future, Security

from dsink.devices.forks import after_fork
from dsink.errors import InputError
from dsink.problem.cluster_tables import Address
from dsink.runtime.clusters.versions import scheduler_mismatch
from dsink.runtime.driver.worker_pool import VERSION_QUERY, describe, version_fault

ANSWER_SECONDS = 30.0
CLOCK_SEQUENCES = 2**14  # A UUID has room for this many.


@after_fork
def _replace_dasks_threads() -> None:
    """A forked child has Dask's pools without their threads, and would wait for them for ever."""
    distributed.utils._offload_executor = ThreadPoolExecutor(1, "Dask-Offload")
    Future._cb_executor = None
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()


def active_client() -> Client | None:
    """The client that Dask's own functions would use, if it can be used in this process."""
    try:
        client = Client.current()
    except ValueError:
        return None
    return None if _is_inherited(client) else client


def _is_inherited(client: Client) -> bool:
    """Whether the client came with a fork, which left its thread behind. Dask puts the process's id in the client's."""
    return uuid.UUID(client.id[-36:]).clock_seq != os.getpid() % CLOCK_SEQUENCES


def is_client_or_cluster(cluster: Any) -> bool:
    """Dask takes anything with a scheduler's address for a cluster, as it must for that of Dask Gateway."""
    return isinstance(cluster, Client) or isinstance(getattr(cluster, "scheduler_address", None), str)


@contextmanager
def checked_client(cluster: Any) -> Iterator[Client]:
    """The user's client, or one of dsink's own, whose scheduler can run a job."""
    with ExitStack() as stack:
        client = cluster if isinstance(cluster, Client) else stack.enter_context(client_of(cluster))
        _check_scheduler(client)
        yield client


@contextmanager
def client_of(cluster: Any, security: Security | None = None) -> Iterator[Client]:
    """A client of dsink's own, for a cluster object or an address."""
    place = Address(address=cluster) if isinstance(cluster, str) else cluster
    try:
        if isinstance(place, Address):
            cluster = place.address
            security = security or _security(place)
        client = Client(cluster, security=security, set_as_default=False)
    except Exception as error:  # noqa: BLE001 - A scheduler of another version can raise anything.
        raise _unusable_scheduler(cluster, security, error) from None
    try:
        yield client
    finally:
        with suppress(OSError):
            # A client that lost its scheduler would otherwise go on trying to reconnect before it closed.
            client.close(timeout=None if client.status == "running" else 1)


def _unusable_scheduler(address: Any, security: Security | None, error: Exception) -> InputError:
    """The error for a scheduler that failed a request."""
    if security and (other_version := scheduler_mismatch(address, security)):
        return InputError(f"the Dask scheduler at {address} cannot be used ({describe(error)}){other_version}")
    return InputError(f"cannot reach a Dask scheduler at {address}: {error}")


def _security(place: Address) -> Security:
    """The TLS settings for an address. Raises ValueError if they do not suit it."""
    files = {"tls_ca_file": place.tls_ca_file, "tls_client_cert": place.tls_cert, "tls_client_key": place.tls_key}
    given = {name: path for name, path in files.items() if path}
    for path in given.values():
        if not os.path.isfile(path):
            raise ValueError(f"there is no file {path}")
    security = Security(**given)
    if not place.address.startswith(("tls://", "wss://")):
        if given:
            raise ValueError("certificates are given, so the address must begin with tls://")
    elif not (security.tls_ca_file and security.tls_client_cert):
        raise ValueError(
            "TLS needs tls_ca_file, tls_cert and tls_key in a job file's [cluster] table, "
            "or distributed.comm.tls in Dask's configuration"
        )
    return security


def _check_scheduler(client: Client) -> None:
    """The scheduler needs this version of dsink, since it unpickles every task and starts a submitted job's driver."""
    if client.asynchronous or client.status != "running":
        raise InputError("the Dask Client is closed or asynchronous; give an ordinary one that is running")
    if _is_inherited(client):
        raise InputError("the Dask Client was made before this process was forked; give its scheduler's address")
    address = client.scheduler.address
    try:
        found = client.run_on_scheduler(*VERSION_QUERY)
    except (ImportError, AttributeError) as error:
        found = error
    except Exception as error:  # noqa: BLE001 - A scheduler of another version can raise anything.
        raise _unusable_scheduler(address, client.security, error) from None
    fault = version_fault(found)
    if fault:
        raise InputError(f"the scheduler at {address} cannot be used: {fault}")


def workers_can_write(client: Client, folder: str) -> bool:
    """Whether there are workers, and each can write to a folder of this process."""
    try:
        answers = client.run(os.access, folder, os.W_OK, on_error="return", callback_timeout=ANSWER_SECONDS)
    except OSError:
        return False
    return bool(answers) and all(answer is True for answer in answers.values())
