"""The value of an unbalanced pair from its semi-dual, and the rule by which it has converged.

The best plan is a mass times a *shape*. The shape, which has mass 1, is the plan of `dual.py` on the normalised rows.
With A and B the rows' totals, and r for rho over reg, the rest follows in closed form from the shape's dual:

    log mass = ((r + 1) log(A B) - dual) / (2 r + 1)
    objective = r (A + B) - (2 r + 1) mass + A B

So very large or small totals need no extra iterations. The last term cancels out of the divergence, and is left out
of its parts.

The duality gap bounds the dual's error. It also bounds the KL from the shape to the best one, and so their squared
Hellinger distance, which by Cauchy-Schwarz gives

    |<P - best, C>| <= 2 sqrt(gap * <P, C ** 2>) + gap * max(C)
"""

from typing import Any, NamedTuple

from dsink.devices import Array
from dsink.problem.formulation import Unbalanced
from dsink.solvers.base import PairBatch
from dsink.solvers.stopping import StoppingRule

MAX_UNDERFLOW_GAP = 1e-15  # Underflow may add this much to the gap, which is far below any gap that is aimed at.


class Penalty(NamedTuple):
    """An `Unbalanced` formulation in the solvers' units."""

    rho_over_reg: float
    has_product_term: bool  # Whether the objective includes A B.

    @classmethod
    def of(cls, batch: PairBatch) -> "Penalty":
        assert isinstance(batch.formulation, Unbalanced)
        return cls(batch.formulation.rho / batch.geometry.reg, batch.formulation.value == "objective")


class Shape(NamedTuple):
    """What is known of each pair's shape."""

    dual: Array
    dual_rounding: Array  # How far rounding may have moved the dual.
    gap: Array
    mean_cost: Array  # <P, C>. This and the next matter only to a transport cost.
    mean_square_cost: Array  # <P, C ** 2>, or more.


class PairTerms(NamedTuple):
    """The numbers that turn each pair's shape into its value. Numba also compiles the methods, for one pair."""

    source_total: Array
    target_total: Array
    max_cost: Array  # The largest finite cost between the two supports.
    offset: Array

    def mean_total(self, xp: Any) -> Array:
        """The geometric mean of the two totals."""
        return xp.sqrt(self.source_total) * xp.sqrt(self.target_total)

    def log_mass_ratio(self, xp: Any, dual: Array, penalty: Penalty) -> Array:
        """The logarithm of the plan's mass over `mean_total`."""
        return (xp.log(self.mean_total(xp)) - dual) / (2 * penalty.rho_over_reg + 1)

    def plan_mass(self, xp: Any, dual: Array, penalty: Penalty) -> Array:
        return self.mean_total(xp) * xp.exp(self.log_mass_ratio(xp, dual, penalty))

    def absolute_tolerance(self, stop: StoppingRule) -> Array:
        return stop.absolute * (self.source_total + self.target_total) / 2

    def value(
        self, xp: Any, shape: Shape, rounding: float, penalty: Penalty, stop: StoppingRule
    ) -> tuple[Array, Array]:
        """Each pair's value, and its tolerance divided by the bound on its error."""
        r = penalty.rho_over_reg
        mass = self.plan_mass(xp, shape.dual, penalty)
        gap = (xp.sqrt(shape.gap) + rounding * (r + 1) ** 0.5) ** 2
        if stop.transport:
            value = mass * shape.mean_cost
            error = 2 * xp.sqrt(gap * shape.mean_square_cost) + gap * self.max_cost
            error += shape.mean_cost * (rounding + (gap + shape.dual_rounding) / (2 * r + 1))
        else:
            # This is the objective of the module's docstring, arranged so that nothing cancels when r is large.
            mean_total = self.mean_total(xp)
            value = r * (xp.sqrt(self.source_total) - xp.sqrt(self.target_total)) ** 2
            value -= mean_total * (1 + (2 * r + 1) * xp.expm1(self.log_mass_ratio(xp, shape.dual, penalty)))
            if penalty.has_product_term:
                value = xp.maximum(value + mean_total**2, 0.0)
            error = gap + shape.dual_rounding
        return value, (stop.relative * xp.abs(value - self.offset) + self.absolute_tolerance(stop)) / (mass * error)
