"""The kernel with a block for each pair, on its own, at the sizes and limits that are particular to it."""

from functools import cache

import numpy as np
import pytest
from scipy import sparse

from dsink import Grid, Points
from dsink.devices import CPU, gpu
from dsink.solvers import race
from dsink.solvers.array.log_domain import LogDomainSolver
from dsink.solvers.base import never_cancelled
from dsink.solvers.cuda.block_per_pair import BlockPerPairSolver
from dsink.solvers.cuda.pair import layouts
from dsink.solvers.cuda.pair.variants import CANCELLED_RUNS, VARIANTS, Variant
from dsink.solvers.geometry import Geometry
from tests import reference, reference_variants
from tests.device_fixtures import DEVICES, device_named
from tests.emulation.machine import H100, L4, T4, Machine, needs_compiler
from tests.problems import (
    all_pairs,
    assert_promise,
    make_evaluator,
    plain_iterations,
    rows_with,
    solve_alone,
    solve_listed,
    solve_pairs,
    true_matrix,
)

DTYPES = ["float32", "float64"]
ON_BINS = [variant for variant in VARIANTS if not variant.is_on_points]  # `test_points.py` has the others.
CARDS = {"T4": T4, "L4": L4, "H100": H100}
MODELS = [*CARDS] * ("emulated" in DEVICES) + ["gpu"] * ("gpu" in DEVICES)
GRID_LAYOUTS = ["grid", "tensor_grid"]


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


@pytest.mark.parametrize("value", ["sinkhorn", "objective"])
@pytest.mark.parametrize("least", [0, 40, 45, 80])
def test_costs_on_either_side_of_the_limit_for_an_unshifted_kernel_are_right_in_float32(one_card, least, value):
    """Up to 48 reg, no column is shifted. At 80, an unshifted K would underflow."""
    cost = least + 7.9 * np.random.default_rng(0).random((70, 70))
    rows = rows_with(70, 1, 25, 65)
    found = kernel_values(one_card, "float32", cost, rows, rows, reg=1.0, value=value, tol=1e-5)
    np.testing.assert_allclose(found, true_matrix(rows, cost, 1.0, value), rtol=2e-5)


@pytest.mark.parametrize("reg", [0.2, 0.8, 1.5, 1e4])
def test_a_transport_cost_comes_from_logarithms_only_where_they_are_accurate(one_card, reg):
    """At a large reg, K is so near 1 that its logarithm has few right digits."""
    cost = np.random.default_rng(0).random((70, 70))
    rows = rows_with(70, 25, 65)
    found = kernel_values(one_card, "float32", cost, rows, rows, reg=reg, tol=3e-6)
    np.testing.assert_allclose(found, true_matrix(rows, cost, reg), rtol=1e-5)


def device_of(model):
    return Machine(limits=CARDS[model], backwards=model == "L4").device() if model in CARDS else device_named(model)


def grid_solver(layout, device, grid, dtype="float32"):
    if not Variant(layout, "balanced", dtype).suits(grid, device):
        pytest.skip("the card has no TF32")
    return BlockPerPairSolver(dtype, device, layout)


def axis_costs(grid):
    power = 2 if grid.metric == "sqeuclidean" else 1
    places = [np.arange(length) * step for length, step in zip(grid.shape, grid.spacing, strict=True)]
    return [np.abs(axis[:, None] - axis) ** power for axis in places]


