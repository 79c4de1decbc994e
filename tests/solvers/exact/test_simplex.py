"""The compiled transport simplex, against POT and linear programming."""

import numpy as np
import ot
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import dsink
from dsink.problem.flags import Flag
from dsink.solvers.base import SearchHints, never_cancelled
from dsink.solvers.cpu.denormals import denormals_flushed
from dsink.solvers.exact import simplex
from dsink.solvers.exact.simplex import SimplexSolver
from tests import reference, reference_variants
from tests.benchmarks.sweep import unmovable_mass
from tests.problems import all_pairs, make_evaluator, random_rows, solve_all, solve_alone

COSTS = ("plane", "lattice", "few values", "asymmetric", "heavy tails")
MASSES = ("uniform", "uniform subsets", "counts", "flat", "sparse", "near-duplicate", "30 orders")


def draw(seed, most_bins):
    """Four rows and a cost. Lattices, few values, uniform rows and counts make a problem degenerate."""
    rng = np.random.default_rng(seed)
    bins = int(rng.integers(3, most_bins))
    kind = COSTS[seed % len(COSTS)]
    points = rng.standard_cauchy((bins, 2)) if kind == "heavy tails" else rng.standard_normal((bins, 2))
    if kind == "lattice":
        points = np.column_stack(np.divmod(np.arange(bins), int(bins**0.5) + 1))
    cost = cdist(points, points, rng.choice(["euclidean", "sqeuclidean", "cityblock"]))
    if kind in ("few values", "asymmetric"):
        cost = rng.integers(4, size=cost.shape) + np.eye(bins) if kind == "few values" else rng.random(cost.shape)
    masses = MASSES[seed % len(MASSES)]
    if masses.startswith("uniform"):
        sizes = [bins // 2] * 4 if masses == "uniform" else rng.integers(1, bins + 1, 4)
        rows = np.array([rng.permutation(bins) < size for size in sizes], float)
    else:
        rows = random_rows(rng, masses, 4, bins)
    return reference.normalise(rows), cost


def by_pot(rows, cost):
    return np.array([[ot.emd2(a, b, cost, numItermax=10**7) for b in rows] for a in rows])


def by_simplex(rows, cost):
    return solve_alone(SimplexSolver(), make_evaluator(cost, value="emd"), rows, rows)


@pytest.mark.parametrize("seed", range(70))
def test_it_agrees_with_pot(seed):
    rows, cost = draw(seed, 600 if seed % 9 == 0 else 90)
    assert by_simplex(rows, cost) == pytest.approx(by_pot(rows, cost), rel=1e-9, abs=1e-11 * cost.max())


def test_with_forbidden_moves_it_agrees_with_linear_programming():
    seen = set()
    for seed in range(70):
        rows, cost = draw(seed, 36)
        if MASSES[seed % len(MASSES)] == "30 orders":  # These masses are below the linear programme's tolerance.
            continue
        rng = np.random.default_rng([seed, 1])
        cost[rng.random(cost.shape) < rng.uniform(0.1, 0.8)] = np.inf
        cost[0, 1] = 1
        values, flags = solve_all(make_evaluator(cost, value="emd"), rows[:1], rows[1:3])
        for b, value, flag in zip(rows[1:3], values[0], flags[0], strict=True):
            seen.add(flag)
            if unmovable_mass(rows[0], b, cost) > 1e-10:
                assert flag == Flag.INFEASIBLE and np.isnan(value), seed
            else:
                assert value == pytest.approx(reference_variants.exact(rows[0], b, cost), rel=1e-7, abs=1e-8), seed
    assert seen == {Flag.OK, Flag.INFEASIBLE}


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock"])
def test_uniform_clouds_on_a_lattice_cost_their_best_assignment(metric):
    x, y = np.random.default_rng(0).integers(6, size=(2, 300, 2)).astype(float)
    cost = cdist(x, y, metric)
    found = dsink.distance(dsink.Clouds([x]), dsink.Clouds([y]), cost=metric, value="emd", dtype="float64")
    assert found == pytest.approx(cost[linear_sum_assignment(cost)].mean(), rel=1e-9)


def test_clouds_of_very_different_sizes_agree_with_pot():
    rng = np.random.default_rng(0)
    clouds = [rng.standard_normal((size, 3)) for size in (1, 2, 17, 256, 257, 900)]
    found = dsink.pairwise(dsink.Clouds(clouds), cost="sqeuclidean", value="emd", dtype="float64").to_numpy()
    true = [[ot.emd2([], [], cdist(x, y, "sqeuclidean"), numItermax=10**7) for y in clouds] for x in clouds]
    assert found == pytest.approx(np.array(true), abs=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize("marker", [np.inf, 1e9, 1e25])
def test_the_masses_rounding_does_not_cross_a_barrier(marker, metric):
    """Each side of the barrier holds a third or two thirds of both rows, but not in float64."""
    points = np.random.default_rng(0).random((63, 2))
    is_left = np.arange(63) < 21
    cost = cdist(points, points, metric)
    rows = reference.normalise([np.arange(63) % 3 == 0, np.arange(63) % 7 == 1, np.ones(63)] * 3)
    true = by_pot(rows, np.where(is_left[:, None] == is_left, cost, 100))
    assert by_simplex(rows, np.where(is_left[:, None] == is_left, cost, marker)) == pytest.approx(true, abs=1e-7)


@pytest.mark.parametrize(("mass", "far"), [(1e-3, 1e7), (1e-9, 1e12), (1e-18, 1e8), (0.25, 1e20)])
def test_a_costly_move_that_is_needed_is_paid_for_beside_one_that_is_priced_out(mass, far):
    cost = 1 - np.eye(8)
    cost[0] = far
    cost[0, 1] = 1e30
    a = np.r_[mass, 1 - mass, np.zeros(6)]
    b = np.r_[0, np.ones(7) / 7]
    found = solve_alone(SimplexSolver(), make_evaluator(cost, value="emd"), [a], [b])
    assert found.item() == pytest.approx(mass * far + 6 / 7 - mass, rel=1e-6)


@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_trace_of_mass_in_a_far_bin_is_paid_for(is_reversed):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((200, 2))
    cost = cdist(points, points, "sqeuclidean")
    rows = rng.dirichlet(np.ones(200), 2) * (np.arange(200) > 0)
    near = by_pot(reference.normalise(rows), cost)[0, 1]
    cost[0] = cost[:, 0] = 1e13
    rows[0, 0] = 1e-13 * rows[0].sum()
    assert by_simplex(rows, cost)[(1, 0) if is_reversed else (0, 1)] == pytest.approx(near + 1, rel=1e-9)


def test_only_a_matrix_that_is_a_metric_loses_its_common_mass():
    points = np.random.default_rng(0).integers(4, size=(12, 2)) / 3
    metric = cdist(points, points)
    rows = random_rows(np.random.default_rng(0), "flat", 4, 12)
    for cost, is_metric in (metric, True), (metric**1.01, False), (metric + 0.1, False):
        evaluator = make_evaluator(cost, value="emd")
        assert simplex._is_metric(evaluator.batch(*all_pairs(evaluator, rows))) == is_metric
        assert by_simplex(rows, cost) == pytest.approx(by_pot(rows, cost), abs=1e-12)


@pytest.mark.parametrize("seed", range(14))
def test_a_plan_has_the_marginals_and_the_value(seed):
    rows, cost = draw(seed, 60)
    evaluator = make_evaluator(cost, value="emd")
    batch = evaluator.batch(*all_pairs(evaluator, rows[:1], rows))
    for k, (b, true) in enumerate(zip(rows, by_pot(rows, cost)[0], strict=True)):
        plan, flag = SimplexSolver().plan(batch.take(slice(k, k + 1)), evaluator.stop)
        assert flag == Flag.OK and plan.min() >= 0 and np.count_nonzero(plan) < sum(plan.shape)
        assert np.r_[plan.sum(axis=1), plan.sum(axis=0)] == pytest.approx(np.r_[rows[0][rows[0] > 0], b[b > 0]])
        assert np.vdot(plan, cost[np.ix_(rows[0] > 0, b > 0)]) == pytest.approx(true, abs=1e-11 * cost.max())


def test_a_pair_has_the_same_bits_alone_and_where_denormals_are_flushed():
    rows, cost = draw(36, 90)
    evaluator = make_evaluator(cost + 1, value="emd")
    together = solve_alone(SimplexSolver(), evaluator, rows, rows)
    with denormals_flushed():
        alone = [[solve_alone(SimplexSolver(), evaluator, [a], [b]).item() for b in rows] for a in rows]
    assert together.tolist() == alone


def test_only_pairs_beyond_their_limit_are_dropped(digits):
    evaluator = make_evaluator(dsink.Grid((8, 8)), value="emd")
    batch = evaluator.batch(*all_pairs(evaluator, digits[:20]))
    true = SimplexSolver().solve(batch, evaluator.stop, never_cancelled).values
    limits = np.sort(true.reshape(20, 20), axis=1)[:, 4]
    hints = SearchHints(limits, np.full(20, -np.inf), None, np.arange(20))
    found = SimplexSolver().solve(batch._replace(hints=hints), evaluator.stop, never_cancelled)
    is_dropped = np.isinf(found.values)
    assert not found.flags.any() and is_dropped.mean() > 0.5
    assert (true > limits[batch.source])[is_dropped].all()
    assert (found.values == true)[~is_dropped].all()


def test_one_large_pair_can_be_cancelled_between_its_pivots():
    rng = np.random.default_rng(0)
    evaluator = make_evaluator(dsink.Points(rng.random((2040, 2)), "sqeuclidean"), value="emd")
    batch = evaluator.batch(*all_pairs(evaluator, *rng.random((2, 1, 2040))))
    checks = []
    SimplexSolver().lower_bounds(batch, np.full(1, np.inf), lambda: checks.append(None))

    def cancel_after_the_start():
        if not checks:
            raise InterruptedError
        checks.pop()

    with pytest.raises(InterruptedError):
        SimplexSolver().solve(batch, evaluator.stop, cancel_after_the_start)
