"""The second-order bound: the theorem itself, and each device's way to its energy."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
from numba import njit
from scipy.special import logsumexp, softmax

from dsink.solvers.cpu.laplacians import overlaps_of
from dsink.solvers.cpu.loops.arguments import RowArrays
from dsink.solvers.cpu.loops.laplacian import BY_FACTORS, UNKNOWN, Laplacian, energy_root, place_laplacian
from dsink.solvers.cpu.loops.simd import aligned_zeros, padded
from dsink.solvers.cuda.laplacian import find_resistances
from dsink.solvers.second_order import OVERLAP_MARGIN, resistances_by_trace
from tests import reference
from tests.benchmarks.sweep_second_order import draw
from tests.problems import all_pairs, assert_promise, make_evaluator, solve_all, true_matrix

SEEDS = range(27)


class Case:
    """A source, a target, and the Laplacian as its definition has it."""

    def __init__(self, seed):
        cost, lam, _, make_rows = draw(seed, 70)
        rows = make_rows(2)
        evaluator = make_evaluator(cost, lam=min(lam, 20))
        self.batch = evaluator.batch(*all_pairs(evaluator, rows[:1], rows[1:]))
        self.cost = cost / evaluator.spec.reg
        self.overlaps = np.cosh(np.minimum(np.ptp(self.cost[:, None] - self.cost, axis=2) / 4, 300)) ** -2
        self.rows = reference.normalise(rows)
        self.bins = np.flatnonzero(rows[0])
        self.a = self.rows[0, self.bins]
        self.weights = self.a[:, None] * self.overlaps[np.ix_(self.bins, self.bins)] * self.a
        self.rng = np.random.default_rng(seed)

    def residual(self):
        shares = 0.01 * self.rng.standard_normal(len(self.a))
        return self.a * (shares - self.a @ shares)

    def energy(self, residual):
        """It is NaN where float64 cannot invert the Laplacian."""
        roots = np.sqrt(self.a)
        matrix = (np.diag(self.weights.sum(axis=1)) - self.weights) / np.outer(roots, roots) + np.outer(roots, roots)
        if np.linalg.eigvalsh(matrix)[0] < 1e-11:
            return np.nan
        return residual / roots @ np.linalg.solve(matrix, residual / roots)


def test_the_gap_bounds_the_duals_error_at_every_iteration():
    tested = 0
    for case in map(Case, SEEDS):
        a, b = case.rows
        objective = reference.solve(a, b, case.cost, 1.0).objective
        cost = case.cost[np.ix_(a > 0, b > 0)]
        f = case.rng.standard_normal(len(case.a))
        for _ in range(12):
            g = -logsumexp(f[:, None] - cost, b=case.a[:, None], axis=0)
            step = -logsumexp(g - cost, b=b[b > 0], axis=1)
            sent = np.exp(f - step)
            gap = case.energy(case.a * (1 - sent)) / (2 * min(sent.min(), 1) ** 2)
            assert not objective - (case.a @ f + b[b > 0] @ g) > gap + 1e-8
            tested += gap < 1
            f = step
    assert tested > 100


@pytest.mark.parametrize("seed", SEEDS)
def test_no_overlap_is_overstated(seed):
    case = Case(seed)
    found = overlaps_of(case.batch.geometry)
    assert (found <= case.overlaps + np.finfo(np.float32).tiny).all()
    np.testing.assert_allclose(found, OVERLAP_MARGIN * case.overlaps, rtol=5e-3, atol=1e-30)


@njit
def factorised_root(laplacian, sources, a, spare, residual):
    place_laplacian(laplacian, sources, np.int64(0), np.int64(99), a, spare, len(a))
    return energy_root(laplacian, residual, len(a))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_factors_in_float32_give_the_energy(seed):
    case = Case(seed)
    n = padded(len(case.a))
    a, spare, placed = aligned_zeros((3, n), np.float32)
    a[: len(case.a)] = case.a
    placed[: len(case.a)] = residual = case.residual()
    laplacian = Laplacian.allocate(n, np.float32)._replace(
        overlaps=overlaps_of(case.batch.geometry),
        bins=np.arange(len(case.cost)),
        bins_per_pair=n,
        shares=np.full(n * n, np.nan, "f4"),
    )
    root = factorised_root(laplacian, RowArrays.of(case.batch.sources), a, spare, placed)
    energy = case.energy(residual)
    if laplacian.source[0]["form"] == BY_FACTORS:
        assert not (root**2 < energy or root**2 > 1.05 * energy + 1e-12)
    else:
        assert laplacian.source[0]["form"] == UNKNOWN and (np.isnan(energy) or case.a.min() < 1e-15)


def test_resistances_bound_the_energy_and_many_sources_get_some(device):
    proved = 0
    for case in map(Case, SEEDS):
        if device.is_host:
            found = resistances_by_trace(case.rows[:1].astype("f4"), overlaps_of(case.batch.geometry))[0, case.bins]
        else:
            found = device.run(lambda case=case: device.download(find_resistances(case.batch, 99, device)))
        if np.isfinite(found).all() and len(found) > 1:
            # The worst residual is the lowest mode of the Laplacian, relative to the bound's own weights.
            laplacian = np.diag(case.weights.sum(axis=1)) - case.weights
            assert np.linalg.eigvalsh(found[:, None] * laplacian * found)[1] >= 1
            proved += 1
    assert proved > len(SEEDS) / 3


@pytest.mark.parametrize("length", [2, 4, 16, 64])
def test_the_estimate_of_a_transport_costs_error_holds_in_the_worst_direction_on_a_chain(length):
    """Any positive matrix is an optimal plan. To first order the error is the residual times `slopes`."""
    steps = np.arange(length)[:, None] - np.arange(length)
    worst = 0
    for gap, drift in product([0.5, 1, 2, 4, 8], [0, 0.5, 0.9, 1]):
        cost = gap * (np.abs(steps) - drift * steps)
        plan = softmax(-cost)
        a = plan.sum(axis=1)
        b = plan.sum(axis=0)
        hessian = np.diag(a) - (plan / b) @ plan.T + np.outer(a, a)
        slopes = np.linalg.solve(hessian, (plan * (cost - (plan * cost).sum(axis=0) / b)).sum(axis=1)) + np.log(a)
        weights = np.outer(a, a) / np.cosh(np.ptp(cost[:, None] - cost, axis=2) / 4) ** 2
        inverse = np.linalg.inv(np.diag(weights.sum(axis=1)) - weights + np.outer(a, a))
        for smoothing in np.logspace(-6, 2, 9):
            residual = np.linalg.solve(np.diag(1 / a) + smoothing * inverse, slopes - a @ slopes)
            estimate = np.sqrt(residual**2 @ (1 / a)) + np.sqrt(residual @ inverse @ residual / 2 / 8)
            if residual.any():
                worst = max(worst, abs(slopes @ residual) / estimate)
    assert 0.2 < worst < 0.9


@pytest.mark.parametrize("name", ["symmetric", "asymmetric"])
def test_near_duplicates_across_middling_gaps_keep_the_promise(name, device):
    """A search found these, on which four times the relative error falls short of the transport cost's error."""
    case = np.load(Path(__file__).parents[1] / "cases" / "near-duplicates" / f"{name}.npz")
    found, _ = solve_all(make_evaluator(case["C"], reg=1.0, device=device), case["a"], case["B"])
    assert_promise(found, true_matrix(case["a"], case["C"], 1.0, others=case["B"]), case["C"])
