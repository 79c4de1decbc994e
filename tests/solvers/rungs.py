"""Calling one solver of the ladder, with none behind it."""

import numpy as np

from dsink.solvers.goal import Pairs
from tests.problems import make_solver, weights


def rows_with(bins, *supports):
    """One seeded random row for each support."""
    rng = np.random.default_rng(supports)
    return rng.permuted((0.05 + rng.random((len(supports), bins))) * (np.arange(bins) < np.c_[list(supports)]), axis=1)


def rung_values(rung, device, dtype, cost, rows, others, **settings):
    solver = make_solver(cost, **settings)
    source, target = np.divmod(np.arange(len(rows) * len(others)), len(others))
    pairs = Pairs(weights(rows), weights(others), source, target, np.zeros(len(source)))
    with np.errstate(all="ignore"):
        found = device.run(lambda: rung(pairs, solver.geometry, solver._goal(), dtype, lambda: None, device))
    return found.reshape(len(rows), len(others)) * solver.spec.reg
