"""Workers in Slurm jobs, through dask-jobqueue, as many as the work that is left can keep busy.

Dask's own adaptive scaling never replaces a job that ends before its worker connects, nor one of several
processes, so the jobs are counted here from Slurm's queue.
"""

import importlib.util
import ipaddress
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dask.utils import parse_bytes
from distributed import Security
from distributed.deploy.utils import nprocesses_nthreads

from dsink.devices.gpu import THREADS_PER_GPU
from dsink.errors import InputError, JobError
from dsink.problem.clusters import Slurm

POLL_SECONDS = 10.0  # Between looks at the queue, which a whole site shares.
MAX_FAILED_POLLS = 3  # That find a job ended before its worker connected, with no worker in between.
HTTP_ADDRESS = "127.0.0.1:0"  # Dask's HTTP ports have no authentication, even beside TLS.


def _jobqueue() -> Any:
    """Import dask_jobqueue, without its handler that makes Ctrl-C exit with code 0 as if the job were done."""
    handler = signal.getsignal(signal.SIGINT)
    import dask_jobqueue

    if signal.getsignal(signal.SIGINT) is not handler:
        signal.signal(signal.SIGINT, handler)
    return dask_jobqueue


def _job_options(spec: Slurm) -> dict[str, Any]:
    """The arguments that describe one job to dask-jobqueue."""
    options = {
        "cores": spec.cores,
        "processes": spec.processes or nprocesses_nthreads(spec.cores)[0],
        "memory": spec.memory,
        "walltime": spec.walltime,
        "queue": spec.queue,
        "account": spec.account,
        "interface": spec.interface,
        "job_name": "dsink",
        "job_extra_directives": [*spec.directives],
        "job_script_prologue": [*spec.prologue] or None,
        "worker_extra_args": ["--dashboard-address", HTTP_ADDRESS],
    }
    if spec.gpu:
        asks_for_gpu = any(line.startswith(("--gres", "--gpus", "-G")) for line in spec.directives)
        gres = [] if asks_for_gpu else ["--gres=gpu:1"]
        options |= {
            "cores": THREADS_PER_GPU,
            "processes": 1,
            "job_cpu": spec.cores,
            "job_extra_directives": [*gres, *spec.directives],
        }
    return options


def check_slurm(spec: Slurm) -> None:
    """Refuse what cannot work here, or what Slurm would refuse. Submits nothing."""
    missing = [name for name in ("dask_jobqueue", "cryptography") if not importlib.util.find_spec(name)]
    if missing:
        raise InputError(f"a Slurm cluster needs {' and '.join(missing)}; install dsink's `slurm` extra")
    if spec.min_jobs > spec.max_jobs:
        raise InputError(f"min_jobs is {spec.min_jobs}, which is more than max_jobs, {spec.max_jobs}")
    if spec.host and spec.interface:
        raise InputError("host and interface both say where the scheduler listens; give only one")
    if spec.processes and (spec.cores % spec.processes or (spec.gpu and spec.processes > 1)):
        raise InputError(f"processes is {spec.processes}, but must divide cores, and be 1 with a GPU")
    if not re.fullmatch(r"[\w/.+@=,:-]+", spec.logs):
        raise InputError(
            f"logs is {spec.logs!r}, which a job script would misread; give a folder with no spaces or quotes"
        )
    if not shutil.which("sbatch"):
        raise InputError("there is no sbatch here; run a job with a Slurm cluster on a login node")
    try:
        if parse_bytes(spec.memory) < 10**8:
            raise ValueError(f'memory is {spec.memory!r}, which is too little; give a unit, as in "16GB"')
        script = _jobqueue().slurm.SLURMJob("tls://scheduler", name="check", **_job_options(spec)).job_script()
    except ValueError as error:
        raise InputError(f"the Slurm cluster cannot be used: {error}") from None
    dry_run = subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True)
    if dry_run.returncode:
        raise InputError(f"Slurm refuses the workers' job: {' '.join(dry_run.stderr.split())}")


@contextmanager
def slurm_cluster(spec: Slurm) -> Iterator["Allocations"]:
    """A scheduler in this process. It admits only holders of a certificate that is made for this run."""
    listen = {"interface": spec.interface} if spec.interface else {"host": spec.host or socket.gethostname()}
    with ExitStack() as stack:
        try:
            os.makedirs(spec.logs, exist_ok=True)
            options = _job_options(spec)
            if "host" in listen and ipaddress.ip_address(socket.gethostbyname(listen["host"])).is_loopback:
                options["worker_extra_args"] += ["--host", "127.0.0.1"]  # Or they would listen on every interface.
            cluster = _jobqueue().SLURMCluster(
                **options,
                protocol="tls",  # With "tls://", a worker finds its address by the route to the internet.
                log_directory=spec.logs,
                security=stack.enter_context(_certificate(spec.logs)),
                scheduler_options={**listen, "dashboard": False, "dashboard_address": HTTP_ADDRESS},
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"cannot start the Slurm cluster's scheduler: {error}; check host, interface and logs"
            ) from None
        yield Allocations(stack.enter_context(cluster), spec)


