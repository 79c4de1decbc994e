"""The driver, against workers and tiles that misbehave. The workers are threads, so that faults can be scripted."""

import math
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Client, LocalCluster, get_worker

import dsink
from dsink.kinds.matrix.solve import MatrixSolver
from dsink.runtime import task
from dsink.runtime.driver import loop
from dsink.runtime.driver.tile_queue import MAX_WORKER_DEATHS, TileQueue
from dsink.tiling import Tile
from tests.processes import LOOPBACK, records
from tests.services import wait_until

TILES = 55


@pytest.fixture(scope="module")
def images(digits):
    return digits[:80]


@pytest.fixture(scope="module")
def expected(images):
    return dsink.pairwise(images, tile=8, workers=1).to_numpy()


@pytest.fixture
def on_tile(monkeypatch):
    """Has each worker call a function with its name and the tile, before it solves one."""
    solve = MatrixSolver.solve

    def install(hook):
        def hooked(self, tiles, check_cancelled):
            for tile, retry in tiles.items():
                hook(get_worker().name, tile)
                yield from solve(self, {tile: retry}, check_cancelled)

        monkeypatch.setattr(MatrixSolver, "solve", hooked)

    return install


def threads(count):
    options = {"worker_dashboard_address": "127.0.0.1:0", "memory_limit": 0, "silence_logs": 50}
    return LocalCluster(n_workers=count, threads_per_worker=1, processes=False, **options, **LOOPBACK)


def test_tiles_that_keep_failing_are_reported_while_the_rest_finish(client, images, expected, store, on_tile):
    broken = {0}

    def fail(worker, tile):
        if tile.row in broken:
            raise FloatingPointError("a bad row")

    on_tile(fail)
    with pytest.raises(dsink.JobError, match=r"10 tiles kept failing.*rows 0:8.*FloatingPointError: a bad row"):
        dsink.pairwise(images, tile=8, out=store, cluster=client)
    status = dsink.status(store)
    assert (status.state, status.tiles_done) == ("failed", TILES - 10)
    assert "a bad row" in status.error
    broken.clear()
    np.testing.assert_array_equal(dsink.resume(store, cluster=client).to_numpy(), expected)


@pytest.mark.parametrize("error", [RuntimeError("the card fell off the bus"), dsink.StoreError("a stale mount")])
def test_broken_workers_cost_no_tile(images, expected, store, on_tile, error):
    def fail(worker, tile):
        time.sleep(0.01)
        if worker != 3:
            raise error

    on_tile(fail)
    with threads(4) as cluster:
        np.testing.assert_array_equal(dsink.pairwise(images, tile=8, out=store, cluster=cluster).to_numpy(), expected)


def test_a_fault_in_every_tile_stops_the_job_early(client, digits, store, on_tile):
    tried = set()

    def fail(worker, tile):
        tried.add(tile)
        raise RuntimeError("always")

    on_tile(fail)
    with pytest.raises(dsink.JobError, match="RuntimeError: always"):
        dsink.pairwise(digits[:400], digits[:16], tile=2, out=store, cluster=client)
    assert len(tried) < 160  # of 1,600


def test_only_a_store_that_is_kept_is_offered_for_resuming(client, images, store, on_tile):
    def fail(worker, tile):
        raise RuntimeError("always")

    on_tile(fail)
    with pytest.raises(dsink.JobError) as kept:
        dsink.pairwise(images[:8], out=store, cluster=client)
    assert loop.resume_advice(str(store)) in str(kept.value)
    with pytest.raises(dsink.JobError, match=r"(?s)RuntimeError: always.*Give out= to keep") as temporary:
        dsink.pairwise(images[:8], cluster=client)
    assert "dsink resume" not in str(temporary.value)


def test_a_cluster_with_no_usable_worker_is_an_error_and_not_a_hang(client, images, store, monkeypatch):
    monkeypatch.setattr(task, "holds", lambda *_: False)
    monkeypatch.setattr(loop, "SHORT_WAIT_SECONDS", 0.2)
    with pytest.raises(dsink.StoreError, match=r"no worker can run the job.*does not see the store"):
        dsink.pairwise(images, out=store, cluster=client)
    assert dsink.status(store).state == "failed"


def test_an_adaptive_cluster_grows_from_nothing_and_is_left_with_no_tasks(images, expected, store, on_tile):
    seen, enough = set(), threading.Event()

    def hold(worker, tile):
        seen.add(worker)
        if len(seen) == 3:
            enough.set()
        enough.wait(1)

    on_tile(hold)
    with threads(0) as cluster:
        cluster.adapt(maximum=3, interval="100 ms")
        np.testing.assert_array_equal(dsink.pairwise(images, tile=8, out=store, cluster=cluster).to_numpy(), expected)
        assert len(seen) >= 3
        wait_until(lambda: not cluster.scheduler.tasks)


