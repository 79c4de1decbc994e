"""The self terms of histograms, whose stopping rule far bins do not tighten."""

from contextlib import suppress

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import dsink
from tests.problems import MASSES, make_evaluator, random_cost, random_rows, self_terms, weights

SYMMETRIC_COSTS = ("line", "squared", "clusters", "far clusters", "outlier", "banded", "random")


def true_self_term(a, cost, reg):
    """By steps to the mean of f and g, on logarithms. None if they do not converge."""
    kept = a > 0
    a = a[kept]
    log_terms = np.log(a) - cost[np.ix_(kept, kept)] / reg
    f = np.zeros(len(a))
    for _ in range(300):
        g = -logsumexp(log_terms + f, axis=1)
        if np.abs(f - g).max() < 1e-9:
            return reg * a @ (f + g)
        f = (f + g) / 2
    return None


def shares_of_the_tolerance(seed, device, methods):
    rng = np.random.default_rng(seed)
    bins = int(rng.integers(4, 90))
    cost = random_cost(rng, SYMMETRIC_COSTS[seed % len(SYMMETRIC_COSTS)], bins)
    cost = (cost + cost.T) / 2
    if seed % 3 == 0:
        cost += np.diag(rng.random(bins)) * cost[np.isfinite(cost)].mean()
    rows = random_rows(rng, rng.choice([*MASSES, "spiky"]), 3, bins)
    lam = 10 ** rng.uniform(-0.5, 2.5)
    for method in methods:
        with suppress(dsink.InputError):  # Some of these costs have a median that stands for "forbidden".
            evaluator = make_evaluator(cost, lam=lam, value="divergence", device=device, method=method)
            for row, found in zip(rows, self_terms(evaluator, weights(rows)), strict=True):
                if (true := true_self_term(row / row.sum(), cost, evaluator.spec.reg)) is not None:
                    yield abs(found - true) / (0.25e-4 * evaluator.spec.median)


def test_each_is_within_its_share_of_the_promise(device):
    methods = ("slab", "batched") if device.is_host else ("block_per_pair", "batched")
    shares = [share for seed in range(14) for share in shares_of_the_tolerance(seed, device, methods)]
    assert len(shares) > 50
    assert np.max(shares) <= 1


@pytest.mark.parametrize("filled", [0.1, 0.9])
def test_outliers_leave_them_to_the_first_solver(filled, caplog):
    rng = np.random.default_rng(0)
    points = rng.standard_t(4, (600, 3))
    evaluator = make_evaluator(cdist(points, points, "sqeuclidean"), value="divergence")
    with caplog.at_level("DEBUG", "dsink.solvers.chain"):
        self_terms(evaluator, weights(rng.random((40, 600)) < filled))
    assert [record.args[1:3] for record in caplog.records] == [(40, 40)]
