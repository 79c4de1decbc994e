"""The CPU solver for pairs whose kernel underflows even in float64.

It solves a pair at a large reg, and lowers reg in steps. That is done by multiplying C by a `scale` that rises to 1.
After each step f is absorbed into the slab, so that u stays near a, and nothing that matters underflows.
"""

from dataclasses import dataclass

import numpy as np

from dsink.problem.formulation import Balanced
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.cpu.loops.anderson import A, F, cold_start
from dsink.solvers.cpu.loops.arguments import Output, Pairs, Rows
from dsink.solvers.cpu.loops.convergence import PairInfo
from dsink.solvers.cpu.loops.jit import entry_point
from dsink.solvers.cpu.loops.slab_products import converge_on_slab
from dsink.solvers.cpu.loops.slab_scratch import SlabScratch, fill_slab, place_source, place_target, write_potential
from dsink.solvers.cpu.staging import run_slab_loop
from dsink.solvers.stopping import Precision, StoppingRule

FIRST_COST_RANGE = 32.0  # The first scale brings the cost range down to this or less.
SCALE_FACTOR = 2.0  # Each step multiplies the scale by this.
STEP_MARGINAL_ERROR = 1e-2  # A step before the last stops at this error, or after STEP_MAX_ITER iterations.
STEP_MAX_ITER = 100
CALL_ENTRIES = 2**22  # The plans of one call of compiled code have this many entries in all.
ANY_ERROR = float(np.finfo(np.float64).max)


@dataclass(frozen=True)
class EpsilonScalingSolver:
    """It works in float64, and builds a slab for every step of every pair."""

    @property
    def name(self) -> str:
        return "cpu.epsilon_scaling/float64"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        return batch.fits_dense_kernel() & (isinstance(batch.formulation, Balanced) and not stop.fixed_iterations)

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        return run_slab_loop(_solve_pairs, CALL_ENTRIES, np.float64, batch, stop, check_cancelled, potentials)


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
    step_max_iter = min(stop.max_iter, STEP_MAX_ITER)
    step_stop = StoppingRule(False, 0.0, ANY_ERROR, STEP_MARGINAL_ERROR, stop.max_cost_range, step_max_iter, 0)
    for k in range(len(pairs.source)):
        position = pairs.position[k]
        n = place_source(scratch, sources, pairs.source[k])
        fill_slab(scratch, cost, n, targets, pairs.target[k : k + 1], 1.0)
        pair = place_target(scratch, targets, pairs.target[k], n, pairs.offset[k], stop)
        scale = 1.0
        while scale * pair.cost_range > FIRST_COST_RANGE:
            scale /= SCALE_FACTOR
        while True:
            fill_slab(scratch, cost, n, targets, pairs.target[k : k + 1], scale)
            cold_start(scratch.state, scratch.scalars, n)
            pair = place_target(scratch, targets, pairs.target[k], n, pairs.offset[k], stop)
            if scale >= 1:
                break
            output.n_iter[position] += converge_on_slab(scratch, pair, step_stop, precision)[1]
            for i in range(n):
                scratch.absorbed[i] = (scratch.absorbed[i] + scratch.state[F * n + i]) * SCALE_FACTOR
            scale *= SCALE_FACTOR

        shift = pair.shift
        for i in range(n):
            shift += scratch.state[A * n + i] * scratch.absorbed[i]
        pair = PairInfo(n, pair.m, shift, pair.cost_range, pair.offset)
        value, n_iter = converge_on_slab(scratch, pair, stop, precision)
        output.values[position] = value
        output.n_iter[position] += n_iter
        write_potential(output, position, scratch.state, scratch.absorbed, n)
