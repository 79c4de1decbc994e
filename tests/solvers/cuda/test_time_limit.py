"""A card whose driver kills a long kernel is given none."""

import numpy as np
import pytest

import dsink
from dsink import Grid
from dsink.solvers.cuda.pair import launches, time_limit
from dsink.solvers.cuda.pair.runs import END, FIRST
from tests.emulation.kernels import RawKernel
from tests.emulation.machine import Machine, needs_compiler
from tests.problems import assert_promise, make_evaluator, rows_with, solve_pairs, true_cloud_matrix, true_matrix

pytestmark = needs_compiler

GRID = Grid((6, 6))
COST = GRID.block(*[np.arange(36)] * 2)
ROWS = rows_with(36, 3, 9, 14, 1, 9, 12, 7, 5)
MOST_ENTRIES = time_limit.ITERATION_ENTRIES + 14 * 14


def allow(monkeypatch, iterations):
    """Give a block time for about this many iterations of any pair of `ROWS`, in float32."""
    monkeypatch.setattr(time_limit, "BLOCK_ENTRIES", (iterations + time_limit.SETUP_ITERATIONS) * MOST_ENTRIES)


@pytest.fixture
def worst_cases(monkeypatch):
    """For each launch of pair.cu, the most iterations that it could ask of a block, if every block took one run."""
    found = []
    launch = RawKernel.__call__

    def spy(kernel, grid, block, arguments, **options):
        if kernel.name == "solve_pairs":
            at = next(at for at, given in enumerate(arguments) if at > 3 and given.shape[1:] == (5,))
            runs = arguments[at]._data[: arguments[at + 1]]
            found.append(int(arguments[1]) * int((runs[:, END] - runs[:, FIRST]).max()) * -(-len(runs) // grid[0]))
        launch(kernel, grid, block, arguments, **options)

    monkeypatch.setattr(RawKernel, "__call__", spy)
    monkeypatch.setattr(launches, "MAX_BLOCKS", 1)
    return found


@pytest.mark.parametrize("has_limit", [False, True])
def test_no_launch_of_a_job_can_outlast_the_limit(worst_cases, monkeypatch, has_limit):
    monkeypatch.setattr("dsink.solvers.cuda.block_per_pair.RUNS_PER_BLOCK", 1)
    with Machine(time_limit=has_limit).installed():
        dsink.pairwise(ROWS[:2], cost=GRID, reg=0.5, device="gpu")  # The self-test needs its usual time.
        worst_cases.clear()
        allow(monkeypatch, 300)
        result = dsink.pairwise(ROWS, cost=GRID, reg=0.5, device="gpu")
    assert_promise(result.to_numpy(), true_matrix(ROWS, COST, 0.5), COST)
    assert [*result.status().solvers] == ["cuda.block_per_pair/float32"]
    assert (max(worst_cases) < 330) == has_limit


def test_a_pair_that_is_too_slow_for_a_rectangle_returns_to_the_same_solver(monkeypatch):
    monkeypatch.setattr("dsink.solvers.dispatch.BRIEF_ITERATIONS", 1)
    with Machine(time_limit=True).installed():
        result = dsink.pairwise(ROWS, cost=GRID, reg=0.5, device="gpu")
    assert_promise(result.to_numpy(), true_matrix(ROWS, COST, 0.5), COST)
    assert [*result.status().solvers] == ["cuda.block_per_pair/float32"]


def test_a_slow_pair_is_cut_short_and_goes_on_down_the_chain(worst_cases, monkeypatch):
    allow(monkeypatch, time_limit.MIN_ITERATIONS)
    solved = solve_pairs(make_evaluator(GRID, reg=0.05, device=Machine(time_limit=True).device()), ROWS[1:3])
    assert_promise(solved.values.reshape(2, 2), true_matrix(ROWS[1:3], COST, 0.05), COST)
    assert 0 < max(worst_cases) < 2 * time_limit.MIN_ITERATIONS
    assert sum(work.fallbacks for work in solved.solvers.values())


def test_a_fixed_number_of_iterations_is_never_cut_short(worst_cases, monkeypatch):
    allow(monkeypatch, 40)
    settings = {"reg": 0.2, "iterations": 60}
    solved = solve_pairs(make_evaluator(GRID, device=Machine(time_limit=True).device(), **settings), ROWS[1:3])
    assert_promise(solved.values, solve_pairs(make_evaluator(GRID, **settings), ROWS[1:3]).values, COST)
    assert not worst_cases


def test_clouds_that_are_too_large_for_a_launch_go_to_another_solver(monkeypatch):
    samples = [np.random.default_rng(size).standard_normal((size, 2)) for size in (5, 200)]
    masses = [np.ones(len(sample)) for sample in samples]
    with Machine(time_limit=True).installed():
        dsink.pairwise(dsink.Clouds(samples[:1]), reg=1.0, device="gpu")  # The self-test needs its usual time.
        allow(monkeypatch, 100)
        result = dsink.pairwise(dsink.Clouds(samples), reg=1.0, value="sinkhorn", device="gpu")
    np.testing.assert_allclose(result.to_numpy(), true_cloud_matrix(samples, masses, 1.0), rtol=2e-3)
    assert result.status().solvers["cuda.points/float32"]["pairs"] == 2
