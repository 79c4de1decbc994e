"""Second bounds on chosen pairs, from solves that stop early.

The dual of any iteration is at most the objective. And any f and g with f + g <= C give a.f + b.g <= the exact
distance; two hard minima make any f into such a pair.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy import sparse

from dsink.problem.settings import Settings
from dsink.solvers.array.bounds import BOUND_ROUNDING, MAX_BOUND
from dsink.solvers.base import CheckCancelled
from dsink.solvers.chain import run_chain
from dsink.solvers.cpu.slab import SlabSolver
from dsink.solvers.evaluator import Evaluator
from dsink.solvers.rows import Row, renumbered
from dsink.solvers.selection import select_solvers
from dsink.solvers.stopping import MAX_UNDERFLOW_MASS

LAM = 50.0
RELATIVE_ERROR = 0.1  # Of the entropic solve, by the stopping rule, which overstates it.
MAX_ITER = 200
LIMIT_GAP_FACTOR = 30.0  # A pair stops when the rule's error is at most this many times its distance from its limit.
DUAL_ROUNDING = 1e-4


def rough_duals(
    evaluator: Evaluator,
    sources: sparse.csr_array,
    targets: sparse.csr_array,
    source: np.ndarray,
    target: np.ndarray,
    limits: np.ndarray,
    check_cancelled: CheckCancelled,
) -> np.ndarray:
    """A bound on each pair's objective. A pair stops once it is fairly clear on which side of its limit it will end.

    The pairs are sorted by source. The limits and the bounds are in units of reg.
    """
    bounds = np.full(len(source), -np.inf)
    which = np.flatnonzero(np.isfinite(limits))
    if not len(which):
        return bounds
    used_sources, source = renumbered(source[which])
    used_targets, target = renumbered(target[which])
    batch = evaluator.batch(sources[used_sources], targets[used_targets], source, target)._replace(offset=limits[which])
    stop = evaluator.stop._replace(relative=LIMIT_GAP_FACTOR, max_iter=MAX_ITER, max_marginal_error=np.inf)
    first_attempt = select_solvers(evaluator.spec, evaluator.device, batch, stop)[:1]
    duals = run_chain(first_attempt, batch, stop, check_cancelled)[0].values
    bounds[which] = np.nan_to_num(duals - DUAL_ROUNDING * np.abs(duals) - 2 * MAX_UNDERFLOW_MASS, nan=-np.inf)
    return bounds


def entropic_evaluator(exact: Evaluator) -> Evaluator:
    spec = exact.spec
    return Evaluator(replace(spec, settings=Settings(value="objective", reg=spec.median / LAM)))


def exact_bounds(
    evaluator: Evaluator,
    entropic: Evaluator,
    sources: sparse.csr_array,
    targets: sparse.csr_array,
    source: np.ndarray,
    target: np.ndarray,
    check_cancelled: CheckCancelled,
) -> np.ndarray:
    """A bound for each pair, in the units of the evaluator's solvers. The pairs are sorted by source."""
    spec = evaluator.spec
    stop = entropic.stop._replace(relative=RELATIVE_ERROR, max_iter=MAX_ITER, max_marginal_error=np.inf)
    solver = SlabSolver("float32")
    batch = entropic.batch(sources, targets, source, target)
    which = np.flatnonzero(solver.accepts(batch, stop) & (batch.plan_entries() > 0))
    bounds = np.full(batch.size, -np.inf)
    if not len(which):
        return bounds
    with np.errstate(all="ignore"):
        potentials = solver.solve(batch.take(which), stop, check_cancelled, potentials=True).potentials
    assert potentials is not None
    potentials.data = np.nan_to_num(potentials.data, nan=0, posinf=0, neginf=0) * (entropic.spec.reg / spec.reg)

    for first, end in pairwise([0, *np.flatnonzero(np.diff(source[which])) + 1, len(which)]):
        check_cancelled()
        a = Row.of(sources, source[which[first]])
        rows = targets[target[which[first:end]]]
        bins, places = renumbered(rows.indices)
        costs = np.ascontiguousarray(np.minimum(evaluator.geometry.block(a.bins, bins), MAX_BOUND).T)
        for k, (start, stop_at) in enumerate(pairwise(rows.indptr), first):
            cost = costs[places[start:stop_at]]
            g = (cost - Row.of(potentials, k).masses).min(axis=1)
            f = (cost - g[:, None]).min(axis=0)
            b = rows.data[start:stop_at]
            bounds[which[k]] = a.masses @ f + b @ g - BOUND_ROUNDING * (np.abs(f).max() + np.abs(g).max())
    return bounds
