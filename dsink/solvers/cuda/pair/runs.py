"""A launch's pairs, as runs. A rectangle's runs share one list of targets, so nothing is uploaded for each pair."""

from typing import NamedTuple

import numpy as np

from dsink.solvers.base import PairBatch
from dsink.solvers.rectangle import RectangleBatch

# These are the first columns of `Runs.table`.
SOURCE = 0
FIRST = 1
END = 2


class Runs(NamedTuple):
    """A run is a row of `table`: a source, a start and an end in the listed targets, a least target, and an output.

    The run skips any target below its least. A pair's result goes to the run's output plus the target's, and its offset
    is the run's plus the target's.
    """

    table: np.ndarray
    offsets: np.ndarray
    targets: np.ndarray
    target_outputs: np.ndarray
    target_offsets: np.ndarray
    results: int  # The length of the output.

    def cut(self, length: int | np.ndarray) -> "Runs":
        """Each run in even pieces of at most `length` pairs. That is one number, or one for each run."""
        counts = self.table[:, END] - self.table[:, FIRST]
        pieces = -(-counts // length)
        run = np.repeat(np.arange(len(counts)), pieces)
        piece = np.arange(len(run)) - (np.cumsum(pieces) - pieces)[run]
        table = self.table[run]
        table[:, END] = table[:, FIRST] + (piece + 1) * counts[run] // pieces[run]
        table[:, FIRST] += piece * counts[run] // pieces[run]
        return self._replace(table=table, offsets=self.offsets[run])

    def largest(self, numbers: np.ndarray) -> np.ndarray:
        """For each run, the largest of its targets' `numbers`, which has one for each listed target."""
        return np.maximum.reduceat(np.append(numbers, 0), self.table[:, [FIRST, END]].ravel())[::2]


def runs_of_list(batch: PairBatch, length: int, ranks: np.ndarray | None) -> Runs:
    """Runs of at most `length` pairs. A source meets its targets in the order of their `ranks`, if they have any."""
    order = np.arange(batch.size)
    if ranks is not None:
        order = np.argsort(batch.source * len(ranks) + ranks[batch.target], kind="stable")
    counts = np.bincount(batch.source)
    ends = np.cumsum(counts)
    zeros = np.zeros_like(counts)
    table = np.column_stack([np.arange(len(counts)), ends - counts, ends, zeros, zeros])
    return Runs(table, zeros, batch.target[order], order, batch.offset[order], batch.size).cut(length)


def runs_of_rectangle(batch: RectangleBatch, length: int, ranks: np.ndarray | None) -> Runs:
    """As `runs_of_list`. The output has every pair of the rectangle, row by row."""
    rectangle = batch.rectangle
    height, width = rectangle.shape
    order = np.arange(width) if ranks is None else np.argsort(ranks[rectangle.columns], kind="stable")
    row = np.arange(height)
    least_target = rectangle.columns.start + row * rectangle.is_triangle
    table = np.column_stack([rectangle.rows.start + row, 0 * row, np.full(height, width), least_target, row * width])
    targets = rectangle.columns.start + order
    return Runs(table, batch.source_offset, targets, order, batch.target_offset[order], height * width).cut(length)
