"""Finding the cluster that a job runs on, or starting one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from distributed import Client, LocalCluster, Scheduler

from dsink.devices import cards_for
from dsink.errors import InputError
from dsink.problem.cluster_tables import Address, Local, Slurm, described_cluster
from dsink.runtime.clusters.card_processes import CardProcesses
from dsink.runtime.clusters.clients import active_client, checked_client, is_client_or_cluster, workers_can_write
from dsink.runtime.clusters.dask_tasks import DaskTasks
from dsink.runtime.clusters.gpus import local_cards, local_layout
from dsink.runtime.clusters.local import LocalTasks
from dsink.runtime.clusters.signals import exiting_on_signals
from dsink.runtime.clusters.slurm import check_slurm, slurm_tasks
from dsink.runtime.current import current_worker
from dsink.runtime.driver.tasks import Tasks

ClusterChoice: TypeAlias = Client | Local | Slurm  # A cluster that is running, or one that dsink is to start.


@contextmanager
def connect(cluster: Any, workers: int | None, device: str) -> Iterator[ClusterChoice]:
    """Refuse what cannot work, and connect to a cluster that is running. Starts none."""
    # A job inside a Dask task stays there. If every thread waited for tasks of its own, none would run them.
    if cluster is None and workers is None and not current_worker().address:
        cluster = active_client()
    if isinstance(cluster, Mapping):
        cluster = described_cluster(cluster, "cluster", os.getcwd())
    if cluster is None or isinstance(cluster, Local):
        cards_for(device)  # Refuses the device "gpu" if this machine has none.
        yield Local(workers=workers or (cluster.workers if cluster else None))
    elif not (isinstance(cluster, Address | Slurm | str) or is_client_or_cluster(cluster)):
        raise InputError(f"cluster must be a Dask Client, a cluster or a scheduler's address, not {cluster!r}")
    elif workers is not None:
        raise InputError("workers counts dsink's own workers on this machine; leave it out when you give a cluster")
    elif isinstance(cluster, Slurm):
        check_slurm(cluster)
        yield cluster
    else:
        with checked_client(cluster) as client:
            yield client


def is_on_this_machine(cluster: ClusterChoice) -> bool:
    """Whether the workers are known to share this machine's memory and its folders."""
    return isinstance(cluster, Local) or isinstance(getattr(cluster, "cluster", None), LocalCluster)


def can_write(cluster: ClusterChoice, folder: str) -> bool:
    """Whether the workers can write to a new folder of this process."""
    return is_on_this_machine(cluster) or (isinstance(cluster, Client) and workers_can_write(cluster, folder))


def ends_with_this_process(cluster: ClusterChoice) -> bool:
    """Whether the scheduler runs in this process, as that of a cluster object made in Python does."""
    cluster_object = getattr(cluster, "cluster", None)
    return isinstance(getattr(cluster_object, "scheduler", None), Scheduler)


@contextmanager
def open_cluster(cluster: ClusterChoice, device: str) -> Iterator[Tasks]:
    """Start what `connect` yielded, if it is not running. Only what is started here is closed afterwards."""
    with exiting_on_signals():
        if isinstance(cluster, Local):
            cards = local_cards(cluster.workers, device)
            if cards > 1:
                with CardProcesses(cards) as processes:
                    yield processes
            else:
                yield LocalTasks.of(*local_layout(cluster.workers, device))
        elif isinstance(cluster, Slurm):
            with slurm_tasks(cluster) as tasks:
                yield tasks
        else:
            yield DaskTasks(cluster)
