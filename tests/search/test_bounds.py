"""No lower bound exceeds the true value, so no neighbour is ruled out unseen."""

import numpy as np
import pytest

from dsink import Grid
from dsink.devices import CPU
from dsink.search import backend, low_rank
from dsink.search import bounds as search_bounds
from dsink.search.bounds import Bounds
from dsink.search.dual_loop import Strips
from dsink.solvers.base import never_cancelled
from dsink.solvers.cpu.loops.simd import LANES
from dsink.solvers.cuda import search as cuda
from tests.problems import as_rows, draw, make_evaluator, rows_with, solve_all, true_matrix, weights


def bounds(evaluator, rows):
    """The first bound of every pair, and the second."""
    search = Bounds(evaluator, support=100)
    query, candidate = np.divmod(np.arange(len(rows) ** 2), len(rows))
    with np.errstate(all="ignore"):
        groups = [
            search.group(0, search.evaluator.prepare(as_rows(weights(rows))), as_targets)
            for as_targets in (False, True)
        ]
        first = search.first(*groups, slice(0, len(rows)), np.full(len(rows), -1), never_cancelled)
        second = search.second(*groups, query, candidate, np.full(len(query), np.inf), never_cancelled)
    return np.array([search.backend.device.download(first), second.reshape(len(rows), -1)]) * evaluator.spec.reg


@pytest.fixture(autouse=True)
def bounds_at_any_price(monkeypatch):
    monkeypatch.setattr(search_bounds, "MAX_BOUND_SHARE", np.inf)


@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize("seed", range(24))
def test_no_bound_exceeds_its_value(seed, is_dense, one_card, monkeypatch):
    monkeypatch.setattr(backend, "has_dense_bounds", lambda *_: is_dense)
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
    monkeypatch.setattr(backend, "has_dense_bounds", lambda *_: not kind.startswith("sparse"))
    monkeypatch.setattr(cuda, "MAX_PLANE_BINS", 200)
    cost = Grid((30, 30), "cityblock") if kind == "separable" else np.random.default_rng(0).random((900, 900))
    evaluators = [make_evaluator(cost, value="objective", device=device) for device in (CPU, card)]
    if "no room" in kind:
        monkeypatch.setattr(type(card), "batch_bytes", 2**20)
    expected, found = (bounds(evaluator, rows_with(900, 1, 40, 300, 33, 2))[0] for evaluator in evaluators)
    np.testing.assert_allclose(found, expected, rtol=1e-9 if kind.startswith("sparse") else 1e-5)


@pytest.mark.parametrize(("metric", "lam"), [("euclidean", 9), ("sqeuclidean", 2000)])
def test_bounds_on_real_data_are_true_and_useful_on_any_device(digits, metric, lam, device):
    grid = Grid((8, 8), metric)
    evaluator = make_evaluator(grid, lam=lam, value="objective", device=device)
    true = true_matrix(digits[:3], grid.block(np.arange(64), np.arange(64)), evaluator.spec.reg, "objective")
    found = bounds(evaluator, digits[:3])
    assert (found <= true).all() and (found[0].diagonal() > 0.98 * true.diagonal()).all()


@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_no_bound_on_a_transport_cost_exceeds_the_exact_distance(seed, is_dense, monkeypatch):
    monkeypatch.setattr(backend, "has_dense_bounds", lambda *_: is_dense)
    rows, cost, _, _, _ = draw(800 + seed, 4)
    evaluator = make_evaluator(cost, value="emd")
    monkeypatch.setattr(type(evaluator.spec), "is_exact_on_line", False)
    found = bounds(evaluator, rows)
    assert (
        not np.isnan(found).any() and not (found > solve_all(evaluator, rows)[0] + 1e-9 * evaluator.spec.median).any()
    )


@pytest.mark.parametrize(("value", "share"), [("divergence", 0.75), ("emd", 0.9)])
def test_the_second_bound_is_nearly_the_value(digits, value, share):
    evaluator = make_evaluator(Grid((8, 8)), value=value)
    true = solve_all(evaluator, digits[:12])[0]
    first, second = bounds(evaluator, digits[:12]).sum(axis=(1, 2)) / true.sum()
    assert first < share < second <= 1


def test_the_bins_of_a_strip_of_the_kernel_are_near_each_other():
    places = Strips.of(make_evaluator(Grid((28, 28))).geometry).places
    assert sorted(places) == [*range(784)]
    strips = np.indices((28, 28)).reshape(2, -1)[:, np.argsort(places)].reshape(2, -1, LANES)
    assert np.ptp(strips, axis=2).max(axis=0).mean() < 1.5 * LANES**0.5


def test_low_rank_bounds_are_below_the_planes_and_near_them(digits, monkeypatch):
    rows = np.kron(digits[:150], np.ones((2, 2))) ** 2
    evaluator = make_evaluator(Grid((16, 16)), value="divergence")
    search = Bounds(evaluator, support=100)
    monkeypatch.setattr(search_bounds, "MIN_LOW_RANK_ROWS", 1)
    monkeypatch.setattr(low_rank, "RANK", 60)
    group = search.group(0, search.evaluator.prepare(as_rows(weights(rows))), True)
    found = group.low_rank.against(group.dual_bounds[:50], group.offsets[:50], slice(20, 150))
    exact = (group.rows.weights @ group.dual_bounds.planes.T.astype(float) - group.offsets - group.offsets[:, None])[
        :50, 20:
    ]
    assert (found <= exact).all() and np.mean(exact - found) < 0.1 * exact.mean()

    noise = np.random.default_rng(0).random((150, 256)) ** 8
    rough = Bounds(make_evaluator(1 - np.eye(256), value="divergence"), support=100)
    assert rough.group(0, rough.evaluator.prepare(as_rows(weights(noise))), True).low_rank is None
