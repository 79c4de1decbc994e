"""A rectangle gives the values of the list of its pairs, on every path that can take it."""

from dataclasses import replace

import numpy as np
import pytest

from dsink import Grid
from dsink.devices import CPU
from dsink.problem.flags import Flag
from dsink.solvers.checks import CHECKS
from dsink.solvers.cuda.block_per_pair import BlockPerPairSolver
from dsink.solvers.cuda.finish import FINISH_BUILDS
from dsink.solvers.pair_sets import PairRectangle
from tests.problems import as_rows, assert_promise, make_evaluator, rows_with, true_matrix, weights

GRID = Grid((6, 6))
COST = GRID.block(*[np.arange(36)] * 2)
ROWS = rows_with(36, 3, 9, 14, 1, 9, 12, 7, 5)
ROWS[6] = ROWS[4]


def solved(evaluator, rows, *where, **options):
    rows = as_rows(weights(rows, evaluator.spec))
    rectangle = PairRectangle(*where, **options)
    found = evaluator.solve(rows, rows, rectangle)
    assert sum(work.pairs for work in found.solvers.values()) == rectangle.size == len(rectangle.wanted()[0])
    return found, rectangle.wanted()


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("is_triangle", [False, True])
@pytest.mark.parametrize("value", ["sinkhorn", "divergence"])
def test_the_pair_kernel_derives_each_pair_from_two_ranges(one_card, value, is_triangle, warm, monkeypatch):
    monkeypatch.setattr(BlockPerPairSolver, "_starts_warm", lambda solver, *_: warm and solver.warm is None)
    evaluator = make_evaluator(GRID, reg=0.5, value=value, device=one_card)
    found, wanted = solved(evaluator, ROWS, slice(2, 5), slice(2, 8), is_triangle)
    assert [*found.solvers] == ["cuda.block_per_pair/float32"]
    assert_promise(found.values[wanted], true_matrix(ROWS, COST, 0.5, value)[2:5, 2:8][wanted], COST)
    if value == "divergence":
        assert not found.values[[0, 1, 2, 2], [0, 1, 2, 4]].any()


def test_pairs_that_the_kernel_leaves_go_on_down_the_chain(one_card):
    evaluator = make_evaluator(GRID, reg=0.02, device=one_card, max_iter=300)
    found, wanted = solved(evaluator, ROWS, slice(1, 4), slice(1, 6), True)
    assert_promise(found.values[wanted], true_matrix(ROWS, COST, 0.02)[1:4, 1:6][wanted], COST)
    assert 0 < sum(work.fallbacks for work in found.solvers.values()) < len(wanted[0])


def test_a_large_rectangle_is_listed_a_band_at_a_time(monkeypatch):
    evaluator = make_evaluator(GRID, reg=0.1, max_iter=2, method="last_resort")
    where = slice(1, 6), slice(1, 8), True
    whole, wanted = solved(evaluator, ROWS, *where)
    monkeypatch.setattr("dsink.solvers.evaluator.MAX_LIST_PAIRS", 14)
    in_bands, _ = solved(evaluator, ROWS, *where)
    assert 0 < np.isfinite(whole.marginal_errors).sum() < len(wanted[0])
    for found, expected in zip(in_bands[:3], whole[:3], strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_a_mask_leaves_the_other_pairs_alone(device):
    only = np.random.default_rng(0).random((3, 4)) < 0.5
    found, _ = solved(make_evaluator(GRID, reg=0.5, device=device), ROWS, slice(1, 4), slice(4, 8), only=only)
    assert_promise(found.values[only], true_matrix(ROWS, COST, 0.5)[1:4, 4:8][only], COST)


@pytest.mark.parametrize("forbidden", [False, True])
def test_independence_takes_a_rectangle_whole_unless_a_move_is_forbidden(device, forbidden):
    cost = COST * (1 + np.tri(36))
    if forbidden:
        cost[np.flatnonzero(ROWS[3]), np.flatnonzero(ROWS[5])[0]] = np.inf
    evaluator = make_evaluator(cost, value="independence", dtype="float64", device=device)
    found, _ = solved(evaluator, ROWS, slice(1, 4), slice(3, 8))
    rows = ROWS / ROWS.sum(axis=1, keepdims=True)
    true = np.array([[a[a > 0] @ cost[np.ix_(a > 0, b > 0)] @ b[b > 0] for b in rows[3:]] for a in rows[1:4]])
    np.testing.assert_allclose(found.values, np.where(np.isinf(true), np.nan, true), rtol=1e-12)
    assert ((found.flags == Flag.INFEASIBLE) == np.isinf(true)).all()


def test_a_pair_too_large_for_newton_is_solved_on_a_gpu_as_it_is_on_a_cpu(one_card, monkeypatch):
    """Its K underflows even in float64, so reg must be lowered in steps."""
    monkeypatch.setattr("dsink.solvers.newton.solver.MAX_PLAN_ENTRIES", 1)
    rows = np.zeros((2, 36))
    rows[:, [0, 1, 35]] = [[5, 2, 3], [1, 2, 7]]
    on_cpu, on_gpu = (
        solved(make_evaluator(GRID, reg=0.004, device=device), rows, slice(0, 1), slice(1, 2))[0]
        for device in (CPU, one_card)
    )
    assert_promise(on_gpu.values, on_cpu.values, COST)
    assert {name.partition("/")[0] for name, work in on_gpu.solvers.items() if work.pairs} == {"cuda.epsilon_scaling"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("settings", [{"value": "divergence", "reg": 0.5}, {"reg": 0.02, "max_iter": 30}])
def test_the_cards_mirror_follows_what_the_host_corrects_or_solves(one_card, dtype, settings):
    evaluator = make_evaluator(GRID, device=one_card, dtype=dtype, **settings)
    found, _ = solved(evaluator, ROWS, slice(3, 5), slice(5, 8), is_mirrored=True)
    assert found.values.dtype == dtype and found.mirror.flags.c_contiguous
    assert found.values[1, 1] == 0 if "value" in settings else len(found.solvers) > 1
    np.testing.assert_array_equal(found.mirror, found.values.T)


def test_a_card_that_cannot_finish_a_rectangle_takes_it_as_a_list(one_card):
    device = replace(one_card, kernels=one_card.kernels - {"finish/float32"})
    found, wanted = solved(
        make_evaluator(GRID, reg=0.5, device=device), ROWS, slice(1, 3), slice(3, 6), is_mirrored=True
    )
    assert found.mirror is None and [*found.solvers] == ["cuda.block_per_pair/float32"]
    assert_promise(found.values[wanted], true_matrix(ROWS, COST, 0.5)[1:3, 3:6][wanted], COST)


@pytest.mark.parametrize("name", FINISH_BUILDS.values())
def test_the_finishing_kernel_passes_its_check_in_either_order_of_threads(card, name):
    card.run(lambda: CHECKS[name](card))
