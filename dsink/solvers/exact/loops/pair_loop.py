"""The simplex over a list of pairs that share a block of the cost: load each, solve it, and price its plan and dual."""

import numpy as np

from dsink.solvers.cpu.loops.cancellation import Cancellation, count_work
from dsink.solvers.cpu.loops.jit import entry_point
from dsink.solvers.exact.loops.arguments import Pairs, Side, Workspace
from dsink.solvers.exact.loops.basis import first_basis, optimise
from dsink.solvers.exact.loops.entropic_start import entropic_stage
from dsink.solvers.exact.loops.problem import dual_objective, load_costs, load_masses

FIRST_LAM = 4.0  # The entropic start's first reg is the mean of the reduced costs, divided by this.
MIN_START_ARCS = 144  # A pair with fewer is solved sooner from no start.
FEWEST_STAGES = 4  # The start has one more stage for every ROWS_PER_STAGE rows, since a larger pair takes more pivots.
ROWS_PER_STAGE = 256
MOST_STAGES = 8
MAX_RESIDUE = 2.0**-48  # A flow as small as this, between larger masses, is only what their rounding has left over.
WORK_PER_PAIR = 2**13


@entry_point
def solve_pairs(
    sources: Side,
    targets: Side,
    pairs: Pairs,
    is_metric: bool,
    only_bounds: bool,
    work: Workspace,
    cancellation: Cancellation,
) -> int:
    """Fill in the outcome of each pair, which is 0 at first. With `only_bounds`, every pair stops after its start.

    The last basis stays in the workspace. Returns its number of nodes, or 0 if no pair had any mass to move.
    """
    node_count = 0
    for k in range(len(pairs.cap)):
        count_work(cancellation, WORK_PER_PAIR)
        n, m = load_masses(work, sources, targets, k, pairs, is_metric)
        if not m:
            continue
        taken, quantum, mean_cost = load_costs(work, n, m, pairs, pairs.cap[k], cancellation)
        pairs.dual[k] = taken
        stages = FEWEST_STAGES + n // ROWS_PER_STAGE if n * m >= MIN_START_ARCS else 0
        stages = stages if stages < MOST_STAGES else MOST_STAGES
        for stage in range(stages):
            if pairs.dual[k] > pairs.limit[k]:
                break
            entropic_stage(work, n, m, (mean_cost + 1) / FIRST_LAM, stage, cancellation)
            if pairs.limit[k] < np.inf or stage == stages - 1:
                pairs.dual[k] = taken + dual_objective(work, n, m) * quantum
        if only_bounds or pairs.dual[k] > pairs.limit[k]:
            pairs.primal[k] = np.inf
            continue

        first_basis(work, n, m)
        optimise(work, n, m, cancellation)
        pairs.dual[k] = taken + dual_objective(work, n, m) * quantum
        pairs.primal[k] = taken
        node_count = n + m
        for node in range(node_count):
            above = work.parent[node]
            if above == node:
                continue
            column = node if node < m else above
            row = node + above - column
            flow = work.flow[work.arc[node]]
            cost = pairs.cost[work.offset[row] + work.offset[column]]
            cost = cost - work.row_least[row - m] - work.column_least[column]
            is_residue = flow <= MAX_RESIDUE and 2 * flow < work.mass[row] and 2 * flow < work.mass[column]
            if cost == np.inf:
                pairs.forbidden[k] += flow
            elif cost <= pairs.cap[k] or not is_residue:  # A move that is priced out would magnify a residue.
                pairs.primal[k] += flow * cost
    return node_count
