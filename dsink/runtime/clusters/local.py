"""dsink's own cluster, whose workers are threads of this process.

The solvers release the GIL, so threads lose nothing. They also start at once, and need no `__main__` guard.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import dask
from distributed import LocalCluster, Security, Worker

from dsink.errors import warn
from dsink.runtime.clusters.gpus import assign_gpus, local_layout
from dsink.runtime.current import current_worker

# A stopped job waits this long for its tasks. One in a long library call is left to end at its solver's next check.
TASK_END_SECONDS = 1.0

# The driver places every task itself, and nobody reads these measurements, so none of this is worth its CPU time.
NO_MONITORING = {
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.admin.tick.interval": "1 s",
    "distributed.admin.system-monitor.interval": "1 h",
    "distributed.worker.profile.enabled": False,  # The profiler can also deadlock Python 3.11.
    "distributed.admin.system-monitor.gil.enabled": False,
}
# The whole cluster is suspended with this process. On waking it must not take the silence for death or idleness.
NO_TIME_LIMITS = {
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.idle-timeout": None,
    "distributed.scheduler.no-workers-timeout": None,
    "distributed.worker.lifetime.duration": None,
}
ROLES = ("scheduler", "worker", "client")

_process_threads: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()


@contextmanager
def local_cluster(workers: int | None, device: str) -> Iterator[LocalCluster]:
    """A cluster on loopback. Unless `workers` is given, it has one for each GPU, or else for each core."""
    count, threads = local_layout(workers, device)
    # This logger would report, with a traceback and after `silence_logs` has ended, a message that closing cut off.
    logging.getLogger("distributed.batched").setLevel(logging.WARNING)
    security = _security()
    with dask.config.set(NO_MONITORING | NO_TIME_LIMITS):
        cluster = LocalCluster(
            n_workers=count,
            threads_per_worker=threads,
            processes=False,
            memory_limit=0,  # The process's memory is the user's, and no reason to pause a worker.
            security=security,
            silence_logs=logging.CRITICAL,
            # Dask listens on every interface, for HTTP too, unless it is told all of this.
            host="127.0.0.1",
            protocol="tls://" if security.require_encryption else "tcp://",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        )
    with cluster:
        assign_gpus(cluster.workers.values())
        _process_threads.update(dict.fromkeys(cluster.workers.values(), count * threads))
        try:
            yield cluster
        except BaseException:
            cluster.sync(_close_workers, cluster)
            raise


def _security() -> Security:
    """TLS if Dask's configuration requires it. That is often meant for another cluster, whose files are not here."""
    if dask.config.get("distributed.comm.require-encryption"):
        try:
            configured = Security()
            if all(configured.get_listen_args(role)["ssl_context"] for role in ROLES):
                return configured
            cause = "it lacks a certificate for the scheduler, the workers or the client"
        except (OSError, ValueError) as error:
            cause = f"its certificates cannot be loaded ({error})"
        warn(f"Dask's configuration requires TLS, but {cause}; the local cluster runs on loopback without it")
    no_files = {f"tls_{role}_{part}": None for role in ROLES for part in ("cert", "key")}
    return Security(require_encryption=False, tls_ca_file=None, **no_files)


def worker_cores() -> int:
    """How many cores the calling worker may use: its own threads or, in dsink's own cluster, those of every worker."""
    worker = current_worker()
    return _process_threads.get(worker, worker.state.nthreads) if worker else 1


async def _close_workers(cluster: LocalCluster) -> None:
    await asyncio.gather(*(worker.close(timeout=TASK_END_SECONDS) for worker in cluster.workers.values()))
