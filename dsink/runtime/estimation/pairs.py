"""The pairs of a list may share few rows, which makes each slower. So a real part of the list is timed."""

from dataclasses import replace

import numpy as np

from dsink.problem.problem import Problem
from dsink.runtime.estimation.benchmark import Benchmark
from dsink.runtime.estimation.sampling import rows_at


def on_listed_pairs(benchmark: Benchmark, problem: Problem, pairs: np.ndarray) -> Benchmark:
    """The benchmark on these of the job's pairs, which are given as M x 2 positions."""
    used_sources, source = np.unique(pairs[:, 0], return_inverse=True)
    used_targets, target = np.unique(pairs[:, 1], return_inverse=True)
    sources = rows_at(problem.x, used_sources, problem.spec)
    targets = rows_at(problem.y or problem.x, used_targets, problem.spec)
    return replace(benchmark, sources=sources, targets=targets, listed=(source, target))
