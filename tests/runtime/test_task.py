import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

import dsink
from dsink.kinds import open_store
from dsink.problem.sizing import default_cloud_tile
from dsink.runtime import task, writer
from dsink.runtime.driver.loop import Driver
from dsink.runtime.driver.tile_queue import TileQueue
from dsink.runtime.task import TaskSpec, solve_tiles
from dsink.solvers.dispatch import Dispatcher
from dsink.storage.files import files_at
from dsink.storage.lease import lease, live_holder
from dsink.storage.records import Solved
from dsink.tiling import Tile, Tiling
from tests.processes import chunks, records, wait_until


@pytest.fixture
def opened(digits, client, store):
    dsink.pairwise(digits[:8], tile=4, out=store, cluster=client)
    return open_store(files_at(store))


def test_a_task_that_runs_twice_solves_once(opened, store):
    expected = chunks(store)
    opened.tiles.discard(Tile(0, 1))
    with lease(opened.files) as token:
        spec = TaskSpec(str(store), opened.manifest.job_id, token, "cpu")
        reports = [solve_tiles(spec, [Tile(0, 0), Tile(0, 1)]) for _ in range(2)]
    assert [(report.solved, len(report.finished)) for report in reports] == [(1, 2), (0, 2)]
    assert chunks(store) == expected


def test_a_late_task_cannot_spoil_an_overwritten_store(opened, digits, client, store):
    with lease(opened.files) as token:
        late = TaskSpec(str(store), opened.manifest.job_id, token, "cpu")
        solve_tiles(late, [Tile(0, 0)])  # the worker now has the old job's rows
    dsink.pairwise(digits[8:16], tile=4, out=store, overwrite=True, cluster=client)
    before = chunks(store), records(store)
    assert not solve_tiles(late, [Tile(0, 1)]).finished
    assert (chunks(store), records(store)) == before


def interrupt_while_solving(solve, digits, store, monkeypatch):
    """Run a job whose solver is `solve`, and press Ctrl-C once that has begun."""
    has_begun = threading.Event()
    hand_out = Driver._hand_out

    def hand_out_and_interrupt(driver):
        hand_out(driver)
        assert has_begun.wait(60)
        raise KeyboardInterrupt

    def run(evaluator, batch, stop, check_cancelled, failed=None):
        has_begun.set()
        solve(check_cancelled)

    monkeypatch.setattr(Driver, "_hand_out", hand_out_and_interrupt)
    monkeypatch.setattr(Dispatcher, "solve", run)
    with pytest.raises(KeyboardInterrupt):
        dsink.pairwise(digits[:4], out=store, workers=1)


def test_ctrl_c_stops_a_solver_while_the_run_still_has_its_lease(digits, store, monkeypatch):
    had_lease = []

    def solve(check_cancelled):
        try:
            while True:
                check_cancelled()
                time.sleep(0.001)
        finally:
            had_lease.append(live_holder(files_at(store)) is not None)

    monkeypatch.setattr("dsink.runtime.clusters.local.TASK_END_SECONDS", 60)
    interrupt_while_solving(solve, digits, store, monkeypatch)
    assert had_lease == [True]


def test_ctrl_c_does_not_wait_for_a_solver_in_a_long_library_call(digits, store, monkeypatch):
    has_returned = threading.Event()
    outlasted_the_job = []

    def solve(check_cancelled):
        outlasted_the_job.append(has_returned.wait(20))  # Dask alone would wait for 30 s.
        check_cancelled()

    interrupt_while_solving(solve, digits, store, monkeypatch)
    has_returned.set()
    assert wait_until(lambda: outlasted_the_job) == [True]


def test_tasks_grow_with_the_rate_and_shrink_near_the_end():
    queue = TileQueue(np.ones((40, 40), bool))
    tasks = [queue.take(rate=0, threads=2)]
    while queue:
        tasks.append(queue.take(rate=20, threads=2))
    assert [len(tasks[place]) for place in (0, 1, -1)] == [32, 40, 1]
    assert [tile for tiles in tasks for tile in tiles] == [*np.ndindex(40, 40)]


