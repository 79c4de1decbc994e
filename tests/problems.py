"""Seeded random problems of the kinds that make Sinkhorn go wrong, and helpers to solve and judge them."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from dsink.costs import Cost, Matrix
from dsink.problem.settings import Settings
from dsink.problem.spec import DistanceSpec
from dsink.samples.histograms import Histograms
from dsink.solvers import Solver
from dsink.solvers.goal import Pairs
from tests import reference

COSTS = ("line", "plane", "squared", "clusters", "outlier", "random", "asymmetric", "banded")
MASSES = ("flat", "sparse", "peaked", "counts", "near-duplicate", "one-bin", "30 orders")


class Drawn(NamedTuple):
    rows: np.ndarray
    cost: np.ndarray
    lam: float
    value: str
    kind: tuple[str, str]


def random_cost(rng, kind, bins):
    points = rng.random((bins, 1 if kind in ("line", "banded") else 2))
    if kind == "clusters":
        points = points / 20 + rng.integers(3, size=(bins, 1))
    if kind == "outlier":
        points[-1] += 30
    cost = cdist(points, points, "sqeuclidean" if kind in ("squared", "outlier") else "euclidean")
    if kind == "random":
        cost = rng.random((bins, bins))
    if kind == "asymmetric":
        cost *= np.where(points[:, :1] < points[:, 0], 3, 1)
    if kind == "banded":
        cost[cost > 0.7] = np.inf
    return cost * 10 ** rng.uniform(-3, 3)


def random_rows(rng, kind, count, bins):
    rows = rng.dirichlet(np.full(bins, 0.1 if kind == "peaked" else 1), count)
    if kind == "sparse":
        rows *= rng.random(rows.shape) < 0.3
    if kind == "counts":
        rows = rng.poisson(rows * 3 * bins).astype(float)
    if kind == "near-duplicate":
        rows = rows[0] * (1 + 10 ** rng.uniform(-6, -2) * rng.standard_normal(rows.shape))
    if kind == "one-bin":
        rows[rng.integers(count)] = 0
    if kind == "30 orders":
        rows = 10 ** rng.uniform(-30, 0, rows.shape)
    for row in np.flatnonzero(~rows.any(axis=1)):
        rows[row, rng.integers(bins)] = 1
    return rows


def draw(seed, count=2, lams=(0.1, 10_000)):
    rng = np.random.default_rng(seed)
    bins, kind = int(rng.integers(4, 48)), (str(rng.choice(COSTS)), str(rng.choice(MASSES)))
    return Drawn(
        random_rows(rng, kind[1], count, bins),
        random_cost(rng, kind[0], bins),
        float(np.exp(rng.uniform(*np.log(lams)))),
        str(rng.choice(["sinkhorn", "sinkhorn", "objective", "divergence"])),
        kind,
    )


def weights(rows, spec=None):
    blocks = Histograms.of(rows, "x").blocks()
    return sparse.vstack([spec.rows(block) if spec else block.weights for block in blocks], "csr")


def make_solver(cost, *, solver=None, **settings):
    cost = cost if isinstance(cost, Cost) else Matrix(cost)
    return Solver(DistanceSpec.of(cost, Settings(**settings)), **(solver or {}))


def solve_all(solver, rows, others=None):
    """Every ordered pair's value and flag."""
    sources, targets = weights(rows, solver.spec), weights(rows if others is None else others, solver.spec)
    wanted = np.ones((sources.shape[0], targets.shape[0]), bool)
    solved = solver.solve(sources, targets, wanted)
    return solved.values.reshape(wanted.shape), solved.flags.reshape(wanted.shape)


def solve_by_rung(solver, rung, rows, others, **goal):
    """Every pair's value from one rung of the ladder, or NaN where that gives up. `goal` overrides the solver's."""
    source, target = np.indices((len(rows), len(others))).reshape(2, -1)
    pairs = Pairs(weights(rows), weights(others), source, target, np.zeros(len(source)))
    found = rung(pairs, solver.geometry, solver._goal()._replace(**goal), solver.spec.settings.dtype, lambda: None)
    return found.reshape(len(rows), -1) * solver.spec.reg


def true_value(a, b, cost, reg, value="sinkhorn"):
    a, b = reference.normalise([a, b])
    if value == "divergence":
        return reference.divergence(a, b, cost, reg)
    return getattr(reference.solve(a, b, cost, reg), value)


def true_matrix(rows, cost, reg, value="sinkhorn", others=None):
    others = rows if others is None else others
    return np.array([[true_value(a, b, cost, reg, value) for b in others] for a in rows])


def assert_promise(found, true, cost):
    assert reference.within_promise(found, true, cost).all(), f"found\n{found}\nbut the truth is\n{true}"
