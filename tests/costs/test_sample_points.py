"""Samples with their own points, as rows on one cost."""

import numpy as np
import pytest

from dsink.costs import Points, SamplePoints
from dsink.costs.metrics import METRICS
from dsink.problem.settings import Settings
from dsink.problem.spec import DistanceSpec
from dsink.solvers.evaluator import Evaluator
from tests.problems import solve_listed


def test_a_row_has_its_weights_on_its_own_points():
    cost = SamplePoints([np.zeros((2, 3)), np.ones((3, 3)), np.ones((1, 3))])
    rows = cost.rows([np.array([2.0, 0.0, 3.0]), np.ones(1)], first=1)
    assert rows.toarray().tolist() == [[0, 0, 2, 0, 3, 0], [0, 0, 0, 0, 0, 1]]
    assert rows.nnz == 3
    with pytest.raises(ValueError, match="one weight for each"):
        cost.rows([np.ones(3), np.ones(2)])


@pytest.mark.parametrize("metric", METRICS)
def test_the_samples_stay_as_they_were_given(metric):
    points = np.random.default_rng(0).standard_normal((9, 2))
    given = points.copy()
    cost = SamplePoints([given], metric)
    every = np.arange(9)
    np.testing.assert_allclose(cost.block(every, every), Points(points, metric).block(every, every), atol=1e-12)
    np.testing.assert_array_equal(given, points)
    np.testing.assert_array_equal(cost.coordinates, points)


def test_equal_samples_on_different_bins_have_a_divergence_of_exactly_zero():
    points = np.random.default_rng(0).standard_normal((9, 2))
    cost = SamplePoints([points, points.copy(), points + 0.5])
    rows = cost.rows([np.full(9, 1 / 9)] * 3)
    evaluator = Evaluator(DistanceSpec(cost, 2.0, Settings(value="divergence", reg=0.3)))
    values = solve_listed(evaluator, rows, rows, np.array([0, 0]), np.array([1, 2])).values
    assert values[0] == 0
    assert values[1] == pytest.approx(0.5, rel=1e-3)
    assert "_whole" not in vars(evaluator.geometry)


def test_samples_whose_points_all_coincide_have_an_exact_distance_of_zero():
    cost = SamplePoints([np.ones((2, 3)), np.ones((1, 3))])
    rows = cost.rows([np.full(2, 0.5), np.ones(1)])
    evaluator = Evaluator(DistanceSpec(cost, 1.0, Settings(value="emd")))
    assert solve_listed(evaluator, rows, rows, np.array([0]), np.array([1])).values.tolist() == [0]
