"""The second-order bound on a balanced pair's error. The letters are those of `stopping.py`.

Let r = a - u * s be the *residual*, and kappa the least of u * s / a, or 1 if that is less. For two bins i and k of the
source, the *spread* is the range of C[i, j] - C[k, j] over every bin j, and the *overlap* is sech(spread / 4)^2. Let L
be the Laplacian of the graph on the source's support that has the weights a[i] a[k] overlap[i, k]. The residual's
*energy* is r' pinv(L) r. Then, for every target and every u,

    0  <=  objective - dual  <=  energy / (2 kappa^2),  which is called the *gap*.

Proof: the plan is the exact plan of the source a - r, so objective - dual is the Bregman divergence of the objective
between a - r and a. The objective's Hessian is the inverse of the Laplacian whose weights are the sums over j of
P[i, j] P[k, j] / b[j]. By Cauchy-Schwarz, such a weight is at least the product of the two rows' masses and of their
squared Bhattacharyya coefficient. The logarithm of the rows' ratio has a range of at most the spread, so that
coefficient is at least sech(spread / 4). Between a - r and a, every mass is at least kappa times its a.

L depends on the source alone, so it is prepared once for all of a source's targets, in one of two ways:

- It is factorised, which gives the energy itself. That suits a source of some hundreds of bins on a CPU.
- It is bounded by a diagonal. A bin's *degree* is its mean overlap with the source, and *gamma* is a number that the
  least positive eigenvalue of L, relative to a * degree, is not below. The energy is then at most the sum of
  r^2 / (gamma * a * degree). A bin's *resistance* is the root of its factor in that sum.

Where mass must cross a costly gap, L is nearly singular and the bound is useless. The first-order one then decides.
"""

import numpy as np

from dsink.solvers.base import PairBatch
from dsink.solvers.geometry import Geometry

OVERLAP_MARGIN = 0.99  # Every overlap is lowered by this factor, which covers the rounding of all that is made from it.
SPREAD_ROUNDING = 2**-21  # A spread from float32 costs may be too low by this share of the highest cost.
GAMMA_ROUNDING = 2e-4  # This is taken off every gamma, for the rounding of its proof in float32.


def has_second_order(batch: PairBatch) -> bool:
    """Whether the bound holds for a batch, and the overlaps of all its bins can be kept."""
    geometry = batch.geometry
    return batch.formulation.is_converged_balanced and geometry.keeps_whole and not geometry.cost.has_infinite


def spread_rounding(geometry: Geometry) -> float:
    """What must be added to a spread that was found in float32."""
    return SPREAD_ROUNDING * geometry.cost.ceiling() / geometry.reg


def overlaps_from(spreads: np.ndarray, geometry: Geometry) -> np.ndarray:
    """The overlaps for some float32 spreads, as 4 e / (1 + e)^2 with e = exp(-spread / 2)."""
    overlaps = spreads + np.float32(spread_rounding(geometry))
    overlaps *= -0.5
    np.exp(overlaps, out=overlaps)
    overlaps /= np.square(1 + overlaps)
    overlaps *= 4 * OVERLAP_MARGIN
    return overlaps


def overlaps_under_metric(geometry: Geometry) -> np.ndarray:
    """By the triangle inequality a spread is at most twice the two bins' own cost, and at those bins it is that."""
    return overlaps_from(2 * geometry.whole.astype(np.float32), geometry)


def resistances_by_trace(masses: np.ndarray, overlaps: np.ndarray) -> np.ndarray:
    """The resistances of dense rows, from two matrix products. A row's are infinite if this proves nothing.

    Relative to a * degree, L is the identity less a matrix whose largest eigenvalue is 1. The squares of that matrix's
    entries add up to those of its eigenvalues, which bounds the second. It is enough where most bins overlap.
    """
    degrees = masses @ overlaps
    with np.errstate(all="ignore"):
        shares = np.where(masses > 0, masses / degrees, 0)
        squares = np.sum(shares * (shares @ np.square(overlaps)), axis=1, dtype=np.float64, keepdims=True)
        gamma = 1 - np.sqrt(squares - 1 + GAMMA_ROUNDING) - GAMMA_ROUNDING
        return 1 / np.sqrt(np.fmax(gamma, 0) * masses * degrees)
