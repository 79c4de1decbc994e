"""The exact distance in closed form, where the bins lie on a line: each quantile of a moves to the same one of b."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dsink.costs.line import Line
from dsink.problem.flags import Flag
from dsink.problem.formulation import Exact
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.rows import Row
from dsink.solvers.stopping import StoppingRule

PART_BINS = 2**16  # The pairs that are solved at once have this many bins in all, and so stay in the cache.


class Moves(NamedTuple):
    """Plans as lists, with one pair a row: `mass` goes from the bin `source` to the bin `target`."""

    mass: np.ndarray
    source: np.ndarray
    target: np.ndarray


@dataclass(frozen=True)
class LineSolver:
    """It runs on the host, and needs no block of the cost."""

    line: Line

    @property
    def name(self) -> str:
        return "exact.line/float64"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return np.full(batch.size, isinstance(batch.formulation, Exact))

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        solution = Solution.unsolved(batch)
        ordered = self._in_line_order(batch)
        step = max(1, PART_BINS // int(sum(sizes.max() for sizes in batch.support_sizes())))
        for start in range(0, batch.size, step):
            check_cancelled()
            moves = self._moves(ordered.take(slice(start, start + step)))
            costs = moves.mass * self.line.between(moves.source, moves.target)
            solution.values[start : start + step] = costs.sum(axis=1) / batch.geometry.reg
        return solution.flagged_where_nan()

    def plan(self, pair: PairBatch, stop: StoppingRule) -> tuple[np.ndarray, Flag]:
        source_bins, target_bins = pair.used_bins()
        moves = self._moves(self._in_line_order(pair))
        plan = np.zeros((len(source_bins), len(target_bins)))
        entries = np.searchsorted(source_bins, moves.source), np.searchsorted(target_bins, moves.target)
        np.add.at(plan, entries, moves.mass)
        return plan, Flag.OK

    def _in_line_order(self, batch: PairBatch) -> PairBatch:
        """The same pairs, with the bins numbered from one end of the line to the other."""
        sources = batch.sources[:, self.line.order].sorted_indices()
        targets = batch.targets[:, self.line.order].sorted_indices()
        return batch._replace(sources=sources, targets=targets)

    def _moves(self, ordered: PairBatch) -> Moves:
        """Merge the two rows' cumulative masses. Between two neighbours in that list lies one move."""
        a = Row.padded(ordered.sources, ordered.source)
        b = Row.padded(ordered.targets, ordered.target)
        cumulative = [np.cumsum(row.masses, axis=1) for row in (a, b)]
        levels = np.hstack([sums / sums[:, -1:] for sums in cumulative])
        order = np.argsort(levels, axis=1, kind="stable")  # This sort has only to merge two sorted runs.
        ends_source_bin = order < a.bins.shape[1]
        source_entry = np.cumsum(ends_source_bin, axis=1) - ends_source_bin
        target_entry = np.arange(levels.shape[1]) - source_entry
        mass = np.diff(np.take_along_axis(levels, order, axis=1), axis=1, prepend=0)
        return Moves(mass, self._bins_at(a, source_entry), self._bins_at(b, target_entry))

    def _bins_at(self, rows: Row, entries: np.ndarray) -> np.ndarray:
        """The bins, by their original numbers, of these entries of the rows."""
        return self.line.order[np.take_along_axis(rows.bins, np.minimum(entries, rows.bins.shape[1] - 1), axis=1)]
