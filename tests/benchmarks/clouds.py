"""dsink's speed on samples that have their own points, beside its peers at equal accuracy.

python -m tests.benchmarks.clouds [NAME ...] [--data DIR] [--no-peers]

The rules are those of `peers.py`, except that a pair's cost is part of everyone's work, and that a peer gets the
fastest of its forms for each pair. dsink is charged for every core from the start of its job to the end.
"""

import argparse
import os
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context

import numpy as np
from scipy.spatial.distance import cdist

import dsink
from tests.benchmarks import peers
from tests.benchmarks.sizes import resident_peak
from tests.benchmarks.workloads import CLOUD_WORKLOADS, cloud_samples

LAM = 9
LARGE_POINTS = 20_000


class Case:
    """Some samples, and the true values of a few of their pairs."""

    def __init__(self, samples):
        rng = np.random.default_rng(0)
        some = rng.choice(np.concatenate(samples), 2000)
        self.samples = samples
        self.reg = float(np.median(cdist(some, some, "sqeuclidean"))) / LAM
        count = 32 if np.median(list(map(len, samples))) > 200 else 200
        self.pairs = [rng.choice(len(samples), 2, replace=False) for _ in range(count)]
        self.true = np.array([converged(samples[i], samples[j], self.reg) for i, j in self.pairs])

    def checked_error(self, result):
        error = max(abs(result[i, j] / true - 1) for (i, j), true in zip(self.pairs, self.true, strict=True))
        flagged = result.status().pairs_failed
        if flagged or not error <= peers.ACCURACY:
            raise SystemExit(f"dsink is off by {error:.1e}, with {flagged} pairs flagged")
        return error


def converged(x, y, reg):
    """Plain float64 Sinkhorn on equal weights, far past the accuracy that is compared."""
    cost = cdist(x, y, "sqeuclidean")
    reduced = cost - cost.min(axis=1, keepdims=True)
    kernel = np.exp((reduced.min(axis=0) - reduced) / reg)
    u = np.ones(len(x))
    while True:
        v = 1 / (len(y) * (u @ kernel))
        sums = kernel @ v
        if np.abs(u * sums - 1 / len(x)).sum() < 1e-6:
            return u @ (kernel * cost) @ v
        u = 1 / (len(x) * sums)


def pot(x, y, reg):
    """For each form, its runs from a loose stopping rule to a tight one."""
    import ot

    def run(dtype, threshold):
        a, b = (np.full(len(points), 1 / len(points), dtype) for points in (x, y))
        cost = ot.dist(x.astype(dtype, copy=False), y.astype(dtype, copy=False))
        return np.array([ot.sinkhorn2(a, b, cost, reg, stopThr=threshold, numItermax=5000)])

    return [[partial(run, dtype, threshold) for threshold in peers.THRESHOLDS] for dtype in (np.float32, np.float64)]


@cache
def ott_solver(reg, log_domain, momentum):
    import jax
    from ott.geometry.geometry import Geometry
    from ott.geometry.pointcloud import PointCloud
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.acceleration import Momentum
    from ott.solvers.linear.sinkhorn import Sinkhorn

    def solve(x, y, threshold):
        solver = Sinkhorn(log_domain, threshold, inner_iterations=5, momentum=Momentum(value=momentum))
        return solver(LinearProblem(Geometry(PointCloud(x, y).cost_matrix, epsilon=reg))).primal_cost[None]

    return jax.jit(solve)


def ott(x, y, reg):
    def run(form, threshold):
        return np.asarray(ott_solver(reg, *form)(x, y, threshold))

    forms = (False, 1.0), (False, 1.6), (True, 1.6)
    return [[partial(run, form, threshold) for threshold in peers.THRESHOLDS] for form in forms]


def cpu_seconds(run):
    began = time.process_time()
    run()
    return time.process_time() - began


def peer_rates(case):
    """OTT-JAX compiles again for each pair of sizes, so it is timed only where the samples have one size."""
    warnings.simplefilter("ignore")
    rates = {}
    for peer in (pot, ott) if len(set(map(len, case.samples))) == 1 else (pot,):
        seconds = []
        for (i, j), true in zip(case.pairs, case.true, strict=True):
            runs = [peers.loosest(form, true[None]) for form in peer(case.samples[i], case.samples[j], case.reg)]
            seconds += sorted(cpu_seconds(run) for run in runs * 2 if run)[:1]  # A pair that it fails costs it nothing.
        rates[peer.__name__] = len(seconds) / sum(seconds)
    return rates


def in_a_new_process(function, *arguments, cores=None):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])  # The child inherits it before it imports anything.
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    finally:
        os.sched_setaffinity(0, allowed)


def timed_job(samples, reg, folder, **options):
    """After a small job to warm up: the result, and its seconds."""
    run = partial(dsink.pairwise, reg=reg, progress=False, out=f"{folder}/timed.zarr", overwrite=True, **options)
    run(dsink.Clouds(samples[-8:]))
    began = time.perf_counter()
    result = run(dsink.Clouds(samples))
    return result, time.perf_counter() - began


def whole_matrix(name, data, with_peers):
    case = Case(cloud_samples(name, data))
    with tempfile.TemporaryDirectory() as folder:
        result, seconds = timed_job(case.samples, case.reg, folder, device="cpu")
        error = case.checked_error(result)
        status = result.status()
    rate = status.pairs_total / seconds / len(os.sched_getaffinity(0))
    iterations = sum(work["iterations"] for work in status.solvers.values()) / status.pairs_total
    line = f"{name}: {rate:,.0f} pairs/s/core in {seconds:.1f} s, {iterations:.1f} iterations, error {error:.0e}"
    if with_peers:
        rates = in_a_new_process(peer_rates, case, cores=1)
        others = ", ".join(f"{peer} {rate:,.1f}" for peer, rate in rates.items())
        line += f"; {rate / max(rates.values()):.1f}x the fastest of {others}"
    return line


def large_pair(data):
    """Two samples of `flow`, each drawn again with some noise until it is large."""
    samples = cloud_samples("flow", data)
    rng = np.random.default_rng(0)
    drawn = [rng.choice(points, LARGE_POINTS) for points in (samples[0], samples[-1])]
    pair = [points + 0.05 * points.std(axis=0) * rng.standard_normal(points.shape) for points in drawn]
    dsink.distance(*(dsink.Clouds([points[:6000]]) for points in pair))
    began = time.perf_counter()
    busy = cpu_seconds(partial(dsink.distance, *(dsink.Clouds([points]) for points in pair)))
    seconds = time.perf_counter() - began
    peak = resident_peak(os.getpid()) / 1024
    return f"large: one pair of {LARGE_POINTS:,} points in {seconds:.1f} s, {busy:.1f} CPU-seconds and {peak:,.0f} MB"


def main():
    names = [*CLOUD_WORKLOADS, "large"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(names)}; all if none is given")
    parser.add_argument("--data", help="a folder of the real data sets; without it, stand-ins are used")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.names or names:
        if name == "large":
            print(in_a_new_process(large_pair, arguments.data), flush=True)
        else:
            print(whole_matrix(name, arguments.data, not arguments.no_peers), flush=True)


if __name__ == "__main__":
    main()
