"""Timing a GPU's solvers against each other, since which is faster depends on the card."""

import logging
import math
import time
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from dsink.devices import Gpu
from dsink.solvers.base import PairBatch, Solver, never_cancelled
from dsink.solvers.stopping import StoppingRule

# A small sample times the launches and not the products, so it is as large as these two limits allow.
SAMPLE_ENTRIES = 2**25  # This limits the number of its pairs times the mean support of a source.
SAMPLE_SHARE = 1 / 64  # Of the pairs that the batch's rows have.
MIN_PAIRS_PER_PROCESSOR = 8
MAX_ITER = 100  # This keeps a race short where pairs converge slowly.

Name = TypeVar("Name")

logger = logging.getLogger(__name__)


def winner(entrants: Mapping[Name, Solver], batch: PairBatch, count: int, stop: StoppingRule) -> Name:
    """The name of the solver that takes the least time on `count` of the pairs of the batch's rows."""
    sample = _sample(batch, count)
    stop = stop._replace(max_iter=min(stop.max_iter, MAX_ITER))
    seconds = {name: _seconds(solver, sample, stop) for name, solver in entrants.items()}
    for name, solver in entrants.items():
        logger.debug("%d pairs took %.4f s in %s", sample.size, seconds[name], solver.name)
    return min(seconds, key=seconds.__getitem__)


def least_sample(device: Gpu) -> int:
    """A race has at least this many pairs, so that it fills the card."""
    return MIN_PAIRS_PER_PROCESSOR * device.card.limits.processors


def sample_size(batch: PairBatch, pair_count: int, device: Gpu) -> int:
    """The number of pairs in a race. It is at most about the `pair_count` that are to be solved, unless that is tiny.

    It is a power of four, so that a job races again only when its batches have grown much larger.
    """
    sources = batch.sources.shape[0]
    most = min(
        SAMPLE_ENTRIES * sources / batch.sources.nnz, SAMPLE_SHARE * sources * batch.targets.shape[0], pair_count
    )
    return max(4 ** round(math.log(max(most, 1), 4)), least_sample(device))


def _sample(batch: PairBatch, count: int) -> PairBatch:
    """The first sources against the last targets. It is square, so that warm starts repay their set-up as in a job."""
    sources = batch.sources.shape[0]
    targets = batch.targets.shape[0]
    height = min(math.isqrt(count), sources)
    width = -(-count // height)
    source, target = np.divmod(np.arange(count), width)
    rows = batch.sources[:height], batch.targets[-min(width, targets) :]
    return PairBatch(batch.geometry, batch.formulation, *rows, source, target % targets, np.zeros(count))


def _seconds(solver: Solver, batch: PairBatch, stop: StoppingRule) -> float:
    """The shorter of two times, since the first may include compiling and allocating."""
    times = []
    for _ in range(2):
        began = time.perf_counter()
        with np.errstate(all="ignore"):
            solver.solve(batch, stop, never_cancelled)
        times.append(time.perf_counter() - began)
    return min(times)
