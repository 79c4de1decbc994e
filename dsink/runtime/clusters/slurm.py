"""A cluster whose workers are in Slurm jobs, through dask-jobqueue."""

import importlib.util
import ipaddress
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dask.utils import parse_bytes
from distributed import Security
from distributed.deploy.utils import nprocesses_nthreads

from dsink.devices.gpu import THREADS_PER_GPU
from dsink.errors import InputError
from dsink.problem.cluster_tables import Slurm
from dsink.runtime.clusters.allocations import SlurmTasks
from dsink.runtime.clusters.clients import client_of

HTTP_ADDRESS = "127.0.0.1:0"  # Dask's HTTP ports have no authentication, even beside TLS.
WORKER_SETTINGS = (
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=False "  # The profiler can deadlock Python 3.11.
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES=[]"  # A worker always has an HTTP port, which then serves nothing.
)


def _jobqueue() -> Any:
    """Import dask_jobqueue, without its handler that makes Ctrl-C exit with code 0 as if the job were done."""
    handler = signal.getsignal(signal.SIGINT)
    import dask_jobqueue

    if signal.getsignal(signal.SIGINT) is not handler:
        signal.signal(signal.SIGINT, handler)
    return dask_jobqueue


def _job_class() -> type:
    """dask-jobqueue's job, with dsink's settings, and cancelled on whichever cluster `--clusters` has sent it to."""

    class Job(_jobqueue().slurm.SLURMJob):  # type: ignore[misc]
        slurm_cluster: str | None = None

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            # A line in the prologue would displace the prologue of the user's Dask configuration.
            self._command_template: str = f"{WORKER_SETTINGS} {self._command_template}"

        def _job_id_from_submit_output(self, out: str) -> str:
            if elsewhere := re.search(r"\d(?: on cluster |;)([\w.-]+)", out):  # The second form is --parsable's.
                self.slurm_cluster = elsewhere[1]
                self.cancel_command = f"scancel --clusters={elsewhere[1]}"
            return super()._job_id_from_submit_output(out)

    return Job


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
        "worker_extra_args": ["--no-dashboard", "--dashboard-address", HTTP_ADDRESS],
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
def slurm_tasks(spec: Slurm) -> Iterator[SlurmTasks]:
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
                job_cls=_job_class(),
                protocol="tls",  # With "tls://", a worker finds its address by the route to the internet.
                log_directory=spec.logs,
                security=stack.enter_context(_certificate(spec.logs)),
                scheduler_options={**listen, "dashboard": False, "dashboard_address": HTTP_ADDRESS},
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"cannot start the Slurm cluster's scheduler: {error}; check host, interface and logs"
            ) from None
        stack.enter_context(cluster)
        cluster.loop.add_callback(cluster.scheduler.http_server.stop)  # Its pages would show the work to anyone.
        yield SlurmTasks(stack.enter_context(client_of(cluster)), spec)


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
