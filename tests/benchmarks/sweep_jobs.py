"""Run seeded random jobs of 100 to 2,000 bins, judge some of their values against the reference, and list the slowest.

python -m tests.benchmarks.sweep_jobs [COUNT [FIRST_SEED]]
"""

import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

import dsink
from tests.problems import random_cost, random_rows, true_value

COSTS = ("plane", "squared", "line", "clusters", "far clusters", "outlier", "grid")
MASSES = ("flat", "sparse", "peaked", "counts", "near-duplicate", "spiky")
JOBS = len(COSTS) * len(MASSES)  # So many seeds in a row have each kind of cost with each kind of rows.
ROWS = 64
MAX_JUDGED_PAIRS = 12
JUDGED_ENTRIES = 1_000_000  # The reference is slow, so the plans that it solves have about this many entries in all.


class Job(NamedTuple):
    rows: np.ndarray
    cost: object  # As a user gives it.
    matrix: np.ndarray
    lam: float
    value: str
    description: str


class Verdict(NamedTuple):
    description: str
    judged: int
    error: float  # The largest, as a share of what the promise allows.
    flagged: int
    seconds: float
    ns_per_entry: float  # The time of a pair over the size of its plan. One iteration takes about 0.1.
    solvers: dict[str, int]


def draw_job(seed, bins=(100, 2000)):
    rng = np.random.default_rng([seed, ROWS])
    d = round(np.exp(rng.uniform(*np.log(bins))))
    cost_kind = COSTS[seed % len(COSTS)]
    masses = MASSES[seed % len(MASSES)]
    lam = float(np.exp(rng.uniform(0, np.log(1000))))
    value = str(rng.choice(["sinkhorn", "sinkhorn", "objective", "divergence"]))
    if cost_kind == "grid":
        side = round(d**0.5)
        points = np.argwhere(np.ones((side, side)))
        cost = dsink.Grid((side, side), "sqeuclidean")
        matrix = cdist(points, points, "sqeuclidean")
    else:
        cost = matrix = random_cost(rng, cost_kind, d)
    rows = random_rows(rng, masses, ROWS, len(matrix))
    return Job(
        rows,
        cost,
        matrix,
        lam,
        value,
        f"seed {seed}: {len(matrix)} bins, {cost_kind}, {masses}, lam {lam:.0f}, {value}",
    )


def judge(seed, bins=(100, 2000), max_pairs=MAX_JUDGED_PAIRS):
    job = draw_job(seed, bins)
    dsink.pairwise(np.eye(2), cost=dsink.Grid(2), workers=1, progress=False)  # So that imports are not timed.
    began = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        result = dsink.pairwise(
            job.rows, cost=job.cost, lam=job.lam, value=job.value, workers=1, progress=False, device="cpu"
        )
    seconds = time.process_time() - began
    found = result.to_numpy()
    status = dsink.status(result.path)

    entries = np.count_nonzero(job.rows, axis=1).mean() ** 2
    count = int(np.clip(JUDGED_ENTRIES / entries, 1, max_pairs))
    median = np.median(job.matrix)
    errors = []
    for i, j in np.random.default_rng(seed).permutation(np.argwhere(np.triu(np.isfinite(found), 1)))[:count]:
        try:
            with np.errstate(all="ignore"):
                true = true_value(job.rows[i], job.rows[j], job.matrix, median / job.lam, job.value)
        except RuntimeError:  # The reference did not converge.
            continue
        errors.append(abs(found[i, j] - true) / (1e-3 * abs(true) + 1e-4 * median))
    return Verdict(
        job.description,
        judged=len(errors),
        error=max(errors, default=0.0),
        flagged=status.pairs_failed,
        seconds=seconds,
        ns_per_entry=1e9 * seconds / status.pairs_done / entries,
        solvers={name: work["pairs"] for name, work in status.solvers.items() if work["pairs"]},
    )


def show(verdict):
    print(
        f"{verdict.description}: {verdict.seconds:.1f} s, {verdict.ns_per_entry:.1f} ns an entry, "
        f"{verdict.flagged} flagged, error {verdict.error:.2f} in {verdict.judged} pairs, {verdict.solvers}",
        flush=True,
    )


def main(count=JOBS, first_seed=0):
    verdicts = []
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as pool:
        for verdict in pool.map(judge, range(first_seed, first_seed + count)):
            show(verdict)
            verdicts.append(verdict)
    largest_error = max(verdict.error for verdict in verdicts)
    judged = sum(verdict.judged for verdict in verdicts)
    print(f"\n{judged} pairs judged; largest error {largest_error:.2f} of the promise")
    print(f"{sum(verdict.flagged for verdict in verdicts)} pairs flagged. The slowest jobs:")
    for verdict in sorted(verdicts, key=lambda verdict: -verdict.seconds)[:5]:
        show(verdict)
    return bool(largest_error > 1)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
