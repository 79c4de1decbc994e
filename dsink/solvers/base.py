"""The interface of every solver: a list of pairs goes in, and a value or a flag for each comes out."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from dsink.problem.flags import MAX_PLAN_ENTRIES, Flag
from dsink.problem.formulation import Formulation
from dsink.solvers.geometry import COST_BLOCK_ENTRIES, Geometry
from dsink.solvers.rows import renumbered, used_bins
from dsink.solvers.stopping import StoppingRule

SMALL_BLOCK_ENTRIES = 2**16  # A smaller block of the cost takes less time than splitting it would.

CheckCancelled = Callable[[], None]  # A solver calls it often. It raises if the work is no longer wanted.


def never_cancelled() -> None:
    """The `check_cancelled` of work that nobody can cancel."""


class SearchHints(NamedTuple):
    """What a search for the nearest rows knows of a batch's rows, in units of reg. A solver may ignore it.

    A pair's *limit* is the higher of its two rows' limits. A solver may *drop* a pair whose objective, less its offset,
    is proved to be above that. Its value is then infinite.
    """

    source_limits: np.ndarray
    target_limits: np.ndarray
    planes: np.ndarray | None  # A target's row is near the f of its pairs, on every bin.
    plane_rows: np.ndarray  # The row of `planes` for each target.

    def on_rows(self, sources: np.ndarray, targets: np.ndarray) -> "SearchHints":
        """The hints of a batch that has only these of the rows."""
        return SearchHints(
            self.source_limits[sources], self.target_limits[targets], self.planes, self.plane_rows[targets]
        )


class PairBatch(NamedTuple):
    """Pair k moves row `source[k]` of `sources` to row `target[k]` of `targets`. The pairs are sorted by source."""

    geometry: Geometry
    formulation: Formulation
    sources: sparse.csr_array
    targets: sparse.csr_array
    source: np.ndarray
    target: np.ndarray
    offset: np.ndarray  # A divergence subtracts this from each value, and the tolerance is that of the difference.
    hints: SearchHints | None = None  # Whoever replaces the rows must drop these.

    @property
    def size(self) -> int:
        return len(self.source)

    def take(self, which: np.ndarray | slice) -> "PairBatch":
        """Some of the pairs, on the same rows."""
        return self._replace(source=self.source[which], target=self.target[which], offset=self.offset[which])

    def on_own_rows(self) -> "PairBatch":
        """The same pairs, with only the rows that they use."""
        used_sources, source = renumbered(self.source)
        used_targets, target = renumbered(self.target)
        sources = self.sources if len(used_sources) == self.sources.shape[0] else self.sources[used_sources]
        targets = self.targets if len(used_targets) == self.targets.shape[0] else self.targets[used_targets]
        return self._replace(sources=sources, targets=targets, source=source, target=target)

    def are_self_terms(self) -> bool:
        """Whether each pair is a row against itself."""
        return self.sources is self.targets and np.array_equal(self.source, self.target)

    def support_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of bins with mass in each pair's source, and in its target."""
        return np.diff(self.sources.indptr)[self.source], np.diff(self.targets.indptr)[self.target]

    def plan_entries(self) -> np.ndarray:
        """The size of each pair's plan, on its two supports."""
        return np.multiply(*self.support_sizes(), dtype=np.int64)

    def fits_dense_kernel(self) -> np.ndarray:
        """For each pair, whether its kernel may be held as a matrix.

        Other costs passed a check of the memory when the job began, so only a large separable grid is tested here.
        """
        if not self.geometry.cost.is_separable:
            return np.ones(self.size, bool)
        return self.plan_entries() <= MAX_PLAN_ENTRIES

    def used_bins(self) -> tuple[np.ndarray, np.ndarray]:
        """The bins in which any pair's source has mass, and those in which any pair's target has."""
        return used_bins(self.sources, self.source), used_bins(self.targets, self.target)

    def compact_groups(self, max_entries: int = COST_BLOCK_ENTRIES, max_waste: float = np.inf) -> Iterator["PairGroup"]:
        """Split the pairs until each group's block of the cost is small, and at most `max_waste` times its plans.

        Sources are split first, since the set-up for a source is repeated in every group that has it.
        """
        pending = [np.arange(self.size)] if self.size else []
        while pending:
            which = pending.pop()
            group = self.take(which)
            source_bins, target_bins = group.used_bins()
            n, m = group.support_sizes()
            worthwhile = max(max_waste * group.plan_entries().sum(), SMALL_BLOCK_ENTRIES)
            allowed = max(min(max_entries, worthwhile), 2 * int(n.max()) * int(m.max()))
            if len(source_bins) * len(target_bins) <= allowed or group.size == 1:
                yield PairGroup(which, source_bins, target_bins)
                continue
            side = group.source if group.source[0] != group.source[-1] else group.target
            first_half = side <= (int(side.min()) + int(side.max())) // 2
            pending += [which[~first_half], which[first_half]]


