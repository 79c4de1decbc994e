"""The stopping rule is written for Numba, for arrays and for CUDA. All three must decide alike on the same states."""

import numpy as np
import pytest
from scipy.special import logsumexp

from dsink.devices import CPU
from dsink.solvers.array.update import ArrayUpdate, DenseBatch
from dsink.solvers.cpu import update as numba_update
from dsink.solvers.cpu.loops import anderson
from dsink.solvers.cuda import update as cuda_update
from dsink.solvers.kernels import DenseKernel
from dsink.solvers.stopping import FAILED, READY, RUNNING, StoppingRule
from tests import reference

STOP = StoppingRule(True, 1e-3, 1e-4, max_marginal_error=np.inf, max_cost_range=np.inf, max_iter=99, fixed_iterations=0)


def start_from(update, f):
    """Give each pair of a new update this potential, as a warm start would."""
    device = update.device
    f = f.astype(update.u.dtype)
    u = device.download(update.u) * np.exp(f)
    update.u = device.upload(u)
    if isinstance(update, ArrayUpdate):
        update.f = device.upload(f)
    elif isinstance(update, cuda_update.CudaUpdate):
        update.states[:, cuda_update.F] = device.upload(f)
    else:
        rows = update.states.reshape(len(f), numba_update.STATE_ROWS, -1)
        rows[:, anderson.F, : f.shape[1]] = f
        rows[:, anderson.U, : f.shape[1]] = u


def verdicts(card, a, b, cost, f, stop, dtype):
    """The status, the dual and the bound from each of the three rules, after one iteration from each row of f."""
    zeros = np.zeros(len(f), np.int64)
    found = []
    for device, kind in ((CPU, numba_update.NumbaUpdate), (CPU, ArrayUpdate), (card, cuda_update.CudaUpdate)):
        kernel = DenseKernel.of(device.upload(cost), dtype, device)
        shift = np.full(len(f), b @ cost.min(axis=0))
        cost_range = np.full(len(f), np.ptp(cost, axis=0).max())
        arrays = a[None], b[None], zeros, zeros, shift, cost_range, np.zeros(len(f))
        with np.errstate(all="ignore"):
            update = kind(device, DenseBatch(*map(device.upload, arrays)), np.dtype(dtype), stop)
            start_from(update, f)
            update.advance(kernel.to_sources(update.fit_targets(kernel.to_targets(update.u))))
        found.append([device.download(array) for array in (update.status, update.dual, update.bound)])
    return found


def plain_potentials(a, b, cost, iterations):
    """The f after each plain iteration, which come ever closer to the answer."""
    f = [np.zeros(len(a))]
    for _ in range(iterations):
        log_t = logsumexp(f[-1][:, None] - cost, b=a[:, None], axis=0)
        step = -logsumexp(-log_t - cost, b=b, axis=1)
        f.append(step - a @ step)
    return np.array(f)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("transport", [True, False])
@pytest.mark.parametrize("max_marginal_error", [np.inf, 2e-5])
@pytest.mark.parametrize(("n", "m"), [(5, 3), (150, 33)])
def test_the_three_rules_agree_from_a_cold_start_to_convergence(card, n, m, max_marginal_error, transport, dtype):
    rng = np.random.default_rng(n)
    cost = 12 * np.abs(np.subtract.outer(rng.random(n), rng.random(m)))
    a = reference.normalise([rng.random(n) * (np.arange(n) != 1)])[0]
    b = reference.normalise([rng.random(m)])[0]
    stop = STOP._replace(transport=transport, max_marginal_error=max_marginal_error)
    f = plain_potentials(a, b, cost, 150)
    f[:, 1] = 60  # A bin with no mass must not count towards the range of f.
    (status, dual, bound), *others = verdicts(card, a, b, cost, f, stop, dtype)
    assert status[0] == RUNNING and status[-1] == READY
    for other_status, other_dual, other_bound in others:
        np.testing.assert_array_equal(other_status, status)
        np.testing.assert_allclose(other_dual, dual, rtol=1e-5)
        ready = status == READY
        np.testing.assert_allclose(
            other_bound[ready], bound[ready], rtol=1e-6, atol=1e-5 if dtype == np.float32 else 1e-11
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_rule_trusts_the_dual_of_a_far_start_where_the_cost_is_flat(card, dtype):
    """With a cost range of nearly 0, a large marginal error alone would seem harmless."""
    rng = np.random.default_rng(0)
    cost = 5 + 1e-4 * rng.random((150, 9))
    a = np.full(150, 1 / 150)
    b = np.full(9, 1 / 9)
    f = np.zeros((4, 150))
    f[1] = rng.standard_normal(150)
    f[2, -1] = 4  # On a GPU these two bins belong to different warps.
    f[3, 35] = -4
    true = reference.solve(a, b, cost, 1.0).objective
    for status, dual, _ in verdicts(card, a, b, cost, f, STOP._replace(transport=False), dtype):
        assert (true - dual[1:] > 1e-3 * true + 1e-4).all()
        assert status.tolist() == [READY, RUNNING, RUNNING, RUNNING]


def test_every_rule_fails_a_pair_whose_scalings_leave_their_range(card):
    cost = np.array([[0, 200.0], [0, 0]])
    half = np.full(2, 0.5)
    for status, _, _ in verdicts(card, half, half, cost, np.array([[0.0, 0.0], [75.0, -75.0]]), STOP, np.float32):
        assert status.tolist() == [RUNNING, FAILED]
