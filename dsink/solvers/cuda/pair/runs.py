"""A launch's pairs, as runs. A rectangle's runs share one list of targets, so nothing is uploaded for each pair."""

from typing import NamedTuple

import numpy as np

from dsink.solvers.base import PairBatch
from dsink.solvers.rectangle import RectangleBatch

SOURCE = 0  # The column of `Runs.table` that has each run's source.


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


def runs_of_list(batch: PairBatch, length: int, ranks: np.ndarray | None) -> Runs:
    """Runs of at most `length` pairs. A source meets its targets in the order of their `ranks`, if they have any."""
    order = np.arange(batch.size)
    if ranks is not None:
        order = np.argsort(batch.source * len(ranks) + ranks[batch.target], kind="stable")
    counts = np.bincount(batch.source)
    pieces = -(-counts // length)
    source = np.repeat(np.arange(len(counts)), pieces)
    piece = np.arange(len(source)) - (np.cumsum(pieces) - pieces)[source]
    source_start = (np.cumsum(counts) - counts)[source]
    first, end = (source_start + number * counts[source] // pieces[source] for number in (piece, piece + 1))
    zeros = np.zeros_like(source)
    table = np.column_stack([source, first, end, zeros, zeros])
    return Runs(table, zeros, batch.target[order], order, batch.offset[order], batch.size)


def runs_of_rectangle(batch: RectangleBatch, length: int, ranks: np.ndarray | None) -> Runs:
    """As `runs_of_list`. The output has every pair of the rectangle, row by row."""
    rectangle = batch.rectangle
    height, width = rectangle.shape
    order = np.arange(width) if ranks is None else np.argsort(ranks[rectangle.columns], kind="stable")
    pieces = -(-width // length)
    row, piece = np.divmod(np.arange(height * pieces), pieces)
    least_target = rectangle.columns.start + row * rectangle.is_triangle
    columns = rectangle.rows.start + row, piece * width // pieces, (piece + 1) * width // pieces
    table = np.column_stack([*columns, least_target, row * width])
    targets = rectangle.columns.start + order
    return Runs(table, batch.source_offset[row], targets, order, batch.target_offset[order], height * width)
