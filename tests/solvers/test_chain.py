"""Which solvers a batch is given to, and how pairs pass from one to the next."""

import logging
from dataclasses import dataclass

import numpy as np
import pytest

from dsink import Grid, InputError, distance
from dsink.problem.flags import Flag
from dsink.solvers import base
from dsink.solvers.base import Solution, never_cancelled
from dsink.solvers.chain import run_chain
from dsink.solvers.selection.cpu import turned_if_faster
from tests.problems import (
    all_pairs,
    assert_promise,
    make_evaluator,
    rows_with,
    solve_listed,
    solve_pairs,
    true_matrix,
    weights,
)


@dataclass
class Scripted:
    """A solver that accepts the targets in `outcomes`, and gives each its flag there."""

    name: str
    outcomes: dict
    given: tuple = ()

    def accepts(self, batch, stop):
        return np.isin(batch.target, list(self.outcomes))

    def solve(self, batch, stop, check_cancelled, *, potentials=False):
        self.given = batch.target.tolist(), stop.max_iter
        solution = Solution.unsolved(batch)
        solution.flags[:] = [self.outcomes[target] for target in batch.target]
        solution.values[solution.flags == Flag.OK] = len(self.name)
        solution.n_iter[:] = 7
        return solution


def test_only_unfinished_pairs_go_on_and_each_is_counted_once(caplog):
    evaluator = make_evaluator(Grid(6))
    rows = weights(np.eye(6))
    batch = evaluator.batch(rows, rows, np.zeros(6, int), np.arange(6))
    first = Scripted("a", {0: Flag.OK, 1: Flag.NOT_CONVERGED, 2: Flag.INFEASIBLE, 5: Flag.NOT_CONVERGED})
    beside = Scripted("bb", {1: Flag.OK, 3: Flag.NOT_CONVERGED})
    last = Scripted("ccc", {1: Flag.OK, 2: Flag.OK, 3: Flag.NOT_CONVERGED, 4: Flag.OK})
    with caplog.at_level(logging.DEBUG, "dsink"):
        solution, stats = run_chain([(first, beside), (last,)], batch, evaluator.stop, never_cancelled)

    assert first.given == ([0, 1, 2, 5], 2000)
    assert beside.given == ([3], 2000)
    assert last.given == ([1, 3, 4], evaluator.max_iter)
    np.testing.assert_array_equal(solution.values, [1, 3, np.nan, np.nan, 3, np.nan])
    assert solution.flags.tolist() == [0, 0, Flag.INFEASIBLE, Flag.NOT_CONVERGED, 0, Flag.TOO_LARGE]
    counts = {name: (work.pairs, work.iterations, work.fallbacks) for name, work in stats.items()}
    assert counts == {"a": (2, 14, 0), "bb": (0, 0, 0), "ccc": (3, 21, 2)}
    assert "a finished 2 of 4 pairs" in caplog.text


@pytest.mark.parametrize(
    ("side", "filled", "metric", "solver"),
    [
        (28, 0.2, "euclidean", "cpu.slab/float32"),
        (28, 0.5, "euclidean", "cpu.slab_x4/float32"),
        (42, 1, "euclidean", "cpu.batched/float32"),
        (28, 1, "sqeuclidean", "cpu.grid/float32"),
    ],
)
def test_the_solver_follows_the_supports_and_needs_no_fallback(side, filled, metric, solver):
    rows = np.random.default_rng(0).random((40, side, side)) < filled
    work = solve_pairs(make_evaluator(Grid((side, side), metric)), rows[:2], rows).solvers
    assert {name: stats.pairs for name, stats in work.items()} == {solver: 80}


@pytest.mark.parametrize(
    ("settings", "solver"),
    [
        ({}, "cpu.slab/float32"),
        ({"dtype": "float64"}, "cpu.slab/float64"),
        ({"tol": 1e-9}, "cpu.slab/float64"),
        ({"iterations": 3}, "cpu.slab/float32"),
        ({"unbalanced": 1.0}, "cpu.slab/float32"),
        ({"unbalanced": 1e6}, "cpu.slab/float64"),
        ({"alpha": 0.5}, "cpu.bounded/float32"),
        ({"alpha": 1e-3}, "newton.kl_bounded/float64"),
        ({"alpha": 0}, "exact.independence/float64"),
        ({"value": "emd"}, "exact.simplex/float64"),
    ],
)
def test_the_solver_follows_the_settings(digits, settings, solver):
    work = solve_pairs(make_evaluator(Grid((8, 8)), **settings), digits[:1], digits[1:3]).solvers
    assert {name: stats.pairs for name, stats in work.items()} == {solver: 2}


@pytest.mark.parametrize("value", ["sinkhorn", "divergence"])
@pytest.mark.parametrize("is_one_set", [False, True])
def test_the_sparser_rows_become_the_sources_only_if_no_value_changes(value, is_one_set):
    grid = Grid((14, 14))
    cost = grid.block(np.arange(196), np.arange(196))
    rows = rows_with(196, *[180] * 33, *[60] * 33)
    sides = (rows, rows) if is_one_set else (rows[:33], rows[33:])

    def pairs_of(evaluator):
        sources, targets, source, target = all_pairs(evaluator, *sides)
        return (sources, sources, *np.triu_indices(66)) if is_one_set else (sources, targets, source, target)

    evaluator = make_evaluator(grid, reg=2.0, value=value)
    pairs = pairs_of(evaluator)
    assert np.less_equal(*turned_if_faster(evaluator.batch(*pairs)).support_sizes()).all()
    some = slice(None, None, 97)
    chosen = zip(sides[0][pairs[2][some]], sides[1][pairs[3][some]], strict=True)
    true = [true_matrix(a[None], cost, 2.0, value, b[None]).item() for a, b in chosen]
    assert_promise(solve_listed(evaluator, *pairs).values[some], np.array(true), cost)
    for other in (make_evaluator(cost + np.triu(cost)), make_evaluator(grid, iterations=3)):
        assert turned_if_faster(other.batch(*pairs_of(other))) is None


