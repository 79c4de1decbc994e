"""The exact distance between rows of unequal totals.

A *slack bin*, which costs nothing to reach, makes up the smaller row's total. The pair is then a balanced one.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from dsink.costs import Cost
from dsink.problem.flags import Flag
from dsink.problem.formulation import Exact, ExtraMass
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.exact.simplex import SimplexSolver
from dsink.solvers.geometry import Geometry
from dsink.solvers.stopping import StoppingRule

BALANCED_ENTRIES = 2**21  # Each pair needs rows of its own, which are made so many entries at a time.


@dataclass(frozen=True)
class ExtraMassSolver:
    """The simplex, on each pair with its slack bin."""

    @property
    def name(self) -> str:
        return "exact.extra_mass/float64"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return np.full(batch.size, isinstance(batch.formulation, ExtraMass))

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        assert isinstance(batch.formulation, ExtraMass)
        price = batch.formulation.price / batch.geometry.reg
        solution = Solution.unsolved(batch)
        geometry = _with_slack(batch.geometry)
        part_of_pair = np.cumsum(np.add(*batch.support_sizes())) // BALANCED_ENTRIES
        for which in np.split(np.arange(batch.size), np.flatnonzero(np.diff(part_of_pair)) + 1):
            balanced, larger, difference = _balanced(batch.take(which), geometry)
            found = SimplexSolver().solve(balanced, stop, check_cancelled)
            solution.values[which] = found.values * larger + price * difference
            solution.flags[which] = found.flags
        return solution

    def plan(self, pair: PairBatch, stop: StoppingRule) -> tuple[np.ndarray, Flag]:
        balanced, larger, _ = _balanced(pair, _with_slack(pair.geometry))
        plan, flag = SimplexSolver().plan(balanced, stop)
        n, m = pair.support_sizes()
        return plan[: n.item(), : m.item()] * larger, flag


def _balanced(batch: PairBatch, geometry: Geometry) -> tuple[PairBatch, np.ndarray, np.ndarray]:
    """The pairs with their slack, scaled to sum 1. Then come each pair's larger total, and its totals' difference."""
    sides = batch.sources[batch.source], batch.targets[batch.target]
    totals = [rows.sum(axis=1) for rows in sides]
    larger = np.maximum(*totals)
    padded = []
    for rows, total in zip(sides, totals, strict=True):
        with_slack = sparse.hstack([rows, sparse.csr_array((larger - total)[:, None])], "csr")
        with_slack.data /= np.repeat(larger, np.diff(with_slack.indptr))
        padded.append(with_slack)
    each = np.arange(batch.size)
    balanced = PairBatch(geometry, Exact(), padded[0], padded[1], each, each, batch.offset)
    return balanced, larger, np.abs(totals[0] - totals[1])


def _with_slack(geometry: Geometry) -> Geometry:
    return Geometry(_CostWithSlack(geometry), 1.0, geometry.keeps_whole)


class _CostWithSlack(Cost):
    """A geometry's cost, with the slack bin after its last."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self.bins = geometry.cost.bins + 1
        self.symmetric = geometry.cost.symmetric
        self.has_infinite = geometry.cost.has_infinite

    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The bins ascend, so the slack bin can only be the last."""
        real_rows, real_columns = (bins[bins < self.bins - 1] for bins in (rows, columns))
        block = np.zeros((len(rows), len(columns)))
        block[: len(real_rows), : len(real_columns)] = self._geometry.block(real_rows, real_columns)
        return block

    def median(self) -> float:
        return self._geometry.cost.median() / self._geometry.reg

    def ceiling(self) -> float:
        return self._geometry.cost.ceiling() / self._geometry.reg

    def description(self) -> dict[str, Any]:
        return {"kind": "slack"}
