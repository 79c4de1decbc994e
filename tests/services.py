"""Real Dask, S3 and Slurm services for the tests, each on loopback and each ended with its block."""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from dsink.storage.files import files_at
from dsink.storage.lease import live_holder
from tests import processes

ROOT = Path(__file__).parent.parent
ON_LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
KEYS = {
    "AWS_ACCESS_KEY_ID": "DUMMYKEYID4TESTS",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-for-tests",
    "AWS_SESSION_TOKEN": "dummy-token-for-tests",
}


def wait_until(condition, seconds=240):
    """With pauses that leave the cores to the services."""
    return processes.wait_until(lambda: condition() or time.sleep(0.05), seconds)


def require(*programs):
    """Skip without these programs, unless the run is one that must have installed them."""
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("DSINK_TEST_EVERYTHING") else pytest.skip)(f"{missing[0]} is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening_hosts(*pids):
    """The addresses on which these processes and their descendants listen."""
    hosts = set()
    for pid in pids:
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                hosts |= {link.laddr.ip for link in process.net_connections() if link.status == psutil.CONN_LISTEN}
    return hosts


@contextmanager
def daemon(arguments, log, **options):
    with (
        open(log, "ab") as output,
        subprocess.Popen([*map(str, arguments)], stdout=output, stderr=output, **options) as process,
    ):
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in [] if process.poll() is not None else psutil.Process(process.pid).children(True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()


@contextmanager
def no_driver_left(store):
    """End any driver that the block detached and left running."""
    try:
        yield
    finally:
        if (holder := live_holder(files_at(store))) and holder.is_local and holder.pid != os.getpid():
            with suppress(ProcessLookupError):
                os.kill(holder.pid, signal.SIGKILL)


class DaskProcesses(ExitStack):
    """`dask scheduler`, and as many `dask worker` processes as are asked for."""

    def __init__(self, folder, flags=(), **options):
        super().__init__()
        self.folder, self.flags = Path(folder), [*ON_LOOPBACK, *flags]
        self.folder.mkdir(exist_ok=True)
        found = self.folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", 0, "--no-dashboard", "--scheduler-file", found, **options)
        wait_until(lambda: found.exists() and found.read_text().rstrip().endswith("\n}"))
        self.address = json.loads(found.read_text())["address"]

    def _start(self, role, *arguments, **options):
        command = [sys.executable, "-P", "-m", "dask", role, *arguments, *self.flags]
        return self.enter_context(daemon(command, self.folder / f"{role}.log", **options))

    def worker(self, on_tile=None, **options):
        """A worker of one thread. `on_tile` is a statement that it runs before it solves each `tile`."""
        flags = ["--nthreads", 1, "--no-nanny", "--no-dashboard", "--local-directory", self.folder]
        if on_tile:
            flags += ["--preload", HOOK.format(on_tile)]
        return self._start("worker", self.address, *flags, **options)


HOOK = """
import os, time
from dsink.kinds.matrix.solve import MatrixSolver
MatrixSolver.plain = getattr(MatrixSolver, 'plain', MatrixSolver.solve)  # Dask imports a preload twice
def hooked(self, tiles, check_cancelled):
    for tile, retry in tiles.items():
        {}
        yield from self.plain({{tile: retry}}, check_cancelled)
MatrixSolver.solve = hooked
"""


def certificates(folder):
    """A CA and a certificate that it signed, from the script that users run. Returns Dask's flags for them."""
    require("openssl")
    subprocess.run([ROOT / "cluster" / "make-certs.sh", folder], check=True, capture_output=True)
    return ["--tls-ca-file", folder / "ca.crt", "--tls-cert", folder / "tls.crt", "--tls-key", folder / "tls.key"]


def aws_environment(endpoint):
    """Dummy keys, and no way for a client to look for any other keys or endpoint."""
    nowhere = {"AWS_SHARED_CREDENTIALS_FILE": os.devnull, "AWS_CONFIG_FILE": os.devnull, "BOTO_CONFIG": os.devnull}
    fenced = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_METADATA_ENDPOINT": endpoint}
    return KEYS | nowhere | fenced | {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}


@contextmanager
def s3_server(folder):
    """Yields the endpoint of a server that has the bucket `bucket`."""
    pytest.importorskip("botocore")
    pytest.importorskip("moto")
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with daemon(command, folder / "s3.log", env=os.environ | aws_environment(endpoint)):

        def has_bucket():
            with suppress(OSError):
                request = urllib.request.Request(f"{endpoint}/bucket", method="PUT")
                return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status == 200

        wait_until(has_bucket)
        yield endpoint


SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=1
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/d.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000
PartitionName=main Nodes=localhost Default=YES State=UP
"""


def slurm(*arguments, **options):
    return subprocess.run([*map(str, arguments)], capture_output=True, text=True, **options).stdout.split()


@contextmanager
def slurm_node(folder):
    """A Slurm cluster of this machine alone, which Slurm's commands find through the environment."""
    require("munged", "mungekey", "slurmctld", "slurmd", "sbatch")
    conf, key = folder / "slurm.conf", folder / "munge.key"
    conf.write_text(SLURM_CONF.format(folder=folder, user=getpass.getuser(), ports=[free_port(), free_port()]))
    for name in ("state", "spool"):
        (folder / name).mkdir()
    subprocess.run(["mungekey", "-c", "-k", key], check=True)
    places = {"key-file": key, "socket": "munge.sock", "pid-file": "munge.pid", "seed-file": "munge.seed"}
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(conf))
        munged = ["munged", "-F", "-f", *(f"--{flag}={folder / name}" for flag, name in places.items())]
        stack.enter_context(daemon(munged, folder / "munged.log"))
        wait_until((folder / "munge.sock").exists)
        daemons = [
            stack.enter_context(daemon(command, folder / f"{command[0]}.log"))
            for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"])
        ]
        wait_until(lambda: slurm("sinfo", "-h", "-o", "%T") == ["idle"], 60)
        assert listening_hosts(*(process.pid for process in daemons)) == {"127.0.0.1"}
        try:
            yield
        finally:
            slurm("scancel", "--partition=main")
            wait_until(lambda: not slurm("squeue", "-h"), 60)
