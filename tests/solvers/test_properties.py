"""What the mathematics requires, on seeded random problems."""

import numpy as np
import ot
import pytest
from scipy.special import logsumexp

from dsink import Grid, Points
from dsink.solvers.fused.axes import solve_by_axes
from tests import reference
from tests.benchmarks.sweep import WARM, judge
from tests.problems import assert_promise, draw, make_solver, solve_all, solve_by_rung, true_matrix, weights

SEEDS = range(8)


def assert_agree(first, second, cost):
    """Each is within the promise of the truth, so they are within twice that of each other."""
    assert (np.isnan(first) == np.isnan(second)).all()
    assert_promise(np.nan_to_num((first + second) / 2), np.nan_to_num(second), cost)


@pytest.mark.parametrize("seed", [*range(40), 853])  # the last has a trace of mass 3 million regs away
def test_every_path_agrees_with_the_reference(seed):
    verdicts = {path: verdict for path, (verdict, _) in judge(seed).items()}
    assert verdicts.pop(WARM) in ("right", "left to another solver")
    assert set(verdicts.values()) <= {"right", "infeasible, flagged so"}


@pytest.mark.parametrize("seed", SEEDS)
def test_transposing_the_cost_transposes_the_values(seed, route):
    rows, cost, lam, value, _ = draw(100 + seed, 3)
    forward, backward = (solve_all(make_solver(m, lam=lam, value=value, solver=route), rows)[0] for m in (cost, cost.T))
    assert_agree(forward, backward.T, cost)


@pytest.mark.parametrize("seed", SEEDS)
def test_scaling_the_cost_scales_the_values(seed, route):
    rows, cost, lam, value, _ = draw(200 + seed, 3)
    plain, scaled = (solve_all(make_solver(cost * k, lam=lam, value=value, solver=route), rows)[0] for k in (1, 7e9))
    assert_agree(scaled / 7e9, plain, cost)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_order_of_the_bins_does_not_matter(seed, route):
    rows, cost, lam, value, _ = draw(300 + seed, 3)
    order = np.random.default_rng(seed).permutation(len(cost))
    plain = solve_all(make_solver(cost, lam=lam, value=value, solver=route), rows)[0]
    shuffled = solve_all(make_solver(cost[np.ix_(order, order)], lam=lam, value=value, solver=route), rows[:, order])[0]
    assert_agree(shuffled, plain, cost)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pair_does_not_depend_on_its_batch(seed, route):
    rows, cost, lam, value, _ = draw(400 + seed, 6, lams=(1, 300))
    solver = make_solver(cost, lam=lam, value=value, solver=route)
    assert_agree(solve_all(solver, rows[:1], rows[1:2])[0], solve_all(solver, rows)[0][:1, 1:2], cost)


@pytest.mark.parametrize("support", [1, 7, 8, 9, 17])
def test_supports_around_the_vector_width(support, route):
    rng = np.random.default_rng(support)
    rows = rng.permuted(rng.random((3, 20)) * (np.arange(20) < support), axis=1)
    cost = rng.random((20, 20))
    assert_promise(solve_all(make_solver(cost, reg=0.05, solver=route), rows)[0], true_matrix(rows, cost, 0.05), cost)


@pytest.mark.parametrize("metric", ["sqeuclidean", "cityblock"])
@pytest.mark.parametrize("shape", [(5, 3), (1, 17), (18, 2), (3, 4, 5), (2, 3, 2, 3)])
@pytest.mark.parametrize(("value", "dtype"), [("sinkhorn", "float32"), ("objective", "float64")])
def test_a_grid_solved_by_axes_in_compiled_code(shape, metric, value, dtype):
    grid, rng = Grid(shape, metric, np.arange(1, len(shape) + 1)), np.random.default_rng(0)
    rows, cost = (
        rng.random((3, grid.bins)) * (rng.random((3, grid.bins)) < 0.8),
        grid.block(*[np.arange(grid.bins)] * 2),
    )
    solver = make_solver(grid, lam=6, value=value, dtype=dtype)
    found = solve_by_rung(solver, solve_by_axes, rows[:2], rows[1:])
    assert_promise(found, true_matrix(rows[:2], cost, solver.spec.reg, value, rows[1:]), cost)


@pytest.mark.parametrize(
    ("side", "filled", "metric", "path"),
    [
        (28, 0.2, "euclidean", "fused"),
        (28, 0.5, "euclidean", "abreast"),
        (42, 1, "euclidean", "batched"),
        (28, 1, "sqeuclidean", "separable"),
    ],
)
def test_the_path_follows_the_supports(side, filled, metric, path):
    rows = weights(np.random.default_rng(0).random((40, side, side)) < filled)
    assert make_solver(Grid((side, side), metric)).solve(rows[:2], rows, np.ones((2, 40), bool)).path == path


def test_a_large_vocabulary_is_solved_in_blocks(route):
    """The words in use are too many for one block of the cost."""
    rng = np.random.default_rng(0)
    points, rows = Points(rng.standard_normal((5000, 20))), np.zeros((90, 5000))
    for row in rows:
        row[rng.choice(5000, 40)] = rng.integers(1, 9, 40)
    values = solve_all(make_solver(points, reg=1.0, solver=route), rows, rows[:: 30 if route["path"] == "log" else 1])[
        0
    ]
    for i in (0, 44, 89):
        used = np.flatnonzero(rows[i] + rows[0])
        cost = np.linalg.norm(points.coordinates[used, None] - points.coordinates[used], axis=2)
        assert_promise(values[i, 0], true_matrix(rows[[i]][:, used], cost, 1.0, others=rows[:1, used]).item(), cost)


@pytest.mark.parametrize("passes", [1, 2, 20])
def test_the_papers_mode_matches_pot(digits, route, passes):
    cost = Grid((8, 8)).block(np.arange(64), np.arange(64))
    values, _ = solve_all(make_solver(cost, reg=0.2, iterations=passes, solver=route), digits[:1], digits[1:4])
    a, *others = reference.normalise(digits[:4])
    for b, found in zip(others, values[0], strict=True):
        used = cost[np.ix_(a > 0, b > 0)]
        assert found == pytest.approx(
            ot.sinkhorn2(a[a > 0], b[b > 0], used, 0.2, numItermax=passes, stopThr=0, warn=False), rel=1e-4
        )


@pytest.mark.parametrize("value", ["sinkhorn", "objective"])
@pytest.mark.parametrize("reg", [0.5, 1e-3])
def test_the_papers_mode_is_exact_where_the_kernel_underflows(route, reg, value):
    rng = np.random.default_rng(0)
    (a, b), cost = reference.normalise(rng.random((2, 9))), 5 * rng.random((9, 9))
    log_u = np.zeros(9)
    for _ in range(4):
        log_v = np.log(b) - logsumexp(log_u[:, None] - cost / reg, axis=0)
        log_u = np.log(a) - logsumexp(log_v - cost / reg, axis=1)
    true = {
        "sinkhorn": (np.exp(log_u[:, None] + log_v - cost / reg) * cost).sum(),
        "objective": reg * (a @ (log_u - np.log(a)) + b @ (log_v - np.log(b))),
    }
    found = solve_all(make_solver(cost, reg=reg, iterations=4, value=value, solver=route), [a], [b])[0].item()
    assert found == pytest.approx(true[value], rel=1e-4)
