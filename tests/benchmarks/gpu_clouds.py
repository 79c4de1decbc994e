"""Pairs a second on a card for samples that have their own points: dsink end to end, and OTT-JAX.

The rules are those of `gpu_rates.py`, except that a pair's cost is part of everyone's work.
"""

from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

import dsink
from tests.benchmarks import clouds, peers, workloads

REHEARSAL_POINTS = 20


class CloudCase:
    """As `gpu_rates.Case`, for `flow`, whose samples all have one size."""

    def __init__(self, size, data, rehearse):
        self.size = size
        self.rehearse = rehearse
        self.given = np.array(workloads.cloud_samples("flow", data))[:, : REHEARSAL_POINTS if rehearse else None]
        pooled = np.random.default_rng(0).choice(np.concatenate(self.given), 2000)
        self.reg = float(np.median(cdist(pooled, pooled, "sqeuclidean"))) / clouds.LAM
        self.problem = {"reg": self.reg}
        samples = self.samples(size.sources + size.checked)
        self.sources = samples[: size.sources]
        self.true = np.array(
            [[clouds.converged(x, y, self.reg) for y in samples[size.sources :]] for x in self.sources]
        )

    def samples(self, count):
        """The workload's samples, and then copies of them with some noise."""
        samples = np.resize(self.given, (count, *self.given.shape[1:]))
        copies = samples[len(self.given) :]
        copies += 0.05 * self.given.std(axis=(0, 1)) * np.random.default_rng(0).standard_normal(copies.shape)
        return samples

    def rows(self, count):
        return dsink.Clouds(list(self.samples(count)))

    def targets(self):
        return self.samples(self.size.sources + self.size.targets)[self.size.sources :]


def ott_clouds(log_domain, momentum, case, x, targets):
    """One run for each number of iterations, with a cost matrix for each pair."""
    import jax
    import jax.numpy as jnp
    from ott.geometry.geometry import Geometry
    from ott.geometry.pointcloud import PointCloud
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.acceleration import Momentum
    from ott.solvers.linear.sinkhorn import Sinkhorn

    x = jnp.asarray(x)
    targets = jnp.asarray(targets)

    def solve(n, y):
        counts = {"min_iterations": n, "max_iterations": n, "inner_iterations": n}
        solver = Sinkhorn(lse_mode=log_domain, momentum=Momentum(value=momentum), **counts)
        return solver(LinearProblem(Geometry(PointCloud(x, y).cost_matrix, epsilon=case.reg))).primal_cost

    def run(solver):
        return np.asarray(solver(targets))

    return [partial(run, jax.jit(jax.vmap(partial(solve, n)))) for n in peers.ITERATIONS]


OTT_FORMS = {
    "a K for each pair": partial(ott_clouds, False, 1.6),
    "logarithms": partial(ott_clouds, True, 1.6),
}
