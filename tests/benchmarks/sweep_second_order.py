"""Seeded batches with enough pairs for the second-order rule, each given to one float32 or TF32 solver alone.

    python -m tests.benchmarks.sweep_second_order [COUNT [FIRST_SEED]]

Every value is compared with one from float64 at a marginal error of 1e-10. The worst is then judged by the reference.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

from dsink.problem.formulation import Balanced
from dsink.solvers.base import never_cancelled
from dsink.solvers.cpu.slab import SlabSolver
from dsink.solvers.cuda import laplacian
from dsink.solvers.cuda.block_per_pair import BlockPerPairSolver
from dsink.solvers.cuda.dense.solver import DenseSolver
from tests.emulation.machine import Machine
from tests.problems import all_pairs, make_evaluator, random_rows, self_terms, solve_listed, true_value

COSTS = ("plane", "squared", "chain", "middling gaps", "outlier", "many features", "random", "asymmetric", "two levels")
MASSES = ("flat", "sparse", "peaked", "counts", "near-duplicate", "spiky", "two masses", "tilted")
MOST_BINS = 200

# Each is given the card. With many sources and few targets, a CPU proves its bound by the trace.
SOLVERS = {
    "slab, by factors": (lambda _: SlabSolver("float32"), 16, 64),
    "slab_x4, by factors": (lambda _: SlabSolver("float32", slots=4), 16, 64),
    "slab, by the trace": (lambda _: SlabSolver("float32"), 48, 12),
    "block_per_pair": (partial(BlockPerPairSolver, "float32", warm=True), 1, 32),
    "dense_tf32": (partial(DenseSolver, "float32", method="coarse", warm=True, finishes=False), 2, 32),
    "trimmed_tf32, finished": (partial(DenseSolver, "float32", method="trimmed"), 1, 32),
    "fused_tf32": (partial(DenseSolver, "float32", method="fused", finishes=False), 1, 32),
}


class Verdict(NamedTuple):
    values: int
    sooner: int  # Of those, the ones that took fewer iterations than under the first-order rule, or had none under it.
    error: float  # The largest, as a share of what the promise allows.


def draw(seed, most_bins):
    """A cost, a lam, a value, and a function that makes rows."""
    rng = np.random.default_rng([seed, 2])
    bins = round(np.exp(rng.uniform(np.log(4), np.log(most_bins))))
    kind = COSTS[seed % len(COSTS)]
    masses = MASSES[seed % len(MASSES)]
    lam = float(np.exp(rng.uniform(np.log(0.2), np.log(100))))
    points = rng.standard_normal((bins, 30 if kind == "many features" else 2))
    if kind == "chain":
        points = np.linspace(-2, 2, bins)[:, None]
    if kind == "middling gaps":  # Most bins are in one cluster, and the others are 3 to 30 times reg from it.
        points[: bins // 5 + 1] += 2 + rng.uniform(3, 30) * 1.7 / lam
    if kind == "outlier":
        points[0] *= 10
    cost = cdist(points, points, "sqeuclidean" if kind == "squared" or seed % 5 == 0 else "euclidean")
    if kind == "random":
        cost = rng.random((bins, bins))
    if kind == "asymmetric":
        cost *= np.where(points[:, :1] < points[:, 0], 3, 1)
    if kind == "two levels":  # With this cost, or with two masses, many roundings are alike and do not cancel.
        cost = 1.0 + (cost > np.median(cost)) - np.eye(bins)

    def rows(count):
        if masses == "two masses":
            return np.where(points[:, 0] > 0, rng.uniform(0.5, 2, (count, 1)), 1)
        if masses == "tilted":  # Nearly equal rows that differ along the slowest mode.
            return np.exp(10 ** rng.uniform(-4, -1) * rng.standard_normal((count, 1)) * points[:, 0])
        return random_rows(rng, masses, count, bins)

    return cost, lam, str(rng.choice(["sinkhorn", "sinkhorn", "objective", "divergence"])), rows


def judge(seed, name, most_bins=MOST_BINS, device=None):
    make_solver, n_sources, n_targets = SOLVERS[name]
    cost, lam, value, make_rows = draw(seed, most_bins)
    rows = make_rows(n_sources + n_targets)
    evaluator = make_evaluator(cost, lam=lam, value=value)
    reg = evaluator.spec.reg
    sources, targets, source, target = pairs = all_pairs(evaluator, rows[:n_sources], rows[n_sources:])
    batch = evaluator.batch(*pairs)
    if value == "divergence":
        terms = self_terms(evaluator, sources)[source] + self_terms(evaluator, targets)[target]
        batch = batch._replace(offset=terms / 2 / reg)

    device = device or Machine().device()
    solver = make_solver(device)
    solve = partial(solver.solve, batch, evaluator.pair_stop._replace(max_iter=100), never_cancelled)
    with np.errstate(all="ignore"), mock.patch.object(laplacian, "BINS_PER_TARGET", 99):
        found = device.run(solve)
        with mock.patch.object(Balanced, "is_converged_balanced", False):
            first_order = device.run(solve)
    solved = np.flatnonzero(found.flags == 0)
    if not len(solved):
        return Verdict(0, 0, 0.0)
    values = (found.values - batch.offset)[solved] * reg

    def shares(true):
        return np.abs(values - true) / (1e-3 * np.abs(true) + 1e-4 * evaluator.spec.median)

    precise = make_evaluator(cost, lam=lam, value=value, dtype="float64", tol=1e-10)
    errors = shares(solve_listed(precise, sources, targets, source[solved], target[solved]).values)
    worst = np.nanargmax(errors)
    try:
        with np.errstate(all="ignore"):
            true = true_value(rows[source[solved[worst]]], rows[n_sources + target[solved[worst]]], cost, reg, value)
        error = max(errors[worst], shares(true)[worst])
    except RuntimeError:  # The reference did not converge.
        error = errors[worst]
    is_sooner = (found.n_iter < first_order.n_iter) | (first_order.flags > 0)
    return Verdict(len(solved), int(is_sooner[solved].sum()), float(error))


def main(count=315, first_seed=0):
    seeds = range(first_seed, first_seed + count)
    is_sinkhorn = np.array([draw(seed, MOST_BINS)[2] == "sinkhorn" for seed in seeds])
    largest = 0
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as pool:
        for name in SOLVERS:
            values, sooner, errors = np.array([*pool.map(partial(judge, name=name), seeds, chunksize=4)]).T
            largest = max(largest, errors.max())
            print(
                f"{name}: {values.sum():,.0f} values, {sooner.sum():,.0f} of them sooner; "
                f"largest error {errors[is_sinkhorn].max():.2f} of the promise for sinkhorn, "
                f"and {errors[~is_sinkhorn].max():.2f} otherwise, the worst at seed {seeds[errors.argmax()]}",
                flush=True,
            )
    return bool(largest > 1)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
