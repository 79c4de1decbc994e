import numpy as np
import ot
import pytest

from dsink import Grid
from dsink.problem.flags import Flag
from tests import reference, reference_variants
from tests.problems import assert_promise, make_evaluator, solve_all

PIXELS = Grid((8, 8)).block(np.arange(64), np.arange(64))
A, B = np.array([0.5, 1.0, 0.25, 0.75]), np.array([0.3, 0.1, 0.6, 0.4])
COST = np.subtract.outer(np.arange(4.0), np.arange(4.0)) ** 2
REG, RHO = 0.5, 2.0
# From the plans of OTT-JAX 0.6.0, for that problem. The last test recomputes them wherever it is installed.
OTT = {"sinkhorn": 0.60561345, "objective": 1.89938648, "divergence": 0.75364008}


@pytest.mark.parametrize("value", OTT)
def test_it_matches_ott(value):
    found = solve_all(make_evaluator(COST, value=value, reg=REG, unbalanced=RHO), [A], [B])[0].item()
    assert found == pytest.approx(OTT[value], rel=1e-3)


@pytest.mark.parametrize(("reg", "rho"), [(0.5, 0.1), (0.5, 5.0), (2.0, 50.0)])
def test_it_matches_pot(digits, reg, rho):
    a, b = digits[:2].reshape(2, -1) / np.array([[100], [400]])
    cost = PIXELS[np.ix_(a > 0, b > 0)]
    plan = ot.sinkhorn_unbalanced(a[a > 0], b[b > 0], cost, reg, rho, numItermax=20_000, stopThr=1e-12)
    for value, true in reference_variants.plan_values(plan, a[a > 0], b[b > 0], cost, reg, rho)._asdict().items():
        found = solve_all(make_evaluator(PIXELS, value=value, reg=reg, unbalanced=rho), [a], [b])[0].item()
        assert found == pytest.approx(true, rel=1e-3)


@pytest.mark.parametrize("lam", [9, 3000])  # a shared kernel, and each pair's own
@pytest.mark.parametrize("value", ["sinkhorn", "divergence"])
def test_a_batch_of_raw_counts_keeps_the_promise(digits, value, lam, device):
    rows = digits[:5].reshape(5, -1) * np.array([[1], [1], [30], [0.01], [1]])
    evaluator = make_evaluator(PIXELS, value=value, lam=lam, unbalanced=3.0, device=device)
    values, flags = solve_all(evaluator, rows)
    assert not flags.any()
    assert value == "sinkhorn" or not values.diagonal().any()
    for i, j in (0, 1), (3, 2):
        true = reference_variants.unbalanced_value(rows[i], rows[j], PIXELS, evaluator.spec.reg, 3.0, value)
        assert values[i, j] == pytest.approx(true, rel=1e-3)


@pytest.mark.parametrize("value", ["sinkhorn", "objective", "divergence"])
def test_a_stiff_penalty_gives_balanced_transport(digits, value):
    rows = reference.normalise(digits[:4])
    stiff, balanced = (solve_all(make_evaluator(PIXELS, value=value, unbalanced=rho), rows)[0] for rho in (1e8, None))
    assert_promise((stiff + balanced) / 2, balanced, PIXELS)


def test_the_transport_cost_falls_as_rows_move_apart_but_the_divergence_does_not():
    rows = np.eye(60)[[0, 2, 20, 59]]
    cost, divergence = (
        solve_all(make_evaluator(Grid(60), value=value, reg=0.5, unbalanced=1.0), rows[:1], rows[1:])[0][0]
        for value in ("sinkhorn", "divergence")
    )
    assert (np.diff(cost) < 0).all()
    assert (np.diff(divergence) > 0).all()


def test_mass_with_no_move_is_destroyed_and_not_flagged(device):
    cost = np.array([[0, 1, np.inf], [1, 0, np.inf], [np.inf, np.inf, 0]])
    rows = np.array([[2.0, 1, 0], [0, 0, 3], [1, 0, 1]])
    for value in "sinkhorn", "objective":
        evaluator = make_evaluator(cost, value=value, reg=0.1, unbalanced=500.0, device=device)
        true = [[reference_variants.unbalanced_value(a, b, cost, 0.1, 500.0, value) for b in rows] for a in rows]
        assert_promise(solve_all(evaluator, rows)[0], np.array(true), cost)


def test_too_few_iterations_are_flagged(digits):
    values, flags = solve_all(make_evaluator(PIXELS, lam=50, unbalanced=9.0, max_iter=2), digits[:1], digits[1:3])
    assert np.isnan(values).all()
    assert (flags == Flag.NOT_CONVERGED).all()


def test_the_recorded_values_are_those_of_ott():
    """OTT iterates on the plan's entropy. Taking reg * log(a x b) off the cost makes that the KL from a x b."""
    pytest.importorskip("ott")
    import jax
    from ott.geometry.geometry import Geometry
    from ott.solvers.linear import solve

    def values(a, b):
        geometry = Geometry(jax.numpy.asarray(COST - REG * np.log(np.outer(a, b))), epsilon=REG)
        plan = solver(geometry, jax.numpy.asarray(a), jax.numpy.asarray(b))
        return reference_variants.plan_values(np.asarray(plan), a, b, COST, REG, RHO)

    tau = RHO / (RHO + REG)
    with jax.enable_x64():
        solver = jax.jit(lambda *problem: solve(*problem, tau_a=tau, tau_b=tau, threshold=1e-12).matrix)
        cross, own = values(A, B), values(A, A).objective + values(B, B).objective
    divergence = cross.objective - own / 2 + REG / 2 * (A.sum() - B.sum()) ** 2
    assert {**cross._asdict(), "divergence": divergence} == pytest.approx(OTT, rel=1e-6)
