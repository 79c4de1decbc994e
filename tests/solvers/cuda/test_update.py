"""The CUDA update, beside the array operations that it stands for."""

import numpy as np
import pytest

from dsink import Grid
from dsink.devices import CPU
from dsink.solvers.array.batched import BatchedSolver
from dsink.solvers.array.update import ArrayUpdate, DenseBatch
from dsink.solvers.cuda.update import CudaUpdate
from dsink.solvers.kernels import DenseKernel
from dsink.solvers.stopping import RUNNING, StoppingRule
from tests import reference
from tests.emulation.machine import Machine, needs_compiler
from tests.problems import assert_promise, make_evaluator, rows_with, solve_all, solve_alone, true_matrix


@pytest.mark.parametrize("value", ["sinkhorn", "objective"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_odd_sizes_and_one_bin_rows_match_the_reference(card, dtype, value):
    cost, rows, others = np.random.default_rng(0).random((70, 70)), rows_with(70, 1, 9, 33), rows_with(70, 1, 2, 65)
    found = solve_alone(
        BatchedSolver(dtype, card, CudaUpdate), make_evaluator(cost, reg=0.06, value=value), rows, others
    )
    assert_promise(found, true_matrix(rows, cost, 0.06, value, others), cost)


@pytest.mark.parametrize(("n", "m", "cost_range"), [(1, 5, 9), (31, 130, 9), (1031, 33, 9), (12, 12, 150)])
def test_each_iteration_is_that_of_the_array_solver(card, n, m, cost_range):
    """With the widest cost range, some mixed steps lower the dual and are undone."""
    rng = np.random.default_rng(n)
    cost = cost_range * np.abs(np.subtract.outer(rng.random(n), rng.random(m)))
    a, b = (reference.normalise(rng.random((3, bins)) ** 3) for bins in (n, m))
    source, target = np.divmod(np.arange(9), 3)
    arrays = a, b, source, target, rng.random(9), np.full(9, float(cost_range)), rng.random(9)
    stop = StoppingRule(
        True, 1e-3, 1e-4, max_marginal_error=1e-4, max_cost_range=np.inf, max_iter=99, fixed_iterations=0
    )

    def iterations(device, kind):
        kernel = DenseKernel.of(device.upload(cost), np.float64, device)
        update = kind(device, DenseBatch(*map(device.upload, arrays)), np.dtype(np.float64), stop)
        for done in range(14):
            if done == 3:
                update.keep(device.upload(np.array([0, 2, 3, 7, 8])))
            update.advance(kernel.to_sources(update.fit_targets(kernel.to_targets(update.u))))
            yield [np.array(device.download(getattr(update, name))) for name in ("status", "dual", "bound", "u")]

    seen = []
    for expected, found in zip(iterations(CPU, ArrayUpdate), iterations(card, CudaUpdate), strict=True):
        for by_arrays, by_cuda in zip(expected, found, strict=True):
            np.testing.assert_allclose(by_cuda, by_arrays, rtol=1e-5, atol=1e-11)
        seen.append(found)
    if cost_range > 100:
        assert (np.diff([dual for _, dual, _, _ in seen[3:]], axis=0) < -1e-6).any()
    else:
        assert (seen[-1][0] != RUNNING).any()


@needs_compiler
def test_many_sources_share_each_launch_and_reads_are_rare(digits):
    machine = Machine()
    evaluator = make_evaluator(Grid((8, 8)), lam=100, device=machine.device(), method="batched")
    assert not solve_all(evaluator, digits[:3], digits[3:6])[1].any()
    iterations = [blocks for name, blocks, _, _ in machine.launches if name == "advance"]
    assert iterations[0] == 9
    assert machine.reads < 0.6 * len(iterations)