@contextmanager
def _certificate(shared: str) -> Iterator[Security]:
    """A new certificate, in private files below the folder `shared` that last as long as the block.

    The files that dask-jobqueue would make stay until the process ends.
    """
    made = Security.temporary()
    with tempfile.TemporaryDirectory(prefix=".tls-", dir=os.path.abspath(shared)) as folder:
        certificate = Path(folder, "certificate.pem")
        key = Path(folder, "key.pem")
        certificate.write_text(made.tls_worker_cert)
        key.write_text(made.tls_worker_key)
        files = {"tls_ca_file": str(certificate)}
        for role in ("client", "scheduler", "worker"):
            files |= {f"tls_{role}_cert": str(certificate), f"tls_{role}_key": str(key)}
        yield Security(require_encryption=True, **files)


class Allocations:
    """The Slurm jobs of one run. Each is known by the name that dask-jobqueue gave it."""

    def __init__(self, cluster: Any, spec: Slurm) -> None:
        self.cluster = cluster
        self.spec = spec
        self._ever_connected: set[str] = set()  # The jobs that a worker has come from.
        self._failed_polls = 0
        self._next_poll = 0.0
        self._refusal = ""  # Why sbatch last refused a job, until the next poll.

    def scale(self, tiles: int, thread_seconds: float) -> str | None:
        """Ask for jobs and give them back, to suit the work that is left. Returns any trouble to report."""
        spec = self.spec
        threads = 1 if spec.gpu else spec.cores
        useful = min(math.ceil(tiles / threads), math.ceil(thread_seconds / threads / spec.seconds_per_job))
        wanted = min(max(useful, spec.min_jobs, 1), spec.max_jobs)
        jobs, connected, busy = self.cluster.sync(self._job_states)
        if connected - self._ever_connected:
            self._ever_connected = (self._ever_connected | connected) & jobs.keys()
            self._failed_polls = 0

        trouble = None
        ended: set[str] = set()
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + POLL_SECONDS
            self._refusal = ""
            ended = _ended({name: number for name, number in jobs.items() if name not in connected})
            if ended - self._ever_connected:
                trouble = f"a Slurm job ended before its worker connected; see the logs in {spec.logs}"
                if not connected:
                    self._failed_polls += 1
        elif self._refusal:
            return self._refusal  # A cause such as a limit on a user's jobs is worth trying again only later.
        if self._failed_polls >= MAX_FAILED_POLLS:
            raise JobError(f"Slurm jobs keep ending before their workers connect; see the logs in {spec.logs}")

        # Jobs that still wait in the queue are given back first, and one that is solving never is.
        idle = sorted(jobs.keys() - ended - busy, key=lambda name: name in connected)
        surplus = max(0, len(jobs) - len(ended) - wanted)
        # A worker that has only just arrived, or is between two tasks, is kept while there are tiles for it.
        needs_every_worker = tiles > threads * (len(connected) - 1)
        spare = [name for name in idle[:surplus] if not (name in connected and needs_every_worker)]
        if ended or spare or wanted > len(jobs):
            self._refusal = self.cluster.sync(self._rescale, [*ended, *spare], wanted)
        return self._refusal or trouble

    async def _job_states(self) -> tuple[dict[str, str | None], set[str], set[str]]:
        """Each job's number by its name, the jobs that have a worker, and those that have a task."""
        cluster = self.cluster
        jobs = {name: getattr(cluster.workers.get(name), "job_id", None) for name in cluster.worker_spec}
        job_of = {
            name + suffix: name for name, spec in cluster.worker_spec.items() for suffix in spec.get("group", [""])
        }
        workers = [worker for worker in cluster.scheduler.workers.values() if worker.name in job_of]
        connected = {job_of[worker.name] for worker in workers}
        busy = {job_of[worker.name] for worker in workers if worker.processing}
        return jobs, connected, busy

    async def _rescale(self, unwanted: list[str], wanted: int) -> str:
        """Cancel the `unwanted` jobs, and submit more until there are `wanted`. Returns sbatch's complaint, if any."""
        cluster = self.cluster
        try:
            await cluster.scale_down(unwanted)
            while len(cluster.worker_spec) < wanted:
                cluster.worker_spec.update(cluster.new_worker_spec())
            await cluster
        except RuntimeError as error:
            await cluster.scale_down([name for name, job in cluster.workers.items() if job.job_id is None])
            return f"Slurm refused a job: {' '.join(str(error).rpartition('stderr:')[2].split())}"
        return ""


def _ended(jobs: dict[str, str | None]) -> set[str]:
    """Of these jobs' numbers by name, the names that have left the queue. Empty, if Slurm does not answer."""
    if not jobs:
        return set()
    query = ["squeue", "--noheader", "--all", "--format=%i", f"--user={os.getuid()}"]
    listing = subprocess.run(query, capture_output=True, text=True)
    queued = listing.stdout.split()
    return set() if listing.returncode else {name for name, number in jobs.items() if number not in queued}
