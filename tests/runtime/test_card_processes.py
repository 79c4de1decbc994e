"""A process for each of several emulated cards, with real kills."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest

import dsink
from dsink.errors import JobError
from dsink.runtime.clusters import card_processes
from dsink.runtime.clusters.card_processes import CardProcesses
from tests.emulation.machine import Machine, environment, needs_compiler
from tests.problems import assert_promise
from tests.processes import DIGITS, read_records, records, run, started, wait_until
from tests.services import listening_hosts

pytestmark = needs_compiler

COST = dsink.Grid((8, 8)).block(np.arange(64), np.arange(64))
ROWS = 96


def job(store, rows):
    images = store.with_name("images.npy")
    np.save(images, np.load(DIGITS)["images"][:rows])
    return "run", images, "--tile", 4, "--device", "gpu", "-o", store


def devices_of(store):
    return {record["device"] for record in read_records(store).values()}


def assert_right(store, digits, rows=ROWS):
    expected = dsink.pairwise(digits[:rows], device="cpu", dtype="float64", tol=1e-8).to_numpy()
    assert_promise(dsink.open(store).to_numpy(), expected, COST)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def under_way(store, rows=ROWS):
    """A job on two cards that has finished some tiles, and the process of each card."""
    with started(*job(store, rows), env=environment(2), start_new_session=True) as process:
        wait_until(lambda: records(store) or process.poll() is not None)
        children = psutil.Process(process.pid).children()
        assert sorted(child.environ()["CUDA_VISIBLE_DEVICES"] for child in children) == ["0", "1"]
        yield process, children


def show_to_children(monkeypatch, cards):
    """Make the processes that this one starts find these cards."""
    variables = environment(cards)
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.syspath_prepend(variables["PYTHONPATH"].split(os.pathsep)[0])


@pytest.fixture
def two_cards(monkeypatch):
    show_to_children(monkeypatch, 2)


def test_a_script_needs_no_main_guard_and_leaves_the_cards_to_its_workers(tmp_path, store, digits):
    script = tmp_path / "script.py"
    script.write_text(
        f"import dsink, numpy, psutil, sitecustomize\nimages = numpy.load({str(DIGITS)!r})['images'][:{ROWS}]\n"
        f"dsink.pairwise(images, out={str(store)!r}, tile=4, device='gpu')\n"
        "assert not psutil.Process().children() and not any(card.peak for card in sitecustomize.machine.cards)"
    )
    variables = environment("full,sound,sound") | {"CUDA_VISIBLE_DEVICES": "2,1"}
    subprocess.run([sys.executable, "-W", "error::UserWarning", script], env=variables, check=True, timeout=300)
    assert devices_of(store) == {"gpu 0: emulated card", "gpu 1: emulated card"}
    assert_right(store, digits)


def test_killed_processes_are_replaced_and_no_finished_tile_is_lost(store, digits):
    with under_way(store) as (process, children):
        assert not listening_hosts(process.pid)
        for child in children:
            child.kill()
        finished = records(store)
        assert process.wait(240) == 0
    assert finished.items() < records(store).items()
    assert any(record["worker"].endswith(".1") for record in read_records(store).values())
    assert_right(store, digits)


@pytest.mark.parametrize(("end", "code"), [("kill", -signal.SIGKILL), ("ctrl-c", 130), ("cancel", 1)])
def test_the_processes_end_with_their_job(store, end, code):
    with under_way(store, 400) as (process, children):
        if end == "kill":
            process.kill()
        elif end == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        else:
            dsink.Job(store).cancel()
        assert process.wait(60) == code
        if end == "kill":
            wait_until(lambda: all(map(has_ended, children)), 30)
        assert all(map(has_ended, children)) and "Traceback" not in process.stderr.read()


@pytest.mark.parametrize("state", ["full", "faulty", "filling"])
def test_a_card_that_cannot_be_used_only_gets_no_work(store, digits, state):
    """The sound card is the slower to start, so for a while the other is the job's only worker."""
    ended = run(*job(store, 12), env=environment(f"{state},slow"))
    assert ended.returncode == 0, ended.stderr
    assert devices_of(store) == {"gpu 1: emulated card"}
    assert_right(store, digits, 12)


def test_with_no_usable_card_the_job_is_refused_unless_it_may_take_the_cpu(store, digits, monkeypatch):
    ended = run(*job(store, 12), env=environment("full,full"))
    assert ended.returncode == 2 and "is full" in ended.stderr and "Traceback" not in ended.stderr

    show_to_children(monkeypatch, "full,full")
    monkeypatch.setattr("dsink.runtime.clusters.gpus.SMALL_JOB_SECONDS", 0)
    with Machine(cards=2).installed(), pytest.warns(dsink.DsinkWarning, match="solving on the CPU, because gpu"):
        dsink.resume(store)
    assert devices_of(store) == {"cpu"}


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_neighbours_on_two_cards_are_those_of_the_cpu(two_cards, digits, metric):
    search = {"x": digits[:16], "k": 2, "cost": dsink.Grid((8, 8), metric), "tile": 4, "workers": 2}
    expected = dsink.neighbors(**search, device="cpu")
    with Machine(cards=2).installed():
        found = dsink.neighbors(**search, device="gpu")
    np.testing.assert_array_equal(found.indices, expected.indices)
    np.testing.assert_allclose(found.distances, expected.distances, rtol=2e-3, atol=4e-3)


def test_an_error_that_cannot_be_pickled_still_arrives(two_cards):
    with CardProcesses(1) as tasks:
        (worker,) = tasks.workers(active_only=True)
        tasks.start(worker, exec, "raise ValueError('odd', lambda: 0)")
        error = tasks.next_outcome(120).error
    assert "ValueError" in str(error) and "odd" in str(error) and "<string>" in error.__notes__[0]


def test_processes_that_cannot_start_end_the_job(monkeypatch):
    monkeypatch.setattr(card_processes, "__name__", "a_module_that_is_missing")
    with CardProcesses(2) as tasks, pytest.raises(JobError, match="ended as it started"):
        while True:
            tasks.workers(active_only=True)
            time.sleep(0.01)
