import numpy as np
import ot
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

from dsink import Grid, Points, distance
from dsink.problem.flags import Flag
from tests import reference
from tests.problems import make_evaluator, random_rows, solve_all

PLACES = np.random.default_rng(0).standard_normal(24)
SORTED = np.sort(PLACES)[:, None]
PLANE = np.random.default_rng(1).standard_normal((24, 2))
ON_A_LINE = {
    "grid": Grid(24, spacing=0.5),
    "thin grid": Grid((1, 24), "sqeuclidean", spacing=(7, 2)),
    "unsorted points": Points(PLACES),
    "repeated points": Points(PLACES.round(), "sqeuclidean"),
    "slanted points": Points(np.outer(PLACES, [1, -2]) + 5, "cityblock"),
    "convex matrix": cdist(SORTED, SORTED) ** 1.5,
    "one-sided matrix": np.maximum(SORTED - SORTED.T, 3 * (SORTED.T - SORTED)),
}
ELSEWHERE = {
    "grid": Grid((4, 6)),
    "squared grid": Grid((4, 6), "sqeuclidean"),
    "points": Points(PLANE, "cityblock"),
    "nearly a line": Points(PLANE * [1, 1e-3]),
    "cosine": Points(PLANE, "cosine"),
    "concave matrix": cdist(SORTED, SORTED) ** 0.5,
    "costly to stay": cdist(PLANE, PLANE) + np.eye(24),
}


@pytest.mark.parametrize("name", [*(f"line: {name}" for name in ON_A_LINE), *ELSEWHERE])
def test_it_matches_pot(name):
    on_line = name.startswith("line: ")
    evaluator = make_evaluator(ON_A_LINE[name[6:]] if on_line else ELSEWHERE[name], value="emd")
    rng, cost = np.random.default_rng(2), evaluator.spec.cost.block(np.arange(24), np.arange(24))
    rows = np.vstack([random_rows(rng, kind, 2, 24) for kind in ("flat", "sparse", "one-bin", "30 orders")])
    rows = reference.normalise(rows)
    values = solve_all(evaluator, rows)[0]
    assert (evaluator.spec.line is not None) == on_line
    assert values == pytest.approx(np.array([[ot.emd2(a, b, cost) for b in rows] for a in rows]), abs=1e-10)
    assert cost.diagonal().any() or not values.diagonal().any()


def test_a_long_line_needs_no_cost_matrix():
    a, b = np.random.default_rng(0).random((2, 200_000))
    found = distance(a, b, cost=Grid(len(a)), value="emd")
    assert found == pytest.approx(wasserstein_distance(np.arange(len(a)), np.arange(len(a)), a, b))


@pytest.mark.parametrize("marker", [np.inf, 1e25])
def test_moves_that_are_forbidden_or_priced_out_are_avoided(marker):
    cost = np.array([[0, 1, marker], [1, 0, 1], [marker, 1, 0]])
    values, flags = solve_all(make_evaluator(cost, value="emd"), [[1, 1, 0], [1, 0, 0]], [[0, 1, 1]])
    assert values[0, 0] == pytest.approx(1)
    if np.isinf(marker):
        assert np.isnan(values[1, 0])
        assert flags[1, 0] == Flag.INFEASIBLE
    else:
        assert values[1, 0] == pytest.approx(marker / 2)


def test_independence_is_a_product_over_several_bands(device):
    rng = np.random.default_rng(0)
    points, rows = rng.standard_normal((2100, 2)), reference.normalise(rng.random((3, 2100)))
    values = solve_all(make_evaluator(Points(points), value="independence", device=device), rows, rows[:2])[0]
    assert values == pytest.approx(rows @ cdist(points, points) @ rows[:2].T)


def test_independence_is_flagged_only_where_it_uses_a_forbidden_move(device):
    cost = np.array([[0, 1, np.inf], [2, 0, 1], [4, 3, 0]])
    evaluator = make_evaluator(cost, value="independence", device=device)
    values, flags = solve_all(evaluator, [[1, 1, 0], [0, 1, 1]])
    assert values == pytest.approx(np.array([[0.75, np.nan], [2.25, 1]]), nan_ok=True)
    assert flags.tolist() == [[0, Flag.INFEASIBLE], [0, 0]]
