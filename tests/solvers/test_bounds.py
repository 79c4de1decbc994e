"""No lower bound exceeds the true value, so no neighbour is ruled out unseen."""

import numpy as np
import pytest

from dsink import Grid
from dsink.solvers import neighbors
from dsink.solvers.neighbors.bounds import SparsePlanes, WholePlanes
from tests.problems import draw, make_solver, solve_all, true_matrix, weights


def bounds(solver, rows):
    search, nothing = neighbors.Search(solver, itself=False), lambda: None
    with np.errstate(all="ignore"):
        return search.bounds(*(search.group(0, weights(rows), side, nothing) for side in (False, True)), nothing)


@pytest.mark.parametrize("planes", [WholePlanes, SparsePlanes])
@pytest.mark.parametrize("seed", range(24))
def test_no_bound_exceeds_its_value(seed, planes, monkeypatch):
    monkeypatch.setattr(neighbors, "planes_for", lambda _: planes)
    rows, cost, lam, _, _ = draw(700 + seed, 4)
    value = ("objective", "divergence")[seed % 2]
    exact = make_solver(cost, lam=lam, value=value, dtype="float64", tol=1e-11)
    found = bounds(make_solver(cost, lam=lam, value=value), rows)
    assert not np.isnan(found).any() and not (found > solve_all(exact, rows)[0] + 1e-9 * exact.spec.median).any()


@pytest.mark.parametrize(("metric", "lam"), [("euclidean", 9), ("sqeuclidean", 2000)])
def test_bounds_on_real_data_are_true_and_useful_on_any_device(digits, metric, lam, device):
    grid = Grid((8, 8), metric)
    solver = make_solver(grid, lam=lam, value="objective", solver={"device": device})
    true = true_matrix(digits[:3], grid.block(np.arange(64), np.arange(64)), solver.spec.reg, "objective")
    found = bounds(solver, digits[:3])
    assert (found <= true).all() and (found.diagonal() > 0.98 * true.diagonal()).all()
