"""a' C b, the transport cost of the plan a x b. It takes two matrix products for a whole batch."""

from dataclasses import dataclass

import numpy as np

from dsink.devices import Device
from dsink.problem.flags import Flag
from dsink.problem.formulation import Independent
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.rows import Row
from dsink.solvers.stopping import StoppingRule

BLOCK_SIDE_BINS = 2048  # The cost is held one square block of this side at a time.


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
        device = self.device
        xp = device.xp
        used_sources, source = np.unique(batch.source, return_inverse=True)
        used_targets, target = np.unique(batch.target, return_inverse=True)
        sources = batch.sources[used_sources]
        targets = batch.targets[used_targets]
        all_source_bins, all_target_bins = batch.used_bins()
        totals = xp.zeros((len(used_sources), len(used_targets)))
        forbidden_moves = xp.zeros_like(totals)
        for source_bins in _split(all_source_bins):
            a = device.upload(sources[:, source_bins].toarray())
            for target_bins in _split(all_target_bins):
                check_cancelled()
                b = device.upload(targets[:, target_bins].toarray())
                cost = batch.geometry.block_on(device, source_bins, target_bins)
                if batch.geometry.cost.has_infinite:
                    forbidden = xp.isinf(cost)
                    forbidden_moves += xp.sign(a) @ forbidden.astype("float64") @ xp.sign(b).T
                    cost = xp.where(forbidden, 0.0, cost)
                totals += a @ cost @ b.T
        infeasible = device.download(forbidden_moves)[source, target] > 0
        solution = Solution.unsolved(batch)
        solution.values[:] = np.where(infeasible, np.nan, device.download(totals)[source, target])
        solution.flags[:] = np.where(infeasible, Flag.INFEASIBLE, Flag.OK)
        return solution

    def plan(self, pair: PairBatch, stop: StoppingRule) -> tuple[np.ndarray, Flag]:
        a = Row.of(pair.sources, pair.source[0])
        b = Row.of(pair.targets, pair.target[0])
        is_feasible = np.isfinite(pair.geometry.block(a.bins, b.bins)).all()
        return np.outer(a.masses, b.masses), Flag.OK if is_feasible else Flag.INFEASIBLE


def _split(bins: np.ndarray) -> list[np.ndarray]:
    return np.array_split(bins, -(-len(bins) // BLOCK_SIDE_BINS))