def by_axes(a, b, grid, reg):
    """Plain iterations on a grid of two axes, in float64. Returns the transport cost, and log(sum(u) * sum(v))."""
    a, b = (row.reshape(grid.shape) for row in reference.normalise([a, b]))
    down, across = axis_costs(grid)
    left, right = np.exp(-down / reg), np.exp(-across / reg)
    u = a
    for _ in range(3000):
        v = b / (left @ u @ right)
        u = a / (left @ v @ right)
    assert np.abs(v * (left @ u @ right) - b).sum() < 1e-9
    return (v * ((left * down) @ u @ right + left @ u @ (right * across))).sum(), np.log(u.sum() * v.sum())


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("layout", GRID_LAYOUTS)
def test_a_large_grid_has_a_multiprocessor_to_itself_and_is_right_to_its_rounding(layout, model):
    """One axis ends in half a tile, and each card keeps another part of the pair in shared memory."""
    grid = Grid((69, 61), "sqeuclidean", spacing=(1, 1.2))
    variant = Variant(layout, "balanced", "float32")
    assert variant.block_threads(grid.bins // 4) == variant.max_threads
    a, b = rows_with(grid.bins, 4000, 900)
    solver = grid_solver(layout, device_of(model), grid)
    found = solve_alone(solver, make_evaluator(grid, reg=2000.0, tol=2e-6), a[None], b[None])
    np.testing.assert_allclose(found, by_axes(a, b, grid, 2000.0)[0], rtol=3e-6)


@pytest.mark.parametrize("layout", GRID_LAYOUTS)
def test_float32_serves_a_grid_whose_largest_scalings_multiply_to_more_than_it_holds(card, layout):
    grid = Grid((24, 5), "sqeuclidean")
    a = np.repeat(np.exp(-np.arange(24) / 6), 5)
    true, log_of_product = by_axes(a, a[::-1], grid, 5.0)
    assert log_of_product > -np.log(np.finfo(np.float32).tiny)
    found = solve_alone(grid_solver(layout, card, grid), make_evaluator(grid, reg=5.0), a[None], a[None, ::-1])
    np.testing.assert_allclose(found, true, rtol=1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 3, 6), (2, 3, 1, 5)])
def test_a_grid_of_more_axes_is_right_and_is_kept_from_the_tensor_cores(card, shape, dtype):
    grid = Grid(shape, "sqeuclidean")
    assert not Variant("tensor_grid", "balanced", "float32").suits(grid, card)
    cost = grid.block(*[np.arange(grid.bins)] * 2)
    rows = rows_with(grid.bins, grid.bins, 17, 1)
    found = solve_alone(grid_solver("grid", card, grid, dtype), make_evaluator(grid, reg=2.0), rows, rows)
    assert_promise(found, true_matrix(rows, cost, 2.0), cost)


def test_float64_reaches_a_tight_tol(card):
    cost, rows = np.random.default_rng(0).random((40, 40)), rows_with(40, 7, 35)
    found = kernel_values(card, "float64", cost, rows, rows, reg=0.04, tol=1e-10)
    np.testing.assert_allclose(found, true_matrix(rows, cost, 0.04), rtol=1e-8)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("variant", ON_BINS, ids=lambda variant: variant.name)
def test_every_variant_matches_the_reference_within_each_cards_limits(variant, model):
    """The large rows' K fits in no card's shared memory, or in only some."""
    device = device_of(model)
    grid = Grid((19, 15), "cityblock")
    if not variant.suits(grid, device):
        pytest.skip("the card has no TF32")
    cost = grid.block(*[np.arange(grid.bins)] * 2)
    rows = rows_with(grid.bins, 270, 130, 3)
    settings = {"unbalanced": {"unbalanced": 9.0}, "fixed": {"iterations": 3}}.get(variant.loop, {})
    solver = BlockPerPairSolver(variant.dtype, device, variant.layout, variant.loop == "scaling")
    found = solve_alone(solver, make_evaluator(grid, reg=4.0, **settings), rows[:1], rows)
    assert_promise(found, large_true_values(variant.loop, rows.tobytes(), cost.tobytes()), cost)


@cache
def large_true_values(loop, rows, cost):
    rows = np.frombuffer(rows).reshape(3, -1)
    cost = np.frombuffer(cost).reshape(rows.shape[1], -1)
    if loop == "unbalanced":
        return np.array([[reference_variants.unbalanced_value(rows[0], b, cost, 4.0, 9.0, "sinkhorn") for b in rows]])
    if loop == "fixed":
        return np.array(
            [[plain_iterations(*reference.normalise([rows[0], b]), cost, 4.0, 3)["sinkhorn"] for b in rows]]
        )
    return np.array([[plain_sinkhorn(rows[0], b, cost, 4.0) for b in rows]])


