"""One pair, solved in this process."""

from typing import Any

import numpy as np
from scipy import sparse

from dsink.api.inputs import read_cost
from dsink.api.options import PairRequest, takes
from dsink.arrays import dense_array
from dsink.costs import Features
from dsink.devices import require_memory
from dsink.errors import ConvergenceError, InputError
from dsink.labels import row_labels
from dsink.problem.flags import Flag
from dsink.problem.matrix import Problem
from dsink.problem.settings import DEFAULT_MAX_ITER, Settings, positive_count
from dsink.samples.histograms import Histograms
from dsink.solvers.values import Evaluator


@takes(PairRequest)
def distance(request: PairRequest) -> float:
    """The value that `pairwise` gives for one pair. Raises `ConvergenceError` where that would be flagged."""
    evaluator, source, target = _prepare(request)
    solved = evaluator.solve(source, target, np.array([0]), np.array([0]))
    _require_solved(Flag(solved.flags[0]), "value")
    return float(solved.values[0])


@takes(PairRequest)
def transport_plan(request: PairRequest) -> np.ndarray:
    """The plan behind `distance`, d x d and float64: entry [i, j] is the mass sent from bin i of a to bin j of b.

    Bins are numbered in C order, and named ones in the order of the cost's names, or else of a's.
    The plan's L1 marginal error is at most `tol`, which is 1e-9 unless given.
    `sinkhorn`, `objective` and `divergence` share one plan. Raises `ConvergenceError` if there is none.
    """
    evaluator, source, target = _prepare(request)
    bins = evaluator.spec.cost.bins
    require_memory(8 * bins**2, f"a {bins:,} x {bins:,} plan", "keep only the bins that a or b uses")
    on_supports, flag = evaluator.plan(source, target)
    _require_solved(flag, "plan")
    plan = np.zeros((bins, bins))
    plan[np.ix_(source.indices, target.indices)] = on_supports
    return plan


def _prepare(request: PairRequest) -> tuple[Evaluator, sparse.csr_array, sparse.csr_array]:
    settings, max_iter = Settings.within(request), positive_count(request.max_iter, "max_iter")
    if isinstance(request.cost, Features):
        raise InputError("Features measures its cost across many rows, so it needs pairwise; give another cost")
    a, b = _single(request.a, "a"), _single(request.b, "b")
    problem = Problem.of(a, b, read_cost(request.cost), settings, None)
    source, target = (problem.spec.rows(next(side.blocks())) for side in (problem.x, problem.y) if side)
    return Evaluator(problem.spec, max_iter=max_iter or DEFAULT_MAX_ITER), source, target


def _require_solved(flag: Flag, what: str) -> None:
    if flag:
        raise ConvergenceError(f"the pair has no {what} ({flag.reason}): {flag.advice}")


def _single(histogram: Any, name: str) -> Histograms:
    values = dense_array(histogram, name)
    if not values.ndim:
        raise InputError(f"{name} must be a histogram, not the single number {values}")
    is_row = sparse.issparse(histogram) and values.ndim == 2 and len(values) == 1
    return Histograms.of(
        values if is_row else values[None], name, None, row_labels(histogram) if values.ndim == 1 else None
    )
