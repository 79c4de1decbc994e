"""Grids solved axis by axis."""

import tracemalloc

import numpy as np
import pytest

from dsink import Grid
from dsink.solvers.geometry import Geometry
from dsink.solvers.kernels import SeparableKernel
from tests.problems import assert_promise, make_evaluator, random_rows, solve_all, true_matrix

GRIDS = [
    Grid((5, 7), "sqeuclidean", (1, 0.3)),
    Grid((3, 4, 2), "cityblock", (2, 1, 5)),
    Grid((2, 3, 1, 4), "sqeuclidean"),
    Grid((6, 1), "cityblock"),
    Grid(9, "sqeuclidean"),
]


def whole(grid):
    return grid.block(np.arange(grid.bins), np.arange(grid.bins))


@pytest.fixture
def always_separable(monkeypatch):
    monkeypatch.setattr(SeparableKernel, "is_faster", lambda *_: True)


@pytest.mark.parametrize("grid", GRIDS, ids=repr)
def test_the_operator_is_the_dense_kernel(grid, device):
    cost, (u, v) = whole(grid) / 2, np.random.default_rng(0).random((2, 3, grid.bins))
    kernel = SeparableKernel.of(Geometry(grid, 2.0), np.float64, device)
    np.testing.assert_allclose(device.download(kernel.to_targets(device.upload(u))), u @ np.exp(-cost))
    np.testing.assert_allclose(device.download(kernel.to_sources(device.upload(v))), v @ np.exp(-cost).T)
    np.testing.assert_allclose(device.download(kernel.costs_to_targets(device.upload(u))), u @ (np.exp(-cost) * cost))
    np.testing.assert_allclose(kernel.cost_ranges, np.ptp(cost, axis=0))


@pytest.mark.parametrize("seed", range(15))
def test_values_keep_the_promise_where_the_kernel_underflows(seed, device, always_separable):
    rng, grid = np.random.default_rng(seed), GRIDS[seed % 5]
    rows = random_rows(rng, rng.choice(["flat", "sparse", "peaked", "one-bin", "30 orders"]), 2, grid.bins)
    lam, value = [9, 60, 500][seed % 3], str(rng.choice(["sinkhorn", "objective", "divergence"]))
    evaluator = make_evaluator(grid, lam=lam, value=value, method="batched", device=device)
    assert_promise(
        solve_all(evaluator, rows)[0], true_matrix(rows, whole(grid), evaluator.spec.reg, value), whole(grid)
    )


def test_it_is_chosen_only_where_it_saves_work():
    assert SeparableKernel.is_faster(Grid((64, 64), "sqeuclidean"), 4096, 4096)
    assert SeparableKernel.is_faster(Grid((32, 32, 32), "cityblock"), 9000, 9000)
    assert not SeparableKernel.is_faster(Grid((64, 64), "sqeuclidean"), 300, 300)
    assert not SeparableKernel.is_faster(Grid((64, 64), "euclidean"), 4096, 4096)
    assert not SeparableKernel.is_faster(Grid(10**6, "cityblock"), 10**6, 10**6)


def test_a_large_grid_needs_no_large_matrix():
    """Between product histograms the value is the sum of the axes' values."""
    rng, line = np.random.default_rng(0), whole(Grid(24, "sqeuclidean"))
    a, b = rng.random((2, 3, 24)) + 0.1
    evaluator = make_evaluator(Grid((24, 24, 24), "sqeuclidean"), reg=20.0, method="batched")
    tracemalloc.start()
    found = solve_all(evaluator, *(np.einsum("i,j,k->ijk", *side).reshape(1, -1) for side in (a, b)))[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert found.item() == pytest.approx(np.trace(true_matrix(a, line, 20.0, others=b)), rel=1e-3)
