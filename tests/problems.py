"""Seeded random problems of the kinds that make Sinkhorn go wrong, and helpers to solve and judge them."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import dsink
from dsink.api.new_jobs import all_arguments, matrix_kind, read_job
from dsink.costs import Cost, Matrix
from dsink.devices import CPU
from dsink.problem.flags import Flag
from dsink.problem.settings import DEFAULT_MAX_ITER, Settings
from dsink.problem.spec import DistanceSpec
from dsink.samples.histograms import Histograms
from dsink.samples.rows import Rows
from dsink.solvers.base import never_cancelled
from dsink.solvers.evaluator import Evaluator
from dsink.solvers.pair_sets import PairList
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
    if kind == "far clusters":
        points += 30 * rng.standard_normal((4, 2))[rng.choice(4, bins, p=[0.79, 0.07, 0.07, 0.07])]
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
    if kind == "spiky":
        rows = np.exp(4 * rng.standard_normal(rows.shape))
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


def rows_with(bins, *supports):
    """One seeded random row for each size of support."""
    rng = np.random.default_rng(supports)
    return rng.permuted((0.05 + rng.random((len(supports), bins))) * (np.arange(bins) < np.c_[list(supports)]), axis=1)


def weights(rows, spec=None):
    rows = Rows.joined([*Histograms.of(rows, "x").blocks()])
    return (rows.with_masses_as_weights() if spec and spec.formulation.keeps_totals else rows).weights


def as_rows(masses):
    return Rows(masses, np.ones(masses.shape[0]))


def solve_listed(evaluator, sources, targets, source, target, *others):
    return evaluator.solve(as_rows(sources), as_rows(targets), PairList(source, target), *others)


def self_terms(evaluator, masses):
    return evaluator.prepare(as_rows(masses)).prepared["self_terms"]


def new_job(x, y=None, kind=matrix_kind, function=dsink.pairwise, **options):
    """The job that a call would start."""
    arguments = all_arguments(function, x, y, **options)
    return read_job(kind, arguments)


def make_evaluator(cost, *, device=CPU, method=None, max_iter=DEFAULT_MAX_ITER, **settings):
    cost = cost if isinstance(cost, Cost) else Matrix(cost)
    return Evaluator(DistanceSpec.of(cost, Settings(**settings)), device, max_iter, method)


def all_pairs(evaluator, rows, others=None):
    """The arguments of `Evaluator.batch` for every ordered pair."""
    sources = weights(rows, evaluator.spec)
    targets = weights(rows if others is None else others, evaluator.spec)
    return sources, targets, *np.indices((sources.shape[0], targets.shape[0])).reshape(2, -1)


def solve_pairs(evaluator, rows, others=None):
    return solve_listed(evaluator, *all_pairs(evaluator, rows, others))


def solve_all(evaluator, rows, others=None):
    """Every ordered pair's value and flag, as matrices."""
    solved = solve_pairs(evaluator, rows, others)
    return solved.values.reshape(len(rows), -1), solved.flags.reshape(len(rows), -1)


def solve_alone(solver, evaluator, rows, others, **changes):
    """Every pair's value from one solver, or NaN where it gives up. `changes` apply to the stopping rule."""
    batch = evaluator.batch(*all_pairs(evaluator, rows, others))
    stop = evaluator.stop._replace(**changes)
    assert solver.accepts(batch, stop).all()
    with np.errstate(all="ignore"):
        solution = getattr(solver, "device", CPU).run(lambda: solver.solve(batch, stop, never_cancelled))
    return solution.values.reshape(len(rows), -1) * evaluator.spec.reg


def plain_iterations(a, b, cost, reg, iterations):
    """The two values after some plain iterations from u = 1."""
    cost = cost[np.ix_(a > 0, b > 0)]
    a = a[a > 0]
    b = b[b > 0]
    log_u = np.zeros(len(a))
    for _ in range(iterations):
        log_v = np.log(b) - logsumexp(log_u[:, None] - cost / reg, axis=0)
        log_u = np.log(a) - logsumexp(log_v - cost / reg, axis=1)
    return {
        "sinkhorn": (np.exp(log_u[:, None] + log_v - cost / reg) * np.where(np.isinf(cost), 0, cost)).sum(),
        "objective": reg * (a @ (log_u - np.log(a)) + b @ (log_v - np.log(b))),
    }


def true_value(a, b, cost, reg, value="sinkhorn"):
    a, b = reference.normalise([a, b])
    if value == "divergence":
        return reference.divergence(a, b, cost, reg)
    return getattr(reference.solve(a, b, cost, reg), value)


def true_matrix(rows, cost, reg, value="sinkhorn", others=None):
    others = rows if others is None else others
    return np.array([[true_value(a, b, cost, reg, value) for b in others] for a in rows])


def on_joined_points(samples, masses, metric="sqeuclidean"):
    """Clouds as histograms whose bins are all of their points, and the cost between those bins."""
    points = np.concatenate(samples)
    return block_diag(*masses), point_costs(points, metric)


def point_costs(points, metric):
    """SciPy's costs, but for its cosine, which cancels between points that lie in nearly one direction."""
    if metric != "cosine":
        return cdist(points, points, metric)
    directions = points.astype(np.longdouble)
    directions /= np.sqrt(np.square(directions).sum(axis=1, keepdims=True))
    return np.array([np.square(directions - each).sum(axis=1) / 2 for each in directions], np.float64)


def true_cloud_matrix(samples, masses, reg, value="sinkhorn", metric="sqeuclidean"):
    return true_matrix(*on_joined_points(samples, masses, metric), reg, value)


def assert_promise(found, true, cost):
    assert reference.within_promise(found, true, cost).all(), f"found\n{found}\nbut the truth is\n{true}"


def assert_agree(first, second, cost):
    """Two results of `solve_all` agree within twice the promise. Only an infeasible pair may lack a value."""
    first_values, flags = first
    second_values, second_flags = second
    np.testing.assert_array_equal(flags, second_flags)
    solved = flags == Flag.OK
    assert (solved | (np.isinf(cost).any() & (flags == Flag.INFEASIBLE))).all()
    assert_promise((first_values + second_values)[solved] / 2, second_values[solved], cost)
