"""Jobs on a real Slurm of one node."""

import importlib.util
import os
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil
import pytest

import dsink
from dsink.problem.cluster_tables import Slurm
from dsink.runtime.clusters import allocations
from dsink.runtime.clusters.slurm import slurm_tasks
from dsink.storage.files import files_at
from dsink.storage.lease import live_holder
from tests.processes import records, run, started
from tests.services import ROOT, listening_hosts, no_driver_left, slurm, slurm_node, wait_until

TABLE = {"kind": "slurm", "cores": 1, "memory": "2GB", "host": "127.0.0.1"}
ENDLESS = 'input = "x.npy"\nout = "out.zarr"\ntile = 8\ntol = 1e-9\n'


@pytest.fixture(scope="module", autouse=True)
def node():
    if not importlib.util.find_spec("dask_jobqueue"):
        pytest.skip("dask-jobqueue is not installed")
    with tempfile.TemporaryDirectory() as folder, slurm_node(Path(folder)):  # short, as a socket's path must be
        yield


def queue(state="all"):
    return set(slurm("squeue", "-h", "-o", "%i", *([] if state == "all" else ["-t", state])))


def private_keys(folder):
    files = filter(Path.is_file, (folder / "dsink-logs").rglob("*"))
    return [path for path in files if b"PRIVATE KEY" in path.read_bytes()]


def test_a_job_file_gets_its_workers_from_slurm_and_gives_them_back(digits, store, tmp_path):
    np.save(tmp_path / "x.npy", digits)
    table = "\n".join(f"{key} = {value!r}" for key, value in (TABLE | {"max_jobs": 2, "seconds_per_job": 1}).items())
    (tmp_path / "job.toml").write_text(f"{ENDLESS}[cluster]\n{table}")
    with no_driver_left(store):
        submitted = run("submit", tmp_path / "job.toml")
        assert submitted.returncode == 0, submitted.stderr
        job, driver = dsink.Job(store), live_holder(files_at(store)).pid
        wait_until(lambda: job.status().workers == 2)  # the second once the first has shown how much work there is
        first = queue()
        pids = [int(pid) for number in first for pid in slurm("scontrol", "listpids", number)[5::5]]
        assert listening_hosts(driver, *filter(psutil.pid_exists, pids)) == {"127.0.0.1"}
        assert any("tls://127.0.0.1" in " ".join(psutil.Process(pid).cmdline()) for pid in pids)
        slurm("scancel", *first)  # as when the allocations expire
        wait_until(lambda: not queue() & first and not job.status().workers)
        done = job.status().tiles_done
        wait_until(lambda: job.status().workers and job.status().tiles_done > done)
        (key,) = private_keys(tmp_path)
        assert not key.parent.stat().st_mode & 0o077
        assert job.cancel().state == "cancelled"
        assert not private_keys(tmp_path)
    wait_until(lambda: not queue())


def test_jobs_of_several_processes_finish_a_matrix(digits, store, tmp_path):
    cluster = TABLE | {"cores": 2, "processes": 2, "logs": tmp_path / "dsink-logs"}
    result = dsink.pairwise(digits[:60], out=store, cluster=cluster)
    np.testing.assert_array_equal(result.to_numpy(), dsink.pairwise(digits[:60], workers=1).to_numpy())
    assert not private_keys(tmp_path)
    wait_until(lambda: not queue())


