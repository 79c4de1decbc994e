"""The solvers in which a pair starts from its neighbours' results, each alone."""

from functools import partial

import numpy as np
import pytest

from dsink import Grid
from dsink.solvers.acceleration import warm_start
from dsink.solvers.array.bounds import dense_planes
from dsink.solvers.base import SearchHints, never_cancelled
from dsink.solvers.cpu import staging
from dsink.solvers.cpu.grid import GridSolver
from dsink.solvers.cpu.slab import SlabSolver
from tests.problems import all_pairs, assert_promise, make_evaluator, solve_alone, true_matrix
from tests.reference_variants import unbalanced_value

GRID = Grid((8, 8), "sqeuclidean")
COST = GRID.block(np.arange(64), np.arange(64))
KINDS = {"slab": SlabSolver, "slab_x4": partial(SlabSolver, slots=4), "grid": GridSolver}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.mark.parametrize(
    ("value", "dtype"), [("sinkhorn", "float32"), ("objective", "float32"), ("sinkhorn", "float64")]
)
def test_pairs_that_start_warm_match_the_reference(digits, kind, value, dtype):
    evaluator = make_evaluator(GRID, reg=2.0, value=value, dtype=dtype)
    found = solve_alone(kind(dtype), evaluator, digits[:30], digits[30:41])
    assert np.isfinite(found).all()
    assert_promise(found[::14], true_matrix(digits[:30:14], COST, 2.0, value, digits[30:41]), COST)


def test_a_warm_start_halves_the_iterations_of_similar_sources(digits, kind, monkeypatch):
    rows = digits[0] * (1 + 1e-4 * np.random.default_rng(0).random((20, 8, 8)))
    evaluator = make_evaluator(GRID, reg=4.0)
    batch = evaluator.batch(*all_pairs(evaluator, rows, digits[1:21]))
    warm = kind("float32").solve(batch, evaluator.stop, never_cancelled)
    monkeypatch.setattr(staging, "warm_start_pays", lambda *_, **__: False)
    cold = kind("float32").solve(batch, evaluator.stop, never_cancelled)
    assert warm.n_iter.sum() < cold.n_iter.sum() / 2
    assert not warm.flags.any()


def near_pairs(digits, dtype="float32"):
    """A few rows against noisy copies of themselves, as a search would choose them, and hints that say nothing."""
    evaluator = make_evaluator(GRID, reg=2.0, value="objective", dtype=dtype)
    source = np.repeat(np.arange(6), 5)
    copies = digits[source] * np.random.default_rng(0).uniform(0.8, 1.2, (30, 8, 8))
    batch = evaluator.batch(*all_pairs(evaluator, digits[:6], copies)[:2], source, np.arange(30))
    true = [true_matrix(digits[[i]], COST, 2.0, "objective", copies[source == i])[0] for i in range(6)]
    hints = SearchHints(np.full(6, np.inf), np.full(30, -np.inf), None, np.arange(30))
    return evaluator, batch._replace(hints=hints), np.concatenate(true) / 2.0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_pair_is_dropped_only_if_it_is_beyond_both_of_its_limits(digits, kind, dtype):
    evaluator, batch, true = near_pairs(digits, dtype)
    offset = np.linspace(0, 1, 30)
    source_limits = np.median((true - offset).reshape(6, 5), axis=1) + 1e-9
    target_limits = np.where(np.arange(30) % 4, -np.inf, true - offset + 1e-9)
    hints = batch.hints._replace(source_limits=source_limits, target_limits=target_limits)
    solution = kind(dtype).solve(batch._replace(offset=offset, hints=hints), evaluator.stop, never_cancelled)
    is_dropped = solution.values == np.inf
    is_beyond = true - offset > np.maximum(source_limits[batch.source], target_limits)
    assert not solution.flags.any() and not (is_dropped & ~is_beyond).any() and is_dropped.sum() > is_beyond.sum() / 2
    assert_promise(2.0 * solution.values[~is_dropped], 2.0 * true[~is_dropped], COST)


def test_near_pairs_start_from_their_targets_planes(digits, kind):
    evaluator, batch, true = near_pairs(digits)
    planes = dense_planes(batch.targets, evaluator.geometry, True)[::-1]
    hints = batch.hints._replace(planes=planes, plane_rows=np.arange(30)[::-1])
    cold = kind("float32").solve(batch, evaluator.stop, never_cancelled)
    warm = kind("float32").solve(batch._replace(hints=hints), evaluator.stop, never_cancelled)
    assert warm.n_iter.sum() < 0.9 * cold.n_iter.sum()
    assert_promise(2.0 * warm.values, 2.0 * true, COST)


