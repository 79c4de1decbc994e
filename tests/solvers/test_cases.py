"""Inputs on which other libraries return finite, wrong numbers."""

from pathlib import Path

import numpy as np
import pytest

from dsink import Grid
from dsink.problem.flags import Flag
from tests import reference
from tests.problems import assert_promise, make_evaluator, solve_all, true_matrix

CASES = sorted((Path(__file__).parents[1] / "cases").glob("*.npz"))
LINE = np.abs(np.subtract.outer(np.arange(6.0), np.arange(6.0)))


@pytest.fixture(params=CASES, ids=lambda path: path.stem)
def case(request):
    with np.load(request.param) as arrays:
        return arrays["histograms"], arrays["cost"], float(arrays["reg"]), arrays["expected"]


def test_case_is_right_at_default_settings(case, options):
    rows, cost, reg, expected = case
    values, flags = solve_all(make_evaluator(cost, reg=reg, **options), rows)
    assert not flags.any()
    assert_promise(values, expected, cost)


@pytest.mark.parametrize("value", ["objective", "divergence"])
def test_case_is_right_for_other_values(case, options, value):
    rows, cost, reg, _ = case
    values, _ = solve_all(make_evaluator(cost, reg=reg, value=value, **options), rows[:2])
    assert_promise(values, true_matrix(rows[:2], cost, reg, value), cost)


def test_float64_with_a_tight_tol_matches_the_reference(case, options):
    rows, cost, reg, expected = case
    values, _ = solve_all(make_evaluator(cost, reg=reg, dtype="float64", tol=1e-9, **options), rows)
    # A marginal error of 1e-9 can itself carry that much mass across the whole cost.
    np.testing.assert_allclose(values, expected, rtol=1e-7, atol=1e-9 * cost[np.isfinite(cost)].max())


@pytest.mark.parametrize("value", ["sinkhorn", "objective"])
def test_float64_with_a_tight_tol_on_real_data(digits, options, value):
    evaluator = make_evaluator(Grid((8, 8)), lam=30, value=value, dtype="float64", tol=1e-9, **options)
    cost = Grid((8, 8)).block(np.arange(64), np.arange(64))
    true = true_matrix(digits[:3], cost, evaluator.spec.reg, value)
    np.testing.assert_allclose(solve_all(evaluator, digits[:3])[0], true, rtol=1e-7)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_real_data_converges_at_lam_1000(digits, options, metric):
    grid = Grid((8, 8), metric)
    evaluator, cost = make_evaluator(grid, lam=1000, **options), grid.block(np.arange(64), np.arange(64))
    values, flags = solve_all(evaluator, digits[:6])
    assert not flags.any()
    assert_promise(values[:1], true_matrix(digits[:1], cost, evaluator.spec.reg, others=digits[:6]), cost)


def test_one_bin_rows_have_a_closed_form(options):
    rows = np.vstack([np.eye(6)[[0, 5]], np.arange(6.0)])
    values, _ = solve_all(make_evaluator(LINE, lam=500, **options), rows[:2], rows)
    np.testing.assert_allclose(values, (LINE @ reference.normalise(rows).T)[[0, 5]], rtol=1e-5)


def test_duplicate_rows_have_no_divergence(digits, options):
    values, _ = solve_all(make_evaluator(Grid((8, 8)), value="divergence", **options), digits[[0, 1, 0]])
    assert (values == 0).tolist() == [[True, False, True], [False, True, False], [True, False, True]]


def test_a_truly_negative_divergence_is_kept(options):
    arrays = np.load(CASES[0].with_name("negative-after-debiasing.npz"))
    evaluator = make_evaluator(arrays["cost"], reg=8.0, value="divergence", **options)
    assert solve_all(evaluator, arrays["histograms"])[0].min() < -1e-2


@pytest.mark.parametrize("shortfall", [0.3, 1e-3, 1e-7])
def test_an_infeasible_pair_is_flagged_however_little_mass_is_stuck(options, shortfall):
    cost = np.where(np.arange(6)[:, None] // 3 == np.arange(6) // 3, LINE, np.inf)  # two islands
    rows = np.array([[0.2, 0.2, 0.1, 0.1, 0.2, 0.2], [0.1, 0.1, 0.3 + shortfall, 0.4 - shortfall, 0.05, 0.05]])
    values, flags = solve_all(make_evaluator(cost, **options), rows)
    assert flags.tolist() == [[Flag.OK, Flag.INFEASIBLE], [Flag.INFEASIBLE, Flag.OK]]
    assert np.isnan(values).tolist() == [[False, True], [True, False]]


@pytest.mark.parametrize("settings", [{}, {"iterations": 5}, {"value": "divergence"}])
def test_a_bin_with_no_allowed_move_is_infeasible(options, settings):
    cost = np.where(LINE > 1, np.inf, LINE)
    values, flags = solve_all(make_evaluator(cost, **options, **settings), [[1, 1, 0, 0, 0, 1]], [[1, 1, 1, 0, 0, 0]])
    assert flags.item() == Flag.INFEASIBLE and np.isnan(values.item())


def test_a_pair_that_only_just_has_a_plan(options):
    """Moves go rightwards only, so equal rows must stay put, and the potentials have no finite optimum."""
    cost = np.where(np.triu(np.ones((6, 6))), LINE + 1, np.inf)
    assert_promise(solve_all(make_evaluator(cost, **options), np.ones((1, 6)))[0], np.ones((1, 1)), cost)


def test_a_huge_finite_cost_acts_like_a_forbidden_move(options):
    rows = np.random.default_rng(0).random((3, 6)) + 1
    values, _ = solve_all(make_evaluator(np.where(LINE > 3, 1e7, LINE), reg=0.3, **options), rows)
    assert_promise(values, true_matrix(rows, np.where(LINE > 3, np.inf, LINE), 0.3), LINE)


def test_too_few_iterations_give_a_flag_and_no_number(digits, options):
    values, flags = solve_all(
        make_evaluator(Grid((8, 8)), lam=50, **options | {"max_iter": 1}), digits[:1], digits[1:4]
    )
    assert (flags == Flag.NOT_CONVERGED).all() and np.isnan(values).all()
