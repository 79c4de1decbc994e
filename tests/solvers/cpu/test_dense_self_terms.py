"""The batched solver's symmetric start, alone."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from dsink.solvers.base import never_cancelled
from dsink.solvers.cpu.batched import BatchedSolver
from tests.problems import make_evaluator, true_value, weights


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_self_terms_under_a_nearly_diagonal_kernel_are_right_in_few_iterations(dtype):
    rng = np.random.default_rng(0)
    cost = cdist(*[rng.normal(size=(200, 30))] * 2, "sqeuclidean")
    rows = rng.random((4, 200)) * (rng.random((4, 200)) < 0.9)
    evaluator = make_evaluator(cost, reg=6.0, value="objective")
    masses = weights(rows)
    batch = evaluator.batch(masses, masses, np.arange(4), np.arange(4))
    found = BatchedSolver(dtype).solve(batch, evaluator.stop._replace(relative=0.0), never_cancelled)
    true = [true_value(row, row, cost, 6.0, "objective") for row in rows]
    np.testing.assert_allclose(6.0 * found.values, true, atol=1e-4 * np.median(cost))
    assert found.n_iter.max() <= 3
