"""a' C b, the transport cost of the plan a x b, or for the energy distance twice that.

It takes two matrix products for a whole batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dsink.devices import Array, Device
from dsink.problem.flags import Flag
from dsink.problem.formulation import Independent
from dsink.solvers.array.bounds import on_used_bins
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
        only = (source, target) if len(used_sources) * len(used_targets) > MAX_WASTE * batch.size else None
        totals, forbidden_moves = self._products(batch.geometry, *rows, check_cancelled, only)
        places: Any = (source, target) if only is None else slice(None)
        solution = Solution.unsolved(batch)
        solution.values[:] = _factor(batch) * totals[places]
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
        is_debiased = batch.corner.formulation.is_debiased
        if is_debiased:
            totals = _factor(batch.corner) * totals - batch.source_offset[:, None] - batch.target_offset
        values = np.empty(totals.shape, batch.finishing.dtype)
        np.multiply(totals, batch.corner.geometry.reg, out=values, casting="same_kind")
        doubtful = int(np.count_nonzero(values <= batch.finishing.small)) if is_debiased else 0
        return Started(lambda _: RectangleSolution(values, doubtful=doubtful))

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

        shape = (sources.shape[0], targets.shape[0]) if only is None else (len(only[0]),)
        totals = np.zeros(shape)
        forbidden_moves = np.zeros(shape) if geometry.cost.has_infinite else None
        for a in _dense_parts(sources, device):
            wanted = None if only is None else only[1][a.has(only[0])]
            for b in _dense_parts(targets, device, wanted):
                check_cancelled()
                places: Any = a.rows, b.rows
                pairs = None
                if only is not None:
                    places = np.flatnonzero(a.has(only[0]) & b.has(only[1]))
                    pairs = only[0][places] - a.rows.start, only[1][places] - b.rows.start
                cost = geometry.block_on(device, a.bins, b.bins)
                if forbidden_moves is not None:
                    forbidden = xp.isinf(cost)
                    reached = xp.sign(a.masses) @ forbidden.astype("float64")
                    forbidden_moves[places] += _product(device, reached, xp.sign(b.masses), pairs)
                    cost = xp.where(forbidden, 0.0, cost)
                totals[places] += _product(device, a.masses @ cost, b.masses, pairs)
        return totals, forbidden_moves

    def plan(self, pair: PairBatch, stop: StoppingRule) -> tuple[np.ndarray, Flag]:
        a = Row.of(pair.sources, pair.source[0])
        b = Row.of(pair.targets, pair.target[0])
        is_feasible = np.isfinite(pair.geometry.block(a.bins, b.bins)).all()
        return np.outer(a.masses, b.masses), Flag.OK if is_feasible else Flag.INFEASIBLE


class _Part(NamedTuple):
    """Some bins, and the masses there of a run of rows that includes all that have any."""

    bins: np.ndarray
    rows: slice
    masses: Array

    def has(self, rows: np.ndarray) -> np.ndarray:
        return (rows >= self.rows.start) & (rows < self.rows.stop)


def _dense_parts(rows: sparse.csr_array, device: Device, wanted: np.ndarray | None = None) -> Iterator[_Part]:
    """The bins that the rows use, or only the `wanted` rows, some at a time.

    Clouds have bins of their own, so a part has few of those rows.
    """
    first = 0
    if wanted is not None:
        first = int(wanted.min())
        rows = rows[first : wanted.max() + 1]
    bins, compact = on_used_bins(rows)
    by_bin = compact.tocsc() if len(bins) > BLOCK_SIDE_BINS else None
    for start in range(0, len(bins), BLOCK_SIDE_BINS):
        part = slice(start, start + BLOCK_SIDE_BINS)
        masses = compact if by_bin is None else by_bin[:, part].tocsr()
        filled = np.flatnonzero(np.diff(masses.indptr))
        run = slice(filled[0], filled[-1] + 1)
        yield _Part(bins[part], slice(first + run.start, first + run.stop), device.upload(masses[run].toarray()))


def _product(device: Device, left: Array, right: Array, pairs: tuple[np.ndarray, np.ndarray] | None) -> np.ndarray:
    """On the host, the product of each row of `left` with each of `right`, or of only some `pairs` of them."""
    if pairs is None:
        return device.download(left @ right.T)
    return device.download((left[device.upload(pairs[0])] * right[device.upload(pairs[1])]).sum(axis=1))


def _factor(batch: PairBatch) -> float:
    assert isinstance(batch.formulation, Independent)
    return batch.formulation.factor
