"""A small matrix, solved in the calling process and held in memory."""

import math
from itertools import product

import numpy as np

from dsink.devices.cores import run_on_idle_cores
from dsink.outcomes import PairValues
from dsink.samples.inputs import HeldInputs
from dsink.solvers.base import never_cancelled
from dsink.solvers.evaluator import Evaluator
from dsink.solvers.pair_sets import PairRectangle
from dsink.solvers.row_cache import RowCache

MAX_BLOCK_COLUMNS = 16_384


def solve_matrix(evaluator: Evaluator, inputs: HeldInputs, tile: int) -> PairValues:
    """Each pair's value and flag. The idle cores share the blocks, which have about `tile` squared pairs each."""
    shape = inputs.shape
    cache = RowCache(inputs, evaluator, max(shape))
    found = PairValues.unflagged(np.empty(shape, evaluator.spec.settings.dtype))
    height = min(shape[0], tile)
    blocks = [*product(_bands(shape[0], height), _bands(shape[1], min(tile**2 // height, MAX_BLOCK_COLUMNS)))]

    def solve_block(number: int) -> None:
        rows, columns = blocks[number]
        x = cache.get("x", rows)
        y = cache.get("y", columns)
        solved = evaluator.solve(x, y, PairRectangle.whole(len(x), len(y)))
        found.values[rows, columns] = solved.values
        found.flags[rows, columns] = solved.flags

    run_on_idle_cores(solve_block, len(blocks), never_cancelled)
    return found


def _bands(length: int, most: int) -> list[slice]:
    """Runs of nearly equal lengths, none of them over `most`."""
    count = math.ceil(length / most)
    return [slice(length * band // count, length * (band + 1) // count) for band in range(count)]
