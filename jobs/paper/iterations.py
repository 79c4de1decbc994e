"""How many of the paper's plain iterations a value needs, against lambda and the number of bins."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import dsink
from jobs.common import Folder, table
from jobs.paper.data import synthetic

LAMS = (1, 3, 5, 9, 15, 20)
PAIRS = 5
ACCURACY = 1e-4  # Relative to the converged value.
MOST_BINS = 1024

Counts = dict[int, list[float]]  # For each number of bins, the median iterations at each lambda.


def run(folder: Folder, sizes: Sequence[int]) -> Counts:
    chosen = [bins for bins in sizes[::2] if bins <= MOST_BINS]
    return {
        bins: [folder.result(f"iterations/{bins}-{lam}", partial(_median, bins, lam)) for lam in LAMS]
        for bins in chosen
    }


def _median(bins: int, lam: int) -> float:
    sources, targets, cost = synthetic(bins, PAIRS)
    return float(np.median([_iterations_needed(a, b, cost, lam) for a, b in zip(sources, targets, strict=True)]))


def _iterations_needed(a: np.ndarray, b: np.ndarray, cost: np.ndarray, lam: int) -> int:
    """The fewest iterations that bring a pair within `ACCURACY`, found by doubling and then by bisection."""
    value = partial(dsink.distance, a, b, cost=cost, lam=lam, dtype="float64")
    converged = value(tol=1e-10)

    def is_enough(iterations: int) -> bool:
        return abs(value(iterations=iterations) - converged) <= ACCURACY * converged

    most = 1
    while not is_enough(most):
        most *= 2
    return bisect_left(range(most), True, lo=most // 2 + 1, key=is_enough)


def report(counts: Counts) -> str:
    header = ["Bins", *(f"Lambda {lam}" if lam == LAMS[0] else lam for lam in LAMS)]
    return table(header, ([f"{bins:,}", *(f"{count:,.0f}" for count in found)] for bins, found in counts.items()))


def draw(counts: Counts, axes: Any) -> None:
    for (bins, found), marker in zip(counts.items(), "os^", strict=False):
        axes.semilogy(LAMS, found, marker=marker, label=f"{bins:,} bins")
    axes.set(xlabel="Lambda", ylabel="Plain iterations to within 0.01% of the value", xticks=LAMS)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend()
