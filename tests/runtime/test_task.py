import numpy as np
import pytest

import dsink
from dsink.runtime.driver.tile_queue import TileQueue
from dsink.runtime.worker.task import TaskSpec, solve_tiles
from dsink.storage.files import files_at
from dsink.storage.lease import lease
from dsink.storage.store import Store
from dsink.tiling import Tile
from tests.processes import chunks, records


@pytest.fixture
def opened(digits, client, store):
    dsink.pairwise(digits[:8], tile=4, out=store, cluster=client)
    return Store.open(files_at(store))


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


def test_tasks_grow_with_the_rate_and_shrink_near_the_end():
    queue = TileQueue(np.ones((40, 40), bool))
    tasks = [queue.take(rate=0, threads=2)]
    while queue:
        tasks.append(queue.take(rate=20, threads=2))
    assert [len(tasks[place]) for place in (0, 1, -1)] == [1, 40, 1]
    assert [tile for task in tasks for tile in task] == [*np.ndindex(40, 40)]