@pytest.mark.parametrize("supports", [(1500, 3), (3, 1500)])
def test_a_row_of_any_length_stays_in_the_kernel(card, supports):
    points = Points(np.random.default_rng(0).random((1500, 2)))
    a, b = (rows_with(1500, support) for support in supports)
    solved = solve_pairs(make_evaluator(points, reg=0.2, device=card, method="block_per_pair"), a, b)
    cost = points.block(*[np.arange(1500)] * 2)
    assert_promise(solved.values, plain_sinkhorn(a[0], b[0], cost, 0.2), cost)
    assert pairs_by_solver(solved) == {"cuda.block_per_pair": 1}


def test_long_sums_do_not_drift(one_card):
    """Added one after another in float32, 4,096 equal terms would be off by more than `tol`."""
    cost = Points(np.zeros((4096, 1)) + (np.arange(4096) == 0)[:, None])
    rows = np.array([np.full(4096, 1.0), np.arange(4096) < 2])
    evaluator = make_evaluator(cost, reg=3.0, tol=2.5e-6)
    for a, b in (rows, rows[::-1]):
        batch = evaluator.batch(*all_pairs(evaluator, a[None], b[None]))
        solver = BlockPerPairSolver("float32", one_card)
        solution = solver.solve(batch, evaluator.stop, never_cancelled, potentials=True)
        plan = a[a > 0, None] * np.exp(solution.potentials.data[:, None] - cost.block(*map(np.flatnonzero, (a, b))) / 3)
        plan *= b[b > 0] / b.sum() / plan.sum(axis=0)
        assert not solution.flags.any() and np.abs(plan.sum(axis=1) - a[a > 0] / a.sum()).sum() <= 2.5e-6


@pytest.mark.parametrize(
    ("layout", "settings"), [("matrix", {}), ("matrix", {"unbalanced": 30.0}), ("grid", {"value": "objective"})]
)
def test_warm_starts_save_iterations_and_the_preconditioner_saves_more(one_card, digits, layout, settings, monkeypatch):
    evaluator = make_evaluator(Grid((8, 8), "sqeuclidean"), lam=15, **settings)
    sources, targets, source, target = all_pairs(evaluator, digits[:40], digits[40:72])
    batch = evaluator.batch(sources, targets, source[:32], target[:32])
    expected = solve_listed(evaluator, sources, targets, batch.source, batch.target).values / evaluator.spec.reg

    def iterations(warm):
        solver = BlockPerPairSolver("float32", one_card, layout, warm=warm)
        solution = solver.solve(batch._replace(sources=sources.copy()), evaluator.stop, never_cancelled)
        np.testing.assert_allclose(solution.values, expected, rtol=2e-3)
        return solution.n_iter.mean()

    cold = iterations(False)
    with_modes = iterations(True)
    monkeypatch.setattr("dsink.solvers.acceleration.warm_start.MIN_ITERATIONS", np.inf)
    assert with_modes < iterations(True) < cold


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
    monkeypatch.setattr(layouts, "block_entries", lambda _: 1)
    points = Points(np.random.default_rng(0).random((300, 2)))
    rows = rows_with(300, 5, 30, 31, 32, 33)
    cost = points.block(np.arange(300), np.arange(300))
    found = kernel_values(card, "float32", points, rows, rows[:4], reg=0.1)
    assert_promise(found, true_matrix(rows, cost, 0.1, others=rows[:4]), cost)


@needs_compiler
@pytest.mark.parametrize("limits", CARDS.values(), ids=CARDS)
def test_typical_digits_take_one_launch_with_two_blocks_on_each_multiprocessor(limits):
    machine = Machine(limits=limits)
    solved = solve_pairs(make_evaluator(Grid((28, 28)), lam=2, device=machine.device()), rows_with(784, 150, 149, 148))
    ((_, blocks, threads, shared),) = machine.launches
    assert (blocks, threads) == (2 * limits.processors, 160)
    assert 2 * (shared + limits.reserved_shared) == limits.processor_shared
    assert pairs_by_solver(solved) == {"cuda.block_per_pair": 9}


