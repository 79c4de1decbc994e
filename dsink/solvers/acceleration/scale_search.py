"""The fast solvers' search for the distance with `alpha`. `newton/kl_bounded.py` takes the pairs that it leaves.

A *round* solves the pair with C multiplied by a `scale`, starting from the last round's f. The plan's KL from a x b
grows with the scale, so secant steps on the logarithms of both bring it to alpha. The search stops on two bounds:

- Below: (dual - alpha) / scale, by weak duality.
- Above: the cost of a plan whose KL is at most alpha, with that of repairing its marginal. The KL is convex, so a mix
  of two rounds' plans from either side of alpha is such a plan too.

Both are then right to second order in the rounds' distance from alpha. So each step aims a little past it.
"""

import numpy as np
from scipy import sparse, special

from dsink.problem.formulation import KLBounded
from dsink.solvers.base import PairBatch

FIRST_SCALE = 8.0  # The costs are in units of their median.
MAX_FIRST_SCALE = 40.0  # From a cold start at a larger scale, K would underflow in float32.
MAX_SCALE = 500.0  # Beyond this, Newton's method is faster.
MAX_SCALE_FACTOR = 3.0  # The most by which a round changes the scale.
MAX_ROUNDS = 12
MIN_SLOPE = 0.05  # Of the KL's logarithm against the scale's.
OVERSHOOT = 0.1  # A step aims past alpha by this share of its length,
MIN_OVERSHOOT = 1e-3  # and by this much more, in the KL's logarithm.
ROUND_SHARE = 0.8  # A round's marginal error times its cost range may be this share of the tolerance.
MIN_ALPHA = 0.01  # A smaller KL is too near the rounding of float32.

# These are the ones that the CUDA source needs.
CONSTANTS = {
    "FIRST_SCALE": FIRST_SCALE,
    "MAX_FIRST_SCALE": MAX_FIRST_SCALE,
    "MAX_SCALE": MAX_SCALE,
    "MAX_SCALE_FACTOR": MAX_SCALE_FACTOR,
    "MAX_ROUNDS": MAX_ROUNDS,
    "MIN_SLOPE": MIN_SLOPE,
    "OVERSHOOT": OVERSHOOT,
    "MIN_OVERSHOOT": MIN_OVERSHOOT,
}


def suits_scale_search(batch: PairBatch) -> np.ndarray:
    """For each pair, whether the search can try it. No plan's KL exceeds the entropy of either row."""
    formulation = batch.formulation
    if not isinstance(formulation, KLBounded) or formulation.alpha < MIN_ALPHA or batch.geometry.cost.has_infinite:
        return np.zeros(batch.size, bool)
    entropies = _entropies(batch.sources)[batch.source], _entropies(batch.targets)[batch.target]
    return np.minimum(*entropies) > formulation.alpha


def _entropies(rows: sparse.csr_array) -> np.ndarray:
    return np.add.reduceat(special.entr(rows.data), rows.indptr[:-1])