def test_a_pair_too_large_for_a_slab_is_solved_by_axes(monkeypatch):
    monkeypatch.setattr(base, "MAX_PLAN_ENTRIES", 1000)
    grid = Grid((50, 50), "sqeuclidean")
    rows = rows_with(2500, 5, 40)
    solved = solve_pairs(make_evaluator(grid, reg=90.0, method="slab"), rows)
    assert {name: stats.pairs for name, stats in solved.solvers.items()} == {
        "cpu.slab/float32": 3,
        "cpu.grid/float32": 1,
    }
    used = np.flatnonzero(rows.any(axis=0))
    cost = grid.block(used, used)
    assert_promise(solved.values.reshape(2, 2), true_matrix(rows[:, used], cost, 90.0), cost)


@pytest.mark.parametrize("value", ["sinkhorn", "divergence"])
def test_pairs_may_come_in_any_order_or_not_at_all(digits, value):
    evaluator = make_evaluator(Grid((8, 8)), value=value)
    rows = weights(digits[:5])
    source = np.array([4, 0, 2, 0, 4])
    target = np.array([1, 3, 2, 1, 1])
    matrix = solve_pairs(evaluator, digits[:5]).values.reshape(5, 5)
    np.testing.assert_allclose(
        solve_listed(evaluator, rows, rows, source, target).values, matrix[source, target], rtol=2e-3
    )
    assert solve_listed(evaluator, rows, rows, source[:0], target[:0]).values.shape == (0,)


@pytest.mark.parametrize("settings", [{"lam": 300}, {"lam": 300, "unbalanced": 9.0}, {"alpha": 2.0}])
def test_a_flagged_pair_reports_an_error_that_falls_with_more_iterations(digits, settings):
    def solve(max_iter):
        return solve_pairs(make_evaluator(Grid((8, 8)), max_iter=max_iter, **settings), digits[:1], digits[1:4])

    early = solve(1)
    later = solve(3)
    assert (early.flags == Flag.NOT_CONVERGED).all() and (later.flags == Flag.NOT_CONVERGED).all()
    assert (later.marginal_errors > 0).all() and (early.marginal_errors <= 2).all()
    assert later.marginal_errors.sum() < early.marginal_errors.sum()
    assert np.isnan(solve(10_000).marginal_errors).all()


@pytest.mark.parametrize(("max_iter", "limit"), [(50, 50), (3000, 2000), (10_000, 2000), (100_000, 20_000)])
def test_raising_max_iter_raises_the_limit_of_the_fast_solvers(max_iter, limit):
    evaluator = make_evaluator(Grid(2), max_iter=max_iter)
    fast = Scripted("fast", {0: Flag.OK})
    batch = evaluator.batch(weights(np.eye(2)), weights(np.eye(2)), np.zeros(1), np.zeros(1))
    run_chain([(fast,), (Scripted("slow", {}),)], batch, evaluator.stop, never_cancelled)
    assert fast.given == ([0], limit)


def test_a_large_pair_that_only_ran_out_of_iterations_can_be_retried(digits, monkeypatch):
    monkeypatch.setattr("dsink.solvers.newton.solver.MAX_PLAN_ENTRIES", 10)
    for max_iter, flag in ((2, Flag.NOT_CONVERGED), (10_000, Flag.OK)):
        assert solve_pairs(make_evaluator(Grid((8, 8)), max_iter=max_iter), digits[:1], digits[1:2]).flags == flag
    assert solve_pairs(make_evaluator(Grid((8, 8)), alpha=9.0), digits[:1], digits[1:2]).flags == Flag.TOO_LARGE


def test_a_job_with_alpha_refuses_pairs_that_are_too_large(digits, monkeypatch):
    monkeypatch.setattr("dsink.problem.limits.MAX_PLAN_ENTRIES", 10)
    with pytest.raises(InputError, match="with alpha"):
        distance(digits[0], digits[1], alpha=1.0)


def test_the_error_of_a_flagged_pair_is_that_at_the_jobs_reg(digits):
    """After one iteration f is still 0, so the error is that of Sinkhorn's first half step."""
    evaluator = make_evaluator(Grid((8, 8)), reg=0.05, max_iter=1)
    a = weights(digits[:1])
    b = weights(digits[1:2])
    first, second = (a, b) if a.nnz <= b.nnz else (b, a)
    plan = first.data[:, None] * np.exp(-Grid((8, 8)).block(first.indices, second.indices) / 0.05)
    plan *= second.data / plan.sum(axis=0)
    found = solve_pairs(evaluator, digits[:1], digits[1:2]).marginal_errors.item()
    assert found == pytest.approx(np.abs(plan.sum(axis=1) - first.data).sum())