@needs_compiler
def test_a_few_large_rows_do_not_leave_the_others_short_of_scratch(monkeypatch):
    monkeypatch.setattr(gpu, "MAX_BATCH_BYTES", 2**19)
    machine = Machine(limits=T4)
    cost = np.random.default_rng(0).random((160, 160))
    rows = rows_with(160, 160, *[9] * 30)
    found = kernel_values_on(machine, cost, rows, rows_with(160, 100))
    assert [blocks for _, blocks, _, _ in machine.launches] == [1, 8]
    assert_promise(found[:3], true_matrix(rows[:3], cost, 0.3, others=rows_with(160, 100)), cost)


def kernel_values_on(machine, cost, rows, others):
    device = machine.device()
    return device.run(lambda: kernel_values(device, "float32", cost, rows, others, reg=0.3))


@needs_compiler
def test_a_cancelled_launch_is_told_to_stop_and_is_waited_for(monkeypatch):
    machine = Machine()
    device = machine.device()
    told = []
    overwrite_now = device.card.overwrite_now
    monkeypatch.setattr(device.card, "overwrite_now", lambda *given: told.append(given[0]) or overwrite_now(*given))

    def cancel_once_launched():
        if machine.launches:
            raise InterruptedError

    evaluator = make_evaluator(Grid((8, 8)), device=device)
    with pytest.raises(InterruptedError):
        solve_listed(evaluator, *all_pairs(evaluator, rows_with(64, 5, 6)), cancel_once_launched)
    assert [machine.read(runs_taken).tolist() for runs_taken in told] == [[CANCELLED_RUNS]]
    assert machine.reads > 1


@needs_compiler
@pytest.mark.parametrize(
    ("model", "seconds"),
    [
        ("H100", {"cuda.grid": 1, "cuda.tensor_grid": 2, "cuda.dense": 3}),
        ("H100", {"cuda.grid": 2, "cuda.tensor_grid": 1, "cuda.dense": 3}),
        ("T4", {"cuda.grid": 2, "cuda.dense": 1}),
    ],
)
def test_a_grid_goes_to_whichever_solver_was_timed_the_fastest(monkeypatch, model, seconds):
    solver = min(seconds, key=seconds.get)
    timed = []

    def scripted(entrant, batch, stop):
        assert not entrant.solve(batch, stop, never_cancelled).flags.any()
        timed.append(entrant.name.partition("/")[0])
        return seconds[timed[-1]]

    monkeypatch.setattr(race, "_seconds", scripted)
    evaluator = make_evaluator(Grid((20, 20), "sqeuclidean"), lam=2, device=device_of(model))
    for _ in range(2):
        assert pairs_by_solver(solve_pairs(evaluator, rows_with(400, 400, 399))) == {solver: 4}
    assert timed == [*seconds]


@pytest.mark.parametrize(
    ("rows", "wanted", "sources", "pairs"),
    [(3, 9, 3, 16), (512, 2**18, 64, 4096), (4096, 2**20, 512, 2**18), (4096, 4096, 64, 4096)],
)
def test_a_race_takes_a_square_sample_that_grows_with_the_job(rows, wanted, sources, pairs):
    evaluator = make_evaluator(Grid(64), lam=2)
    given = sparse.csr_array(np.ones((rows, 64)))
    batch = evaluator.batch(given, given, [0], [0])
    sample = race._sample(batch, race.sample_size(batch, wanted, Machine().device()))
    assert sample.size == pairs and len(set(sample.source)) == sources and (np.diff(sample.source) >= 0).all()
    assert sample.targets.shape[0] == len(set(sample.target)) == min(pairs // sources, rows)


@needs_compiler
@pytest.mark.parametrize(
    ("bins", "support", "solver"),
    [(784, 100, "cuda.block_per_pair"), (64, 64, "cuda.block_per_pair"), (150, 150, "cuda.dense")],
)
def test_dense_rows_go_to_matrix_products(bins, support, solver):
    rows = rows_with(bins, *[support] * 4)
    solved = solve_pairs(make_evaluator(Grid(bins), lam=1, device=Machine().device()), rows[:1], rows)
    assert pairs_by_solver(solved) == {solver: 4}
