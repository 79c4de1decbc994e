"""Pairs that share few of their rows, as those of a user's list may."""

from itertools import pairwise

import numpy as np

from dsink.samples.clouds import Rows
from dsink.solvers.base import CheckCancelled
from dsink.solvers.rows import renumbered
from dsink.solvers.values import Evaluator, PairValues, SelfTerms

SOURCES_PER_BATCH = 32


def solve_scattered(
    evaluator: Evaluator,
    sources: Rows,
    targets: Rows,
    source: np.ndarray,
    target: np.ndarray,
    check_cancelled: CheckCancelled,
    self_terms: SelfTerms | None,
) -> PairValues:
    """As `Evaluator.solve`, for any number of rows.

    Where the cost is computed in blocks, a CPU sets up all of a batch's rows again for each block. So it is given a
    few sources at a time, with only the rows that they meet.
    """
    order = np.lexsort((target, source))
    starts = np.flatnonzero(np.diff(source[order], prepend=-1))
    is_one_batch = evaluator.geometry.keeps_whole or not evaluator.device.is_host
    parts = []
    for start, stop in pairwise([*starts[:: len(starts) if is_one_batch else SOURCES_PER_BATCH], len(order)]):
        check_cancelled()
        used_sources, batch_source = renumbered(source[order[start:stop]])
        used_targets, batch_target = renumbered(target[order[start:stop]])
        terms = self_terms and (self_terms[0].take(used_sources), self_terms[1].take(used_targets))
        rows = sources[used_sources], targets[used_targets]
        parts.append(evaluator.solve(*rows, batch_source, batch_target, check_cancelled, terms))
    return PairValues.joined(parts).take(np.argsort(order))
