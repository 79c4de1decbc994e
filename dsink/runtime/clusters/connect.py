"""Finding the cluster that a job runs on, or starting one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias

from distributed import Client, LocalCluster, Scheduler, Security
from distributed.deploy import Cluster

from dsink.devices import cards_for
from dsink.errors import InputError
from dsink.problem.clusters import Address, Local, Slurm, Table, described_cluster
from dsink.runtime.clusters.allocations import Allocations
from dsink.runtime.clusters.local import local_cluster
from dsink.runtime.clusters.signals import exiting_on_signals
from dsink.runtime.clusters.slurm import check_slurm, slurm_cluster
from dsink.runtime.clusters.versions import scheduler_mismatch
from dsink.runtime.driver.worker_pool import VERSION_QUERY, describe, version_fault

ClusterChoice: TypeAlias = Client | Local | Slurm  # A cluster that is running, or one that dsink is to start.


class ClusterHandle(NamedTuple):
    """A cluster as the driver uses it."""

    client: Client
    embedded: bool = False  # Whether the workers are threads that dsink started in this process.
    allocations: Allocations | None = None  # The Slurm jobs, if dsink asks for them.


@contextmanager
def connect(cluster: Any, workers: int | None, device: str) -> Iterator[ClusterChoice]:
    """Refuse what cannot work, and connect to a cluster that is running. Starts none."""
    if cluster is None and workers is None:
        with suppress(ValueError):  # There is no current client.
            cluster = Client.current()
    if isinstance(cluster, Mapping):
        cluster = described_cluster(cluster, "cluster", os.getcwd())
    if cluster is None or isinstance(cluster, Local):
        cards_for(device)  # Refuses the device "gpu" if this machine has none.
        yield Local(workers=workers or (cluster.workers if cluster else None))
    elif not isinstance(cluster, Client | Cluster | Table | str):
        raise InputError(f"cluster must be a Dask Client, a cluster or a scheduler's address, not {cluster!r}")
    elif workers is not None:
        raise InputError("workers sizes dsink's own local cluster; leave it out when you give a cluster")
    elif isinstance(cluster, Slurm):
        check_slurm(cluster)
        yield cluster
    else:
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


def is_on_this_machine(cluster: ClusterChoice) -> bool:
    """Whether the workers are sure to see a temporary folder of this process."""
    return isinstance(cluster, Local) or isinstance(getattr(cluster, "cluster", None), LocalCluster)


def ends_with_this_process(cluster: ClusterChoice) -> bool:
    """Whether the scheduler runs in this process, as that of a cluster object made in Python does."""
    cluster_object = getattr(cluster, "cluster", None)
    return isinstance(getattr(cluster_object, "scheduler", None), Scheduler)


@contextmanager
def open_cluster(cluster: ClusterChoice, device: str) -> Iterator[ClusterHandle]:
    """Start what `connect` yielded, if it is not running. Only what is started here is closed afterwards."""
    with exiting_on_signals():
        if isinstance(cluster, Local):
            with local_cluster(cluster.workers, device) as started, client_of(started) as client:
                yield ClusterHandle(client, embedded=True)
        elif isinstance(cluster, Slurm):
            with slurm_cluster(cluster) as allocations, client_of(allocations.cluster) as client:
                yield ClusterHandle(client, allocations=allocations)
        else:
            yield ClusterHandle(cluster)
