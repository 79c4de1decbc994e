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

POLL_SECONDS = 10.0  # between looks at the queue, which a whole site shares
HOPELESS_ROUNDS = 3  # of jobs that ended without a worker, with no worker in between
HTTP = "127.0.0.1:0"  # Dask's HTTP ports have no authentication, even beside TLS


def _jobqueue() -> Any:
    """Importing it makes Ctrl-C exit with code 0, as if the job were done, so that is undone."""
    handler = signal.getsignal(signal.SIGINT)
    import dask_jobqueue

    if signal.getsignal(signal.SIGINT) is not handler:
        signal.signal(signal.SIGINT, handler)
    return dask_jobqueue


def _job_options(spec: Slurm) -> dict[str, Any]:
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
        "worker_extra_args": ["--dashboard-address", HTTP],
    }
    if spec.gpu:
        gres = [] if any(line.startswith(("--gres", "--gpus", "-G")) for line in spec.directives) else ["--gres=gpu:1"]
        options |= {
            "cores": THREADS_PER_GPU,
            "processes": 1,
            "job_cpu": spec.cores,
            "job_extra_directives": [*gres, *spec.directives],
        }
    return options


def check_slurm(spec: Slurm) -> None:
    """Refuse what cannot work here, or what Slurm would refuse. Submits nothing."""
    if missing := [name for name in ("dask_jobqueue", "cryptography") if not importlib.util.find_spec(name)]:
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
    trial = subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True)
    if trial.returncode:
        raise InputError(f"Slurm refuses the workers' job: {' '.join(trial.stderr.split())}")


@contextmanager
def slurm_cluster(spec: Slurm) -> Iterator["Allocations"]:
    """A scheduler in this process. It admits only holders of a certificate that is made for this run."""
    listen = {"interface": spec.interface} if spec.interface else {"host": spec.host or socket.gethostname()}
    with ExitStack() as stack:
        try:
            os.makedirs(spec.logs, exist_ok=True)
            options = _job_options(spec)
            if "host" in listen and ipaddress.ip_address(socket.gethostbyname(listen["host"])).is_loopback:
                options["worker_extra_args"] += ["--host", "127.0.0.1"]  # or they would listen on every interface
            cluster = _jobqueue().SLURMCluster(
                **options,
                protocol="tls",  # with "tls://", a worker finds its address by the route to the internet
                log_directory=spec.logs,
                security=stack.enter_context(_certificate(spec.logs)),
                scheduler_options={**listen, "dashboard": False, "dashboard_address": HTTP},
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"cannot start the Slurm cluster's scheduler: {error}; check host, interface and logs"
            ) from None
        yield Allocations(stack.enter_context(cluster), spec)


@contextmanager
def _certificate(shared: str) -> Iterator[Security]:
    """In files that only their owner can read. Those of dask-jobqueue would stay until the process ends."""
    made = Security.temporary()
    with tempfile.TemporaryDirectory(prefix=".tls-", dir=os.path.abspath(shared)) as folder:
        certificate, key = Path(folder, "certificate.pem"), Path(folder, "key.pem")
        certificate.write_text(made.tls_worker_cert)
        key.write_text(made.tls_worker_key)
        files = {"tls_ca_file": str(certificate)}
        for role in ("client", "scheduler", "worker"):
            files |= {f"tls_{role}_cert": str(certificate), f"tls_{role}_key": str(key)}
        yield Security(require_encryption=True, **files)


class Allocations:
    def __init__(self, cluster: Any, spec: Slurm) -> None:
        self.cluster, self.spec = cluster, spec
        self._fruitful: set[str] = set()  # the jobs that a worker has come from
        self._barren_rounds, self._next_poll, self._refusal = 0, 0.0, ""

    def tend(self, tiles: int, thread_seconds: float) -> str | None:
        """Ask for jobs and give them back, to suit the work that is left. Returns any trouble to report."""
        spec, threads = self.spec, 1 if self.spec.gpu else self.spec.cores
        useful = min(math.ceil(tiles / threads), math.ceil(thread_seconds / threads / spec.seconds_per_job))
        wanted = min(max(useful, spec.min_jobs, 1), spec.max_jobs)
        jobs, present, busy = self.cluster.sync(self._survey)
        if present - self._fruitful:
            self._fruitful, self._barren_rounds = (self._fruitful | present) & jobs.keys(), 0
        trouble, ended = None, set()
        if time.monotonic() >= self._next_poll:
            self._next_poll, self._refusal = time.monotonic() + POLL_SECONDS, ""
            ended = _ended({name: number for name, number in jobs.items() if name not in present})
            if ended - self._fruitful:
                trouble = f"a Slurm job ended before its worker connected; see the logs in {spec.logs}"
                self._barren_rounds += not present
        elif self._refusal:
            return self._refusal  # such as a limit on a user's jobs, which is worth trying again only later
        if self._barren_rounds >= HOPELESS_ROUNDS:
            raise JobError(f"Slurm jobs keep ending before their workers connect; see the logs in {spec.logs}")
        # Those that still wait in the queue go first, and one that is solving is never taken away.
        idle = sorted(jobs.keys() - ended - busy, key=lambda name: name in present)
        spare = idle[: max(0, len(jobs) - len(ended) - wanted)] if wanted < len(jobs) - len(ended) else []
        # A worker that has only just arrived, or is between two tasks, is kept while there are tiles for it.
        spare = [name for name in spare if name not in present or tiles <= threads * (len(present) - 1)]
        if ended or spare or wanted > len(jobs):
            self._refusal = self.cluster.sync(self._rescale, [*ended, *spare], wanted)
        return self._refusal or trouble

    async def _survey(self) -> tuple[dict[str, str | None], set[str], set[str]]:
        """Each job's number by its name, the jobs that have a worker, and those that have a task."""
        cluster = self.cluster
        jobs = {name: getattr(cluster.workers.get(name), "job_id", None) for name in cluster.worker_spec}
        job_of = {
            name + suffix: name for name, spec in cluster.worker_spec.items() for suffix in spec.get("group", [""])
        }
        workers = [worker for worker in cluster.scheduler.workers.values() if worker.name in job_of]
        return jobs, {job_of[w.name] for w in workers}, {job_of[w.name] for w in workers if w.processing}

    async def _rescale(self, unwanted: list[str], wanted: int) -> str:
        """Returns sbatch's complaint, if it has one."""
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
    """The names of the jobs that are no longer in the queue. None of them, if Slurm does not answer."""
    if not jobs:
        return set()
    query = ["squeue", "--noheader", "--all", "--format=%i", f"--user={os.getuid()}"]
    listing = subprocess.run(query, capture_output=True, text=True)
    queued = listing.stdout.split()
    return set() if listing.returncode else {name for name, number in jobs.items() if number not in queued}
