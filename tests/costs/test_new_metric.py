"""A metric that defines only its blocks and its ceiling gives right values, and is never taken for another."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import dsink
from dsink.costs.metrics import METRICS, Metric
from tests.emulation.machine import Machine, needs_compiler
from tests.problems import assert_promise, on_joined_points, true_matrix

RNG = np.random.default_rng(0)
SAMPLES = [RNG.standard_normal((size, 3)) + shift for size, shift in [(5, 0), (9, 1), (7, 0.3), (1, 2)]]


class Chebyshev(Metric):
    name = "chebyshev"

    def blocks(self, first, points, columns):
        return lambda down, across: cdist(first[down], points[columns[across]], self.name)

    def ceiling(self, points):
        return float(np.ptp(points, axis=0).max())


@pytest.fixture(autouse=True)
def chebyshev(monkeypatch):
    monkeypatch.setitem(METRICS, Chebyshev.name, Chebyshev())


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=needs_compiler)])
def test_clouds_and_points_get_its_values(device):
    rows, cost = on_joined_points(SAMPLES, [np.ones((1, len(sample))) for sample in SAMPLES], "chebyshev")
    true = true_matrix(rows, cost, 0.4, "divergence")
    options = {"reg": 0.4, "value": "divergence", "device": device}
    with Machine().installed():
        of_clouds = dsink.pairwise(dsink.Clouds(SAMPLES), cost="chebyshev", **options)
        of_points = dsink.pairwise(rows, cost=dsink.Points(np.concatenate(SAMPLES), "chebyshev"), **options)
    assert_promise(of_clouds.to_numpy(), true, cost)
    assert_promise(of_points.to_numpy(), true, cost)


def test_a_search_takes_no_bound_that_it_does_not_have():
    clouds = dsink.Clouds(SAMPLES)
    matrix = dsink.pairwise(clouds, cost="chebyshev", reg=0.4).to_numpy() + np.diag(np.full(len(SAMPLES), np.inf))
    assert dsink.neighbors(clouds, k=1, cost="chebyshev", reg=0.4).indices[:, 0].tolist() == [*matrix.argmin(axis=1)]


@pytest.mark.parametrize("make", [dsink.Features, lambda name: dsink.Grid((3, 3), name)])
def test_a_cost_that_cannot_compute_it_refuses_it(make):
    with pytest.raises(dsink.InputError, match="has no metric 'chebyshev'"):
        make("chebyshev")
