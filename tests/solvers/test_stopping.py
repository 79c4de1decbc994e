"""The stopping rule is written for Numba and for CUDA. Both must decide alike on the same states."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import logsumexp

from dsink.costs import Matrix
from dsink.problem.formulation import Balanced
from dsink.solvers.base import PairBatch
from dsink.solvers.cpu.loops import anderson
from dsink.solvers.cpu.update import STATE_ROWS, DenseBatch, Update
from dsink.solvers.cuda.dense.kernels import kernels_for
from dsink.solvers.cuda.dense.launch import SOLVED, Build, Launcher
from dsink.solvers.cuda.dense.part import Part, Start
from dsink.solvers.cuda.dense.stage import Pairs, Setting, Stage
from dsink.solvers.geometry import Geometry
from dsink.solvers.kernels import DenseKernel
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import COST_TO_DUAL_RATIO, FAILED, READY, RUNNING, StoppingRule
from tests import reference

STOP = StoppingRule(True, 1e-3, 1e-4, max_marginal_error=np.inf, max_cost_range=np.inf, max_iter=99, fixed_iterations=0)


def by_numba(a, b, cost, f, stop, dtype):
    """The status and the dual after one iteration from each row of f."""
    zeros = np.zeros(len(f), np.int64)
    shift = np.full(len(f), b @ cost.min(axis=0))
    cost_range = np.full(len(f), np.ptp(cost, axis=0).max())
    batch = DenseBatch(a[None], b[None], a[None] > 0, zeros, zeros, shift, cost_range, np.zeros(len(f)))
    kernel = DenseKernel.of(cost, dtype)
    update = Update(batch, np.dtype(dtype), stop)
    update.u *= np.exp(f.astype(dtype))
    rows = update.states.reshape(len(f), STATE_ROWS, -1)
    rows[:, anderson.F, : f.shape[1]] = f
    rows[:, anderson.U, : f.shape[1]] = update.u
    with np.errstate(all="ignore"):
        update.advance(kernel.to_sources(update.fit_targets(kernel.to_targets(update.u))))
    return update.status, update.dual


def by_cuda(card, a, b, cost, f, stop, dtype):
    """The same, but only an objective that is READY has a dual. Each f is given as the term of one target."""
    n, m = cost.shape
    bins = max(n, m)
    geometry = Geometry(Matrix(np.pad(cost, ((0, bins - n), (0, bins - m)), "edge")), 1.0)
    sources = sparse.csr_array(np.pad(a, (0, bins - n))[None])
    targets = sparse.csr_array(np.tile(np.pad(b, (0, bins - m)), (len(f), 1)))
    pairs = Pairs(np.zeros(len(f), int), np.arange(len(f)), np.zeros(len(f)))
    batch = PairBatch(geometry, Balanced("sinkhorn"), sources, targets, *pairs)
    launch = Launcher(card, Build(np.dtype(dtype).name, is_unbalanced=False))
    ((group, kernel),) = kernels_for(batch, stop.transport, launch)
    stage = Stage.of(sources, targets, group, Setting(kernel, False, Rule.of(batch, stop, dtype), launch))
    terms = np.zeros((1 + len(f), stage.a.shape[1]))
    terms[1:, : len(group.source_bins)] = f[:, group.source_bins]
    part = Part(stage, pairs, Start(launch.upload(terms[:1]), launch.upload(terms[1:]), COST_TO_DUAL_RATIO))
    part.iterate(part.every_pair, kernel)
    status = card.download(part.status)
    return np.where(status == SOLVED, READY, status), part.read_results().values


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
def test_the_two_rules_agree_from_a_cold_start_to_convergence(card, n, m, max_marginal_error, transport, dtype):
    rng = np.random.default_rng(n)
    cost = 12 * np.abs(np.subtract.outer(rng.random(n), rng.random(m)))
    a = reference.normalise([rng.random(n) * (np.arange(n) != 1)])[0]
    b = reference.normalise([rng.random(m)])[0]
    stop = STOP._replace(transport=transport, max_marginal_error=max_marginal_error)
    f = plain_potentials(a, b, cost, 150)
    f[:, 1] = 60  # A bin with no mass must not count towards the range of f.
    status, dual = by_numba(a, b, cost, f, stop, dtype)
    cuda_status, cuda_dual = by_cuda(card, a, b, cost, f, stop, dtype)
    assert status[0] == RUNNING and status[-1] == READY
    np.testing.assert_array_equal(cuda_status, status)
    if not transport:
        np.testing.assert_allclose(cuda_dual[status == READY], dual[status == READY], rtol=1e-5)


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
    state = a, b, cost, f, STOP._replace(transport=False), dtype
    status, dual = by_numba(*state)
    assert (true - dual[1:] > 1e-3 * true + 1e-4).all()
    assert status.tolist() == by_cuda(card, *state)[0].tolist() == [READY, RUNNING, RUNNING, RUNNING]


def test_every_rule_fails_a_pair_whose_scalings_leave_their_range(card):
    cost = np.array([[0, 200.0], [0, 0]])
    half = np.full(2, 0.5)
    state = half, half, cost, np.array([[0.0, 0.0], [75.0, -75.0]]), STOP, np.float32
    assert by_numba(*state)[0].tolist() == by_cuda(card, *state)[0].tolist() == [RUNNING, FAILED]
