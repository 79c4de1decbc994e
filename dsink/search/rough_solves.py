"""Second bounds on chosen pairs, from solves that stop early.

The dual of any iteration is at most the objective. And any f and g with f + g <= C give a.f + b.g <= the exact
distance; the simplex starts from such a pair.
"""

import numpy as np
from scipy import sparse

from dsink.solvers.base import CheckCancelled
from dsink.solvers.chain import run_chain
from dsink.solvers.evaluator import Evaluator
from dsink.solvers.exact.simplex import SimplexSolver
from dsink.solvers.selection import select_solvers
from dsink.solvers.stopping import MAX_UNDERFLOW_MASS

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
    batch = evaluator.batch(sources, targets, source, target)._replace(offset=limits).take(which).on_own_rows()
    stop = evaluator.stop._replace(relative=LIMIT_GAP_FACTOR, max_iter=MAX_ITER, max_marginal_error=np.inf)
    first_attempt = select_solvers(evaluator.spec, evaluator.device, batch, stop)[:1]
    duals = run_chain(first_attempt, batch, stop, check_cancelled)[0].values
    bounds[which] = np.nan_to_num(duals - DUAL_ROUNDING * np.abs(duals) - 2 * MAX_UNDERFLOW_MASS, nan=-np.inf)
    return bounds


def exact_bounds(
    evaluator: Evaluator,
    sources: sparse.csr_array,
    targets: sparse.csr_array,
    source: np.ndarray,
    target: np.ndarray,
    limits: np.ndarray,
    check_cancelled: CheckCancelled,
) -> np.ndarray:
    """A bound on each pair's exact distance, with the pairs, the limits and the units as for `rough_duals`."""
    batch = evaluator.batch(sources, targets, source, target)
    has_mass = batch.plan_entries() > 0
    bounds = np.full(batch.size, -np.inf)
    if has_mass.any():
        pairs = batch.take(has_mass).on_own_rows()
        bounds[has_mass] = SimplexSolver().lower_bounds(pairs, limits[has_mass], check_cancelled)
    return bounds
