"""The notation of the solvers, and the rule by which they stop.

Inside a solver, costs and values are in units of reg, and these letters apply:

    a, b   the source and the target histogram   C   the cost divided by reg. The kernel is K = exp(-C)
    u, v   the scalings: the plan P is u K v     t   K'u, so that v = b / t fits the plan to the target
    f, g   the potentials: log(u/a), log(v/b)    s   K v, so that u * s is the plan's source marginal
    n, m   the numbers of bins in a and in b

One *iteration* computes t, v and s, and then moves u. The *plain* iteration is Sinkhorn's own, u = a / s. The dual,
a.f + b.g, rises to the objective. The transport cost is <P, C>. A row's *support* is the bins where it has mass.

The *marginal error* is the L1 distance from u * s to a. A plan with such an error is the exact plan of another source,
which has `error / 2` of its mass elsewhere. A balanced pair's value is *accurate* if the smaller of two errors, with
allowances for rounding and underflow, is within the tolerance:

- To first order, moving a unit of source mass changes a value by about the *cost range* at most: the largest difference
  between two source bins' costs to one target bin. So one error is `error * cost_range`. From a warm start the range of
  f may be far wider, and an objective's error uses that if it is. This is an estimate, and not a proof.
- To second order, an objective's error is at most the *gap* of `second_order.py`, which is proved. The transport cost
  is first order in the residual r, but adding f.r to it takes out most of that. What is left is estimated as
  `relative_error + sqrt(gap / 8) + 2 * gap`, where the *relative error* is the root of the sum of r^2 / a. The second
  term is needed on long chains of bins, along which the derivative of the transport cost strays ever further from f.

The sweeps in `tests/benchmarks` test both on hard problems. After each iteration, the *policy* gives a pair its status:

1. If the iteration left the range of its precision, the pair goes back to a plain step. It has FAILED if it took one.
2. If its value would be accurate, with an estimate for its transport cost, it is READY. That cost is then computed, and
   the pair is SOLVED if its value is accurate.
3. Otherwise it has FAILED if its error is down to rounding, or has not halved for long. If not, it is still RUNNING.

The policy is written once for each device: in `cpu/loops/convergence.py` and in `cuda/pair/convergence.cuh`.
`tests/solvers/test_stopping.py` gives both one table of states.
"""

from typing import Any, NamedTuple

import numpy as np

from dsink.problem.formulation import KLBounded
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
# The second-order bound is for the exact K, so it is used only where underflow hides less mass than this.
MAX_SECOND_ORDER_UNDERFLOW = 1e-14

# A shortened attempt gets a fifth of `max_iter`, but no less than this unless `max_iter` itself is less.
SHORTENED_MIN_ITER = 2_000
SHORTENED_DIVISOR = 5

# A solver gives a pair up if its error has not halved in this many iterations.
PATIENCE = 80

# A pair's status while it iterates.
RUNNING = 0
READY = 1
FAILED = 2
SOLVED = 3


class StoppingRule(NamedTuple):
    """Which value a solver is to find, how accurately, and how long it may try."""

    transport: bool  # The value is the transport cost if this is true, and otherwise the objective.
    relative: float  # The tolerance is `relative * |value - offset| + absolute`.
    absolute: float
    max_marginal_error: float
    max_cost_range: float  # This replaces a wider cost range, such as one that a forbidden move has made infinite.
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
            if not spec.formulation.keeps_totals:  # An unbalanced pair always has a plan.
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
