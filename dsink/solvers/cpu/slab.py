"""The CPU solver for sparse rows: one pair at a time, on its source's slab, inside the cache."""

from dataclasses import dataclass

import numpy as np

from dsink.problem.formulation import Balanced
from dsink.problem.settings import Dtype
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.cpu.loops.anderson import A, S, U, cold_start
from dsink.solvers.cpu.loops.arguments import Output, Pairs, Rows
from dsink.solvers.cpu.loops.convergence import PairInfo, is_accurate, underflow_bound, value_error
from dsink.solvers.cpu.loops.jit import compiled, entry_point
from dsink.solvers.cpu.loops.simd import LANES, at_least, load, log, splat, store, total, widen
from dsink.solvers.cpu.loops.slab_products import converge_on_slab, iterate_on_slab, transport_cost_on_slab
from dsink.solvers.cpu.loops.slab_scratch import SlabScratch, fill_slab, place_source, place_target, write_potential
from dsink.solvers.cpu.staging import run_slab_loop
from dsink.solvers.stopping import Precision, StoppingRule

CALL_ENTRIES = 2**27  # The plans of one call of compiled code have this many entries in all.


@dataclass(frozen=True)
class SlabSolver:
    """Every pair starts cold. It also takes jobs that ask for a fixed number of iterations."""

    dtype: Dtype

    @property
    def name(self) -> str:
        return f"cpu.slab/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return batch.fits_dense_kernel() & isinstance(batch.formulation, Balanced)

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        potentials = potentials and not stop.fixed_iterations
        return run_slab_loop(_solve_pairs, CALL_ENTRIES, self.dtype, batch, stop, check_cancelled, potentials)


@entry_point
def _solve_pairs(
    cost: np.ndarray,
    sources: Rows,
    targets: Rows,
    pairs: Pairs,
    stop: StoppingRule,
    precision: Precision,
    scratch: SlabScratch,
    output: Output,
) -> None:
    """Solve each pair, with one slab for all those of a source."""
    n = 0
    source_end = 0
    for k in range(len(pairs.source)):
        if k == source_end:
            while source_end < len(pairs.source) and pairs.source[source_end] == pairs.source[k]:
                source_end += 1
            n = place_source(scratch, sources, pairs.source[k])
            fill_slab(scratch, cost, n, targets, pairs.target[k:source_end], 1.0)
        pair = place_target(scratch, targets, pairs.target[k], n, pairs.offset[k], stop)
        if stop.fixed_iterations:
            value = _run_fixed(scratch, pair, stop, precision)
            n_iter = stop.fixed_iterations
        else:
            cold_start(scratch.state, scratch.scalars, n)
            value, n_iter = converge_on_slab(scratch, pair, stop, precision)
        output.values[pairs.position[k]] = value
        output.n_iter[pairs.position[k]] = n_iter
        write_potential(output, pairs.position[k], scratch.state, scratch.absorbed, n)


@compiled
def _run_fixed(scratch: SlabScratch, pair: PairInfo, stop: StoppingRule, precision: Precision) -> float:
    """The value after a fixed number of plain iterations from u = 1, or NaN if this precision cannot give it."""
    state = scratch.state
    n = pair.n
    for i in range(n):
        is_padding = i > 0 and scratch.source_bins[i] == scratch.source_bins[0]
        state[U * n + i] = 0.0 if is_padding else 1.0
    u_total = float(n)
    b_dot_g = 0.0
    for _ in range(stop.fixed_iterations):
        b_dot_g, v_total = iterate_on_slab(scratch, pair, precision)
        new_u_sums = splat(state, 0.0)
        for i in range(0, n, LANES):
            u = load(state, A * n + i) / at_least(load(state, S * n + i), precision.tiny)
            store(state, U * n + i, u)
            new_u_sums = new_u_sums + u
        if not underflow_bound(precision, u_total + total(new_u_sums), v_total) < precision.rounding**2:
            return np.nan
        u_total = total(new_u_sums)
    if stop.transport:
        value = transport_cost_on_slab(scratch, pair)
    else:
        a_dot_log_s = splat(scratch.scalars, 0.0)
        for i in range(0, n, LANES):
            log_s = log(at_least(load(state, S * n + i), precision.tiny))
            a_dot_log_s = a_dot_log_s + widen(load(state, A * n + i) * log_s)
        value = b_dot_g - total(a_dot_log_s) + pair.shift
    bound = value_error(stop, precision, 0.0, pair.cost_range, value)
    return value if is_accurate(stop, bound, value, pair.offset) else np.nan
