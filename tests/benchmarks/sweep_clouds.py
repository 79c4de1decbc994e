"""Judge the values of seeded pairs of clouds: made-up hard ones or, with --data, parts of real samples.

python -m tests.benchmarks.sweep_clouds [COUNT] [--data DIR] [--device cpu|emulated|gpu] [--heavy-tails]
"""

import argparse
import sys
from collections import Counter

import numpy as np
from scipy.spatial.distance import cdist

from dsink.costs import SamplePoints
from dsink.problem.settings import Settings
from dsink.problem.spec import DistanceSpec
from dsink.solvers import selection
from dsink.solvers.cpu.heavy_tails import HeavyTailSolver
from dsink.solvers.evaluator import Evaluator
from tests import reference_variants
from tests.benchmarks.workloads import cloud_samples
from tests.device_fixtures import device_named
from tests.problems import on_joined_points, plain_iterations, solve_listed, true_value

SHAPES = ("normal", "far clusters", "heavy tails", "whole numbers", "near-duplicate", "far apart")
METRICS = ("sqeuclidean", "sqeuclidean", "sqeuclidean", "euclidean", "cityblock", "cosine")
MAX_POINTS = 250  # Enough for a coarse start, and few enough for the reference.


def made_up_pair(rng, sizes):
    shape = rng.choice(SHAPES)
    features = rng.choice([2, 3, 6, 20, 50])
    first, second = (rng.standard_normal((size, features)) for size in sizes)
    if shape == "far clusters":
        centres = 10 * rng.standard_normal((3, features))
        first, second = (points + rng.choice(centres, len(points), p=[0.9, 0.08, 0.02]) for points in (first, second))
    if shape == "heavy tails":
        first, second = (rng.standard_t(2.5, points.shape) for points in (first, second))
    if shape == "whole numbers":
        first, second = (points.round() + 0.5 for points in (first, second))
    if shape == "near-duplicate":
        second = first + 10 ** rng.uniform(-6, -1) * rng.standard_normal(first.shape)
    if shape == "far apart":
        second += 100
    origin = rng.choice([0, 1e4]) * (shape != "whole numbers")
    return first + origin, second + origin


def problem(seed, collections):
    """Two samples, their weights, the metric, the median of the cost, and the settings."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, rng.integers(2, 60), *rng.integers(129, MAX_POINTS, 4)], 2)
    if collections:
        samples = collections[seed % len(collections)]
        chosen = [samples[index] for index in rng.choice(len(samples), 2)]
        pair = [rng.permutation(points)[:size].astype(float) for points, size in zip(chosen, sizes, strict=True)]
    else:
        pair = made_up_pair(rng, sizes)
    metric = str(rng.choice(METRICS))
    pooled = np.concatenate(pair)
    median = np.median(cdist(pooled, pooled, metric)) or 1.0
    if rng.random() < 0.3:
        pair[0][0] += 30 * pooled.std(axis=0) * rng.standard_normal(pooled.shape[1])
    unevenness = rng.choice([0, 1, 6])
    weights = [np.exp(unevenness * rng.standard_normal(len(points))) for points in pair]
    weights = [masses / masses.sum() for masses in weights]
    settings = {"value": str(rng.choice(["sinkhorn", "objective", "divergence"]))}
    settings["reg"] = median / 10 ** rng.uniform(0, 2.2)
    variant = rng.random()
    if variant < 0.25:
        settings["unbalanced"] = median * 10 ** rng.uniform(-2, 2)
        weights = [masses * 10 ** rng.uniform(-1, 1) for masses in weights]
    elif variant < 0.35 and settings["value"] != "divergence":
        settings["iterations"] = int(rng.integers(1, 30))
    return pair, weights, metric, median, Settings(**settings)


def truth(pair, weights, metric, settings):
    (a, b), cost = on_joined_points(pair, weights, metric)
    if settings.unbalanced:
        return reference_variants.unbalanced_value(a, b, cost, settings.reg, settings.unbalanced, settings.value)
    if settings.iterations:
        return plain_iterations(a, b, cost, settings.reg, settings.iterations)[settings.value]
    return true_value(a, b, cost, settings.reg, settings.value)


def judge(seed, collections, device):
    """The verdict, the error as a share of what the promise allows, and the solver that finished."""
    pair, weights, metric, median, settings = problem(seed, collections)
    cost = SamplePoints(pair, metric)
    evaluator = Evaluator(DistanceSpec(cost, median, settings), device)
    first = np.zeros(1, int)
    solved = solve_listed(evaluator, cost.rows(weights[:1]), cost.rows(weights[1:], first=1), first, first)
    solver = next((name for name, work in solved.solvers.items() if work.pairs), None)
    if solved.flags[0]:
        return "flagged", 0.0, solver
    try:
        with np.errstate(all="ignore"):
            true = truth(pair, weights, metric, settings)
    except (RuntimeError, ValueError):
        return "beyond the reference", 0.0, solver
    share = abs(solved.values[0] - true) / (1e-3 * abs(true) + 1e-4 * median * sum(map(sum, weights)) / 2)
    return "right" if share <= 1 else "WRONG", share, solver


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", nargs="?", type=int, default=300)
    parser.add_argument("--data", help="a folder of the real data sets")
    parser.add_argument("--device", default="cpu", choices=["cpu", "emulated", "gpu"])
    parser.add_argument("--heavy-tails", action="store_true", help="give every pair that it can take to that solver")
    arguments = parser.parse_args()
    if arguments.heavy_tails:
        attempts = selection.cpu_attempts
        selection.cpu_attempts = lambda *given: [(HeavyTailSolver(0, 0),), *attempts(*given)]
    collections = [cloud_samples(name, arguments.data) for name in ("flow", "kidney", "neurons") if arguments.data]
    judged = [judge(seed, collections, device_named(arguments.device)) for seed in range(arguments.count)]
    verdicts, shares, solvers = zip(*judged, strict=True)
    print(f"{dict(Counter(verdicts))}; largest error {max(shares):.2f} of the promise; {dict(Counter(solvers))}")
    print("seeds to look at:", [seed for seed, verdict in enumerate(verdicts) if verdict in ("WRONG", "flagged")])
    return "WRONG" in verdicts


if __name__ == "__main__":
    sys.exit(main())
