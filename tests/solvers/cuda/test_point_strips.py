"""The layout that computes a K between clouds once for an iteration. `test_contract.py` gives it small pairs too."""

from functools import cache

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import dsink
from dsink.solvers import race
from dsink.solvers.cuda.launch import PAIR, source_of
from dsink.solvers.cuda.points import CudaPointSolver
from dsink.solvers.selection import gpu
from tests import reference
from tests.emulation.machine import Machine, needs_compiler
from tests.solvers.cuda.test_block_per_pair import MODELS, device_of
from tests.solvers.test_points import JOBS, Samples, assert_right


def in_strips(device):
    return CudaPointSolver("float32", device, layout="point_strips")


@pytest.mark.parametrize(
    ("metric", "features", "job"),
    [("sqeuclidean", 7, "sinkhorn"), ("euclidean", 3, "unbalanced"), ("cityblock", 2, "objective")],
)
def test_odd_sizes_a_self_term_and_an_outlier_are_right(card, metric, features, job):
    """One warp takes each pair, since most of them are small."""
    pairs = [(0, 1), (0, 0), (1, 3), *[(2, 3)] * 30]
    samples = Samples((101, 75, 3, 1), pairs, features, metric, outlier=30.0, **JOBS[job])
    found = samples.solve(in_strips(card)).values[:4]
    samples.batch = samples.batch.take(slice(4))
    np.testing.assert_allclose(found, samples.true_values(), rtol=1e-3, atol=1e-4 * samples.median)


def test_pairs_that_are_too_small_for_strips_are_right(one_card):
    assert_right(in_strips(one_card), **JOBS["sinkhorn"])


@cache
def large_source(size):
    settings = {"lam": 3, "tol": 3e-6}
    return Samples((size, 37), [(0, 1)], **settings), Samples((size, 37), [(1, 0)], **settings).true_values()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("size", [700, 1301, 2303])
def test_large_sources_are_right_to_their_rounding_within_each_cards_limits(model, size):
    """A thread has at most one pack, two, or three. Only an H100 has room for the largest store."""
    samples, true = large_source(size)
    found = samples.solve(in_strips(device_of(model))).values
    np.testing.assert_allclose(found, true, rtol=1e-5)


@needs_compiler
@pytest.mark.parametrize("size", [1000, 2303])
def test_a_large_pair_never_falls_back_to_two_sweeps(size):
    sweeps = "return PointKernel::iterate(state, rule);"
    machine = Machine(edit=lambda code: code.replace(sweeps, f"{{ if (state.n > 448) __trap(); {sweeps} }}"))
    assert sweeps in source_of(PAIR)
    Samples((size, 20), [(0, 1)], lam=3).solve(in_strips(machine.device()))


@needs_compiler
@pytest.mark.parametrize("faster", ["cuda.points", "cuda.point_strips"])
def test_a_job_is_timed_once_and_uploads_only_the_clouds_of_each_strip(monkeypatch, tmp_path, faster):
    timed = []

    def scripted(entrant, batch, stop):
        timed.append(entrant.name.partition("/")[0])
        return timed[-1] != faster

    def recorded(solver, batch, *given, **named):
        rows.append(batch.sources.shape[0])
        return solve(solver, batch, *given, **named)

    rows = []
    solve = CudaPointSolver.solve
    monkeypatch.setattr(CudaPointSolver, "solve", recorded)
    monkeypatch.setattr(race, "_seconds", scripted)
    monkeypatch.setattr(race, "MIN_PAIRS_PER_PROCESSOR", 1)
    monkeypatch.setattr(gpu, "MIN_STRIP_POINTS", 1)
    samples = np.random.default_rng(0).standard_normal((6, 9, 2))
    options = {"reg": 1.0, "value": "divergence", "tile": 2, "workers": 1, "progress": False}
    with Machine().installed():
        monkeypatch.setattr("dsink.solvers.selftest.TestedKernels.__contains__", lambda *_: True)
        result = dsink.pairwise(dsink.Clouds(list(samples)), out=tmp_path / "gpu.zarr", device="gpu", **options)
    assert timed == ["cuda.points", "cuda.point_strips"]
    assert [*result.status().solvers] == [f"{faster}/float32"]
    assert set(rows) == {2, 6}  # The self terms of a panel are solved together.
    even = np.full(9, 1 / 9)
    costs = [[cdist(x, y, "sqeuclidean") for y in samples] for x in samples]
    true = np.array([[reference.solve(even, even, cost, 1.0).objective for cost in row] for row in costs])
    true -= np.add.outer(true.diagonal(), true.diagonal()) / 2
    np.testing.assert_allclose(result.to_numpy(), true, rtol=1e-3, atol=2e-4)
