"""Jobs on `dask scheduler` and `dask worker` processes, which are killed."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dsink
from dsink.runtime.driver import tile_queue
from dsink.storage.files import files_at
from dsink.storage.lease import live_holder
from tests.processes import assert_totals_match_records, records, run
from tests.services import DaskProcesses, certificates, free_port, listening_hosts, no_driver_left, wait_until

SLOWLY = "time.sleep(0.3)"


@pytest.fixture(scope="module")
def images(digits):
    return digits[:120]


@pytest.fixture(scope="module")
def expected(images):
    return dsink.pairwise(images, tile=8, workers=1).to_numpy()


@pytest.fixture
def cluster(tmp_path, store):
    with no_driver_left(store), DaskProcesses(tmp_path / "dask") as processes:
        yield processes


def test_a_submitted_job_outlives_its_client_and_every_worker(cluster, images, expected, store, tmp_path):
    np.save(tmp_path / "x.npy", images)
    submitted = run("submit", tmp_path / "x.npy", "-o", store, "--tile", 8, "--cluster", cluster.address)
    assert submitted.returncode == 0, submitted.stderr
    (tmp_path / "x.npy").unlink()
    job = dsink.Job(store)
    assert (job.status().state, job.status().workers) == ("running", 0)
    kept = {}
    for _ in range(5):  # more deaths than Dask allows a task
        done, worker = job.status().tiles_done, cluster.worker(SLOWLY)
        wait_until(lambda: job.status().tiles_done > done and job.status().workers)  # noqa: B023
        assert listening_hosts(cluster.scheduler.pid, worker.pid) == {"127.0.0.1"}
        worker.kill()
        wait_until(lambda: not job.status().workers)
        assert job.status().state == "running"
        assert records(store).items() >= kept.items()
        kept = records(store)
    assert "was lost" in job.status().error
    cluster.worker()
    watched = run("status", store, "--watch", "--json")
    assert (watched.returncode, json.loads(watched.stdout)["state"]) == (0, "complete")
    np.testing.assert_array_equal(job.result().to_numpy(), expected)
    assert records(store).items() >= kept.items()
    log = Path(json.loads(watched.stdout)["log"]).read_text()
    assert (log.count("joined"), log.count("was lost")) == (6, 5) and "the job is complete" in log
    assert_totals_match_records(store)


def test_after_the_scheduler_dies_another_cluster_finishes(cluster, client, images, expected, store, tmp_path):
    cluster.worker(SLOWLY)
    job = dsink.submit(images, tile=8, out=store, cluster=cluster.address)
    with ThreadPoolExecutor() as pool:
        attended = pool.submit(dsink.pairwise, images, tile=8, out=tmp_path / "b.zarr", cluster=cluster.address)
        wait_until(lambda: job.status().tiles_done and dsink.status(tmp_path / "b.zarr").tiles_done)
        cluster.scheduler.kill()
        status = job.wait(25)  # sooner than a client gives up reconnecting
        with pytest.raises(dsink.JobError, match="scheduler is gone"):
            attended.result(25)
    assert status.state == "failed"
    assert "scheduler is gone" in status.error
    with pytest.raises(dsink.JobError, match="scheduler is gone"):
        job.result()
    np.testing.assert_array_equal(dsink.resume(store, cluster=client).to_numpy(), expected)


def test_a_tile_that_kills_its_worker_is_reported_while_the_rest_finish(cluster, images, store, monkeypatch):
    monkeypatch.setattr(tile_queue, "MAX_WORKER_DEATHS", 3)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(dsink.pairwise, images, tile=8, out=store, cluster=cluster.address)
        while not running.done():
            worker = cluster.worker("tile == (2, 5) and os._exit(9)")
            wait_until(lambda: running.done() or worker.poll() is not None)  # noqa: B023
        with pytest.raises(dsink.JobError, match=r"1 tiles? kept failing.*\(2, 5\).*3 workers died"):
            running.result()
    status = dsink.status(store)
    assert (status.state, status.tiles_done) == ("failed", status.tiles_total - 1)


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs a path that differs between processes")
def test_workers_are_checked_as_they_join(images, expected, tmp_path, monkeypatch):
    store = "/proc/self/cwd/out.zarr"  # like a disk of one node: the same path is another place elsewhere
    monkeypatch.chdir(tmp_path)
    for name, source in (("old", "__version__ = '0.0.1'"), ("none", "raise ModuleNotFoundError('no dsink here')")):
        (tmp_path / name / "dsink").mkdir(parents=True)
        (tmp_path / name / "dsink" / "__init__.py").write_text(source)
    with no_driver_left(store), DaskProcesses(tmp_path / "dask") as cluster:
        job = dsink.submit(images, tile=8, out=store, cluster=cluster.address)
        for options, cause in (
            ({"env": os.environ | {"PYTHONPATH": str(tmp_path / "old")}}, "has dsink 0.0.1"),
            ({"env": os.environ | {"PYTHONPATH": str(tmp_path / "none")}}, "cannot import dsink"),
            ({"cwd": tmp_path / "old"}, "does not see the store"),
        ):
            worker = cluster.worker(**options)
            wait_until(lambda: cause in (job.status().error or ""))  # noqa: B023
            status = job.status()
            assert (status.state, status.workers, status.workers_refused, status.tiles_done) == ("running", 0, 1, 0)
            if "env" in options:
                worker.kill()
        cluster.worker()
        np.testing.assert_array_equal(job.result(120).to_numpy(), expected)
        assert os.listdir(tmp_path / "old") == ["dsink"]
        log = Path(job.status().log).read_text()
        assert "is not used: it has dsink 0.0.1" in log and "cannot import dsink" in log
        assert log.count("is not used: it does not see the store") == 1  # However often it was checked again.

        monkeypatch.chdir(tmp_path / "none")
        with pytest.raises(dsink.InputError, match=r"scheduler's machine.*does not see the store"):
            dsink.submit(images, out=store, cluster=cluster.address)
        assert dsink.status(store).state == "incomplete"


def test_tls_admits_only_the_clusters_own_certificates(images, expected, store, tmp_path):
    flags = certificates(tmp_path / "certs")
    certificates(tmp_path / "other")
    np.save(tmp_path / "x.npy", images)
    with no_driver_left(store), DaskProcesses(tmp_path / "dask", flags) as cluster:
        assert cluster.address.startswith("tls://")
        for folder in ("other", "certs"):
            (tmp_path / f"{folder}.toml").write_text(
                f'input = "x.npy"\nout = "out.zarr"\ntile = 8\n[cluster]\naddress = "{cluster.address}"\n'
                f'tls_ca_file = "{folder}/ca.crt"\ntls_cert = "{folder}/tls.crt"\ntls_key = "{folder}/tls.key"\n'
            )
        refused = run("submit", tmp_path / "other.toml")
        assert (refused.returncode, store.exists()) == (2, False)
        assert "cannot reach" in refused.stderr
        assert "Traceback" not in refused.stderr
        with pytest.raises(dsink.InputError, match="TLS needs"):
            dsink.submit(images, out=store, cluster=cluster.address)
        submitted = run("submit", tmp_path / "certs.toml")
        assert submitted.returncode == 0, submitted.stderr
        assert live_holder(files_at(store)).pid != cluster.scheduler.pid
        cluster.worker()
        np.testing.assert_array_equal(dsink.Job(store).result(120).to_numpy(), expected)


def test_a_wrong_address_is_refused_before_a_store_is_overwritten(images, expected, store):
    import dask

    dsink.pairwise(images, tile=8, out=store, workers=1)
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}), pytest.raises(dsink.InputError, match="reach"):
        dsink.submit(images[:9], out=store, overwrite=True, cluster=f"tcp://127.0.0.1:{free_port()}")
    np.testing.assert_array_equal(dsink.open(store).to_numpy(), expected)
