"""Drawing random rows from a job's collections."""

import math
import time
from typing import NamedTuple

import numpy as np

from dsink.problem.problem import Problem
from dsink.problem.spec import DistanceSpec
from dsink.samples.base import Collection
from dsink.samples.clouds import Rows, stack_rows

MIN_SAMPLED_ROWS = 512
# A search's sample has about this many numbers, since its time depends on how many rows there are.
SEARCHED_ENTRIES = 2**21


class Sample(NamedTuple):
    """Random rows of x and of y, in random order and as solvers take them. With no y, both are the same rows."""

    sources: Rows
    targets: Rows
    reading_seconds: float  # Drawing the rows reads each collection once, in full.


def sample_rows(problem: Problem, tile: int) -> Sample:
    """Enough rows to fill a `tile` of the matrix. The same problem always gives the same ones."""
    began = time.perf_counter()
    sources = _draw(problem.x, problem, tile)
    targets = sources if problem.y is None else _draw(problem.y, problem, tile)
    return Sample(sources, targets, time.perf_counter() - began)


def _draw(rows: Collection, problem: Problem, tile: int) -> Rows:
    count = max(MIN_SAMPLED_ROWS, 0 if problem.pairs else tile)
    if problem.wanted:
        count = max(count, SEARCHED_ENTRIES * len(rows) // max(rows.stats.entries * math.prod(rows.place_shape), 1))
    count = min(count, len(rows))
    chosen = np.random.default_rng(0).choice(len(rows), count, replace=False)
    return rows_at(rows, chosen, problem.spec)[np.random.default_rng(1).permutation(count)]


def rows_at(rows: Collection, chosen: np.ndarray, spec: DistanceSpec) -> Rows:
    """The `chosen` rows, as solvers take them. They keep their order if that is ascending."""
    parts = []
    start = 0
    for block in rows.blocks():
        end = start + len(block.totals)
        in_block = chosen[(chosen >= start) & (chosen < end)]
        if len(in_block):
            parts.append(spec.rows(block)[in_block - start])
        start = end
    return stack_rows(parts)


def middle_tile(problem: Problem, least: int = 1) -> np.ndarray:
    """The pairs of a tile in the middle of the job's list, and those after it if it has fewer than `least`."""
    assert problem.pairs is not None
    count = max(problem.tiling.size, least)
    start = len(problem.pairs) // count // 2 * count
    return problem.pairs.between(start, start + count)
