"""The distance of Cuturi (2013): the least <P, C> among the plans whose KL from a x b is at most alpha.

The entropic plan at `scale`, which is 1 / reg, has a KL that grows with the scale. So a safeguarded secant search finds
each pair's scale. It stops on two bounds, which hold however rough the plan is:

- Below: (dual - alpha) / scale, by weak duality.
- Above: the cost of a plan whose KL from the product of its own marginals is at most alpha. Moving `error / 2` of its
  mass between source bins repairs the marginal. That costs at most the cost range for each unit, and cannot raise the
  KL, by the data-processing inequality.

They differ by about (alpha - KL) / scale, so they also meet when the KL levels off below alpha, at the exact distance.
"""

from typing import Any

from dsink.devices import Array, Device
from dsink.problem.formulation import KLBounded
from dsink.solvers.base import PairBatch
from dsink.solvers.newton.dual import Iterate, SemiDual
from dsink.solvers.newton.iteration import InnerTolerance
from dsink.solvers.newton.loop import (
    FIRST_COST_RANGE,
    MAX_SCALE_FACTOR,
    ROUNDS_BEFORE_NEXT_SCALE,
    STEP_MARGINAL_ERROR,
    NewtonLoop,
    Verdict,
)
from dsink.solvers.stopping import StoppingRule, tolerance

MIN_ALPHA = 1e-13  # A smaller KL is lost in rounding, and changes a value by under 5e-7 of the cost's deviation.
MAX_FIRST_SCALE = 1e3  # The costs are in units of their median here.

# The shares of the tolerance that the marginal error, and the KL's distance from alpha, may use.
MARGINAL_SHARE = 0.3
KL_SHARE = 0.6