def test_no_process_shows_its_work_over_http_or_runs_the_profiler_that_can_deadlock_python(tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED", "True")
    spec = Slurm(cores=1, memory="2GB", host="127.0.0.1", logs=str(tmp_path / "logs"))
    with slurm_tasks(spec) as jobs:
        client = jobs.client
        jobs.cluster.scale(jobs=1)
        client.wait_for_workers(1, timeout=120)
        (callbacks,) = client.run(lambda dask_worker: list(dask_worker.periodic_callbacks)).values()
        (port,) = client.run(lambda dask_worker: dask_worker.http_server.port).values()
        for page in ("/", "/status", "/health", "/metrics"):
            with closing(HTTPConnection("127.0.0.1", port)) as worker:
                worker.request("GET", page)
                assert worker.getresponse().status == 404
        listening = {link.laddr.port for link in psutil.Process().net_connections() if link.status == "LISTEN"}
        assert jobs.cluster.scheduler.http_server.port not in listening
    assert "heartbeat" in callbacks and "profile" not in callbacks
    wait_until(lambda: not queue())


def test_what_slurm_would_refuse_is_refused_before_any_work(digits, store):
    handler = signal.getsignal(signal.SIGINT)
    for change, cause in (
        ({"queue": "absent"}, "Slurm refuses.*partition"),
        ({"gpu": True}, "Slurm refuses.*generic resource"),
        ({"memory": "16"}, "give a unit"),
        ({"logs": "my logs"}, "no spaces"),
        ({"min_jobs": 3}, "more than max_jobs"),
    ):
        with pytest.raises(dsink.InputError, match=cause):
            dsink.pairwise(digits[:9], out=store, cluster=TABLE | change)
    assert not store.exists()
    assert signal.getsignal(signal.SIGINT) is handler


def test_jobs_that_never_bring_a_worker_end_the_run(digits, store, tmp_path, monkeypatch):
    monkeypatch.setattr(allocations, "POLL_SECONDS", 0.5)
    with pytest.raises(dsink.JobError, match="keep ending before their workers connect"):
        dsink.pairwise(digits[:9], out=store, cluster=TABLE | {"prologue": ["exit 1"], "logs": tmp_path / "logs"})


def test_a_run_that_waits_in_the_queue_says_why_and_leaves_nothing_after_sigterm(digits, store, tmp_path):
    np.save(tmp_path / "x.npy", digits[:9])
    table = "\n".join(f"{key} = {value!r}" for key, value in (TABLE | {"directives": ["--hold"]}).items())
    (tmp_path / "job.toml").write_text(f"{ENDLESS}[cluster]\n{table}")
    with started("run", tmp_path / "job.toml") as process:
        (number,) = wait_until(queue)
        wait_until(lambda: f"Slurm job {number}, which is pending (JobHeld" in (dsink.status(store).waiting_for or ""))
        assert private_keys(tmp_path)
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM and "Traceback" not in process.stderr.read()
    assert not private_keys(tmp_path) and not os.listdir(store / "work/lease")
    wait_until(lambda: not queue())


OTHER_CLUSTER = {
    "sbatch": 'echo "Submitted batch job 7 on cluster far"',
    "squeue": 'case "$*" in *--clusters=far*) printf "CLUSTER: far\\n7|PENDING|Priority\\n";; esac',
    "scancel": "",
}


def test_a_job_on_another_cluster_is_followed_and_cancelled_there(digits, store, tmp_path, monkeypatch):
    """The commands are scripts, since Slurm needs an accounting database to know of two clusters."""
    calls = tmp_path / "calls"
    for name, answer in OTHER_CLUSTER.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >> {calls}\n{answer}\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(allocations, "POLL_SECONDS", 0)
    cluster = TABLE | {"directives": ["--clusters=near,far"], "logs": tmp_path / "logs"}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(dsink.pairwise, digits[:9], out=store, cluster=cluster)
        wait_until(lambda: running.done() or "7, which is pending (Priority)" in str(dsink.status(store).waiting_for))
        dsink.cancel(store)
        with pytest.raises(dsink.JobError, match="cancelled"):
            running.result()
    assert {line for line in calls.read_text().splitlines() if "scancel" in line} == {"scancel --clusters=far 7"}


def test_the_batch_script_resumes_when_it_is_requeued(digits, store, tmp_path):
    np.save(tmp_path / "x.npy", digits)
    (tmp_path / "job.toml").write_text(f"{ENDLESS}overwrite = true\nworkers = 1\n")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    assert shutil.which("dsink", path=path)
    script = ["--cpus-per-task=1", "--mem=2G", ROOT / "cluster" / "slurm.sbatch", "job.toml"]
    (number,) = slurm("sbatch", "--parsable", *script, cwd=tmp_path, env=os.environ | {"PATH": path})
    wait_until(lambda: dsink.status(store).tiles_done)
    slurm("scancel", "--batch", "--signal=USR1", number)  # what Slurm sends before the time is up
    wait_until(lambda: queue("pending") == {number})
    kept = records(store)
    wait_until(lambda: len(records(store)) > len(kept))
    assert records(store).items() >= kept.items()
    dsink.cancel(store)
    wait_until(lambda: not queue())
