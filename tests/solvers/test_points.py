"""The solvers for samples that have their own points, each alone. `test_contract.py` gives them small pairs too."""

import tracemalloc
from functools import cache

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from dsink.costs import SamplePoints
from dsink.devices.cores import sharing_cores
from dsink.problem.flags import Flag
from dsink.problem.settings import Settings
from dsink.problem.spec import DistanceSpec
from dsink.solvers.acceleration import summaries
from dsink.solvers.base import never_cancelled
from dsink.solvers.cpu import sweeps
from dsink.solvers.cpu.points import PointSolver
from dsink.solvers.cuda import points as points_on_card
from dsink.solvers.cuda.points import CudaPointSolver
from dsink.solvers.evaluator import Evaluator
from tests import reference, reference_variants
from tests.device_fixtures import DEVICES, device_named
from tests.problems import plain_iterations, solve_listed

SOLVERS = {
    "held": lambda **options: PointSolver("float32", **options),
    "streamed": lambda **options: PointSolver("float32", max_held_bytes=0, **options),
    **{
        name: lambda name=name, **options: CudaPointSolver("float32", device_named(name), **options)
        for name in DEVICES
        if name != "cpu"
    },
}
JOBS = {
    "sinkhorn": {"value": "sinkhorn"},
    "objective": {"value": "objective"},
    "fixed": {"value": "sinkhorn", "iterations": 5},
    "unbalanced": {"value": "sinkhorn", "unbalanced": 3.0},
}


