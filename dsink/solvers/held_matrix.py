"""A small matrix, solved in the calling process and held in memory."""

import math
from itertools import product

import numpy as np

from dsink.devices.cores import run_on_idle_cores
from dsink.samples.clouds import Rows
from dsink.solvers.base import never_cancelled
from dsink.solvers.rectangle import Rectangle
from dsink.solvers.rectangle_values import StartedRectangle
from dsink.solvers.values import Evaluator, PairValues

MAX_BLOCK_COLUMNS = 16_384


def solve_matrix(
    evaluator: Evaluator, sources: Rows, targets: Rows, target_terms: PairValues | None, tile: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's value and flag. The idle cores share the blocks, which have about `tile` squared pairs each."""
    shape = sources.shape[0], targets.shape[0]
    values = np.empty(shape, evaluator.spec.settings.dtype)
    flags = np.empty(shape, np.uint8)
    source_terms = evaluator.self_terms(sources) if evaluator.needs_self_terms else None
    height = min(shape[0], tile)
    blocks = [*product(_bands(shape[0], height), _bands(shape[1], min(tile**2 // height, MAX_BLOCK_COLUMNS)))]

    def solve_block(number: int) -> None:
        rows, columns = blocks[number]
        self_terms = (source_terms.take(rows), target_terms.take(columns)) if source_terms and target_terms else None
        whole = slice(0, rows.stop - rows.start), slice(0, columns.stop - columns.start)
        rectangle = Rectangle(sources[rows], targets[columns], *whole)
        found = StartedRectangle(evaluator, rectangle, self_terms, never_cancelled).finish()
        values[rows, columns] = found.values
        flags[rows, columns] = found.flags

    run_on_idle_cores(solve_block, len(blocks), never_cancelled)
    return values, flags


def _bands(length: int, most: int) -> list[slice]:
    """Runs of nearly equal lengths, none of them over `most`."""
    count = math.ceil(length / most)
    return [slice(length * band // count, length * (band + 1) // count) for band in range(count)]
