"""The coarse correction, for samples with heavy tails.

A point far out exchanges almost no mass with the rest, so Sinkhorn's iteration takes thousands of steps to find its
potential. The points are therefore put in small *clusters*, and one that is far out is alone in its own. Summing the
plan over pairs of clusters gives a small problem, which Newton's method solves. Each cluster's potentials then move by
its result. That is the best move of its kind, so the dual cannot fall. The iteration is left with the differences
within a cluster, which it removes quickly.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.devices import CPU
from dsink.solvers.acceleration.scaling import FIRST_COST
from dsink.solvers.base import CheckCancelled
from dsink.solvers.newton.dual import MAX_MOVE, MIN_LOG_ENTRY, SemiDual, StackedKernels
from dsink.solvers.newton.step import newton_step
from dsink.solvers.stacks import softmax

SQUARED_RADIUS = 0.5  # Of a cluster, where a distance of 1 costs reg. Mass moves freely within such a cluster.
# A sample has at most this many clusters times its size to the power 2/3. A Newton step then costs a few iterations.
CLUSTER_FACTOR = 2.0
MAX_CLUSTERS = 2048
SCALE_FACTOR = 4.0
START_ERROR = 1e-3  # The marginal error at which each step of the start's epsilon scaling ends.
MAX_START_STEPS = 30
MAX_CORRECTION_STEPS = 5
CYCLE_ITERATIONS = 5  # Between two corrections.
MAX_STALLED_CYCLES = 20  # A pair is given up if its error has not halved in this many corrections.
MAX_KEPT_POTENTIAL = 100.0  # An f with a wider range than this is absorbed into a new kernel.
ERROR_SHARE = 0.01  # A correction is solved to this share of the pair's marginal error.


class Clusters(NamedTuple):
    """A sample's points, in clusters around some of them."""

    centres: np.ndarray  # Their positions in the sample.
    labels: np.ndarray  # Each point's cluster.
    masses: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray, masses: np.ndarray, check_cancelled: CheckCancelled) -> "Clusters":
        """Each new centre is the point that is furthest from those so far. A distance of 1 must cost reg."""
        points = points - np.median(points, axis=0)
        squared_lengths = np.einsum("ij,ij->i", points, points)
        doubled = np.ascontiguousarray(-2 * points.T)
        nearest = np.full(len(points), np.inf)
        labels = np.zeros(len(points), np.int64)
        centres: list[int] = []
        centre = int(squared_lengths.argmin())
        limit = min(CLUSTER_FACTOR * len(points) ** (2 / 3), MAX_CLUSTERS)
        while len(centres) < limit and nearest[centre] > SQUARED_RADIUS:
            check_cancelled()
            squared_distances = points[centre] @ doubled + squared_lengths + squared_lengths[centre]
            squared_distances[centre] = -np.inf  # Rounding must not take a centre out of its own cluster.
            labels[squared_distances < nearest] = len(centres)
            np.minimum(nearest, squared_distances, out=nearest)
            centres.append(centre)
            centre = int(nearest.argmax())
        return cls(np.array(centres), labels, np.bincount(labels, masses))

    def totals(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of each cluster's rows."""
        return sparse.csc_array((weights, self.labels, np.arange(len(weights) + 1))) @ rows


def start_potential(cost: np.ndarray, a: np.ndarray, b: np.ndarray, check_cancelled: CheckCancelled) -> np.ndarray:
    """The potential g of a small problem, by epsilon scaling."""
    scale = min(FIRST_COST / cost.max(), 1.0)
    f = np.zeros(len(a))
    while True:
        logs = (np.log(a) + f)[:, None] - scale * cost
        plan = np.exp(np.maximum(logs - logs.max(axis=0), MIN_LOG_ENTRY))
        f += _solve(plan, a, b, START_ERROR, MAX_START_STEPS, check_cancelled)
        if scale == 1:
            return -softmax(np, (np.log(a) + f)[:, None] - cost, axis=0)[1]
        next_scale = min(scale * SCALE_FACTOR, 1.0)
        f *= next_scale / scale
        scale = next_scale


def correction(
    plan: np.ndarray, a: np.ndarray, b: np.ndarray, error: float, check_cancelled: CheckCancelled
) -> np.ndarray:
    """The move in each source cluster's f, from the `plan` between clusters of a pair with this marginal `error`."""
    plan = np.maximum(plan, np.exp(MIN_LOG_ENTRY))
    return _solve(plan, a, b, ERROR_SHARE * error, MAX_CORRECTION_STEPS, check_cancelled)


def _solve(
    kernel: np.ndarray, a: np.ndarray, b: np.ndarray, error: float, max_steps: int, check_cancelled: CheckCancelled
) -> np.ndarray:
    """The logarithms of the factors on a kernel's rows that give it these marginals, within this `error`."""
    f = np.zeros((1, len(a)))
    kernels = StackedKernels(kernel[None], np.empty(0))
    problem = SemiDual.of(np, kernels, np.exp(f), a[None], b[None], f, np.zeros((1, len(b))), None)
    damping = np.ones(1)
    for _ in range(max_steps):
        check_cancelled()
        # Newton's step is poor for a row whose mass is far off, and a plain step puts that right.
        f = np.clip(f + problem.at(f).log_ratio, -MAX_MOVE, MAX_MOVE)
        iterate = problem.at(f)
        if not iterate.error[0] > error:
            break
        step, damping = newton_step(problem, iterate, damping, CPU)
        f = np.clip(f + step, -MAX_MOVE, MAX_MOVE)
    return f[0]
