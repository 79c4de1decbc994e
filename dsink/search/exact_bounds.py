"""A second, tighter bound on the exact distance of chosen pairs, from the potentials of a rough entropic solve.

Any f and g with f + g <= C give a.f + b.g <= the exact distance. Two hard minima make any f into such a pair.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy import sparse

from dsink.problem.settings import Settings
from dsink.solvers.array.bounds import BOUND_ROUNDING, MAX_BOUND
from dsink.solvers.base import CheckCancelled
from dsink.solvers.cpu.slab import SlabSolver
from dsink.solvers.rows import Row, renumbered
from dsink.solvers.values import Evaluator

LAM = 50.0
RELATIVE_ERROR = 0.1  # Of the entropic solve, by the stopping rule, which overstates it.
MAX_ITER = 200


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
