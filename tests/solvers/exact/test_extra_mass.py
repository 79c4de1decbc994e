"""The exact distance between unequal totals, against linear programming."""

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.spatial.distance import cdist

import dsink
from tests.problems import draw, make_evaluator, solve_all


def programmed(a, b, cost, price):
    """No bin gives or takes more than it has, and the smaller total is moved. NaN if that cannot be done."""
    n, m = cost.shape
    marginals = np.vstack([np.kron(np.eye(n), np.ones(m)), np.kron(np.ones(n), np.eye(m))])
    bounds = [(0, 0 if np.isinf(entry) else None) for entry in cost.flat]
    scale = np.median(cost[np.isfinite(cost)]) or 1
    prices = np.nan_to_num(cost / scale, posinf=0).ravel()
    found = linprog(
        prices,
        marginals,
        np.r_[a, b],
        np.ones((1, n * m)),
        [min(a.sum(), b.sum())],
        bounds,
        options={"presolve": False},
    )
    return found.fun * scale + price * abs(a.sum() - b.sum()) if found.success else np.nan


@pytest.mark.parametrize("seed", range(30))
def test_random_histograms(seed, monkeypatch):
    monkeypatch.setattr("dsink.solvers.exact.extra_mass.BALANCED_ENTRIES", 100)
    rows, cost, *_ = draw(seed, 3)
    rows *= np.array([[1], [1], [2.5]]) / rows.sum(axis=1, keepdims=True)
    median = np.median(cost[np.isfinite(cost)])
    price = seed % 3 * median
    true = [[programmed(a, b, cost, price) for b in rows] for a in rows]
    found = solve_all(make_evaluator(cost, value="emd", extra_mass=price), rows)[0]
    np.testing.assert_allclose(found, true, rtol=1e-5, atol=1e-5 * median)


def test_jets_keep_their_momenta_in_a_matrix_a_search_and_a_plan():
    rng = np.random.default_rng(0)
    jets = [rng.normal(0, 0.3, (size, 2)) for size in (5, 9, 1, 12)]
    momenta = [rng.exponential(40, len(jet)) for jet in jets]
    clouds = dsink.Clouds(jets, weights=momenta)
    both = [*zip(jets, momenta, strict=True)]
    true = np.array([[programmed(a, b, cdist(x, y), 0.4) for y, b in both] for x, a in both])
    job = {"cost": "euclidean", "value": "emd", "extra_mass": 0.4, "workers": 1}
    result = dsink.pairwise(clouds, **job)
    np.testing.assert_allclose(result.to_numpy(), true, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(dsink.neighbors(clouds, k=2, **job).indices, true.argsort()[:, 1:3])
    plan = result.plan(0, 1).toarray()
    totals = momenta[0].sum(), momenta[1].sum()
    assert plan.sum() == pytest.approx(min(totals)) and dsink.verify(result.path).ok
    assert (plan * cdist(*jets[:2])).sum() + 0.4 * np.ptp(totals) == pytest.approx(true[0, 1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"extra_mass": 1}, "only to value 'emd'"), ({"value": "emd", "extra_mass": -1}, "extra_mass must be")],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(dsink.InputError, match=message):
        dsink.distance([1, 0], [0, 2], cost=dsink.Grid(2), **settings)
