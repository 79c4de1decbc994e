"""The compiled sums of clouds' costs, alone and against SciPy's costs."""

import numpy as np
import pytest

import dsink
from dsink.costs import SamplePoints
from dsink.solvers.base import never_cancelled
from dsink.solvers.cpu.mean_costs import MeanCostSolver
from tests.problems import make_evaluator, on_joined_points


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cityblock", "cosine", "correlation"])
@pytest.mark.parametrize("features", [3, 40])
def test_weighted_samples_of_any_size_far_from_the_origin(metric, features):
    rng = np.random.default_rng(features)
    samples = [rng.standard_t(2, (size, features)) + 1e4 for size in (70, 1, 8, 15, 16, 17, 33)]
    masses = [rng.dirichlet(np.ones(len(points))) for points in samples]
    cost = SamplePoints(samples, metric)
    evaluator = make_evaluator(cost, value="energy")
    rows = cost.rows(masses)
    batch = evaluator.batch(rows, rows, *np.indices((7, 7)).reshape(2, -1))
    found = MeanCostSolver().solve(batch, evaluator.stop, never_cancelled).values * evaluator.spec.reg
    joined, costs = on_joined_points(samples, masses, metric)
    np.testing.assert_allclose(found, 2 * (joined @ costs @ joined.T).ravel(), rtol=1e-7, atol=1e-15)


@pytest.mark.parametrize(("metric", "solver"), [("euclidean", "cpu.mean_costs"), ("haversine", "exact.independence")])
def test_a_job_takes_it_wherever_the_metric_is_compiled(metric, solver, store):
    clouds = dsink.Clouds(np.random.default_rng(0).uniform(-50, 50, (5, 9, 2)))
    dsink.pairwise(clouds, cost=metric, value="energy", out=store, workers=1)
    assert [*dsink.status(store).solvers] == [f"{solver}/float64"]


@pytest.mark.parametrize(("shape", "value"), [((40, 1000, 2), "energy"), ((100, 100, 768), "sinkhorn")])
def test_tiles_allow_for_the_work_of_the_costs(shape, value):
    clouds = dsink.Clouds(np.random.default_rng(0).random(shape, np.float32))
    assert dsink.estimate(clouds, value=value, lams=[], workers=1).tiles >= 6