class PairGroup(NamedTuple):
    """Pairs that share one block of the cost."""

    which: np.ndarray  # Their positions in the batch.
    source_bins: np.ndarray
    target_bins: np.ndarray


class Solution(NamedTuple):
    """One entry for each pair of a batch, on the host."""

    values: np.ndarray  # In float64 and in units of reg. A value is NaN unless its flag is OK.
    flags: np.ndarray  # OK and INFEASIBLE are final. Any other pair goes to the next solver.
    n_iter: np.ndarray
    marginal_errors: np.ndarray  # Of a pair that Newton's method did not finish. NaN for any other.
    # Row k is f on pair k's source support. It means nothing unless the flag is OK.
    potentials: sparse.csr_array | None

    @classmethod
    def unsolved(cls, batch: PairBatch, potentials: bool = False) -> "Solution":
        """A solution in which no pair has converged yet, for a solver to fill in."""
        f = None
        if potentials:
            f = batch.sources[batch.source]
            f.data[:] = np.nan
        return cls(
            values=np.full(batch.size, np.nan),
            flags=np.full(batch.size, Flag.NOT_CONVERGED, np.uint8),
            n_iter=np.zeros(batch.size, np.int32),
            marginal_errors=np.full(batch.size, np.nan),
            potentials=f,
        )

    def flagged_where_nan(self) -> "Solution":
        """This solution, with the flag OK for every pair that has a value, and NOT_CONVERGED for the rest."""
        return self._replace(flags=np.isnan(self.values) * np.uint8(Flag.NOT_CONVERGED))

    def set_potentials(self, which: np.ndarray, f: np.ndarray) -> None:
        """Give the pairs `which` the potentials `f`, which lie one pair after another."""
        assert self.potentials is not None
        starts = self.potentials.indptr[which]
        lengths = self.potentials.indptr[which + 1] - starts
        starts_in_f = np.cumsum(lengths) - lengths
        self.potentials.data[np.repeat(starts - starts_in_f, lengths) + np.arange(len(f))] = f


class Solver(Protocol):
    """One method, in one precision, on one device. It is a frozen dataclass, and it calls no other solver."""

    @property
    def name(self) -> str:
        """Such as "cpu.slab/float32". Logs and tile records use it."""

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        """For each pair, whether this solver can try it. `solve` must be given no other."""

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        """A value that meets the stopping rule, or else a flag, for each pair.

        The potentials are large, so they come only on request, and only where a `Balanced` pair is run to convergence.
        """


class PlanSolver(Solver, Protocol):
    """A solver that can also return a transport plan. The last resort of every formulation is one."""

    def plan(self, pair: PairBatch, stop: StoppingRule) -> tuple[np.ndarray, Flag]:
        """The plan of a batch of one pair, on its two supports. It means nothing unless the flag is OK."""
