"""No lower bound exceeds the true value, so no neighbour is ruled out unseen."""

import numpy as np
import pytest

from dsink import Grid
from dsink.search import knn
from dsink.search.bounds import DenseDualBounds, SparseDualBounds
from dsink.solvers.base import never_cancelled
from tests.problems import draw, make_evaluator, solve_all, true_matrix, weights


def bounds(evaluator, rows):
    search = knn.KnnSearch(evaluator, against_itself=False)
    with np.errstate(all="ignore"):
        groups = [search.group(0, weights(rows), as_targets, never_cancelled) for as_targets in (False, True)]
        return search.lower_bounds(*groups, never_cancelled)


@pytest.mark.parametrize("kind", [DenseDualBounds, SparseDualBounds])
@pytest.mark.parametrize("seed", range(24))
def test_no_bound_exceeds_its_value(seed, kind, monkeypatch):
    monkeypatch.setattr(knn, "dual_bounds_for", lambda _: kind)
    rows, cost, lam, _, _ = draw(700 + seed, 4)
    value = ("objective", "divergence")[seed % 2]
    exact = make_evaluator(cost, lam=lam, value=value, dtype="float64", tol=1e-11)
    found = bounds(make_evaluator(cost, lam=lam, value=value), rows)
    assert not np.isnan(found).any() and not (found > solve_all(exact, rows)[0] + 1e-9 * exact.spec.median).any()


@pytest.mark.parametrize(("metric", "lam"), [("euclidean", 9), ("sqeuclidean", 2000)])
def test_bounds_on_real_data_are_true_and_useful_on_any_device(digits, metric, lam, device):
    grid = Grid((8, 8), metric)
    evaluator = make_evaluator(grid, lam=lam, value="objective", device=device)
    true = true_matrix(digits[:3], grid.block(np.arange(64), np.arange(64)), evaluator.spec.reg, "objective")
    found = bounds(evaluator, digits[:3])
    assert (found <= true).all() and (found.diagonal() > 0.98 * true.diagonal()).all()
