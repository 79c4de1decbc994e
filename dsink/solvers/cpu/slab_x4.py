"""The CPU solver for rows between sparse and dense: one source against four similar targets at a time."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from dsink.problem.formulation import Balanced
from dsink.problem.settings import Dtype
from dsink.solvers.acceleration.warm_start import mean_against, target_terms, warm_start_pays
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.cpu.loops.arguments import Output, Pairs, Rows
from dsink.solvers.cpu.loops.microkernel import SLOTS
from dsink.solvers.cpu.loops.simd import padded
from dsink.solvers.cpu.loops.slab_scratch import SlabScratch
from dsink.solvers.cpu.loops.slot_queue import solve_source
from dsink.solvers.cpu.loops.slots import Slots
from dsink.solvers.cpu.staging import SlabGroup, slab_groups
from dsink.solvers.stopping import Precision, StoppingRule

CALL_ENTRIES = 2**28  # A slab's entries, times the pairs of one call of compiled code, which cannot be interrupted.
ORDERED_ROWS = 256  # Targets are ordered this many at a time, since the work grows with the square of their number.


@dataclass(frozen=True)
class SlabX4Solver:
    """Four pairs share each read of the slab, and a pair starts warm from the last pair in its slot."""

    dtype: Dtype

    @property
    def name(self) -> str:
        return f"cpu.slab_x4/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return batch.fits_dense_kernel() & (isinstance(batch.formulation, Balanced) and not stop.fixed_iterations)

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        solution = Solution.unsolved(batch, potentials)
        for group in slab_groups(batch, self.dtype):
            which, source_bins, target_bins = group.pairs
            pairs = batch.take(which)
            similar_targets = _ordered_by_support(batch.targets, np.unique(pairs.target), target_bins)
            terms = np.zeros((batch.targets.shape[0], len(source_bins)), self.dtype)
            if warm_start_pays(pairs, pair_work=pairs.support_sizes()[0].mean() / len(source_bins)):
                from_mean = mean_against(pairs, similar_targets)
                found = Solution.unsolved(from_mean, potentials=True)
                _run(group, from_mean, np.arange(from_mean.size), terms, False, stop, check_cancelled, found)
                terms = target_terms(from_mean, found, source_bins, self.dtype)
            rank = np.empty(batch.targets.shape[0], int)
            rank[similar_targets] = np.arange(len(similar_targets))
            order = which[np.lexsort((rank[pairs.target], pairs.source))]
            _run(group, batch, order, terms, stop.transport, stop, check_cancelled, solution)
        return solution.flagged_where_nan()


def _run(
    group: SlabGroup,
    batch: PairBatch,
    order: np.ndarray,
    terms: np.ndarray,
    needs_costs: bool,
    stop: StoppingRule,
    check_cancelled: CheckCancelled,
    solution: Solution,
) -> None:
    """Solve the pairs that `order` lists, a source at a time, into `solution`."""
    dtype = group.cost.dtype
    sources = Rows.on(batch.sources, group.pairs.source_bins)
    targets = Rows.on(batch.targets, group.pairs.target_bins)
    n = padded(int(batch.take(order).support_sizes()[0].max()))
    slab_rows = group.cost.shape[1]
    scratch = SlabScratch.allocate(slab_rows, n, 0, dtype)
    slots = Slots.allocate(slab_rows, n, dtype)
    plans = Slots.allocate(slab_rows, n, dtype)
    output = Output.of(solution)
    precision = Precision.of(dtype)
    step = max(SLOTS, CALL_ENTRIES // (n * slab_rows))
    source_starts = np.flatnonzero(np.diff(batch.source[order], prepend=-1))
    for first, end in pairwise([*source_starts, len(order)]):
        for start in range(first, end, step):
            check_cancelled()
            pairs = Pairs.of(batch, order[start : min(start + step, end)])
            queue = np.arange(2 * len(pairs.source))
            solve_source(
                group.cost, sources, targets, pairs, queue, terms, needs_costs,
                stop, precision, scratch, slots, plans, output,
            )  # fmt: skip


def _ordered_by_support(rows: sparse.csr_array, which: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """`which`, in an order where each row is followed by the remaining one whose support differs least from its own."""
    ordered = []
    for part in np.array_split(which, -(-len(which) // ORDERED_ROWS)):
        filled = (rows[part][:, bins].toarray() > 0).astype(np.float32)
        sizes = filled.sum(axis=1)
        # Entry [i, j] counts the bins that only one of i and j fills, less i's size, which is the same for every j.
        differences = sizes - 2 * filled @ filled.T
        order = [int(sizes.argmin())]
        for _ in part[1:]:
            differences[:, order[-1]] = np.inf
            order.append(int(differences[order[-1]].argmin()))
        ordered.append(part[order])
    return np.concatenate(ordered)
