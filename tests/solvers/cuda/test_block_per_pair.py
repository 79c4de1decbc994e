"""The block-per-pair kernel on its own, at the sizes and limits that are particular to it."""

import numpy as np
import pytest

from dsink import Grid, Points
from dsink.devices import CPU
from dsink.solvers.array.log_domain import LogDomainSolver
from dsink.solvers.cuda import block_per_pair
from dsink.solvers.cuda.block_per_pair import BlockPerPairSolver, shared_bytes
from dsink.solvers.geometry import Geometry
from tests import reference
from tests.emulation.machine import TURING_SHARED, Machine, needs_compiler
from tests.problems import assert_promise, make_evaluator, rows_with, solve_all, solve_alone, solve_pairs, true_matrix

DTYPES = ["float32", "float64"]


def kernel_values(card, dtype, cost, rows, others, **settings):
    return solve_alone(BlockPerPairSolver(dtype, card), make_evaluator(cost, **settings), rows, others)


def pairs_by_solver(solved):
    return {name.partition("/")[0]: stats.pairs for name, stats in solved.solvers.items()}


@pytest.mark.parametrize("value", ["sinkhorn", "objective"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_odd_sizes_and_one_bin_rows_match_the_reference(card, dtype, value):
    cost, rows, others = np.random.default_rng(0).random((70, 70)), rows_with(70, 1, 9, 33), rows_with(70, 1, 2, 5, 65)
    found = kernel_values(card, dtype, cost, rows, others, reg=0.06, value=value)
    assert_promise(found, true_matrix(rows, cost, 0.06, value, others), cost)


def test_float64_reaches_a_tight_tol(card):
    cost, rows = np.random.default_rng(0).random((40, 40)), rows_with(40, 7, 35)
    found = kernel_values(card, "float64", cost, rows, rows, reg=0.04, tol=1e-10)
    np.testing.assert_allclose(found, true_matrix(rows, cost, 0.04), rtol=1e-8)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", ["square", "tall", "wide"])
def test_the_largest_support_stays_on_the_chip_and_the_next_is_batched(card, dtype, shape):
    largest = BlockPerPairSolver(dtype, card).block_sizes()[-1]
    supports = {"square": lambda k: (k, k), "tall": lambda k: (k, 3), "wide": lambda k: (3, k)}[shape]
    most = max(k for k in range(1, largest.threads + 1) if shared_bytes(*supports(k), dtype) <= largest.shared_bytes)
    cost = np.random.default_rng(0).random((most + 1, most + 1))
    evaluator = make_evaluator(cost, reg=0.1, dtype=dtype, device=card, method="block_per_pair")
    for size, solver in ((most, "cuda.block_per_pair"), (most + 1, "array.batched")):
        a, b = (rows_with(most + 1, support) for support in supports(size))
        solved = solve_pairs(evaluator, a, b)
        assert_promise(solved.values, plain_sinkhorn(a[0], b[0], cost, 0.1), cost)
        assert pairs_by_solver(solved) == {solver: 1}


def plain_sinkhorn(a, b, cost, reg):
    """The reference's Newton steps would take seconds at these sizes, and this kernel is mild."""
    (a, b), kernel, u = reference.normalise([a, b]), np.exp(-cost / reg), np.ones(len(a))
    for _ in range(200):
        v = b / (u @ kernel)
        u = a / (kernel @ v)
    assert np.abs(v * (u @ kernel) - b).sum() < 1e-9
    return u @ (kernel * cost) @ v


@pytest.mark.parametrize("value", ["sinkhorn", "objective"])
@pytest.mark.parametrize("iterations", [1, 4])
def test_a_fixed_number_of_iterations_matches_the_cpu(card, iterations, value):
    problem = np.random.default_rng(0).random((40, 40)), rows_with(40, 1, 7, 33), rows_with(40, 1, 37)
    settings = {"reg": 0.05, "iterations": iterations, "value": value}
    expected = solve_alone(LogDomainSolver(CPU), make_evaluator(problem[0], **settings), *problem[1:])
    np.testing.assert_allclose(kernel_values(card, "float32", *problem, **settings), expected, rtol=1e-5)


def test_acceleration_solves_in_40_iterations_what_takes_hundreds_of_plain_ones(card, digits):
    grid, rows = Grid((8, 8)), digits[:4].reshape(4, -1)
    cost, settings = grid.block(np.arange(64), np.arange(64)), {"lam": 30, "max_iter": 40}
    true = true_matrix(rows[:1], cost, grid.median() / 30, others=rows[1:])
    assert_promise(kernel_values(card, "float32", grid, rows[:1], rows[1:], **settings), true, cost)


def test_what_float32_cannot_hold_is_nan_and_never_a_number(card):
    cost, rows = np.array([[0, 150.0], [150, 0]]), np.array([[0.6, 0.4], [0.4, 0.6]])
    single, double = (kernel_values(card, dtype, cost, rows[:1], rows[1:], reg=1.0) for dtype in DTYPES)
    assert np.isnan(single).all()
    assert np.isnan(double).all() or double.item() == pytest.approx(30, rel=1e-3)


def test_a_cost_too_large_to_keep_is_served_in_blocks(card, monkeypatch):
    monkeypatch.setattr(Geometry, "whole_on", lambda *_: None)
    monkeypatch.setattr(block_per_pair, "block_entries", lambda _: 1)
    points = Points(np.random.default_rng(0).random((300, 2)))
    rows = rows_with(300, 5, 30, 31, 32, 33)
    cost = points.block(np.arange(300), np.arange(300))
    found = kernel_values(card, "float32", points, rows, rows[:4], reg=0.1)
    assert_promise(found, true_matrix(rows, cost, 0.1, others=rows[:4]), cost)


@needs_compiler
def test_limits_come_from_the_card():
    device = Machine(block_shared=TURING_SHARED).device()
    evaluator = make_evaluator(1 - np.eye(160), reg=1.0, device=device, method="block_per_pair")
    solved = solve_pairs(evaluator, rows_with(160, 10, 150))
    assert pairs_by_solver(solved) == {"cuda.block_per_pair": 3, "array.batched": 1}


@needs_compiler
def test_typical_digits_leave_room_for_a_second_block_and_need_few_launches(monkeypatch):
    machine, rows = Machine(), rows_with(784, 150, 149, 148)
    evaluator = make_evaluator(Grid((28, 28)), device=machine.device())
    solve_all(evaluator, rows)
    assert [(name, blocks, threads) for name, blocks, threads, _ in machine.launches] == [("solve_pairs", 9, 160)]
    assert 2 * (machine.launches[0][3] + 1024) <= machine.block_shared + 1024

    monkeypatch.setattr(block_per_pair, "LAUNCH_PAIRS", 4)
    np.testing.assert_array_equal(solve_all(evaluator, rows[:, ::-1])[1], 0)
    assert [blocks for _, blocks, _, _ in machine.launches[1:]] == [4, 4, 1]


@needs_compiler
@pytest.mark.parametrize(
    ("bins", "support", "solver"),
    [(784, 100, "cuda.block_per_pair"), (64, 64, "cuda.block_per_pair"), (150, 150, "array.batched")],
)
def test_dense_rows_go_to_matrix_products(bins, support, solver):
    rows = rows_with(bins, *[support] * 4)
    solved = solve_pairs(make_evaluator(Grid(bins), lam=1, device=Machine().device()), rows[:1], rows)
    assert pairs_by_solver(solved) == {solver: 4}
