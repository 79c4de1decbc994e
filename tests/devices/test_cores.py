"""Lending idle cores to a task."""

import threading

import pytest

from dsink.devices.cores import run_on_idle_cores, sharing_cores
from dsink.runtime.clusters.local import LocalTasks
from dsink.runtime.current import current_worker
from dsink.solvers.base import never_cancelled


def threads_that_run(count):
    threads = set()
    run_on_idle_cores(lambda _: threads.add(threading.get_ident()), count, never_cancelled)
    return threads


def test_every_idle_core_takes_part_and_each_number_is_run_once():
    together = threading.Barrier(3, timeout=30)
    numbers = []

    def run(number):
        together.wait()
        numbers.append(number)

    with sharing_cores(3):
        run_on_idle_cores(run, 9, never_cancelled)
    assert sorted(numbers) == list(range(9))


def test_a_core_that_has_a_task_is_not_borrowed():
    assert threads_that_run(500) == {threading.get_ident()}
    with sharing_cores(2), sharing_cores(2):
        assert threads_that_run(500) == {threading.get_ident()}


def test_an_error_on_a_borrowed_core_reaches_the_task():
    together = threading.Barrier(2, timeout=30)

    def run(_):
        together.wait()
        if threading.current_thread() is not task:
            raise MemoryError

    task = threading.current_thread()
    with sharing_cores(2), pytest.raises(MemoryError):
        run_on_idle_cores(run, 2, never_cancelled)


def test_a_worker_has_its_own_threads_or_those_of_all_of_dsinks_cluster(client):
    def cores():
        return current_worker().cores

    assert cores() == 1
    assert client.submit(cores, pure=False).result() == 1
    own = LocalTasks.of(3, 1)
    own.start("local-2", cores)
    assert own.next_outcome(60).value == 3
    own.close([], int)
