"""The solver for clouds with heavy tails, alone and in its chain. `test_contract.py` gives it small pairs too."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import dsink
from dsink.costs import SamplePoints
from dsink.devices import CPU
from dsink.problem.flags import Flag
from dsink.solvers.base import never_cancelled
from dsink.solvers.cpu import heavy_tails
from dsink.solvers.cpu.heavy_tails import HeavyTailSolver
from dsink.solvers.newton.balanced import BalancedNewton
from dsink.solvers.newton.coarse_correction import Clusters, start_potential
from dsink.solvers.newton.solver import NewtonSolver
from tests.problems import make_evaluator

TAILS = {
    "log-normal": lambda rng, shape: np.exp(2 * rng.standard_normal(shape)),
    "Student": lambda rng, shape: rng.standard_t(2, shape),
    "Cauchy": lambda rng, shape: rng.standard_cauchy(shape),
}


def pairs_of(tails, value="sinkhorn"):
    """Samples of two sizes, each way round, and the job's stopping rule."""
    rng = np.random.default_rng(0)
    cost = SamplePoints([TAILS[tails](rng, (size, 2)) for size in (300, 261)])
    evaluator = make_evaluator(cost, lam=9, value=value)
    rows = cost.rows([np.full(300, 1 / 300), rng.dirichlet(np.ones(261))])
    return evaluator.batch(rows, rows, [0, 1], [1, 0]), evaluator.stop


def solve(solver, batch, stop, check_cancelled=never_cancelled):
    with np.errstate(all="ignore"):
        return solver.solve(batch, stop, check_cancelled)


@pytest.mark.parametrize("value", ["sinkhorn", "objective"])
@pytest.mark.parametrize("tails", TAILS)
def test_it_agrees_with_newtons_method_in_few_iterations_held_or_streamed(tails, value):
    batch, stop = pairs_of(tails, value)
    true = solve(NewtonSolver(BalancedNewton, CPU), batch, stop._replace(relative=1e-5)).values
    for solver in HeavyTailSolver(), HeavyTailSolver(max_held_bytes=0):
        found = solve(solver, batch, stop)
        np.testing.assert_allclose(found.values, true, rtol=stop.relative)
        assert found.n_iter.max() < 100


def test_it_absorbs_a_potential_that_has_moved_far(monkeypatch):
    batch, stop = pairs_of("log-normal")
    true = solve(HeavyTailSolver(), batch, stop).values
    monkeypatch.setattr(heavy_tails, "start_potential", lambda *given: 0.99 * start_potential(*given))
    np.testing.assert_allclose(solve(HeavyTailSolver(), batch, stop).values, true, rtol=2e-3)


def test_it_keeps_to_max_iter():
    batch, stop = pairs_of("Cauchy")
    found = solve(HeavyTailSolver(), batch, stop._replace(max_iter=7, max_marginal_error=1e-12))
    assert (found.flags == Flag.NOT_CONVERGED).all()
    assert (found.n_iter == 7).all()


def test_an_error_in_a_correction_leaves_the_compiled_loop(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(heavy_tails, "correction", interrupted)
    with pytest.raises(KeyboardInterrupt):
        solve(HeavyTailSolver(), *pairs_of("Student"))


def test_a_point_that_is_far_out_is_a_cluster_and_equal_points_share_one():
    points = np.concatenate([np.zeros((50, 2)), np.random.default_rng(0).standard_normal((400, 2)), [[1e9, 0]]])
    clusters = Clusters.of(points, np.ones(len(points)), never_cancelled)
    assert clusters.masses[clusters.labels[-1]] == 1
    assert len(set(clusters.labels[:50])) == 1
    assert np.array_equal(clusters.labels, cdist(points, points[clusters.centres]).argmin(axis=1))


@pytest.mark.parametrize(("tails", "solver"), [(2.0, "cpu.heavy_tails/float64"), (0.1, "cpu.points/float32")])
def test_a_job_gives_it_only_heavy_tails(tails, solver):
    clouds = dsink.Clouds(list(np.exp(tails * np.random.default_rng(1).standard_normal((2, 700, 2)))))
    solvers = dsink.pairwise(clouds[:1], clouds[1:]).status().solvers
    assert [name for name, work in solvers.items() if work["pairs"]] == [solver]