class KLBoundedNewton(NewtonLoop):
    """It searches for the scale at which each pair's KL is alpha."""

    NAME = "kl_bounded"
    FORMULATION = KLBounded

    def __init__(self, batch: PairBatch, stop: StoppingRule, device: Device) -> None:
        super().__init__(batch, stop, device)
        assert isinstance(batch.formulation, KLBounded)
        xp = device.xp
        count = batch.size
        self.alpha = max(batch.formulation.alpha, MIN_ALPHA)
        # No plan's KL exceeds the entropy of either row.
        self.max_kl = xp.minimum(xp.minimum(_entropy(xp, self.a), _entropy(xp, self.b)) + MIN_ALPHA, self.alpha)
        # At small scales the KL is scale ** 2 * variance / 2, and later it grows as a logarithm.
        guess = xp.sqrt(2 * xp.expm1(self.max_kl) / _variance(xp, self.a, self.b, self.finite_cost))
        self.scale = xp.minimum(xp.minimum(guess, FIRST_COST_RANGE / self.finite_range), MAX_FIRST_SCALE)
        self.inner = InnerTolerance(xp.full(count, STEP_MARGINAL_ERROR), xp.zeros(count))
        self.lower_bound = xp.zeros(count)

        # The secant search keeps the scales known to lie on either side of the answer, and its last point.
        self.scale_below = xp.zeros(count)
        self.scale_above = xp.full(count, xp.inf)
        self.has_overshot = xp.zeros(count, dtype="bool")
        self.last_scale = xp.full(count, xp.nan)
        self.last_kl = xp.full(count, xp.nan)
        self.slope = xp.ones(count)  # Of log KL against log scale.

    def judge(self, problem: SemiDual, iterate: Iterate) -> Verdict:
        xp = self.device.xp
        scale = self.scale
        cost = problem.kernel.moment(iterate.u, iterate.v, 1)
        rounding = problem.rounding(iterate)
        marginal_terms = ((iterate.sent - self.a) * self.f + iterate.sent * iterate.log_ratio).sum(axis=1)
        kl = iterate.dual - scale * cost + marginal_terms
        self.lower_bound = xp.maximum(self.lower_bound, (iterate.dual - rounding - self.max_kl) / scale)
        upper_bound = cost + iterate.error / 2 * self.cost_range
        allowed = tolerance(self.stop, self.lower_bound, 0.0)
        accurate = (kl <= self.alpha) & (upper_bound - self.lower_bound <= allowed)
        accurate &= iterate.error <= self.stop.max_marginal_error
        infeasible = self.lower_bound > self.max_cost + allowed

        # The search aims at the middle of the window of KL in which it may stop.
        kl = xp.maximum(kl, MIN_ALPHA / 100)
        wanted_kl = xp.maximum(self.alpha - KL_SHARE / 2 * scale * allowed, self.alpha / 2)
        kl_error = scale * iterate.error * self.cost_range + rounding
        knows_side = (xp.abs(kl - wanted_kl) > kl_error) & (iterate.error < 10 * STEP_MARGINAL_ERROR)
        ready = self.inner.is_met(iterate) | (knows_side & (self.stalled_rounds > ROUNDS_BEFORE_NEXT_SCALE))
        self.scale_below = xp.where(knows_side & (kl < wanted_kl), scale, self.scale_below)
        self.scale_above = xp.where(knows_side & (kl > self.alpha), scale, self.scale_above)
        self.has_overshot = self.has_overshot | (ready & (kl > self.alpha))
        next_scale = self._secant(kl, wanted_kl, ready)
        # At `enough_scale` the two bounds meet even if the KL grows no more.
        enough_scale = xp.maximum((self.max_kl - kl) / (KL_SHARE * allowed), scale)
        next_scale = xp.where(kl <= self.alpha, xp.clip(next_scale, scale, enough_scale), next_scale)

        next_value = xp.maximum(cost / MAX_SCALE_FACTOR, self.lower_bound)
        error = 2 * MARGINAL_SHARE * tolerance(self.stop, next_value, 0.0) / self.cost_range
        error = xp.minimum(error, min(STEP_MARGINAL_ERROR, self.stop.max_marginal_error))
        # A pair that met its tolerance and keeps its scale can gain only from a smaller error.
        error = xp.where(ready & (next_scale == scale), xp.minimum(error, iterate.error / 4), error)
        self.inner = self.inner._replace(error=xp.where(ready, error, self.inner.error))

        # Near the root the lower bound is right to second order. Where the KL has levelled off, the cost is.
        is_near_root = self.has_overshot | (kl * 1.5**self.slope >= self.alpha)
        value = xp.where(is_near_root, self.lower_bound, xp.maximum(cost, self.lower_bound))
        return Verdict(value, accurate, infeasible, xp.where(ready, next_scale, scale))

    def final_error(self) -> Array:
        """There is no given reg, so the errors are those at the scales that the search had reached."""
        _, iterate = self.last_round
        return iterate.error

    def _secant(self, kl: Array, wanted_kl: Array, ready: Array) -> Array:
        """The scale at which the KL would be `wanted_kl`, if log KL were linear in log scale."""
        xp = self.device.xp
        scale = self.scale
        log_scale_change = xp.log(scale / self.last_scale)
        slope = xp.clip(xp.log(kl / self.last_kl) / log_scale_change, 1e-3, 2.0)
        slope = xp.where(ready & (log_scale_change != 0), slope, self.slope)
        self.slope = xp.where(xp.isnan(log_scale_change), 2 / (1 + kl), slope)
        self.last_scale = xp.where(ready, scale, self.last_scale)
        self.last_kl = xp.where(ready, kl, self.last_kl)
        next_scale = scale * xp.clip((wanted_kl / kl) ** (1 / self.slope), 1 / MAX_SCALE_FACTOR, MAX_SCALE_FACTOR)
        is_bracketed = (self.scale_below > 0) & xp.isfinite(self.scale_above)
        is_outside = is_bracketed & ((next_scale <= self.scale_below) | (next_scale >= self.scale_above))
        return xp.where(is_outside, xp.sqrt(self.scale_below * self.scale_above), next_scale)


def _entropy(xp: Any, rows: Array) -> Array:
    return xp.abs((rows * xp.log(xp.where(rows > 0, rows, 1.0))).sum(axis=1))


def _variance(xp: Any, a: Array, b: Array, cost: Array) -> Array:
    """The variance under a x b of the part of the cost that is not one term for the source plus one for the target."""
    source_means = (cost @ b[:, :, None])[:, :, 0]
    target_means = (a[:, None, :] @ cost)[:, 0]
    mean_square = (a[:, None, :] @ cost**2 @ b[:, :, None])[:, 0, 0]
    mean = (a * source_means).sum(axis=1)
    additive_part = (a * source_means**2).sum(axis=1) + (b * target_means**2).sum(axis=1) - mean**2
    return xp.maximum(mean_square - additive_part, 1e-14 * mean_square)
