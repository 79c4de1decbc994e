"""Pairs a second for each value, on one core and without a store; or whole jobs of the exact distance, beside POT.

python -m tests.benchmarks.values [--data DIR] [--exact [NAME ...]]

Whole jobs are timed in CPU-seconds, Dask and Zarr included. POT gets its bare C function, each pair's costs ready, and
the mass that two histograms share taken out.
"""

import argparse
import tempfile
import time

import numpy as np
from ot.lp.emd_wrap import emd_c
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

from dsink import Clouds, Grid, pairwise
from tests import reference
from tests.benchmarks import workloads
from tests.problems import make_evaluator, solve_all

PIXELS = Grid((28, 28))
# The cost, the settings, and the numbers of sources and targets.
CASES = [
    (PIXELS, {"value": "independence"}, 512, 512),
    (Grid(784), {"value": "emd"}, 128, 256),
    (PIXELS, {}, 128, 256),
    (PIXELS, {"value": "divergence", "unbalanced": 10.0}, 32, 256),
    (PIXELS, {"value": "emd"}, 64, 128),
    (PIXELS, {"alpha": 1.0}, 16, 48),
    (PIXELS, {"alpha": 3.0}, 8, 24),
]
# The number of rows in each job of the exact distance, and the number of its pairs on which POT is timed.
EXACT_JOBS = {
    "digits": (300, 2000),
    "proportions": (1500, 20_000),
    "text": (400, 2000),
    "kidney": (634, 5000),
    "neurons": (40, 150),
    "flow": (24, 30),
}


def exact_job(name, data):
    """A collection, its cost, and a function that gives one of its pairs as POT takes it."""
    count = EXACT_JOBS[name][0]
    if name in workloads.CLOUD_WORKLOADS:
        clouds = [cloud.astype(float) for cloud in workloads.cloud_samples(name, data)[:count]]
        masses = [np.full(len(cloud), 1 / len(cloud)) for cloud in clouds]
        return Clouds(clouds), "euclidean", lambda i, j: (masses[i], masses[j], cdist(clouds[i], clouds[j]))
    if name == "proportions":
        rng = np.random.default_rng(0)
        cost = matrix = cdist(*[rng.normal(size=(20, 3))] * 2)
        rows = rng.dirichlet(np.ones(20), count)
    else:
        work = workloads.WORKLOADS[name](data)
        rows, cost, matrix = work.rows[:count], work.cost, work.make_matrix()
    shares = reference.normalise(rows)

    def pair(i, j):
        excess = shares[i] - shares[j]
        return excess[excess > 0], -excess[excess < 0], matrix[np.ix_(excess > 0, excess < 0)]

    return rows, cost, pair


def exact_beside_pot(name, data):
    rows, cost, pair = exact_job(name, data)
    options = {"cost": cost, "value": "emd", "device": "cpu", "progress": False}
    with tempfile.TemporaryDirectory() as folder:
        pairwise(rows[:3], **options)
        began = time.process_time()
        result = pairwise(rows, out=f"{folder}/timed.zarr", **options)
        ours = len(rows) * (len(rows) - 1) / 2 / (time.process_time() - began)
        matrix = result.to_numpy()
    drawn = np.random.default_rng(0).integers(len(rows), size=(EXACT_JOBS[name][1], 2))
    pairs = [(i, j) for i, j in drawn if i != j and len(pair(i, j)[0])]
    problems = [(a, b * (a.sum() / b.sum()), costs) for a, b, costs in (pair(i, j) for i, j in pairs)]
    began = time.process_time()
    true = [emd_c(*problem, 10**8, 1)[1] for problem in problems]
    theirs = len(pairs) / (time.process_time() - began)
    np.testing.assert_allclose(matrix[tuple(np.transpose(pairs))], true, rtol=1e-6)
    print(f"{name}: dsink {ours:,.1f} and POT {theirs:,.1f} pairs a CPU-second, {ours / theirs:.1f}x", flush=True)


def each_value(data):
    images = workloads.digit_images(data)[:1024]
    rows = images / images.sum(axis=(1, 2)).mean()
    for cost, settings, down, across in CASES:
        evaluator = make_evaluator(cost, **settings)
        solve_all(evaluator, rows[:2])
        with threadpool_limits(1):
            began = time.perf_counter()
            values, flags = solve_all(evaluator, rows[:down], rows[-across:])
            rate = values.size / (time.perf_counter() - began)
        print(f"{cost} {settings}: {rate:,.0f} pairs/s, {np.count_nonzero(flags)} flagged")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a folder of the real data sets; without it, stand-ins are used")
    parser.add_argument("--exact", nargs="*", choices=EXACT_JOBS, help="all the jobs if none is named")
    arguments = parser.parse_args()
    if arguments.exact is None:
        each_value(arguments.data)
    else:
        for name in arguments.exact or EXACT_JOBS:
            exact_beside_pot(name, arguments.data)


if __name__ == "__main__":
    main()