@pytest.mark.parametrize("ordered", [False, True])
def test_workers_end_together_when_clouds_differ_thirtyfold(ordered):
    sizes = np.random.default_rng(0).choice([200, 6000], 300, p=[0.9, 0.1])
    sizes = np.sort(sizes) if ordered else sizes
    tiling = Tiling((300, 300), default_cloud_tile(sizes, sizes, sizes.mean() ** 2), mirrored=True)
    seconds = tiling.plan_entries(sizes, sizes) / 1e8
    queue = TileQueue(tiling.tiles_to_solve(), seconds)
    rate = 1 / seconds[tiling.tiles_to_solve()].mean()
    clocks = np.zeros(8)
    tasks = []
    while queue:
        tasks.append(sum(seconds[tile] for tile in queue.take(rate, len(clocks))))
        clocks[clocks.argmin()] += tasks[-1]
    assert max(tasks) <= 5 and clocks.max() < 1.02 * clocks.mean()


def test_a_small_job_on_unequal_clouds_has_many_pairs_in_a_tile():
    sizes = np.geomspace(80, 2500, 40).astype(int)
    assert default_cloud_tile(sizes, sizes, sizes.mean() ** 2) == 4


def test_a_fast_worker_ends_a_job_in_a_few_tasks():
    queue = TileQueue(np.triu(np.ones((20, 20), bool)))
    tasks = [queue.take(rate=0, threads=2) for _ in range(4)]
    while queue:
        tasks.append(queue.take(rate=200, threads=2))
    assert min(map(len, tasks[:4])) > 16 and len(tasks) <= 12


def test_two_threads_share_the_last_two_tiles():
    queue = TileQueue(np.ones((1, 2), bool))
    assert [len(queue.take(rate=10, threads=2)) for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(("is_first", "solved"), [(True, 1), (False, 3)])
def test_a_slow_cpu_hands_back_most_of_its_first_task(opened, store, monkeypatch, is_first, solved):
    monkeypatch.setattr(task, "FIRST_TASK_SECONDS", 0)
    monkeypatch.setattr(task, "OVERRUN_SECONDS", 1000)
    tiles = [Tile(0, 0), Tile(0, 1), Tile(1, 1)]
    for tile in tiles:
        opened.tiles.discard(tile)
    with lease(opened.files) as token:
        report = solve_tiles(TaskSpec(str(store), opened.manifest.job_id, token, "cpu"), tiles, is_first)
    assert [*report.finished] == tiles[:solved] and len(records(store)) == solved


def test_the_writer_groups_tiles_and_holds_two_groups_at_most(monkeypatch):
    monkeypatch.setattr(writer, "GATHER_SECONDS", 1000)
    added, groups, disk = [], [], threading.Event()

    def write(group):
        assert disk.wait(60)
        groups.append([solved.tile.column for solved in group])
        return {solved.tile: "its record" for solved in group}

    def solve():
        with writer.TileWriter(write, tile_bytes=writer.GROUP_BYTES // 3) as tiles:
            for column in range(7):
                added.append(column)
                tiles.add(Solved(Tile(0, column), None, None))
        return tiles.finished

    with ThreadPoolExecutor() as pool:
        solving = pool.submit(solve)
        wait_until(lambda: len(added) >= 6)
        time.sleep(0.05)
        assert len(added) == 6
        disk.set()
        assert len(solving.result()) == 7
    assert groups == [[0, 1, 2], [3, 4, 5], [6]]


def test_a_failed_write_stops_the_solver_and_a_failed_solver_loses_no_tile():
    def refuse(group):
        raise dsink.StoreError("the disk is full")

    with pytest.raises(dsink.StoreError, match="full"), writer.TileWriter(refuse, writer.GROUP_BYTES) as tiles:
        for column in count():
            tiles.add(Solved(Tile(0, column), None, None))
    tiles = writer.TileWriter(lambda group: {solved.tile: "its record" for solved in group}, tile_bytes=1)
    with pytest.raises(FloatingPointError), tiles:
        tiles.add(Solved(Tile(0, 0), None, None))
        raise FloatingPointError
    assert [*tiles.finished] == [Tile(0, 0)]
