"""Jobs that are detached on this machine."""

import os
import signal
import time
import warnings
from pathlib import Path

import msgspec
import numpy as np
import pytest
import zarr

import dsink
from dsink.cli import main
from dsink.storage.files import files_at
from dsink.storage.lease import EXPIRY_SECONDS, FOLDER, Holder, holds, lease, live_holder
from tests.processes import records, run
from tests.services import no_driver_left, wait_until

ENDLESS = {"tol": 1e-9, "tile": 4, "workers": 1}  # quick tiles, and 100,000 of them


@pytest.fixture(autouse=True)
def tidy(store):
    with no_driver_left(store):
        yield


def test_submit_gives_what_pairwise_does(digits, store):
    job = dsink.submit(digits[:60], out=store, workers=2)
    assert job.status().state in ("running", "complete")
    np.testing.assert_array_equal(job.result(120).to_numpy(), dsink.pairwise(digits[:60], workers=1).to_numpy())
    kept = records(store)
    assert dsink.submit(digits[:60], out=store).status().state == "complete"
    assert job.cancel().state == "complete"
    assert records(store) == kept


NOISY_SITE = """
import os, sys, warnings
if "dsink.runtime.driver.detached" in sys.orig_argv:
    print("said at the start", file=sys.stderr)
    from dsink.runtime.driver.loop import Driver

    def fail(self):
        print("printed")
        os.write(2, b"written by a library")
        warnings.warn("warned")
        raise ZeroDivisionError("a bug")

    Driver._hand_out = fail
"""


def test_all_that_a_detached_driver_says_is_in_the_log_that_status_names(digits, store, tmp_path, monkeypatch, capsys):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(NOISY_SITE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    job = dsink.submit(digits[:8], out=store, workers=1)
    log = job.status().log
    with pytest.raises(dsink.JobError, match="a bug") as failure:
        job.result(120)
    assert log in str(failure.value)
    with lease(files_at(store)):  # A driver holds the store for a moment after it has recorded its failure.
        assert (job.status().state, job.status().error, job.status().log) == ("running", None, log)
    text = Path(log).read_text()
    for said in ("said at the start", "printed", "written by a library", "UserWarning: warned", "in fail", "INFO"):
        assert said in text
    assert main(["status", str(store)]) == 0 and f"log: {log}" in capsys.readouterr().out
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "distances" in dict(zarr.open_group(store, mode="r").members())

    assert dsink.resume(store, workers=1).status().log is None and Path(log).exists()
    dsink.pairwise(digits[:4], out=store, overwrite=True, workers=1)
    assert not Path(log).exists()


def test_a_job_is_cancelled_resumed_and_seen_to_die(digits, store):
    job = dsink.submit(digits, out=store, **ENDLESS)
    driver = live_holder(files_at(store)).pid
    assert os.getsid(driver) == driver  # so that no terminal's hang-up or Ctrl-C reaches it
    status = wait_until(lambda: (found := job.status()).rate and found)
    assert (status.state, status.workers) == ("running", 1)
    assert status.seconds_left > 0
    with pytest.raises(TimeoutError):
        job.wait(0.1)
    with pytest.raises(dsink.BusyError):
        job.resume()

    cancelled = run("cancel", store)
    assert (cancelled.returncode, cancelled.stdout.split(":")[0]) == (0, "cancelled")
    assert job.wait().state == "cancelled"
    with pytest.raises(dsink.JobError, match="cancelled"):
        job.result()

    kept = records(store)
    first = job.status()
    assert "the job is cancelled" in Path(first.log).read_text()
    assert run("resume", store, "--detach", "--workers", 1).returncode == 0
    second = job.status()
    assert second.state == "running" and second.log != first.log and second.elapsed_seconds >= first.elapsed_seconds
    wait_until(lambda: len(records(store)) > len(kept))
    assert records(store).items() >= kept.items()
    wait_until(lambda: job.status().elapsed_seconds > first.elapsed_seconds)
    os.kill(live_holder(files_at(store)).pid, signal.SIGKILL)
    assert job.wait(30).state == "incomplete"
    assert job.status().elapsed_seconds > first.elapsed_seconds and "joined" in Path(second.log).read_text()
    assert run("status", store, "--watch").returncode == 1
    assert job.cancel().state == "cancelled"


def test_a_driver_that_died_on_another_machine_stops_showing_as_running(digits, store):
    dsink.pairwise(digits[:20], tile=4, out=store, workers=1)
    (store / "work/tiles/0.0").unlink()
    far = Holder("token", "another-host", "", 1, 0.0, time.time() - EXPIRY_SECONDS + 3)
    files_at(store).write(f"{FOLDER}/7", msgspec.json.encode(far))
    job = dsink.Job(store)
    assert job.status().state == "running"
    assert job.wait(30).state == "incomplete"


def test_a_lease_is_handed_on_with_no_gap(tmp_path):
    files = files_at(tmp_path)
    first = lease(files)
    token = first.__enter__()
    with pytest.raises(dsink.StoreError), lease(files, handed="another"):
        pass
    with lease(files, handed=token):
        first.__exit__(None, None, None)
        assert holds(files, token)
    assert live_holder(files) is None


def test_submit_needs_a_store_and_a_job_needs_a_dsink_one(digits, tmp_path):
    with pytest.raises(dsink.InputError, match="out="):
        dsink.submit(digits[:9])
    with pytest.raises(dsink.InputError, match="no dsink store"):
        dsink.cancel(tmp_path / "nothing")
    assert not os.listdir(tmp_path)


def test_a_scheduler_that_would_end_with_the_client_is_warned_of(client, digits, store):
    with pytest.warns(dsink.DsinkWarning, match="lives in this process"):
        job = dsink.submit(digits[:20], out=store, cluster=client)
    assert job.wait(120).state == "complete"
