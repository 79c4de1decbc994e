"""A job's rows as its evaluator takes them, each read and prepared once for all of a process's threads."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
from zict import LRU

from dsink.devices.shared_results import SharedResults
from dsink.outcomes import PairValues
from dsink.samples.inputs import JobInputs
from dsink.samples.rows import Rows
from dsink.solvers.base import CheckCancelled, never_cancelled
from dsink.solvers.evaluator import Evaluator
from dsink.solvers.pair_sets import PairList

KEPT_BYTES = 2**27
MIN_BLOCKS_KEPT = 4  # However large they are.


class RowCache:
    """Rows are read in *blocks* of `block_rows`, and the latest blocks are kept, up to `kept_bytes`.

    A block is prepared `prepared_rows` at a time, or else whole, and what is found is always kept. Its bits depend on
    which rows are solved together, so both numbers must follow from the job alone.
    """

    def __init__(
        self,
        inputs: JobInputs,
        evaluator: Evaluator,
        block_rows: int,
        prepared_rows: int | None = None,
        kept_bytes: int = KEPT_BYTES,
    ) -> None:
        def weight(_: Hashable, block: Rows) -> float:
            return min(block.nbytes, kept_bytes / MIN_BLOCKS_KEPT)

        self._inputs = inputs
        self._evaluator = evaluator
        self._block_rows = block_rows
        self._prepared_rows = prepared_rows or block_rows
        self._blocks: SharedResults[Rows] = SharedResults(LRU(kept_bytes, {}, weight=weight))
        self._prepared: SharedResults[Mapping[str, np.ndarray]] = SharedResults()

    def get(self, side: str, which: slice | np.ndarray, check_cancelled: CheckCancelled = never_cancelled) -> Rows:
        """The prepared rows of "x" or "y" at some positions, which ascend."""
        positions = np.arange(which.start, which.stop) if isinstance(which, slice) else which
        parts = []
        for start, within in _by_run(positions, self._block_rows):
            check_cancelled()
            parts.append(self._from_block(self._stored(side), start, within, check_cancelled))
        return Rows.joined(parts)

    def blocks_with(self, row: int, column: int, check_cancelled: CheckCancelled) -> tuple[Rows, Rows]:
        """The whole blocks of x and of y that have these rows. Threads that need the same two prepare one each.

        A block has the same `weights` each time, since a GPU keeps its copy for as long as that object lives.
        """
        assert self._prepared_rows == self._block_rows
        keys = [(self._stored(side), at - at % self._block_rows) for side, at in (("x", row), ("y", column))]
        blocks = self._blocks.get({key: partial(self._read, *key) for key in keys})
        if not self._evaluator.is_prepared(blocks[0]):
            by_key = zip(keys, blocks, strict=False)  # There is one block if the keys are the same.
            found = self._prepared.get(
                {key: partial(self._prepare, block, 0, check_cancelled) for key, block in by_key}
            )
            blocks = [replace(block, prepared=arrays) for block, arrays in zip(blocks, found, strict=True)]
        return blocks[0], blocks[-1]

    def solve(self, pairs: np.ndarray, check_cancelled: CheckCancelled = never_cancelled) -> PairValues:
        """The values of M x 2 positions in x and in y."""
        used_sources, source = np.unique(pairs[:, 0], return_inverse=True)
        used_targets, target = np.unique(pairs[:, 1], return_inverse=True)
        x = self.get("x", used_sources, check_cancelled)
        y = self.get("y", used_targets, check_cancelled)
        return self._evaluator.solve(x, y, PairList(source, target), check_cancelled)

    def _stored(self, side: str) -> str:
        return "x" if self._inputs.against_itself else side

    def _read(self, side: str, start: int) -> Rows:
        stop = min(start + self._block_rows, self._inputs.shape[side == "y"])
        rows = self._evaluator.scaled(self._inputs.rows(side, slice(start, stop)))
        return replace(rows, positions=np.arange(start, stop))

    def _from_block(self, side: str, start: int, within: np.ndarray, check_cancelled: CheckCancelled) -> Rows:
        (block,) = self._blocks.get({(side, start): partial(self._read, side, start)})
        rows = block if len(within) == len(block) else block.take(within)
        if self._evaluator.is_prepared(rows):
            return rows
        runs = _by_run(within, self._prepared_rows)
        found = self._prepared.get(
            {(side, start + first): partial(self._prepare, block, first, check_cancelled) for first, _ in runs}
        )
        prepared = {
            name: np.concatenate([arrays[name][places] for arrays, (_, places) in zip(found, runs, strict=True)])
            for name in found[0]
        }
        return replace(rows, prepared=prepared)

    def _prepare(self, block: Rows, first: int, check_cancelled: CheckCancelled) -> Mapping[str, np.ndarray]:
        is_whole = len(block) <= self._prepared_rows
        rows = block if is_whole else block.take(slice(first, first + self._prepared_rows))
        return self._evaluator.prepare(rows, check_cancelled).prepared


def _by_run(positions: np.ndarray, length: int) -> list[tuple[int, np.ndarray]]:
    """For each run of `length` rows that has some of these sorted positions, its first row and their places in it."""
    runs = positions // length
    edges = [*np.flatnonzero(np.diff(runs, prepend=-1)), len(positions)]
    return [(int(runs[start]) * length, positions[start:stop] % length) for start, stop in pairwise(edges)]
