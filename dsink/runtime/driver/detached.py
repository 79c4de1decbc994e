"""A driver in a process of its own, which outlives the client and every worker.

For a cluster that is already running, the scheduler starts that process. It takes over the client's lease before
it answers, so a job is `running` from the moment that `submit` returns.
"""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from distributed import Client, Security

from dsink.errors import DsinkError, InputError, JobError
from dsink.problem.clusters import Local, Slurm
from dsink.runtime.clusters.connect import ClusterChoice, client_of, open_cluster
from dsink.runtime.driver.loop import Driver
from dsink.runtime.worker.task import TaskSpec
from dsink.storage.files import files_at
from dsink.storage.lease import holds, lease
from dsink.storage.store import Store


class DriverSpec(NamedTuple):
    """What the driver's process is told, through a pipe."""

    order: TaskSpec
    cluster: Local | Slurm | str
    security: Security | None = None


def detach(order: TaskSpec, cluster: ClusterChoice) -> None:
    """Return once a driver elsewhere holds the lease that `order` names."""
    if not isinstance(cluster, Client):
        refusal = _spawn(DriverSpec(order, cluster))
    else:
        try:
            refusal = cluster.run_on_scheduler(_spawn_beside, order)
        except OSError as error:
            refusal = JobError(f"the Dask scheduler is gone ({error}); start the job with `dsink resume {order.url}`")
    if refusal:
        raise refusal


async def _spawn_beside(order: TaskSpec, dask_scheduler: Any) -> DsinkError | None:
    own = dask_scheduler.security
    # The scheduler's certificate serves its driver, so that the user's key never leaves the user's machine.
    security = Security(
        require_encryption=own.require_encryption,
        tls_ca_file=own.tls_ca_file,
        tls_client_cert=own.tls_scheduler_cert,
        tls_client_key=own.tls_scheduler_key,
    )
    if dask_scheduler.address.startswith("inproc://"):
        return InputError(
            "this cluster has no address that another process can reach, so it cannot take a submitted job; "
            "use pairwise, or give workers= to run in the background on this machine"
        )
    return await asyncio.to_thread(_spawn, DriverSpec(order, dask_scheduler.address, security))


def _spawn(commission: DriverSpec) -> DsinkError | None:
    """Start the driver's process, and return its reason if it does not take the job."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with tempfile.TemporaryFile() as complaints:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, commission.order.url],  # the URL is there for `ps` to show
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=complaints,
            env=environment,
            start_new_session=True,
        )
        threading.Thread(target=process.wait, name="dsink-reaper", daemon=True).start()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(pickle.dumps(commission))
        with suppress(EOFError), process.stdout:
            return pickle.load(process.stdout)
        complaints.seek(0)
        last = complaints.read().decode(errors="replace").strip().rpartition("\n")[2]
        return JobError(f"the driver's process ended as it started: {last or 'it was killed'}")


def drive(commission: DriverSpec, answer: Callable[[DsinkError | None], None]) -> None:
    order, cluster = commission.order, commission.cluster
    with ExitStack() as stack:
        try:
            files = files_at(order.url)
            if not holds(files, order.token):
                raise InputError(f"it does not see the store at {order.url}; use a shared file system or S3")
            if isinstance(cluster, str):
                cluster = stack.enter_context(client_of(cluster, commission.security))
            stack.enter_context(lease(files, handed=order.token))
            venue = stack.enter_context(open_cluster(cluster, order.device))
            driver = Driver(Store.open(files).tile_progress(), order, venue, lambda _: None, attended=False)
        except DsinkError as error:
            stack.close()
            place = "on the scheduler's machine" if isinstance(commission.cluster, str) else "in the background"
            answer(type(error)(f"the job's driver cannot run {place}: {error}"))
            return
        answer(None)
        with suppress(DsinkError):  # the summary has it
            driver.run()


def main() -> None:
    commission = pickle.load(sys.stdin.buffer)
    pipe = os.dup(1)
    os.dup2(2, 1)  # so that nothing else is printed into the answer

    def answer(refusal: DsinkError | None) -> None:
        with suppress(BrokenPipeError), open(pipe, "wb") as file:
            pickle.dump(refusal, file)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # which frees the lease, and any Slurm jobs
    drive(commission, answer)


if __name__ == "__main__":
    main()
