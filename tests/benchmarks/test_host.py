"""How often a whole job of digits turns to the card. The times of `host.py` are no test's business."""

import numpy as np
import pytest

import dsink
from dsink.kinds import open_store
from dsink.kinds.matrix.solve import MatrixSolver
from dsink.solvers.base import never_cancelled
from dsink.solvers.evaluator import Evaluator
from dsink.storage.files import files_at
from dsink.tiling import Tile, tiles_in
from tests.benchmarks import host
from tests.emulation.free import FreeMachine

IMAGES = np.random.default_rng(0).random((1536, 28, 28)) < 0.19  # As full as digits are.


@pytest.mark.parametrize("value", ["sinkhorn", "divergence"])
def test_a_tile_takes_few_launches_and_waits_and_nothing_is_uploaded_for_each_pair(value):
    spent = host.with_free_solve(IMAGES, tile=512, value=value)
    assert spent.tiles == 6
    assert spent.launches <= 5 * spent.tiles and spent.synchronisations <= 3 * spent.tiles
    stored_once = 8 * (IMAGES > 0).sum() + 4 * IMAGES[0].size ** 2  # The rows, and the cost.
    assert spent.uploaded_bytes <= stored_once + 1.5 * spent.pairs
    assert spent.downloaded_bytes <= 8.5 * spent.tiles * 512**2  # A value and its mirror.


@pytest.fixture
def context(store):
    with FreeMachine().installed() as machine:
        dsink.pairwise(IMAGES[:256], out=store, tile=16, workers=1, device="gpu")
        for record in store.glob("work/tiles/*"):
            record.unlink()
        machine.launches.clear()
        opened = open_store(files_at(store))
        yield MatrixSolver(opened.inputs, Evaluator(opened.inputs.spec(), machine.device()), opened.tiles, 0), machine


def test_two_launches_cover_a_row_of_small_tiles_and_the_next_are_queued_before_it_is_read(context):
    context, machine = context
    tiles = dict.fromkeys(tiles_in(context.tiles.tiling.tiles_to_solve()), False)
    solving = context.solve(tiles, never_cancelled)
    assert next(solving)[0] == Tile(0, 0) and len(machine.launches) == 2 * 2
    assert [tile for tile, *_ in solving] == [*tiles][1:] and len(machine.launches) == 2 * 16


def test_a_task_that_stops_early_stops_the_launch_that_it_has_queued(context, monkeypatch):
    context, _ = context
    stopped = []
    monkeypatch.setattr(context.evaluator.device.card, "overwrite_now", lambda *given: stopped.append(given))
    solving = context.solve({Tile(0, 0): False, Tile(1, 1): False}, never_cancelled)
    next(solving)
    solving.close()
    assert len(stopped) == 1
