"""What the mathematics requires, on seeded random problems."""

import numpy as np
import ot
import pytest

from dsink import Grid, Points
from dsink.solvers.cpu.grid import GridSolver
from tests import reference
from tests.benchmarks.sweep import WARM, judge
from tests.problems import (
    assert_agree,
    assert_promise,
    draw,
    make_evaluator,
    plain_iterations,
    solve_all,
    solve_alone,
    true_matrix,
)

SEEDS = range(8)


@pytest.mark.parametrize("seed", [*range(40), 853])  # the last has a trace of mass 3 million regs away
def test_every_method_agrees_with_the_reference(seed):
    verdicts = {method: verdict for method, (verdict, _) in judge(seed).items()}
    assert verdicts.pop(WARM) in ("right", "left to another solver")
    assert set(verdicts.values()) <= {"right", "infeasible, flagged so"}


@pytest.mark.parametrize("seed", SEEDS)
def test_transposing_the_cost_transposes_the_values(seed, options):
    rows, cost, lam, value, _ = draw(100 + seed, 3)
    forward, backward = (solve_all(make_evaluator(m, lam=lam, value=value, **options), rows) for m in (cost, cost.T))
    assert_agree(forward, [array.T for array in backward], cost)


@pytest.mark.parametrize("seed", SEEDS)
def test_scaling_the_cost_scales_the_values(seed, options):
    rows, cost, lam, value, _ = draw(200 + seed, 3)
    plain, scaled = (solve_all(make_evaluator(cost * k, lam=lam, value=value, **options), rows) for k in (1, 7e9))
    assert_agree((scaled[0] / 7e9, scaled[1]), plain, cost)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_order_of_the_bins_does_not_matter(seed, options):
    rows, cost, lam, value, _ = draw(300 + seed, 3)
    order = np.random.default_rng(seed).permutation(len(cost))
    plain = solve_all(make_evaluator(cost, lam=lam, value=value, **options), rows)
    shuffled = solve_all(make_evaluator(cost[np.ix_(order, order)], lam=lam, value=value, **options), rows[:, order])
    assert_agree(shuffled, plain, cost)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pair_does_not_depend_on_its_batch(seed, options):
    rows, cost, lam, value, _ = draw(400 + seed, 6, lams=(1, 300))
    evaluator = make_evaluator(cost, lam=lam, value=value, **options)
    assert_agree(
        solve_all(evaluator, rows[:1], rows[1:2]), [array[:1, 1:2] for array in solve_all(evaluator, rows)], cost
    )


@pytest.mark.parametrize("support", [1, 7, 8, 9, 17])
def test_supports_around_the_vector_width(support, options):
    rng = np.random.default_rng(support)
    rows = rng.permuted(rng.random((3, 20)) * (np.arange(20) < support), axis=1)
    cost = rng.random((20, 20))
    assert_promise(solve_all(make_evaluator(cost, reg=0.05, **options), rows)[0], true_matrix(rows, cost, 0.05), cost)


@pytest.mark.parametrize("metric", ["sqeuclidean", "cityblock"])
@pytest.mark.parametrize("shape", [(5, 3), (1, 17), (18, 2), (3, 4, 5), (2, 3, 2, 3)])
@pytest.mark.parametrize(("value", "dtype"), [("sinkhorn", "float32"), ("objective", "float64")])
def test_a_grid_solved_by_axes_in_compiled_code(shape, metric, value, dtype):
    grid, rng = Grid(shape, metric, np.arange(1, len(shape) + 1)), np.random.default_rng(0)
    rows, cost = (
        rng.random((3, grid.bins)) * (rng.random((3, grid.bins)) < 0.8),
        grid.block(*[np.arange(grid.bins)] * 2),
    )
    evaluator = make_evaluator(grid, lam=6, value=value, dtype=dtype)
    found = solve_alone(GridSolver(dtype), evaluator, rows[:2], rows[1:])
    assert_promise(found, true_matrix(rows[:2], cost, evaluator.spec.reg, value, rows[1:]), cost)


def test_a_large_vocabulary_is_solved_in_blocks(options):
    """The words in use are too many for one block of the cost."""
    rng = np.random.default_rng(0)
    points, rows = Points(rng.standard_normal((5000, 20))), np.zeros((90, 5000))
    for row in rows:
        row[rng.choice(5000, 40)] = rng.integers(1, 9, 40)
    values = solve_all(
        make_evaluator(points, reg=1.0, **options), rows, rows[:: 30 if options["method"] == "last_resort" else 1]
    )[0]
    for i in (0, 44, 89):
        used = np.flatnonzero(rows[i] + rows[0])
        cost = np.linalg.norm(points.coordinates[used, None] - points.coordinates[used], axis=2)
        assert_promise(values[i, 0], true_matrix(rows[[i]][:, used], cost, 1.0, others=rows[:1, used]).item(), cost)


@pytest.mark.parametrize("iterations", [1, 2, 20])
def test_a_fixed_number_of_iterations_matches_pot(digits, options, iterations):
    cost = Grid((8, 8)).block(np.arange(64), np.arange(64))
    values, _ = solve_all(make_evaluator(cost, reg=0.2, iterations=iterations, **options), digits[:1], digits[1:4])
    a, *others = reference.normalise(digits[:4])
    for b, found in zip(others, values[0], strict=True):
        used = cost[np.ix_(a > 0, b > 0)]
        assert found == pytest.approx(
            ot.sinkhorn2(a[a > 0], b[b > 0], used, 0.2, numItermax=iterations, stopThr=0, warn=False), rel=1e-4
        )


@pytest.mark.parametrize("value", ["sinkhorn", "objective"])
@pytest.mark.parametrize("reg", [0.5, 1e-3])
def test_a_fixed_number_of_iterations_is_exact_where_the_kernel_underflows(options, reg, value):
    rng = np.random.default_rng(0)
    (a, b), cost = reference.normalise(rng.random((2, 9))), 5 * rng.random((9, 9))
    true = plain_iterations(a, b, cost, reg, 4)
    found = solve_all(make_evaluator(cost, reg=reg, iterations=4, value=value, **options), [a], [b])[0].item()
    assert found == pytest.approx(true[value], rel=1e-4)
