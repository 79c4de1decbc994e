"""Real processes, killed."""

import os
import shutil
import signal

import numpy as np
import pytest
from distributed import Client, LocalCluster

import dsink
from tests.benchmarks.kills import attempt, campaign
from tests.processes import LOOPBACK, assert_totals_match_records, chunks, records, run, started, wait_until


@pytest.fixture(scope="module")
def long_job(digits, client, tmp_path_factory):
    """The arguments of a run of some hundred tiles, and the chunks that it should give."""
    folder = tmp_path_factory.mktemp("long")
    np.save(folder / "x.npy", digits[:600])
    dsink.pairwise(digits[:600], tile=32, out=folder / "calm.zarr", cluster=client)
    return ("run", folder / "x.npy", "--tile", 32), chunks(folder / "calm.zarr")


def test_a_short_campaign_of_random_kills(tmp_path):
    found = campaign(8, tmp_path, ["matrix", "nearest", "joined tiles"], rows=120)
    assert [phases.total() for phases, _ in found.values()] == [3, 3, 2]


@pytest.mark.parametrize("overwriting", [False, True])
@pytest.mark.parametrize("sync", [0, 2, 5, 9, 20, 48, 64])
def test_a_kill_while_the_store_is_made(digits, client, store, sync, overwriting):
    job = {"x": digits[:12], "tile": 4}
    if overwriting:
        dsink.pairwise(digits[12:30], tile=4, out=store, cluster=client)
    assert attempt(job | {"overwrite": overwriting}, store, False, sync)
    result = dsink.pairwise(**job, out=store, overwrite=overwriting, cluster=client)
    np.testing.assert_array_equal(result, dsink.pairwise(**job, cluster=client))
    assert len(chunks(store)) == 9 and not os.listdir(store / "work/partial")


@pytest.mark.parametrize(("how", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_resume_redoes_nothing_and_gives_the_same_bits(long_job, store, how, code):
    arguments, expected = long_job
    with started(*arguments, "-o", store, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_until(lambda: len(records(store)) >= 5)
        process.send_signal(how)
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == code and "Traceback" not in errors
    assert ("interrupted. Finished tiles are kept" in errors) == (how == signal.SIGINT)
    finished, status = records(store), dsink.status(store)
    assert (status.state, status.tiles_done) == ("incomplete", len(finished))
    assert run("resume", store, "--workers", 3).returncode == 0
    assert finished.items() < records(store).items()
    assert_totals_match_records(store)
    assert chunks(store) == expected


def test_a_killed_job_on_clouds_resumes_to_the_same_bits(store, client, tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "shapes").mkdir()
    for number, size in enumerate(rng.choice([10, 300], 40)):
        np.save(tmp_path / f"shapes/{number}.npy", rng.normal(number % 3, 1, (size, 3)))
    shapes = dsink.Clouds.from_files(tmp_path / "shapes")
    dsink.pairwise(shapes, value="divergence", tile=4, out=tmp_path / "calm.zarr", cluster=client)
    with started("run", tmp_path / "shapes", "--clouds", "--value", "divergence", "--tile", 4, "-o", store) as process:
        wait_until(lambda: records(store))
        process.kill()
        process.wait()
    finished = records(store)
    shutil.rmtree(tmp_path / "shapes")
    dsink.resume(store, workers=3)
    assert finished.items() < records(store).items()
    assert chunks(store) == chunks(tmp_path / "calm.zarr")


def test_a_killed_list_of_pairs_resumes_to_the_same_bits(digits, client, store, tmp_path):
    pairs = np.random.default_rng(0).integers(40, size=(300, 2))
    job = {"x": digits[:40], "pairs": pairs, "value": "divergence", "tile": 2}
    dsink.paired(**job, out=tmp_path / "calm.zarr", cluster=client)
    assert attempt(job | {"workers": 1}, store, False, 300)
    finished = records(store)
    assert 0 < len(finished) < 150
    dsink.resume(store, cluster=client)
    assert finished.items() < records(store).items() and chunks(store) == chunks(tmp_path / "calm.zarr")
    assert_totals_match_records(store)


@pytest.mark.parametrize("sync", [9, 40])
def test_a_kill_while_rows_are_added_to_an_index(digits, store, sync):
    dsink.Index.build(digits[:8], out=store)
    assert attempt({"added": digits[8:12]}, store, False, sync)
    index = dsink.Index.open(store)
    assert len(index) == 8
    index.add(digits[8:12])
    assert dsink.Index.open(store).query(digits[6:12], k=1).indices.ravel().tolist() == [*range(6, 12)]


def test_a_run_holds_its_store_(long_job, store, client):
    arguments, expected = long_job
    with started(*arguments, "-o", store) as process:
        wait_until(lambda: records(store))
        process.send_signal(signal.SIGSTOP)
        assert dsink.status(store).state == "running"
        for second in (
            lambda: dsink.resume(store, cluster=client),
            lambda: dsink.pairwise(np.ones((2, 2, 2)), out=store, overwrite=True, cluster=client),
        ):
            with pytest.raises(dsink.BusyError, match=f"process {process.pid}"):
                second()
        process.send_signal(signal.SIGCONT)
        assert process.wait(120) == 0
    assert chunks(store) == expected


def test_a_killed_worker_costs_only_time(long_job, store):
    arguments, expected = long_job
    with LocalCluster(n_workers=1, threads_per_worker=1, **LOOPBACK) as cluster:
        with Client(cluster, set_as_default=False) as client:
            (pid,) = client.run(os.getpid).values()
        with started(*arguments, "-o", store, "--cluster", cluster.scheduler_address) as process:
            wait_until(lambda: records(store))
            os.kill(pid, signal.SIGKILL)
            assert len(records(store)) < dsink.status(store).tiles_total
            assert process.wait(240) == 0
    assert chunks(store) == expected
