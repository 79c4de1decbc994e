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
from dsink.kinds import open_store
from dsink.problem.cluster_tables import Local, Slurm
from dsink.runtime.clusters.children import child_environment
from dsink.runtime.clusters.clients import client_of
from dsink.runtime.clusters.connect import ClusterChoice, open_cluster
from dsink.runtime.driver.log import STDERR, STDOUT, output_to_log
from dsink.runtime.driver.loop import Driver
from dsink.runtime.task import TaskSpec
from dsink.storage.files import files_at
from dsink.storage.lease import holds, lease


class DriverSpec(NamedTuple):
    """What the driver's process is told, through a pipe."""

    task: TaskSpec
    cluster: Local | Slurm | str
    security: Security | None = None


def detach(task: TaskSpec, cluster: ClusterChoice) -> None:
    """Return once a driver elsewhere holds the lease that `task` names."""
    if not isinstance(cluster, Client):
        refusal = _spawn(DriverSpec(task, cluster))
    else:
        try:
            refusal = cluster.run_on_scheduler(_spawn_on_scheduler, task)
        except OSError as error:
            refusal = JobError(f"the Dask scheduler is gone ({error}); start the job with `dsink resume {task.url}`")
    if refusal:
        raise refusal


async def _spawn_on_scheduler(task: TaskSpec, dask_scheduler: Any) -> DsinkError | None:
    """Run by the scheduler, to start the driver on its machine."""
    theirs = dask_scheduler.security
    # The scheduler's certificate serves its driver, so that the user's key never leaves the user's machine.
    security = Security(
        require_encryption=theirs.require_encryption,
        tls_ca_file=theirs.tls_ca_file,
        tls_client_cert=theirs.tls_scheduler_cert,
        tls_client_key=theirs.tls_scheduler_key,
    )
    if dask_scheduler.address.startswith("inproc://"):
        return InputError(
            "this cluster has no address that another process can reach, so it cannot take a submitted job; "
            "use pairwise, or give workers= to run in the background on this machine"
        )
    return await asyncio.to_thread(_spawn, DriverSpec(task, dask_scheduler.address, security))


def _spawn(driver_spec: DriverSpec) -> DsinkError | None:
    """Start the driver's process, and return its reason if it does not take the job."""
    with tempfile.TemporaryFile() as early_output:
        process = _start_detached(
            # Output is unbuffered so that a kill loses none of the log. The URL is there for `ps` to show.
            [sys.executable, "-P", "-u", "-m", __name__, driver_spec.task.url],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=early_output,
            env=child_environment(),
        )
        threading.Thread(target=process.wait, name="dsink-reaper", daemon=True).start()
        assert process.stdin and process.stdout
        with suppress(OSError), process.stdin:  # On Windows, a closed pipe gives EINVAL and no BrokenPipeError.
            process.stdin.write(pickle.dumps(driver_spec))
        with suppress(EOFError), process.stdout:
            return pickle.load(process.stdout)
        early_output.seek(0)
        last_line = early_output.read().decode(errors="replace").strip().rpartition("\n")[2]
        return JobError(f"the driver's process ended as it started: {last_line or 'it was killed'}")


def _start_detached(command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Start a process that neither Ctrl-C nor the closing of this terminal reaches."""
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
        # SSH ends every process of its job object at logout. Some other job objects let no process leave.
        with suppress(PermissionError):
            return subprocess.Popen(command, creationflags=flags | subprocess.CREATE_BREAKAWAY_FROM_JOB, **options)
        return subprocess.Popen(command, creationflags=flags, **options)
    return subprocess.Popen(command, start_new_session=True, **options)


def drive(driver_spec: DriverSpec, answer: Callable[[DsinkError | None], None]) -> None:
    """Take over the lease, `answer` with None or with the reason why that failed, and run the job."""
    task = driver_spec.task
    cluster = driver_spec.cluster
    with ExitStack() as stack:
        try:
            files = files_at(task.url)
            if not holds(files, task.token):
                raise InputError(f"it does not see the store at {task.url}; use a shared file system or S3")
            if isinstance(cluster, str):
                cluster = stack.enter_context(client_of(cluster, driver_spec.security))
            stack.enter_context(lease(files, handed=task.token))
            log = stack.enter_context(output_to_log(files))
            tasks = stack.enter_context(open_cluster(cluster, task.device))
            progress = open_store(files).tile_progress()
            driver = Driver(progress, task, tasks, watch=lambda status: None, log=log)
            progress.save()  # So that `status` names the log as soon as `submit` returns.
        except DsinkError as error:
            stack.close()
            place = "on the scheduler's machine" if isinstance(driver_spec.cluster, str) else "in the background"
            answer(type(error)(f"the job's driver cannot run {place}: {error}"))
            return
        answer(None)
        with suppress(DsinkError):  # The summary and the log have it.
            driver.run()


def main() -> None:
    """The driver's process. It reads a `DriverSpec` on standard input, and answers on standard output."""
    driver_spec = pickle.load(sys.stdin.buffer)
    pipe = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)  # So that nothing else is printed into the answer.

    def answer(refusal: DsinkError | None) -> None:
        with suppress(OSError), open(pipe, "wb") as file:
            pickle.dump(refusal, file)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Exiting frees the lease, and any Slurm jobs.
    drive(driver_spec, answer)


if __name__ == "__main__":
    main()
