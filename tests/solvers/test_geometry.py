"""The cost on a device."""

import numpy as np
import pytest

from dsink import Grid, Points
from dsink.costs import Matrix
from dsink.solvers.geometry import Geometry
from tests.emulation.machine import Machine, needs_compiler
from tests.problems import make_evaluator, rows_with, solve_all

RNG = np.random.default_rng(0)
TWINS = np.vstack([RNG.standard_normal((15, 20))] * 2) + 1e-9 * RNG.standard_normal((30, 20)) + 100
COSTS = [
    *(Grid((5, 6), metric, (1, 0.3)) for metric in ("euclidean", "sqeuclidean", "cityblock")),
    *(Points(TWINS, metric) for metric in ("euclidean", "sqeuclidean", "cityblock", "cosine", "correlation")),
    Points(TWINS[:, :3] - 100, "cosine"),
    Matrix(np.where(RNG.random((30, 30)) < 0.1, np.inf, RNG.random((30, 30)))),
]


@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize("cost", COSTS, ids=lambda cost: f"{type(cost).__name__}-{getattr(cost, 'metric', '')}")
def test_blocks_are_those_of_the_host(device, cost, kept, monkeypatch):
    if not kept:
        monkeypatch.setattr(Geometry, "whole_on", lambda *_: None)
    rows, columns = np.array([[3, 18, 0, 3], [29, 1, 2, 4]]), np.array([[18, 3, 7], [14, 16, 29]])
    found = device.download(Geometry(cost, 0.5).blocks_on(device, rows, columns))
    np.testing.assert_allclose(found, [cost.block(*bins) / 0.5 for bins in zip(rows, columns, strict=True)], rtol=1e-9)


@pytest.mark.parametrize("room", [True, False])
def test_a_block_of_several_tiles_is_right_whether_or_not_the_card_keeps_the_points(card, room):
    cost = Points(RNG.standard_normal((3000, 11)), "cosine")
    rows, columns = RNG.permutation(3000)[:65], RNG.permutation(3000)[:130]
    card.card.thread.batch_bytes = cost.coordinates.nbytes - (not room)
    found = card.download(Geometry(cost, 0.5).block_on(card, rows, columns, np.float32))
    np.testing.assert_allclose(found, cost.block(rows, columns) / 0.5, rtol=1e-6, atol=1e-14)


@needs_compiler
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("block_per_pair", {}),
        ("batched", {}),
        ("last_resort", {}),
        (None, {"value": "independence"}),
        (None, {"alpha": 0.3}),
        (None, {"unbalanced": 1.0}),
    ],
)
def test_the_cost_crosses_the_bus_once(method, settings):
    machine, rows = Machine(), rows_with(100, 20, 20)
    evaluator = make_evaluator(RNG.random((100, 100)), device=machine.device(), method=method, **settings)
    solve_all(evaluator, rows)
    assert sum(size >= 4 * 100**2 for size in machine.uploads) == 1
    machine.uploads.clear()
    solve_all(evaluator, rows[:, ::-1])
    assert max(machine.uploads) < 8 * 20**2


@needs_compiler
def test_a_large_vocabulary_sends_only_its_points():
    machine, points = Machine(memory=2**29), Points(RNG.standard_normal((6000, 16)))
    evaluator = make_evaluator(points, reg=1.0, device=machine.device())
    for rows in (rows_with(6000, 50, 60), rows_with(6000, 40, 70)):
        assert not solve_all(evaluator, rows)[1].any()
    assert [size for size in machine.uploads if size > 4000] == [points.coordinates.nbytes]
    assert machine.cards[0].peak < 2e6
