"""The workers that a job would have."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from dask.system import CPU_COUNT

from dsink.errors import InputError
from dsink.problem.cluster_tables import Local, Slurm
from dsink.runtime.clusters.connect import ClusterChoice
from dsink.runtime.clusters.gpus import local_layout


class Workers(NamedTuple):
    """The workers that a job would have, and how to time a sample like one of them."""

    concurrent_tiles: int  # How many tiles the job would solve at once.
    threads: int  # How many threads share one process or one GPU, and so must be timed together.
    call: Callable[..., Any]  # Calls a function, with its arguments, on the machine that is timed.
    notes: tuple[str, ...] = ()


def workers_of(cluster: ClusterChoice, device: str) -> Workers:
    """Count the workers of a running cluster, or those that dsink would start."""
    if isinstance(cluster, Local):
        workers, threads = local_layout(cluster.workers, device)
        if threads > 1:  # Only a worker with a GPU has several threads.
            return Workers(workers * threads, threads, operator.call)
        cores = min(workers, CPU_COUNT)
        return Workers(cores, cores, operator.call)

    if isinstance(cluster, Slurm):
        tiles_per_job = (cluster.processes or 1) if cluster.gpu else cluster.cores
        note = "Timed on this machine, not on a Slurm node, and without the wait in the queue."
        return Workers(cluster.max_jobs * tiles_per_job, 1, operator.call, (note,))

    def call_on_a_worker(function: Callable[..., Any], *arguments: Any) -> Any:
        return cluster.submit(function, *arguments, pure=False).result()

    thread_counts = cluster.nthreads().values()
    if not thread_counts:
        raise InputError("the cluster has no worker to time a sample on; start one, or estimate on this machine")
    return Workers(sum(thread_counts), min(thread_counts), call_on_a_worker)
