"""Newton's linear systems on a card."""

import numpy as np

from dsink.solvers.newton.step import MAX_BATCHED_SIZE, solve_positive_definite
from tests.emulation.machine import Machine


def test_large_systems_are_solved_together_and_as_accurately_as_by_lapack():
    """The matrices are as nearly singular as a Hessian with the least ridge."""
    rng = np.random.default_rng(0)
    size = 2 * MAX_BATCHED_SIZE + 9
    factors = rng.standard_normal((2, size, size - 20)) / size
    matrices = factors @ factors.swapaxes(1, 2) + 1e-14 * np.eye(size)
    right_sides = matrices @ rng.standard_normal((2, size, 1))
    machine = Machine()
    device = machine.device()
    shapes = []
    solve = machine.cupy.linalg.solve
    machine.cupy.linalg.solve = lambda a, b: shapes.append(a.shape[:2]) or solve(a, b)
    found = device.download(solve_positive_definite(device, device.upload(matrices), device.upload(right_sides)))
    assert shapes == [(2, MAX_BATCHED_SIZE), (2, MAX_BATCHED_SIZE), (2, 9)]
    assert np.abs(matrices @ found - right_sides).max() < 1e-13 * np.abs(right_sides).max()
