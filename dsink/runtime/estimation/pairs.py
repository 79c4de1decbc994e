"""The pairs of a list may share few rows, which makes each slower. So a real part of the list is timed."""

from dataclasses import replace

import numpy as np

from dsink.problem.matrix import Problem
from dsink.runtime.estimation.benchmark import Benchmark
from dsink.runtime.estimation.sampling import middle_tile, rows_at


def on_listed_pairs(benchmark: Benchmark, problem: Problem) -> Benchmark:
    """The benchmark on the pairs of one tile of the job's list."""
    pairs = middle_tile(problem)
    used_sources, source = np.unique(pairs[:, 0], return_inverse=True)
    used_targets, target = np.unique(pairs[:, 1], return_inverse=True)
    sources = rows_at(problem.x, used_sources, problem.spec)
    targets = rows_at(problem.y or problem.x, used_targets, problem.spec)
    return replace(benchmark, sources=sources, targets=targets, listed=(source, target))