def test_an_adaptive_cluster_is_shown_all_the_time_that_is_left(digits, store, on_tile):
    on_tile(lambda worker, tile: time.sleep(0.3))  # So 1,275 tiles take over six minutes.
    with threads(1) as cluster, ThreadPoolExecutor() as pool:

        async def wanted():
            return cluster.scheduler.adaptive_target("60s")

        running = pool.submit(dsink.pairwise, digits[:400], tile=8, out=store, cluster=cluster)
        try:
            wait_until(lambda: cluster.sync(wanted) >= 4, 120)
        finally:
            dsink.cancel(store)
        assert "cancelled" in str(running.exception(120))


def test_workers_join_and_leave(images, expected, store, on_tile):
    solved, hurry = Counter(), threading.Event()
    on_tile(lambda worker, tile: (solved.update([worker]), hurry.wait(0.5)))
    with threads(1) as cluster, ThreadPoolExecutor() as pool:
        running = pool.submit(dsink.pairwise, images, tile=8, out=store, cluster=cluster)
        wait_until(lambda: solved[0])
        cluster.scale(2)
        wait_until(lambda: solved[1])
        cluster.sync(cluster.scale_down, [0])
        wait_until(lambda: dsink.status(store).workers == 1)
        hurry.set()
        np.testing.assert_array_equal(running.result().to_numpy(), expected)


def test_jobs_take_turns_on_one_worker(images, expected, tmp_path, on_tile):
    hurry, stores = threading.Event(), [tmp_path / "a.zarr", tmp_path / "b.zarr"]
    on_tile(lambda *_: hurry.wait(0.5))
    with threads(1) as cluster, Client(cluster, set_as_default=False) as client, ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(dsink.pairwise, rows, tile=8, out=store, cluster=client)
            for rows, store in zip((images, images[:72]), stores, strict=True)
        ]
        wait_until(lambda: all(0 < dsink.status(store).tiles_done < 45 for store in stores))
        hurry.set()
        np.testing.assert_array_equal(runs[0].result().to_numpy(), expected)
        np.testing.assert_array_equal(runs[1].result().to_numpy(), expected[:72, :72])


def test_a_foreground_run_can_be_cancelled_from_outside(client, images, store, on_tile, monkeypatch):
    update, looks = loop.Driver._update, []
    is_asked_to_stop = loop.is_asked_to_stop

    def update_only_once(driver):  # As when reports are slow, and so are rare.
        update(driver)
        driver.next_update = math.inf

    def look(*arguments):
        looks.append(time.monotonic())
        return is_asked_to_stop(*arguments)

    monkeypatch.setattr(loop.Driver, "_update", update_only_once)
    monkeypatch.setattr(loop, "is_asked_to_stop", look)
    on_tile(lambda *_: time.sleep(0.3))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(dsink.pairwise, images, tile=8, out=store, cluster=client)
        wait_until(lambda: records(store))
        assert dsink.cancel(store).state == "cancelled"
        with pytest.raises(dsink.JobError, match="cancelled"):
            running.result()
    assert np.diff(looks).min() >= loop.UPDATE_SECONDS  # Each look is a request to the store.


def test_tasks_are_longer_on_a_large_cluster():
    queue = TileQueue(np.ones((1000, 1000), bool))
    assert [len(queue.take(5.0, threads)) for threads in (1, 200, 2000)] == [10, 20, 40]


@pytest.mark.parametrize("seed", range(20))
def test_the_queue_neither_loses_nor_repeats_a_tile(seed):
    rng = np.random.default_rng(seed)
    pending = rng.random((9, 7)) < 0.7
    queue, finished, deaths = TileQueue(pending), [], Counter()
    while queue:
        singly = queue.retries or (None if queue.ordinary else queue.quarantined)
        tiles = [singly.popleft()] if singly else queue.take(rng.uniform(0, 5), 1)
        fate = rng.choice(["finish", "return", "fail", "die"], p=[0.25, 0.15, 0.2, 0.4])
        if fate == "finish":
            finished += tiles
        elif fate == "return":
            queue.give_back(tiles)
        elif fate == "fail":
            queue.note_failure(tiles, "an error")
        else:
            deaths.update(tiles)
            queue.note_death(tiles)
    assert sorted([*finished, *queue.abandoned]) == [Tile(*place) for place in np.argwhere(pending).tolist()]
    assert all(deaths[tile] == MAX_WORKER_DEATHS for tile, cause in queue.abandoned.items() if "died" in cause)
