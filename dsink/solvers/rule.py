"""All the numbers that steer a loop which takes a pair from its start to its value, on a CPU or on a GPU."""

from typing import Any, NamedTuple

import numpy as np

from dsink.problem.formulation import Balanced, KLBounded, Unbalanced
from dsink.solvers.acceleration.scale_search import ROUND_SHARE
from dsink.solvers.acceleration.scaling import STEP_MARGINAL_ERROR, STEP_TOLERANCE
from dsink.solvers.acceleration.summaries import COARSE_MARGINAL_ERROR, COARSE_MAX_ITER
from dsink.solvers.base import PairBatch
from dsink.solvers.newton.unbalanced_value import Penalty
from dsink.solvers.stopping import PATIENCE, Precision, StoppingRule

MAX_DUAL_ROUNDING = 1e-3  # An unbalanced dual is rounded in proportion to rho over reg. More than this is too much.


class Rule(NamedTuple):
    """What decides how a pair steps, and when it stops."""

    stop: StoppingRule
    precision: Precision
    patience: int  # A pair fails if its error has not halved in this many iterations.
    max_cost: float  # No finite cost is higher.
    is_unbalanced: bool
    penalty: Penalty
    exponent: float  # The plain step is -exponent * log(s).
    step_precision: Precision  # It has the limit of f, and the rounding of the dual.
    max_kl: float = np.inf  # This is `alpha`.

    @classmethod
    def of(cls, batch: PairBatch, stop: StoppingRule, dtype: Any, patience: int = PATIENCE) -> "Rule":
        precision = Precision.of(dtype)
        max_cost = batch.geometry.cost.ceiling() / batch.geometry.reg
        if not isinstance(batch.formulation, Unbalanced):
            max_kl = batch.formulation.alpha if isinstance(batch.formulation, KLBounded) else np.inf
            return cls(stop, precision, patience, max_cost, False, Penalty(np.inf, False), 1.0, precision, max_kl)
        penalty = Penalty.of(batch)
        r = penalty.rho_over_reg
        # The source's marginal has exp(-f / r) in it, and the dual has r times a logarithm.
        step_precision = Precision(precision.tiny, precision.max_potential * min(r, 1), precision.rounding * (r + 1))
        return cls(stop, precision, patience, max_cost, True, penalty, r / (r + 1), step_precision)

    def for_scaling_steps(self) -> "Rule":
        """The rule that ends each step of epsilon scaling before the last.

        Mass that a step leaves on the wrong side of a gap is slow to cross later, so a step leaves little that matters.
        """
        error = STEP_TOLERANCE * self.stop.absolute / max(self.max_cost, 1.0)
        return self._with_marginal_error(float(np.clip(error, 4 * self.precision.rounding, STEP_MARGINAL_ERROR)))

    def for_search_rounds(self) -> "Rule":
        """The rule that ends each round of the search for a pair's scale, under `alpha`."""
        stop = self.stop
        return self._replace(
            stop=stop._replace(relative=ROUND_SHARE * stop.relative, absolute=ROUND_SHARE * stop.absolute)
        )

    def for_summaries(self) -> "Rule":
        """The rule that ends the solving of a pair's summaries, for its coarse start."""
        loose = self._with_marginal_error(COARSE_MARGINAL_ERROR)
        return loose._replace(stop=loose.stop._replace(max_iter=COARSE_MAX_ITER))

    def _with_marginal_error(self, error: float) -> "Rule":
        """The rule that asks only for potentials whose plan has this marginal error, whatever its value."""
        any_value = float(np.finfo(np.float32).max)
        stop = self.stop._replace(transport=False, relative=0.0, absolute=any_value, max_marginal_error=error)
        return self._replace(stop=stop, patience=PATIENCE)


def suits_pair_loop(batch: PairBatch, dtype: Any) -> bool:
    """Whether such a loop can take the batch's formulation in this precision."""
    if isinstance(batch.formulation, Unbalanced):
        return Penalty.of(batch).rho_over_reg * Precision.of(dtype).rounding <= MAX_DUAL_ROUNDING
    return isinstance(batch.formulation, Balanced)