class Samples:
    """Seeded mixtures of three clusters with uneven weights, far from the origin, and some pairs of them."""

    def __init__(self, sizes, pairs, features=3, metric="sqeuclidean", outlier=0.0, lam=9, known=None, **settings):
        rng = np.random.default_rng(features)
        centres = 2 * rng.standard_normal((3, features)) + (1000 if metric != "cosine" else 0)
        self.points = [rng.choice(centres, n, p=rng.dirichlet([3, 3, 3])) for n in sizes]
        self.points = [points + rng.standard_normal(points.shape) for points in self.points]
        self.weights = [rng.dirichlet(np.full(n, 2.0)) for n in sizes]
        pooled = np.concatenate(self.points)[:: sum(sizes) // 200 + 1]
        self.median = np.median(cdist(pooled, pooled, metric))
        self.points[0][-1, 0] += outlier
        self.metric = metric
        self.settings = settings
        cost = SamplePoints(self.points, metric, known)
        self.evaluator = Evaluator(DistanceSpec(cost, self.median, Settings(reg=self.median / lam, **settings)))
        rows = cost.rows(self.weights)
        self.batch = self.evaluator.batch(rows, rows, *np.transpose(pairs))

    def solve(self, solver, check_cancelled=never_cancelled, **changes):
        stop = self.evaluator.stop._replace(**changes)
        assert solver.accepts(self.batch, stop).all()
        device = getattr(solver, "device", self.evaluator.device)
        with np.errstate(all="ignore"):
            solution = device.run(lambda: solver.solve(self.batch, stop, check_cancelled))
        assert (solution.flags == Flag.OK).all()
        return solution._replace(values=solution.values * self.evaluator.spec.reg)

    def true_values(self):
        return np.array([self._true_value(i, j) for i, j in zip(self.batch.source, self.batch.target, strict=True)])

    def _true_value(self, i, j):
        cost = cdist(self.points[i], self.points[j], self.metric)
        pair = self.weights[i], self.weights[j], cost, self.evaluator.spec.reg
        value = self.settings.get("value", "sinkhorn")
        if "iterations" in self.settings:
            return plain_iterations(*pair, self.settings["iterations"])[value]
        if "unbalanced" in self.settings:
            return reference_variants.unbalanced_value(*pair, self.settings["unbalanced"], value)
        return getattr(reference.solve(*pair), value)


@cache
def solved_by_reference(**arguments):
    """Two samples that have summaries, a small one and a single point. One pair is a sample against itself."""
    samples = Samples((150, 131, 20, 1), [(0, 1), (0, 3), (1, 1), (2, 0), (3, 2), (3, 3)], **arguments)
    return samples, samples.true_values()


def assert_right(solver, **arguments):
    samples, true = solved_by_reference(**arguments)
    np.testing.assert_allclose(samples.solve(solver).values, true, rtol=1e-3, atol=1e-4 * samples.median)


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("job", JOBS)
def test_it_solves_every_job(name, job):
    assert_right(SOLVERS[name](), **JOBS[job])


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize(
    ("metric", "features"), [("sqeuclidean", 21), ("euclidean", 17), ("cityblock", 5), ("cosine", 16), ("cosine", 2)]
)
def test_it_computes_every_form_of_cost(name, metric, features):
    assert_right(SOLVERS[name](), metric=metric, features=features)


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("job", ["sinkhorn", "objective", "unbalanced"])
def test_an_outlier_whose_plain_kernel_underflows_needs_no_float64(name, job):
    samples, _ = solved_by_reference(outlier=40.0, **JOBS[job])
    nearest = cdist(samples.points[0][-1:], samples.points[1], "sqeuclidean").min()
    assert np.exp(-nearest / samples.evaluator.spec.reg) < np.finfo(np.float32).smallest_subnormal
    assert_right(SOLVERS[name](), outlier=40.0, **JOBS[job])


@pytest.mark.parametrize("name", SOLVERS)
def test_epsilon_scaling_solves_sharp_pairs(name):
    assert_right(SOLVERS[name](scaling=True), lam=60)


@pytest.mark.parametrize("name", SOLVERS)
def test_the_coarse_start_saves_iterations(name, monkeypatch):
    samples = Samples((300, 250, 200), [(0, 2), (1, 0), (2, 1)], lam=20)
    with_start = samples.solve(SOLVERS[name]()).n_iter.sum()
    monkeypatch.setattr(summaries, "MIN_COARSE_GAIN", np.inf)
    assert with_start < 0.8 * samples.solve(SOLVERS[name]()).n_iter.sum()


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("settings", [{}, {"unbalanced": 30.0}])
def test_a_self_term_takes_few_iterations(name, settings):
    samples = Samples((200, 60), [(0, 0), (1, 1)], outlier=40.0, value="divergence", **settings)
    absolute = samples.evaluator.stop.absolute / 4
    assert samples.solve(SOLVERS[name](), relative=0.0, absolute=absolute).n_iter.max() <= 10


def test_the_kernel_is_right_in_either_order_of_threads(card):
    assert_right(CudaPointSolver("float32", card), **JOBS["unbalanced"])


def test_a_card_takes_pairs_in_parts_where_their_starts_would_not_fit(one_card, monkeypatch):
    samples, _ = solved_by_reference(**JOBS["sinkhorn"])
    solver = CudaPointSolver("float32", one_card)
    starts = summaries.Summaries.of(samples.batch)
    whole = samples.solve(solver).values
    monkeypatch.setattr(points_on_card, "max_scratch_bytes", lambda _: 500)
    assert len(solver._parts(samples.batch, starts)) == 2
    parts = one_card.run(lambda: solver.solve(samples.batch, samples.evaluator.stop, never_cancelled))
    np.testing.assert_allclose(parts.values * samples.evaluator.spec.reg, whole, rtol=2e-3, atol=1e-6)


def test_a_job_on_a_card_needs_only_the_kernel(one_card):
    samples, _ = solved_by_reference(**JOBS["sinkhorn"])
    batch = samples.batch
    solved = solve_listed(
        Evaluator(samples.evaluator.spec, one_card), batch.sources, batch.targets, batch.source, batch.target
    )
    assert list(solved.solvers) == ["cuda.points/float32"]


def test_bits_depend_neither_on_known_summaries_nor_on_other_pairs(monkeypatch):
    known = {}
    sizes = 300, 200, 900, 10
    held = Samples(sizes, [(0, 1), (0, 2), (1, 3), (2, 1), (3, 0)], known=known)  # Summaries go with their samples.
    first = held.solve(PointSolver("float32")).values
    assert len(known) == 3
    monkeypatch.delattr(summaries, "summarise")
    again = Samples(sizes, [(0, 1), (3, 0)], known=known).solve(PointSolver("float32")).values
    assert again.tobytes() == first[[0, -1]].tobytes()


def test_a_summary_keeps_the_mass_and_the_mean_and_gives_an_outlier_a_centre():
    samples = Samples((500,), [(0, 0)], outlier=100.0)
    (points,), (weights,) = samples.points, samples.weights
    summary = summaries.summarise(points, weights)
    assert summary.masses.sum() == pytest.approx(1)
    np.testing.assert_allclose(summary.masses @ summary.points, weights @ points)
    assert cdist(points[-1:], summary.points).min() < 1e-9
    assert summaries.summarise(np.ones((200, 2)), np.ones(200)).masses.tolist() == [200]


def test_a_streamed_pair_has_the_same_bits_on_any_number_of_cores(monkeypatch):
    monkeypatch.setattr(sweeps, "BAND_ENTRIES", 1000)
    samples = Samples((300, 333), [(0, 1)])
    alone = samples.solve(SOLVERS["streamed"]()).values
    with sharing_cores(5):
        assert samples.solve(SOLVERS["streamed"]()).values.tobytes() == alone.tobytes()


def test_a_streamed_pair_can_be_cancelled_between_bands():
    calls = []

    def cancel():
        calls.append(None)
        if len(calls) == 3:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        Samples((50, 50), [(0, 1)]).solve(SOLVERS["streamed"](), cancel)


def test_a_large_pair_never_holds_its_kernel():
    samples = Samples((6000, 6000), [(0, 1)], lam=2)
    samples.solve(SOLVERS["streamed"](), absolute=1e9)  # Loading the compiled loops takes memory of its own.
    tracemalloc.start()
    try:
        solved = solve_listed(
            samples.evaluator, samples.batch.sources, samples.batch.targets, np.array([0]), np.array([1])
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert list(solved.solvers) == ["cpu.points/float32"]
    assert peak < 6000**2 / 4
