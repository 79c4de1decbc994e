"""The CPU solver for a grid whose cost is a sum over its axes: one pair at a time, with no d x d matrix."""

from dataclasses import dataclass

import numpy as np

from dsink.devices import CPU
from dsink.problem.formulation import Balanced
from dsink.problem.settings import Dtype
from dsink.solvers.acceleration.warm_start import mean_against, target_terms, warm_start_pays
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.cpu.loops.anderson import A, F, cold_start, warm_start
from dsink.solvers.cpu.loops.arguments import Output, Pairs, Rows
from dsink.solvers.cpu.loops.convergence import PairInfo
from dsink.solvers.cpu.loops.grid_products import GridScratch, converge_on_grid
from dsink.solvers.cpu.loops.jit import entry_point, inlined
from dsink.solvers.cpu.loops.simd import LANES, fma, load, store
from dsink.solvers.kernels import SeparableKernel
from dsink.solvers.stopping import Precision, StoppingRule

CALL_BINS = 2**19  # The pairs of one call of compiled code, which cannot be interrupted, have this many bins in all.


@dataclass(frozen=True)
class GridSolver:
    """It works on every bin of the grid, filled or not. A pair starts warm from the one before it, where that pays."""

    dtype: Dtype

    @property
    def name(self) -> str:
        return f"cpu.grid/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        is_converging = isinstance(batch.formulation, Balanced) and not stop.fixed_iterations
        return np.full(batch.size, is_converging and bool(batch.geometry.cost.axis_lengths))

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        scratch = GridScratch.allocate(SeparableKernel.of(batch.geometry, self.dtype, CPU), self.dtype)
        terms = np.zeros((0, len(scratch.b)), self.dtype)
        if warm_start_pays(batch, pair_work=1.0):
            from_mean = mean_against(batch, np.unique(batch.target))
            found = _run(from_mean, scratch, terms, stop, check_cancelled, potentials=True)
            terms = target_terms(from_mean, found, np.arange(len(scratch.b)), self.dtype)
        return _run(batch, scratch, terms, stop, check_cancelled, potentials)


def _run(
    batch: PairBatch,
    scratch: GridScratch,
    terms: np.ndarray,
    stop: StoppingRule,
    check_cancelled: CheckCancelled,
    potentials: bool,
) -> Solution:
    every_bin = np.arange(batch.geometry.cost.bins)
    sources = Rows.on(batch.sources, every_bin)
    targets = Rows.on(batch.targets, every_bin)
    solution = Solution.unsolved(batch, potentials)
    output = Output.of(solution)
    step = max(1, CALL_BINS // len(every_bin))
    for start in range(0, batch.size, step):
        check_cancelled()
        pairs = Pairs.of(batch, np.arange(start, min(start + step, batch.size)))
        _solve_pairs(sources, targets, pairs, terms, stop, Precision.of(terms.dtype), scratch, output)
    return solution.flagged_where_nan()


@entry_point
def _solve_pairs(
    sources: Rows,
    targets: Rows,
    pairs: Pairs,
    terms: np.ndarray,
    stop: StoppingRule,
    precision: Precision,
    scratch: GridScratch,
    output: Output,
) -> None:
    """`terms` are the targets' terms of `acceleration/warm_start.py`. If there are none, every pair starts cold."""
    n = len(scratch.b)
    state = scratch.state
    value = np.nan
    for k in range(len(pairs.source)):
        source = pairs.source[k]
        target = pairs.target[k]
        _make_dense(targets, target, scratch.b, n)
        follows_solved_pair = not np.isnan(value) and source == pairs.source[k - 1]
        if len(terms) and follows_solved_pair:
            _add_target_term(state, n, terms[pairs.target[k - 1]], -1.0)
        else:
            _make_dense(sources, source, state[A * n :], n)
            cold_start(state, scratch.scalars, n)
        if len(terms):
            _add_target_term(state, n, terms[target], 1.0)
            warm_start(state, scratch.scalars, n, precision)
        cost_range = 0.0
        for j in targets.bins[targets.indptr[target] : targets.indptr[target + 1]]:
            cost_range = max(cost_range, scratch.cost_ranges[j])

        value, n_iter = converge_on_grid(scratch, PairInfo(n, n, 0.0, cost_range, pairs.offset[k]), stop, precision)
        output.values[pairs.position[k]] = value
        output.n_iter[pairs.position[k]] = n_iter
        if len(output.potentials):
            start = output.potential_starts[pairs.position[k]]
            for i, source_bin in enumerate(sources.bins[sources.indptr[source] : sources.indptr[source + 1]]):
                output.potentials[start + i] = state[F * n + source_bin]


@inlined
def _make_dense(rows: Rows, row: int, out: np.ndarray, n: int) -> None:
    for i in range(0, n, LANES):
        store(out, i, 0.0)
    for entry in range(rows.indptr[row], rows.indptr[row + 1]):
        out[rows.bins[entry]] = rows.masses[entry]


@inlined
def _add_target_term(state: np.ndarray, n: int, term: np.ndarray, sign: float) -> None:
    for i in range(0, n, LANES):
        store(state, F * n + i, fma(load(term, i), sign, load(state, F * n + i)))
