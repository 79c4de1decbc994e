"""No lower bound exceeds the true value, so no neighbour is ruled out unseen."""

import numpy as np
import pytest

from dsink import Grid
from dsink.devices import CPU
from dsink.search import backend, knn
from dsink.solvers.base import never_cancelled
from dsink.solvers.cuda import search as cuda
from tests.problems import draw, make_evaluator, rows_with, solve_all, true_matrix, weights


def bounds(evaluator, rows):
    search = knn.KnnSearch(evaluator, against_itself=False)
    with np.errstate(all="ignore"):
        groups = [search.group(0, weights(rows), as_targets, never_cancelled) for as_targets in (False, True)]
        return evaluator.device.download(search.lower_bounds(*groups, never_cancelled)) * evaluator.spec.reg


@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize("seed", range(24))
def test_no_bound_exceeds_its_value(seed, is_dense, one_card, monkeypatch):
    monkeypatch.setattr(backend, "has_dense_bounds", lambda _: is_dense)
    monkeypatch.setattr(cuda, "MAX_PLANE_BINS", 17)
    rows, cost, lam, _, _ = draw(700 + seed, 4)
    value = ("objective", "divergence")[seed % 2]
    exact = make_evaluator(cost, lam=lam, value=value, dtype="float64", tol=1e-11)
    true = solve_all(exact, rows)[0]
    for device in (CPU, one_card):
        found = bounds(make_evaluator(cost, lam=lam, value=value, device=device), rows)
        assert not np.isnan(found).any() and not (found > true + 1e-9 * exact.spec.median).any()


@pytest.mark.parametrize("kind", ["dense", "separable", "sparse", "sparse, with no room for the cost"])
def test_a_cards_bounds_are_those_of_the_host(kind, card, monkeypatch):
    monkeypatch.setattr(backend, "has_dense_bounds", lambda _: not kind.startswith("sparse"))
    monkeypatch.setattr(cuda, "MAX_PLANE_BINS", 200)
    cost = Grid((30, 30), "cityblock") if kind == "separable" else np.random.default_rng(0).random((900, 900))
    evaluators = [make_evaluator(cost, value="objective", device=device) for device in (CPU, card)]
    if "no room" in kind:
        monkeypatch.setattr(type(card), "batch_bytes", 2**20)
    expected, found = (bounds(evaluator, rows_with(900, 1, 40, 300, 33, 2)) for evaluator in evaluators)
    np.testing.assert_allclose(found, expected, rtol=1e-9 if kind.startswith("sparse") else 1e-5)


@pytest.mark.parametrize(("metric", "lam"), [("euclidean", 9), ("sqeuclidean", 2000)])
def test_bounds_on_real_data_are_true_and_useful_on_any_device(digits, metric, lam, device):
    grid = Grid((8, 8), metric)
    evaluator = make_evaluator(grid, lam=lam, value="objective", device=device)
    true = true_matrix(digits[:3], grid.block(np.arange(64), np.arange(64)), evaluator.spec.reg, "objective")
    found = bounds(evaluator, digits[:3])
    assert (found <= true).all() and (found.diagonal() > 0.98 * true.diagonal()).all()
