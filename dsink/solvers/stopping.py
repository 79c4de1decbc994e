"""The notation of the solvers, and the rule by which they stop.

Inside a solver, costs and values are in units of reg, and these letters apply:

    a, b   the source and the target histogram   C   the cost divided by reg. The kernel is K = exp(-C)
    u, v   the scalings: the plan P is u K v     t   K'u, so that v = b / t fits the plan to the target
    f, g   the potentials: log(u/a), log(v/b)    s   K v, so that u * s is the plan's source marginal
    n, m   the numbers of bins in a and in b

One *iteration* computes t, v and s, and then moves u. The *plain* iteration is Sinkhorn's own, u = a / s. The dual,
a.f + b.g, rises to the objective. The transport cost is <P, C>. A row's *support* is the bins where it has mass.

The *marginal error* is the L1 distance from u * s to a. A plan with such an error is the exact plan of another source,
which has `error / 2` of its mass elsewhere. Moving a unit of source mass changes a value by about the *cost range* at
most: the largest difference between two source bins' costs to one target bin. So a solver stops when
`error * cost_range`, with allowances for rounding and underflow, is within the tolerance.

The gap between the dual and the objective also grows with the range of f. From a cold start, f = 0, that is about the
cost range or less. From a warm start it may be far more, so the bound on an objective uses the larger of the two.

The rule is an estimate to first order, and not a proof. The sweeps in `tests/benchmarks` test it on hard problems.

The rule is written twice: in `cpu/loops/convergence.py` and in `cuda/pair/convergence.cuh`.
`tests/solvers/test_stopping.py` gives both the same states.
"""

from typing import Any, NamedTuple

import numpy as np

from dsink.problem.formulation import KLBounded, Unbalanced
from dsink.problem.spec import DistanceSpec

# The accuracy promise: a value is within RELATIVE_TOLERANCE * |true| + ABSOLUTE_TOLERANCE * median(cost) of the truth.
RELATIVE_TOLERANCE = 1e-3
ABSOLUTE_TOLERANCE = 1e-4

# Where a cost forbids some moves, a larger marginal error than this could hide that a pair has no plan.
FEASIBLE_MARGINAL_ERROR = 1e-9

# A KL-bounded value may use nearly all of its tolerance, so it is given only a share of the promise. `verify` sets
# `tol` when it solves a pair again. The two shares add up to less than 1, so it cannot fault a right value.
KL_BOUNDED_SHARE = 0.8
KL_BOUNDED_SHARE_WITH_TOL = 0.15

# The transport cost takes a product of its own. Until a pair seems ready, it is estimated as this ratio of the dual.
COST_TO_DUAL_RATIO = 0.7
# The next estimate of the transport cost over the dual is this share of the last pair's, but not below MIN_RATIO.
RATIO_MARGIN = 0.97
MIN_RATIO = COST_TO_DUAL_RATIO / 2

# If underflow may hide more mass than this, the scalings have left the range of their precision.
MAX_UNDERFLOW_MASS = 1e-3

# A shortened attempt gets a fifth of `max_iter`, but no less than this unless `max_iter` itself is less.
SHORTENED_MIN_ITER = 2_000
SHORTENED_DIVISOR = 5

# A solver that takes a pair at a time gives it up if its error has not halved in this many iterations.
PATIENCE = 80

# A pair's status while it iterates. READY means that it has converged, if the estimate of its value is right.
RUNNING = 0
READY = 1
FAILED = 2


class StoppingRule(NamedTuple):
    """Which value a solver is to find, how accurately, and how long it may try."""

    transport: bool  # The value is the transport cost if this is true, and otherwise the objective.
    relative: float  # The tolerance is `relative * |value - offset| + absolute`.
    absolute: float
    max_marginal_error: float
    max_cost_range: float  # This replaces a cost range that a forbidden move has made infinite.
    max_iter: int  # This limits one solver's attempt at one pair.
    fixed_iterations: int  # If positive, exactly this many plain iterations are run, and convergence is not tested.

    @classmethod
    def of(cls, spec: DistanceSpec, max_iter: int) -> "StoppingRule":
        """The rule that keeps the accuracy promise for a job's values."""
        cost = spec.cost
        tol = spec.settings.tol
        max_marginal_error = tol or np.inf
        max_cost_range = np.inf
        if cost.has_infinite:
            max_cost_range = cost.ceiling() * cost.bins / spec.reg  # The longest detour goes through every bin.
            if not isinstance(spec.formulation, Unbalanced):  # An unbalanced pair always has a plan.
                max_marginal_error = min(max_marginal_error, FEASIBLE_MARGINAL_ERROR)
        share = 1.0
        if isinstance(spec.formulation, KLBounded):
            share = KL_BOUNDED_SHARE if tol is None else KL_BOUNDED_SHARE_WITH_TOL
        return cls(
            transport=spec.settings.value == "sinkhorn",
            relative=share * RELATIVE_TOLERANCE,
            absolute=share * (ABSOLUTE_TOLERANCE * spec.median / spec.reg),
            max_marginal_error=max_marginal_error,
            max_cost_range=max_cost_range,
            max_iter=max_iter,
            fixed_iterations=spec.settings.iterations or 0,
        )

    def shortened(self) -> "StoppingRule":
        """The rule for a solver that should give up before `max_iter`. Raising `max_iter` still raises its limit."""
        limit = max(SHORTENED_MIN_ITER, self.max_iter // SHORTENED_DIVISOR)
        return self._replace(max_iter=min(self.max_iter, limit))


class Precision(NamedTuple):
    """The limits of float32 or of float64."""

    tiny: float  # Anything smaller may have been flushed to zero.
    max_potential: float  # Potentials are held within plus or minus this, so that their exponentials stay finite.
    rounding: float  # This is the relative error of one iteration.

    @classmethod
    def of(cls, dtype: Any) -> "Precision":
        info = np.finfo(dtype)
        return cls(4 * float(info.tiny), float(np.log(info.max)) - 8, 8 * float(info.eps))


def potential_range(xp: Any, a: Any, f: Any) -> Any:
    """For arrays with one pair a row, the range of each f over the bins with mass."""
    return xp.max(xp.where(a > 0, f, -xp.inf), axis=1) - xp.min(xp.where(a > 0, f, xp.inf), axis=1)


# The functions below take numbers or arrays, and Numba compiles them as they stand.


def tolerance(stop: StoppingRule, value: Any, offset: Any) -> Any:
    """How far `value` may be from the truth, if `offset` will be subtracted from it."""
    return stop.relative * abs(value - offset) + stop.absolute


def underflow_bound(precision: Precision, u_total: Any, v_total: Any) -> Any:
    """The most mass that entries of K which were flushed to zero could have carried."""
    return 2 * (precision.tiny * (u_total + 1)) * (v_total + 1)


def value_error(stop: StoppingRule, precision: Precision, marginal_error: Any, cost_range: Any, value: Any) -> Any:
    """How far `value` can be from the truth, given its plan's marginal error."""
    logarithms = 0.0 if stop.transport else 1.0  # An objective is a sum of the logarithms of rounded numbers.
    return marginal_error * cost_range + precision.rounding * (cost_range + abs(value) + logarithms)
