"""The dense solver alone: its values, and how much work it gives the card and the host."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from scipy.special import logsumexp

from dsink import Grid, Points
from dsink.devices import gpu
from dsink.solvers import race, selection
from dsink.solvers.base import never_cancelled
from dsink.solvers.checks import CHECKS
from dsink.solvers.cuda import laplacian
from dsink.solvers.cuda.dense import part
from dsink.solvers.cuda.dense.products import FUSED_BYTES_PER_PLACE
from dsink.solvers.cuda.dense.solver import DenseSolver
from dsink.solvers.cuda.launch import LAPLACIAN
from dsink.solvers.pair_sets import PairList, PairRectangle
from tests import reference, reference_variants
from tests.emulation.machine import L4, T4, Machine, needs_compiler
from tests.problems import (
    all_pairs,
    as_rows,
    assert_promise,
    make_evaluator,
    rows_with,
    self_terms,
    solve_alone,
    solve_pairs,
    true_matrix,
    weights,
)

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
@pytest.mark.parametrize(("method", "warm"), [("fine", False), ("coarse", True), ("trimmed", True), ("fused", False)])
def test_odd_sizes_and_one_bin_rows_match_the_reference(card, method, warm, value):
    """The fused kernel takes the source of 250 bins, which fills its registers, and leaves that of 260 to cuBLAS."""
    cost = np.random.default_rng(0).random((270, 270))
    rows = rows_with(270, 1, 9, 250, 260)
    others = rows_with(270, 1, 2, 265)
    solver = DenseSolver("float32", card, method, warm)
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
def test_an_iteration_is_four_launches_and_small_ones_share_a_read(images, settings):
    machine = Machine()
    solution = solution_of(machine, images / images.sum(axis=(1, 2)).mean(), settings=settings, warm=False)
    iterations = sum(name == "advance_pairs" for name, *_ in machine.launches)
    assert not solution.flags.any() and iterations < solution.n_iter.max() + 4
    assert 4 * iterations < len(machine.launches) + len(machine.products) < 4 * iterations + 8
    assert machine.reads <= iterations / 4 + 6


def test_stopped_pairs_leave_large_products_at_once(images, large_products):
    machine = Machine()
    solution = solution_of(machine, images, warm=False)
    assert sum(blocks for name, blocks, *_ in machine.launches if name == "advance_pairs") == solution.n_iter.sum()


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
    solver = DenseSolver("float32", machine.device(), "trimmed", warm=True)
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


@pytest.mark.parametrize("value", ["sinkhorn", "objective", "divergence"])
@pytest.mark.parametrize("method", ["coarse", "trimmed", "fused"])
def test_coarse_products_alone_give_most_values_of_ordinary_images(digits, method, value, monkeypatch):
    """Under the first-order rule their rounding would leave no room."""
    monkeypatch.setattr(laplacian, "BINS_PER_TARGET", 2)
    rows = digits[:33].reshape(33, -1)
    cost = Grid((8, 8)).block(*[np.arange(64)] * 2)
    evaluator = make_evaluator(Grid((8, 8)), lam=9, value=value)
    reg = evaluator.spec.reg
    batch = evaluator.batch(*all_pairs(evaluator, rows[:1], rows[1:]))
    if value == "divergence":
        terms = self_terms(evaluator, batch.sources) + self_terms(evaluator, batch.targets)
        batch = batch._replace(offset=terms / 2 / reg)

    def solved(machine, kernels):
        solver = DenseSolver("float32", machine.device(kernels), method, warm=True, finishes=False)
        return solver.solve(batch, evaluator.pair_stop, never_cancelled)

    machine = Machine()
    found = solved(machine, CHECKS)
    assert found.flags.mean() < 1 / 3
    assert sum(not is_coarse for is_coarse, _ in machine.products) == 1  # The mean term.
    which = np.flatnonzero(found.flags == 0)[::4]
    true = true_matrix(rows[:1], cost, reg, value, rows[1 + which])[0]
    assert_promise((found.values - batch.offset)[which] * reg, true, cost)
    if value == "divergence":
        assert solved(Machine(), CHECKS.keys() - {LAPLACIAN}).flags.mean() > 0.9


@pytest.mark.parametrize("method", ["coarse", "fused"])
def test_a_small_lam_leaves_no_room_for_a_rounded_k_and_fine_products_finish(images, method):
    evaluator = make_evaluator(PIXELS, lam=0.2)
    solver = DenseSolver("float32", Machine().device(), method)
    rows = images[:1], images[1:4]
    assert np.isnan(solve_alone(replace(solver, finishes=False), evaluator, *rows)).all()
    true = true_matrix(rows[0].reshape(1, -1), COST, evaluator.spec.reg, others=rows[1].reshape(3, -1))
    assert_promise(solve_alone(solver, evaluator, *rows), true, COST)


def test_the_fused_kernel_leaves_a_source_that_a_small_card_cannot_hold_and_an_old_card_has_no_use_for_it():
    evaluator = make_evaluator(Grid((15, 15)), lam=3)
    rows = rows_with(225, 150, 200)
    machine = Machine(limits=L4)
    assert np.isfinite(solve_alone(DenseSolver("float32", machine.device(), "fused"), evaluator, rows, rows[:1])).all()
    assert {shared // FUSED_BYTES_PER_PLACE for name, *_, shared in machine.launches if "iterate" in name} == {160}
    batch = evaluator.batch(*all_pairs(evaluator, rows))
    assert not DenseSolver("float32", Machine(limits=T4).device(), "fused").accepts(batch, evaluator.stop).any()


@pytest.mark.parametrize("method", ["batched", "dense_tf32", "trimmed_tf32", "fused_tf32"])
def test_a_triangle_of_divergences_is_taken_whole(digits, method):
    rows = digits[:7].reshape(7, -1)
    cost = Grid((8, 8)).block(*[np.arange(64)] * 2)
    evaluator = make_evaluator(Grid((8, 8)), lam=5, value="divergence", device=Machine().device(), method=method)
    given = make_evaluator(Grid((8, 8)), lam=5, value="divergence").prepare(as_rows(weights(rows)))
    found = evaluator.solve(given, given, PairRectangle(slice(2, 5), slice(2, 7), is_triangle=True))
    assert {name: work.pairs for name, work in found.solvers.items()} == {
        f"cuda.{method.replace('batched', 'dense')}/float32": 12
    }
    true = true_matrix(rows[2:5], cost, evaluator.spec.reg, "divergence", rows[2:])
    assert_promise(np.triu(found.values), np.triu(true), cost)


@pytest.mark.parametrize(
    ("filled", "entrants"),
    [
        (121, ["dense", "dense_tf32", "fused_tf32"]),
        (70, ["block_per_pair", "trimmed_tf32", "fused_tf32"]),
    ],
)
def test_tensor_cores_are_used_only_if_they_were_timed_the_fastest(monkeypatch, filled, entrants):
    for name, least in (
        ("TENSOR_PAIRS", 4),
        ("TENSOR_PLAN_ENTRIES", 100**2),
        ("PAIRS_PER_SOURCE", 2),
        ("TRIMMED_PAIRS", 9),
    ):
        monkeypatch.setattr(selection.gpu, f"MIN_{name}", least)
    rows = rows_with(121, *[filled] * 9)
    names = [f"cuda.{name}/float32" for name in entrants]
    for fastest in names:
        timed = []

        def seconds(solver, *_, fastest=fastest, timed=timed):
            timed.append(solver.name)
            return solver.name != fastest

        monkeypatch.setattr(race, "_seconds", seconds)
        evaluator = make_evaluator(PIXELS, lam=2, device=Machine().device())
        for count, expected in (1, names[0]), (3, fastest), (3, fastest):
            assert [*solve_pairs(evaluator, rows[:count], rows[-3 * count :]).solvers] == [expected]
        assert timed == names


def test_a_start_for_a_separable_k_is_not_taken_for_a_matrix_of_another_width(images):
    grid = Grid((11, 11), "cityblock")
    evaluator = make_evaluator(grid, lam=4)
    batch = evaluator.batch(*all_pairs(evaluator, images[:2], images[2:6]))
    device = Machine().device()
    solvers = [DenseSolver("float32", device, method, warm=True) for method in ("fine", "fused")]
    by_axes, fused = (solver.solve(batch, evaluator.stop, never_cancelled).values for solver in solvers)
    np.testing.assert_allclose(fused, by_axes, rtol=1e-3, equal_nan=False)


def test_self_terms_run_no_race_for_tensor_cores(images, monkeypatch):
    monkeypatch.setattr(selection.gpu, "MIN_TENSOR_PAIRS", 4)
    monkeypatch.setattr(selection.gpu, "MIN_TENSOR_PLAN_ENTRIES", 100**2)
    monkeypatch.setattr(race, "_seconds", None)
    evaluator = make_evaluator(PIXELS, lam=2, value="divergence", device=Machine().device())
    rows = as_rows(weights(images[:5]))
    no_pairs = PairList(np.zeros(0, int), np.zeros(0, int))
    assert [*evaluator.solve(rows, rows, no_pairs).solvers] == ["cuda.dense/float32"]
