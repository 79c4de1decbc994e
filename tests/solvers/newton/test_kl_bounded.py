"""The properties that the paper proves of its distance."""

import numpy as np
import ot
import pytest
from scipy.spatial.distance import cdist

from dsink import Grid
from dsink.problem.flags import Flag
from tests import reference, reference_variants
from tests.emulation.machine import Machine, needs_compiler
from tests.problems import assert_promise, make_evaluator, solve_all

PIXELS = Grid((8, 8)).block(np.arange(64), np.arange(64))


@pytest.fixture
def rows(digits):
    return reference.normalise(digits[:7])


@pytest.mark.parametrize("alpha", [0.05, 0.7, 2.0])
def test_it_is_symmetric_and_obeys_the_triangle_inequality(rows, alpha, device):
    values, flags = solve_all(make_evaluator(PIXELS, alpha=alpha, device=device), rows)
    assert not flags.any()
    assert_promise((values + values.T) / 2, values, PIXELS)
    assert (values[:, None, :] <= values[:, :, None] + values[None]).all()
    assert (values.diagonal() > 0).all()


@pytest.mark.parametrize("seed", range(3))
def test_the_triangle_inequality_holds_where_it_is_tight(seed):
    """Narrow bumps along a line, where going through the middle one is no detour."""
    rng, places = np.random.default_rng(seed), np.arange(30.0)
    rows = np.exp(-(((places - rng.uniform(0, 30, (6, 1))) / rng.uniform(0.3, 2, (6, 1))) ** 2))
    cost = np.abs(places[:, None] - places)
    values = solve_all(make_evaluator(cost, alpha=0.3), rows)[0]
    through = values[:, :, None] + values[None]
    assert (values[:, None, :] <= through * (1 + 2e-3) + 3e-4 * np.median(cost)).all()
    assert np.isclose(values[:, None, :], through, rtol=0.01).any()


@pytest.mark.parametrize("alpha", [0, 1e-300, 1e-9])
def test_alpha_zero_gives_the_independence_value(rows, alpha):
    assert_promise(solve_all(make_evaluator(PIXELS, alpha=alpha), rows)[0], rows @ PIXELS @ rows.T, PIXELS)


@pytest.mark.parametrize("alpha", [4.0, 1e300])
def test_a_bound_that_is_never_reached_gives_the_exact_distance(rows, alpha):
    exact = np.array([[ot.emd2(a, b, PIXELS) for b in rows[:3]] for a in rows[:3]])
    assert_promise(solve_all(make_evaluator(PIXELS, alpha=alpha), rows[:3])[0], exact, PIXELS)


@pytest.mark.parametrize("lam", [0.1, 1, 9, 50, 400])
def test_it_agrees_with_lambda_at_the_matching_alpha(rows, lam):
    a, b = rows[:2]
    alpha = reference_variants.plan_kl(a, b, PIXELS, np.median(PIXELS) / lam)
    by_alpha, by_lam = (
        solve_all(make_evaluator(PIXELS, **given), [a], [b])[0] for given in ({"alpha": alpha}, {"lam": lam})
    )
    assert_promise(by_alpha, by_lam, PIXELS)


def test_it_falls_as_alpha_grows(rows):
    values = [solve_all(make_evaluator(PIXELS, alpha=alpha), rows[:3])[0] for alpha in (0, 0.01, 0.3, 1, 2)]
    assert (np.diff(values, axis=0) < 0).all()


def test_pairs_of_many_sizes_share_a_batch(device):
    rng = np.random.default_rng(0)
    cost = rng.random((12, 12))
    rows = reference.normalise(rng.random((4, 12)) * (np.arange(12) < [[1], [2], [5], [12]]))
    values = solve_all(make_evaluator(cost, alpha=0.4, device=device), rows)[0]
    alone = [[solve_all(make_evaluator(cost, alpha=0.4), [a], [b])[0].item() for b in rows] for a in rows]
    assert_promise(values, np.array(alone), cost)
    assert_promise(values[3, 2], reference_variants.bounded(rows[3], rows[2], cost, 0.4), cost)


def test_forbidden_moves_can_leave_no_plan_within_alpha():
    """Only staying put is allowed in the last bin, so every plan has a KL of log 2 or more."""
    cost = np.array([[0, 1, np.inf], [1, 0, np.inf], [np.inf, np.inf, 0]])
    rows = [[1, 0, 1], [0, 1, 1]]
    assert solve_all(make_evaluator(cost, alpha=0.6), rows[:1], rows[1:])[1].item() == Flag.INFEASIBLE
    assert solve_all(make_evaluator(cost, alpha=0.8), rows[:1], rows[1:])[0].item() == pytest.approx(0.5, rel=1e-3)


def test_too_few_iterations_are_flagged(rows):
    values, flags = solve_all(make_evaluator(PIXELS, alpha=1.0, max_iter=2), rows[:2])
    assert np.isnan(values).all()
    assert (flags == Flag.NOT_CONVERGED).all()


def test_the_independence_kernel_is_positive_definite(device):
    """For a Euclidean distance matrix: squared distances, or any power of them up to 1."""
    rng = np.random.default_rng(0)
    points, rows = rng.standard_normal((40, 3)), rng.dirichlet(np.full(40, 0.1), 25)
    for metric in "euclidean", "sqeuclidean":
        evaluator = make_evaluator(cdist(points, points, metric), value="independence", device=device)
        values = solve_all(evaluator, rows)[0]
        for t in 0.3, 1, 3:
            assert np.linalg.eigvalsh(np.exp(-t * values))[0] > 0


@needs_compiler
def test_a_card_searches_for_every_pairs_scale_in_one_launch(rows):
    machine = Machine()
    values, flags = solve_all(make_evaluator(PIXELS, alpha=0.7, device=machine.device()), rows[:2], rows[2:5])
    true = [[reference_variants.bounded(a, b, PIXELS, 0.7) for b in rows[2:5]] for a in rows[:2]]
    assert_promise(values, true, PIXELS)
    assert len(machine.launches) == 1 and not (machine.operations or flags.any())
