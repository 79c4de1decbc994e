"""a' C b, the transport cost of the plan a x b. It takes two matrix products for a whole batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from dsink.devices import Array, Device
from dsink.problem.flags import Flag
from dsink.problem.formulation import Independent
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.geometry import Geometry
from dsink.solvers.rectangle import RectangleBatch, RectangleSolution, Started
from dsink.solvers.rows import Row, renumbered
from dsink.solvers.stopping import StoppingRule

BLOCK_SIDE_BINS = 2048  # The cost is held one square block of this side at a time.
MAX_WASTE = 64  # A matrix product is the faster way to some pairs, unless it has this many times as many entries.


@dataclass(frozen=True)
class IndependenceSolver:
    """The plan a x b uses every move between the two supports, so a pair is infeasible if any of them is forbidden."""

    device: Device

    @property
    def name(self) -> str:
        return "exact.independence/float64"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return np.full(batch.size, isinstance(batch.formulation, Independent))

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        used_sources, source = renumbered(batch.source)
        used_targets, target = renumbered(batch.target)
        rows = batch.sources[used_sources], batch.targets[used_targets]
        if len(used_sources) * len(used_targets) <= MAX_WASTE * batch.size:
            totals, forbidden_moves = self._products(batch.geometry, *rows, check_cancelled)
            places: Any = source, target
        else:
            totals, forbidden_moves = self._products(batch.geometry, *rows, check_cancelled, (source, target))
            places = slice(None)
        solution = Solution.unsolved(batch)
        solution.values[:] = totals[places]
        solution.flags[:] = Flag.OK
        if forbidden_moves is not None:
            is_infeasible = forbidden_moves[places] > 0
            solution.values[is_infeasible] = np.nan
            solution.flags[is_infeasible] = Flag.INFEASIBLE
        return solution

    def start(
        self, batch: RectangleBatch, stop: StoppingRule, check_cancelled: CheckCancelled
    ) -> Started[RectangleSolution]:
        """The cost must forbid no move."""
        sources = batch.corner.sources[batch.rectangle.rows]
        targets = batch.corner.targets[batch.rectangle.columns]
        totals, _ = self._products(batch.corner.geometry, sources, targets, check_cancelled)
        values = np.empty(totals.shape, batch.finishing.dtype)
        np.multiply(totals, batch.corner.geometry.reg, out=values, casting="same_kind")
        return Started(lambda _: RectangleSolution(values))

    def _products(
        self,
        geometry: Geometry,
        sources: sparse.csr_array,
        targets: sparse.csr_array,
        check_cancelled: CheckCancelled,
        only: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The finite part of the value, and any number of forbidden moves: as matrices, or for `only` some pairs."""
        device = self.device
        xp = device.xp

        def product(left: Array, right: Array) -> Array:
            if only is None:
                return left @ right.T
            return (left[device.upload(only[0])] * right[device.upload(only[1])]).sum(axis=1)

        totals = None
        forbidden_moves = None
        for source_bins, a in _dense_parts(sources, device):
            for target_bins, b in _dense_parts(targets, device):
                check_cancelled()
                cost = geometry.block_on(device, source_bins, target_bins)
                if geometry.cost.has_infinite:
                    forbidden = xp.isinf(cost)
                    forbidden_moves = _added(
                        forbidden_moves, product(xp.sign(a) @ forbidden.astype("float64"), xp.sign(b))
                    )
                    cost = xp.where(forbidden, 0.0, cost)
                totals = _added(totals, product(a @ cost, b))
        return device.download(totals), None if forbidden_moves is None else device.download(forbidden_moves)

    def plan(self, pair: PairBatch, stop: StoppingRule) -> tuple[np.ndarray, Flag]:
        a = Row.of(pair.sources, pair.source[0])
        b = Row.of(pair.targets, pair.target[0])
        is_feasible = np.isfinite(pair.geometry.block(a.bins, b.bins)).all()
        return np.outer(a.masses, b.masses), Flag.OK if is_feasible else Flag.INFEASIBLE


def _dense_parts(rows: sparse.csr_array, device: Device) -> Iterator[tuple[np.ndarray, Array]]:
    """The bins that the rows use, some at a time, each with the rows' masses there."""
    bins, places = renumbered(rows.indices)
    compact = sparse.csr_array((rows.data, places, rows.indptr), (rows.shape[0], len(bins)))
    for start in range(0, len(bins), BLOCK_SIDE_BINS):
        part = slice(start, start + BLOCK_SIDE_BINS)
        yield bins[part], device.upload((compact if len(bins) <= BLOCK_SIDE_BINS else compact[:, part]).toarray())


def _added(total: Array | None, term: Array) -> Array:
    return term if total is None else total + term
