"""Ordinary inputs on which the plain kernel underflows or stalls."""

import numpy as np
import pytest

from dsink import Grid
from dsink.solvers import base
from dsink.solvers.cpu.epsilon_scaling import EpsilonScalingSolver, LogGridSolver
from dsink.solvers.cpu.grid import GridSolver
from dsink.solvers.cpu.loops.cancellation import WORK_BETWEEN_CHECKS, Cancellation
from dsink.solvers.cpu.slab import SlabSolver
from tests.problems import (
    all_pairs,
    assert_promise,
    make_evaluator,
    random_cost,
    random_rows,
    solve_alone,
    solve_pairs,
    true_matrix,
)


def blobs(count, side):
    """Images of two smooth spots each."""
    down, across = np.indices((side, side))
    centres = np.random.default_rng(side).uniform(0.1 * side, 0.9 * side, (count, 2, 2, 1, 1))
    return np.exp(-((down - centres[:, :, 0]) ** 2 + (across - centres[:, :, 1]) ** 2) * 180 / side**2).sum(axis=1)


@pytest.mark.parametrize("kind", ["far clusters", "outlier"])
@pytest.mark.parametrize("value", ["sinkhorn", "objective"])
def test_distant_bins_do_not_need_newtons_method(kind, value):
    rng = np.random.default_rng(0)
    cost = random_cost(rng, kind, 120)
    rows = random_rows(rng, "flat", 23, 120)
    evaluator = make_evaluator(cost, value=value)
    solved = solve_pairs(evaluator, rows[:3], rows[3:])
    assert not solved.flags.any()
    assert all(name.startswith("cpu.") for name in solved.solvers)
    true = true_matrix(rows[:3], cost, evaluator.spec.reg, value, rows[3::9])
    assert_promise(solved.values.reshape(3, 20)[:, ::9], true, cost)


@pytest.mark.parametrize("shape", [(3, 48), (48, 3), (2, 48, 2)])
@pytest.mark.parametrize("value", ["sinkhorn", "objective"])
def test_float32_solves_a_grid_unless_flushed_entries_would_carry_mass(shape, value):
    """Each target is the source with its mass tilted further along the long axis, so that f has ever more range."""
    grid = Grid(shape, "sqeuclidean")
    cost = grid.block(*[np.arange(grid.bins)] * 2)
    along = np.indices(shape)[np.argmax(shape)].ravel() / 47 - 0.5
    tilts = np.linspace(0.2, 4, 20)
    evaluator = make_evaluator(grid, reg=5.0, value=value)
    source = np.ones((1, grid.bins))
    targets = np.exp(tilts[:, None] * along)
    batch = evaluator.batch(*all_pairs(evaluator, source, targets))
    solution = GridSolver("float32").solve(batch, evaluator.stop, base.never_cancelled, potentials=True)
    solved = solution.flags == 0
    assert np.ptp(solution.potentials.toarray()[solved], axis=1).max() > 100  # No entry of K is below exp(-86).
    assert_promise(5 * solution.values[solved], true_matrix(source, cost, 5.0, value, targets[solved])[0], cost)


@pytest.mark.parametrize("shape", [(2, 12), (12, 2)])
def test_float32_gives_no_value_where_only_flushed_entries_would_be_the_cheaper_way(shape):
    """Under cityblock a jump costs no more than a relay, so the true plan uses entries that float32 cannot hold."""
    grid = Grid(shape, "cityblock")
    cost = grid.block(*[np.arange(grid.bins)] * 2)
    along = np.indices(shape)[np.argmax(shape)].ravel()
    source = 1 + 3.0 * (along == 0)
    target = 1 + 3.0 * (along == 11)
    for reg in np.linspace(0.08, 0.16, 17):
        evaluator = make_evaluator(grid, reg=reg, value="objective")
        found = solve_alone(GridSolver("float32"), evaluator, [source], [target])
        if np.isfinite(found):
            assert 11 / reg < 86
            assert_promise(found, true_matrix([source], cost, reg, "objective", [target]), cost)
    assert np.isfinite(found)


@pytest.mark.parametrize("lam", [200, 1000])
@pytest.mark.parametrize("value", ["sinkhorn", "objective"])
def test_the_log_grid_solver_is_right_on_smooth_spots_at_a_small_reg(lam, value):
    grid = Grid((14, 14), "sqeuclidean")
    cost = grid.block(*[np.arange(grid.bins)] * 2)
    rows = blobs(4, 14)
    evaluator = make_evaluator(grid, lam=lam, value=value)
    found = solve_alone(LogGridSolver(), evaluator, rows[:1], rows[1:])
    assert_promise(found, true_matrix(rows[:1], cost, evaluator.spec.reg, value, rows[1:]), cost)


@pytest.mark.parametrize("method", ["grid", "slab"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_pair_of_a_grid_too_large_for_a_matrix_is_flagged(method, dtype, monkeypatch):
    monkeypatch.setattr(base, "MAX_PLAN_ENTRIES", 1000)
    grid = Grid((50, 50), "sqeuclidean")
    solved = solve_pairs(make_evaluator(grid, lam=1000, method=method, dtype=dtype), blobs(4, 50))
    assert not solved.flags.any()
    assert solved.solvers["cpu.log_grid/float64"].pairs > 0
    values = solved.values.reshape(4, 4)
    np.testing.assert_allclose(values, values.T, rtol=2e-3)


@pytest.mark.parametrize(
    "solver", [SlabSolver("float64"), GridSolver("float64"), EpsilonScalingSolver("float64"), LogGridSolver()]
)
def test_one_long_pair_can_be_cancelled_from_inside_its_loop(solver, monkeypatch):
    calls = []

    def cancel_at_second_call():
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt

    def nearly_due(check_cancelled):
        return Cancellation(id(check_cancelled), np.array([WORK_BETWEEN_CHECKS - 1]))

    monkeypatch.setattr(Cancellation, "of", nearly_due)
    rows = blobs(2, 14)
    evaluator = make_evaluator(Grid((14, 14), "sqeuclidean"))
    with pytest.raises(KeyboardInterrupt):
        solver.solve(evaluator.batch(*all_pairs(evaluator, rows[:1], rows[1:])), evaluator.stop, cancel_at_second_call)