def test_the_preconditioner_saves_a_fifth_of_the_iterations_at_a_small_reg(digits, kind, monkeypatch):
    evaluator = make_evaluator(GRID, reg=0.7)
    batch = evaluator.batch(*all_pairs(evaluator, digits[:30], digits[30:90]))
    with_modes = kind("float32").solve(batch, evaluator.stop, never_cancelled)
    monkeypatch.setattr(warm_start, "MIN_ITERATIONS", np.inf)
    without = kind("float32").solve(batch, evaluator.stop, never_cancelled)
    assert with_modes.n_iter.sum() < 0.8 * without.n_iter.sum()
    assert not with_modes.flags.any()
    found = with_modes.values.reshape(30, 60)[::10, ::15] * 0.7
    assert_promise(found, true_matrix(digits[:30:10], COST, 0.7, others=digits[30:90:15]), COST)


def test_a_batch_whose_targets_are_all_alike_has_no_modes_to_find(digits, kind):
    found = solve_alone(kind("float32"), make_evaluator(GRID, reg=0.7), digits[:30], digits[[40] * 20])
    assert_promise(found[::10], true_matrix(digits[:30:10], COST, 0.7, others=digits[40:41]), COST)


@pytest.mark.parametrize("value", ["sinkhorn", "objective"])
def test_unbalanced_pairs_that_start_warm_match_the_reference(digits, kind, value):
    rows = digits[:50].reshape(50, -1) / 300
    evaluator = make_evaluator(GRID, reg=1.0, unbalanced=20.0, value=value)
    found = solve_alone(kind("float32"), evaluator, rows[:30], rows[30:])
    true = [[unbalanced_value(a, b, COST, 1.0, 20.0, value) for b in rows[30::6]] for a in rows[:30:14]]
    assert np.isfinite(found).all()
    assert_promise(found[::14, ::6], np.array(true), COST)


@pytest.mark.parametrize("targets", [1, 3, 4, 5, 300])
def test_any_number_of_targets_fills_the_slots(digits, targets):
    found = solve_alone(
        SlabSolver("float32", slots=4), make_evaluator(GRID, reg=2.0), digits[:2], digits[2 : 2 + targets]
    )
    some = np.unique(np.linspace(0, targets - 1, 5, dtype=int))
    assert np.isfinite(found).all()
    assert_promise(found[:, some], true_matrix(digits[:2], COST, 2.0, others=digits[2 + some]), COST)


def test_a_pair_whose_cost_is_far_below_its_estimate_is_solved_again():
    """Near-duplicates at a small reg have an objective that is nearly all entropy, so the estimate stops them early."""
    rng = np.random.default_rng(0)
    cost = 1 - np.eye(12)
    rows = 1 + 0.01 * rng.random((9, 12))
    found = solve_alone(SlabSolver("float32", slots=4), make_evaluator(cost, reg=0.15), rows[:2], rows)
    assert_promise(found, true_matrix(rows[:2], cost, 0.15, others=rows), cost)


def test_a_pair_that_leaves_the_range_spoils_no_other(kind):
    """Half of the targets hold their mass so far from the sources that float32 cannot carry it there."""
    grid, rng = Grid((2, 30), "sqeuclidean"), np.random.default_rng(0)
    rows, cost = rng.random((28, 2, 30)) * (np.arange(30) < 3), grid.block(*[np.arange(60)] * 2)
    rows[20::2] = rows[20::2, :, ::-1]
    evaluator = make_evaluator(grid, reg=0.5)
    found = solve_alone(kind("float32"), evaluator, rows[:20], rows[20:], max_iter=200)[[0, -1]]
    assert np.isnan(found[:, ::2]).all()
    assert_promise(found[:, 1::2], true_matrix(rows[[0, 19]], cost, 0.5, others=rows[21::2]), cost)


@pytest.mark.parametrize("wobble", [0, 1e-3])
@pytest.mark.parametrize("value", ["objective", "sinkhorn"])
def test_a_start_from_afar_is_not_trusted_where_the_cost_is_flat(value, wobble):
    """The last target is about equally far from every source bin, so a marginal error says little about the dual."""
    rng = np.random.default_rng(0)
    cost, rows = 1 - np.eye(20) + wobble * rng.random((20, 20)), rng.random((30, 20)) * (np.arange(20) < 10)
    rows[-1] = rows[-1, ::-1]
    found = solve_alone(
        SlabSolver("float32", slots=4), make_evaluator(cost, reg=0.1, value=value), rows[:20], rows[20:]
    )
    assert_promise(found[::6, -1:], true_matrix(rows[:20:6], cost, 0.1, value, rows[-1:]), cost)
