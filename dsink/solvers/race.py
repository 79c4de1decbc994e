"""Timing a GPU's solver against the one that it would replace, since which is faster depends on the card."""

import logging
import time

import numpy as np

from dsink.devices import Device, Gpu
from dsink.solvers.base import PairBatch, Solver, never_cancelled
from dsink.solvers.stopping import StoppingRule

SOURCES = 8
PAIRS_PER_PROCESSOR = 8
MAX_ITER = 100  # This keeps a race short where pairs converge slowly.

logger = logging.getLogger(__name__)


def wins_race(solver: Solver, rival: Solver, batch: PairBatch, stop: StoppingRule, device: Device) -> bool:
    """Whether `solver` takes less time than `rival` on enough pairs of the batch's rows to fill the card."""
    assert isinstance(device, Gpu)
    count = PAIRS_PER_PROCESSOR * device.card.limits.processors
    source, target = np.divmod(np.arange(count), -(-count // SOURCES))
    sample = batch._replace(
        source=np.sort(source % batch.sources.shape[0]),
        target=batch.targets.shape[0] - 1 - target % batch.targets.shape[0],
        offset=np.zeros(count),
    )
    stop = stop._replace(max_iter=min(stop.max_iter, MAX_ITER))
    own, other = (_seconds(entrant, sample, stop) for entrant in (solver, rival))
    logger.debug("%d pairs took %.4f s in %s, and %.4f s in %s", count, own, solver.name, other, rival.name)
    return own < other


def _seconds(solver: Solver, batch: PairBatch, stop: StoppingRule) -> float:
    """The shorter of two times, since the first may include compiling and allocating."""
    times = []
    for _ in range(2):
        began = time.perf_counter()
        with np.errstate(all="ignore"):
            solver.solve(batch, stop, never_cancelled)
        times.append(time.perf_counter() - began)
    return min(times)
