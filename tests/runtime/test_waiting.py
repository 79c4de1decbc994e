"""A job that cannot go on for a while says what it is waiting for, and goes on when it can."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dask
import numpy as np
import pytest
from distributed import LocalCluster, Scheduler, Status, Worker

import dsink
from dsink.cli import main
from dsink.runtime.clusters import dask_tasks
from tests.processes import LOOPBACK, records, started
from tests.services import ROOT, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:Mismatched versions")
OLD_DASK = {"packages": {"python": "3.9.1.final.0", "dask": "2024.1.0", "distributed": "2024.1.0"}}
NAMES_THE_VERSIONS = "it has python 3.9 and dask 2024.1.0 and distributed 2024.1.0, and the job is run with python 3.1"


@pytest.fixture
def cluster():
    options = {"worker_dashboard_address": "127.0.0.1:0", "memory_limit": "1 TB", "silence_logs": 50}
    with (
        dask.config.set({"distributed.worker.memory.pause": False}),  # Or Dask would undo a test's pause.
        LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **options, **LOOPBACK) as cluster,
    ):
        yield cluster


@contextmanager
def job_on(cluster, rows, store):
    """Yields the future of a run, which does not outlive the block."""
    with ThreadPoolExecutor() as pool:
        running = pool.submit(dsink.pairwise, rows, out=store, cluster=cluster)
        try:
            yield running
        finally:
            wait_until(lambda: running.done() or not dsink.cancel(store))


def status_once(store, waiting_for):
    return wait_until(lambda: waiting_for in ((status := dsink.status(store)).waiting_for or "") and status)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGSTOP")
def test_a_local_run_goes_on_after_it_was_suspended(digits, store, tmp_path, capsys):
    np.save(tmp_path / "x.npy", digits)
    endless = ["--tile", 4, "--tol", 1e-9, "--workers", 1]
    with started("run", tmp_path / "x.npy", "-o", store, *endless) as process:
        wait_until(lambda: records(store))
        process.send_signal(signal.SIGSTOP)
        status_once(store, "suspended")
        assert main(["status", str(store)]) == 0
        assert f"waiting for process {process.pid}, which is suspended" in capsys.readouterr().out
        done = dsink.status(store).tiles_done
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: dsink.status(store).tiles_done > done + 512 or process.poll() is not None)  # Two tasks.
        process.send_signal(signal.SIGHUP)
        assert process.wait(120) == 128 + signal.SIGHUP
    assert not os.listdir(store / "work/lease")


def test_a_paused_worker_is_named_and_waited_for(cluster, digits, store):
    worker = cluster.workers[0]
    worker.loop.add_callback(setattr, worker, "status", Status.paused)
    wait_until(lambda: not cluster.scheduler.running)
    with job_on(cluster, digits[:8], store) as running:
        status = status_once(store, "paused for lack of memory")
        assert f"worker {worker.address} is paused, since it uses" in status.error and "--memory-limit" in status.error
        worker.loop.add_callback(setattr, worker, "status", Status.running)
        assert running.result(120).status().waiting_for is None


def test_a_worker_of_another_dask_that_dies_of_its_first_task_is_named(cluster, digits, store):
    worker = cluster.workers[0]
    cluster.scheduler.workers[worker.address].versions = OLD_DASK
    # As a real one does, when it cannot unpickle the task.
    worker.stream_handlers["compute-task"] = lambda **_: worker.loop.add_callback(Worker.close, worker)
    with job_on(cluster, digits[:8], store) as running:
        wait_until(lambda: f"worker {worker.address} ended" in str(dsink.status(store).error))
        assert NAMES_THE_VERSIONS in dsink.status(store).error
        cluster.scale(2)
        assert running.result(120).status().state == "complete"


def test_other_versions_that_work_are_not_refused(cluster, digits, store):
    cluster.scheduler.workers[cluster.workers[0].address].versions = OLD_DASK
    cluster.scheduler.handlers["versions"] = lambda: OLD_DASK
    assert dsink.pairwise(digits[:8], out=store, cluster=cluster).status().state == "complete"


@pytest.mark.parametrize("request_name", ["identity", "run_function", "ncores_running"])
def test_a_scheduler_of_another_dask_is_named(cluster, digits, store, request_name):
    def misunderstand(comm, **_):
        if request_name == "identity":
            raise TypeError("Scheduler.identity() got an unexpected keyword argument 'n_workers'")
        comm.abort()

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(cluster.scheduler.handlers, "versions", lambda: OLD_DASK)
        patch.setitem(cluster.scheduler.handlers, request_name, misunderstand)
        with pytest.raises(dsink.DsinkError, match=NAMES_THE_VERSIONS) as failure:
            dsink.pairwise(digits[:8], out=store, cluster=cluster.scheduler_address)
    assert "gone" not in str(failure.value) and "reach" not in str(failure.value)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_silent_scheduler_is_waited_for(cluster, digits, store, monkeypatch, is_cancelled):
    monkeypatch.setattr(dask_tasks, "SLOW_ANSWER_SECONDS", 0)
    may_answer = threading.Event()

    async def answer_late():
        await asyncio.to_thread(may_answer.wait, 240)
        return Scheduler.get_ncores_running(cluster.scheduler)

    cluster.scheduler.handlers["ncores_running"] = answer_late
    with job_on(cluster, digits[:8], store) as running:
        status_once(store, "the Dask scheduler, which does not answer")
        if is_cancelled:
            dsink.cancel(store)
        may_answer.set()
        running.exception(120)
    assert dsink.status(store).state == ("cancelled" if is_cancelled else "complete")


def test_a_local_run_ignores_a_clusters_tls_settings(digits, store):
    lines = (ROOT / "cluster" / "tls.env").read_text().split()
    settings = dask.config.collect_env(dict(line.split("=") for line in lines))
    with dask.config.set({"distributed.comm": dask.config.merge(dask.config.config, settings)["distributed"]["comm"]}):
        assert dsink.pairwise(digits[:8], out=store, workers=1).status().state == "complete"
