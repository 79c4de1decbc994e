"""The dense solver alone: its values, and how much work it gives the card and the host."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.special import logsumexp

from dsink import Grid, Points
from dsink.devices import gpu
from dsink.solvers import race, selection
from dsink.solvers.base import never_cancelled
from dsink.solvers.cuda.dense import part
from dsink.solvers.cuda.dense.solver import DenseSolver
from tests import reference, reference_variants
from tests.emulation.machine import Machine, needs_compiler
from tests.problems import all_pairs, assert_promise, make_evaluator, rows_with, solve_alone, solve_pairs, true_matrix

pytestmark = needs_compiler

PIXELS = Grid((11, 11))
COST = PIXELS.block(np.arange(121), np.arange(121))


@pytest.fixture(scope="module")
def images():
    """Smooth and dense, like photographs."""
    return np.exp(2 * ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((44, 11, 11)), (0, 2, 2)))


def solution_of(machine, images, settings=None, **options):
    """Of 8 sources against 36 targets."""
    device = machine.device()
    evaluator = make_evaluator(PIXELS, lam=9, **settings or {})
    batch = evaluator.batch(*all_pairs(evaluator, images[:8], images[8:]))
    solver = DenseSolver("float32", device, **options)
    with np.errstate(all="ignore"):
        solution = device.run(lambda: solver.solve(batch, evaluator.stop, never_cancelled))
    return solution._replace(values=solution.values.reshape(8, 36) * evaluator.spec.reg)


@pytest.fixture(scope="module")
def true(images):
    """Of a sample of those pairs."""
    return true_matrix(images[:8:4].reshape(2, -1), COST, PIXELS.median() / 9, others=images[8::12].reshape(3, -1))


@pytest.fixture
def large_products(monkeypatch):
    monkeypatch.setattr(part, "LARGE_PRODUCT", 0)


@pytest.mark.parametrize("value", ["sinkhorn", "objective"])
@pytest.mark.parametrize("choices", [{}, {"warm": True, "tensor_cores": True}], ids=["cold", "warm"])
def test_odd_sizes_and_one_bin_rows_match_the_reference(card, choices, value):
    cost = np.random.default_rng(0).random((270, 270))
    rows = rows_with(270, 1, 9, 150)
    others = rows_with(270, 1, 2, 265)
    solver = DenseSolver("float32", card, **choices)
    found = solve_alone(solver, make_evaluator(cost, reg=0.06, value=value), rows, others)
    assert_promise(found, true_matrix(rows, cost, 0.06, value, others), cost)


def test_unbalanced_pairs_on_a_grid_need_no_matrix():
    machine = Machine()
    grid = Grid((12, 11), "cityblock")
    cost = grid.block(np.arange(132), np.arange(132))
    a, b = rows_with(132, 132, 120) / [[40], [100]]
    evaluator = make_evaluator(grid, reg=1.5, unbalanced=9.0)
    found = solve_alone(DenseSolver("float32", machine.device()), evaluator, [a], [b]).item()
    assert found == pytest.approx(reference_variants.unbalanced_value(a, b, cost, 1.5, 9.0, "sinkhorn"), rel=1e-3)
    assert "build_kernel" not in {name for name, *_ in machine.launches}


def test_the_terms_save_iterations_and_the_modes_save_more(images, true, monkeypatch):
    cold = solution_of(Machine(), images, warm=False)
    warm = solution_of(Machine(), images)
    monkeypatch.setattr(part, "MODE_TRIES", 0)
    without_modes = solution_of(Machine(), images)
    assert not cold.flags.any() and not warm.flags.any()
    assert_promise(warm.values[::4, ::12], true, COST)
    assert warm.n_iter.mean() + 2 < without_modes.n_iter.mean() < cold.n_iter.mean() - 1


@pytest.mark.parametrize("settings", [{"value": "objective"}, {"value": "objective", "unbalanced": 30.0}])
def test_an_iteration_is_five_launches_and_small_ones_share_a_read(images, settings):
    machine = Machine()
    solution = solution_of(machine, images / images.sum(axis=(1, 2)).mean(), settings=settings, warm=False)
    iterations = sum(name == "check_pairs" for name, *_ in machine.launches)
    assert not solution.flags.any() and iterations < solution.n_iter.max() + 4
    assert len(machine.launches) + len(machine.products) == 5 * iterations + 2
    assert machine.reads <= iterations / 4 + 5


def test_stopped_pairs_leave_large_products_at_once(images, large_products):
    machine = Machine()
    solution = solution_of(machine, images, warm=False)
    assert sum(blocks for name, blocks, *_ in machine.launches if name == "check_pairs") == solution.n_iter.sum()


def test_k_is_built_once_for_a_job_and_nothing_else_stays_on_the_card(images):
    machine = Machine()
    evaluator = make_evaluator(PIXELS, lam=2, device=machine.device(), method="batched")
    held = []
    for start in (0, 4, 8):
        solve_pairs(evaluator, images[start : start + 2], images[start + 2 : start + 4])
        held.append(machine.cards[0].used)
    assert sum(name == "build_kernel" for name, *_ in machine.launches) == 1 and len(set(held)) == 1


@pytest.mark.parametrize("cost", [PIXELS, COST, Grid((11, 11), "cityblock")], ids=["points", "matrix", "separable"])
def test_no_array_operation_is_run_since_cupy_would_compile_each(images, cost, monkeypatch):
    monkeypatch.setattr("dsink.solvers.geometry.WHOLE_BINS", 0)
    machine = Machine()
    solver = DenseSolver("float32", machine.device(), tensor_cores=True, warm=True)
    assert np.isfinite(solve_alone(solver, make_evaluator(cost, lam=3), images[:2], images[2:5])).all()
    assert machine.operations <= 1  # That is the copy of the cost into its place.


def test_a_small_card_takes_the_cost_the_rows_and_the_pairs_in_parts(monkeypatch):
    monkeypatch.setattr(gpu, "USUAL_BATCH_BYTES", 0)
    machine = Machine(memory=2**20)
    points = Points(np.random.default_rng(0).random((150, 2)))
    cost = points.block(np.arange(150), np.arange(150))
    rows = rows_with(150, *range(90, 150))
    found = solve_alone(DenseSolver("float32", machine.device()), make_evaluator(points, reg=0.2), rows[:2], rows)
    assert_promise(found[:, ::20], true_matrix(rows[:2], cost, 0.2, others=rows[::20]), cost)
    names = [name for name, *_ in machine.launches]
    assert names.count("build_kernel") > 1 and names.count("start_pairs") > 2
    assert np.isfinite(found).all() and not machine.cards[0].refusals


def test_a_tol_is_met_even_where_sums_of_equal_terms_drift():
    machine = Machine()
    machine.cublas.product = lambda left, right: np.cumsum(left[..., None] * right[:, None], axis=2)[:, :, -1]
    cost = 3 * (1 - np.eye(1100))
    rows = reference.normalise([np.ones(1100), 1 + (np.arange(1100) < 300)])
    solver = DenseSolver("float32", machine.device())
    evaluator = make_evaluator(cost, reg=0.4, tol=4e-5)
    batch = evaluator.batch(*all_pairs(evaluator, rows[:1], rows[1:]))
    assert not solver.accepts(batch, evaluator.stop._replace(max_marginal_error=1e-5)).any()
    f = solver.solve(batch, evaluator.stop, never_cancelled, potentials=True).potentials.data
    logs = (np.log(rows[0]) + f)[:, None] - cost / 0.4
    assert np.abs(np.exp(logs - logsumexp(logs, axis=0)) @ rows[1] - rows[0]).sum() <= 4e-5


def test_with_tensor_cores_a_pair_takes_one_or_two_full_iterations_and_its_cost(images, true, large_products):
    machine = Machine()
    solution = solution_of(machine, images, tensor_cores=True)
    assert not solution.flags.any()
    assert_promise(solution.values[::4, ::12], true, COST)
    full_products = sum(work for is_coarse, work in machine.products if not is_coarse) / 128**2
    assert 3 <= full_products / solution.values.size < 5 < solution.n_iter.mean()


def test_no_value_is_taken_from_coarse_products(images, true):
    """These are so wrong that the pairs first converge on another problem."""
    machine = Machine()
    machine.cublas.to_tf32 = lambda factor: factor * np.where(factor > 0.5, np.float32(1.2), np.float32(1))
    solver = DenseSolver("float32", machine.device(), tensor_cores=True)
    assert_promise(solve_alone(solver, make_evaluator(PIXELS, lam=9), images[:8:4], images[8::12]), true, COST)


@pytest.mark.parametrize(("seconds", "solver"), [((1, 2), "cuda.dense_tf32"), ((2, 1), "cuda.dense")])
def test_tensor_cores_are_used_only_if_they_were_timed_the_faster(images, monkeypatch, seconds, solver):
    times = iter(seconds)
    monkeypatch.setattr(race, "_seconds", lambda *_: next(times))
    monkeypatch.setattr(selection.gpu, "MIN_TENSOR_PAIRS", 4)
    monkeypatch.setattr(selection.gpu, "MIN_TENSOR_PLAN_ENTRIES", 100**2)
    evaluator = make_evaluator(PIXELS, lam=2, device=Machine().device())
    for rows, expected in (images[:1], "cuda.dense"), (images[:2], solver), (images[2:5], solver):
        assert [*solve_pairs(evaluator, rows).solvers] == [f"{expected}/float32"]
