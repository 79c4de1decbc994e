"""Pairs a second for each value, on one core and without a store.

python -m tests.benchmarks.values mnist.npz
"""

import sys
import time

import numpy as np
from threadpoolctl import threadpool_limits

from dsink import Grid
from tests.problems import make_evaluator, solve_all

PIXELS = Grid((28, 28))
# The cost, the settings, and the numbers of sources and targets.
CASES = [
    (PIXELS, {"value": "independence"}, 512, 512),
    (Grid(784), {"value": "emd"}, 128, 256),
    (PIXELS, {}, 128, 256),
    (PIXELS, {"value": "divergence", "unbalanced": 10.0}, 32, 256),
    (PIXELS, {"value": "emd"}, 16, 48),
    (PIXELS, {"alpha": 1.0}, 16, 48),
    (PIXELS, {"alpha": 3.0}, 8, 24),
]


def main(path):
    images = np.load(path)["images"][:1024]
    rows = images / images.sum(axis=(1, 2)).mean()
    for cost, settings, down, across in CASES:
        evaluator = make_evaluator(cost, **settings)
        solve_all(evaluator, rows[:2])
        with threadpool_limits(1):
            began = time.perf_counter()
            values, flags = solve_all(evaluator, rows[:down], rows[-across:])
            rate = values.size / (time.perf_counter() - began)
        print(f"{cost} {settings}: {rate:,.0f} pairs/s, {np.count_nonzero(flags)} flagged")


if __name__ == "__main__":
    main(sys.argv[1])
