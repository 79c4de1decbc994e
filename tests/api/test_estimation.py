import json
import shutil

import numba
import numpy as np
import ot
import pytest
from scipy import sparse

import dsink
from dsink.api import estimate as estimation
from dsink.cli import main
from dsink.runtime.estimation import benchmark, clouds, quality, time_model
from dsink.runtime.estimation import search as searching
from dsink.tiling import Tiling


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(time_model, "JOB_SECONDS", 0.05)
    monkeypatch.setattr(time_model, "CHOICE_SECONDS", 0.05)
    monkeypatch.setattr(quality, "EXACT_SECONDS", 1e6)  # so that a busy machine samples the same pairs
    monkeypatch.setattr(quality, "MAX_QUERIES", 5)


def test_large_clouds_are_timed_on_subsamples(monkeypatch):
    def measure(self, spec):
        """A clock by which a pair takes a microsecond for each entry, and a sample against itself half as long."""
        n, m = (np.diff(rows.indptr).mean() for rows in (self.sources, self.targets))
        timed.append(max(n, m))
        return measure_clouds(self, spec)._replace(per_pair=n * m / 1e6, per_row=n * n / 2e6)

    timed = []
    measure_clouds = benchmark.Benchmark.measure_clouds
    monkeypatch.setattr(benchmark.Benchmark, "measure_clouds", measure)
    monkeypatch.setattr(clouds, "TIMED_SIZES", (8, 32))
    monkeypatch.setattr(clouds, "COMPARED_POINTS", 32)
    monkeypatch.setattr(estimation, "COMPARED_POINTS", 32)
    samples = dsink.Clouds([np.random.default_rng(size).normal(size=(size, 2)) for size in (100_000, 100_000, 10_000)])
    found = dsink.estimate(samples, value="divergence", workers=1, lams=[5])
    assert max(timed) == 32 and (found.bins, found.pairs, len(found.choices)) == (2, 6, 2)
    assert found.seconds == pytest.approx(10_000 + 2 * 1000 + 2 * 5000 + 50, rel=0.01)
    assert found.seconds_by_max_points[20_000] == pytest.approx(400 + 2 * 200 + 2 * 200 + 50, rel=0.05)
    assert "max_points" in str(found) and "subsamples of up to 32 points" in str(found)


def test_the_counts_are_those_of_the_job(digits, client, store):
    found = dsink.estimate(digits[:70], digits[70:110], tile=32, lams=[], out=store, cluster=client)
    assert not store.exists()
    result = dsink.pairwise(digits[:70], digits[70:110], tile=32, out=store, cluster=client)
    status, used = result.status(), sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
    assert (found.pairs, found.tiles, found.reg) == (status.pairs_total, status.tiles_total, result.reg)
    assert (found.matrix_bytes, found.workers, found.choices) == (result.to_numpy().nbytes, 2, ())
    assert used <= found.disk_bytes < 4 * used
    assert found.files == pytest.approx(sum(path.is_file() for path in store.rglob("*")), abs=6)
    assert found.free_bytes == pytest.approx(shutil.disk_usage(store).free, rel=0.1)


def test_a_store_that_would_not_fit_is_pointed_out(digits, store, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=5000)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: usage if path == store.parent else usage._replace(free=10**9)
    )
    report = str(dsink.estimate(digits[:9], value="independence", out=store))
    assert "files; 5.0 kB is free" in report and "does not fit" in report


def test_the_gap_and_the_agreement_are_against_the_exact_distance(digits):
    x, y = digits[:5].reshape(5, -1) / 1.0, digits[5:35].reshape(30, -1) / 1.0  # few enough to be sampled whole
    cost = ot.dist(*[np.indices((8, 8)).reshape(2, -1).T] * 2, metric="euclidean")
    exact = np.array([[ot.emd2(a / a.sum(), b / b.sum(), cost) for b in y] for a in x])
    values = dsink.pairwise(x, y, cost=cost, lam=2).to_numpy()
    shared = [len({*np.argsort(a)[:3]} & {*np.argsort(b)[:3]}) / 3 for a, b in zip(values, exact, strict=True)]
    found = dsink.estimate(x, y, cost=cost, lams=[60, 2])
    loose, own, tight = found.choices
    assert (loose.lam, own.lam, tight.lam, own.seconds, found.reference) == (2, 9, 60, found.seconds, "emd")
    assert loose.gap == pytest.approx(np.median(values / exact - 1), rel=0.01)
    assert loose.agreement == pytest.approx(np.mean(shared))
    assert loose.gap > own.gap > tight.gap > -1e-3


def test_the_timing_tells_a_tiles_set_up_from_its_pairs_and_from_compiling(monkeypatch):
    clock, compiled = [0.0], []

    def strip(self, evaluator, height, width, seed):
        took = 0.3 + 1e-3 * height * width
        if height > 1 and not compiled:
            compiled.append(numba.njit(lambda: 1)())
            took += 20
        clock[0] += took
        return benchmark.TimedStrip(height, took, 0.01 * (height + width), 0)

    monkeypatch.setattr(benchmark.Benchmark, "_solve_strip", strip)
    monkeypatch.setattr(benchmark.Benchmark, "evaluator", lambda *_: None)
    monkeypatch.setattr(benchmark, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    rows = sparse.eye_array(128, format="csr")
    timing = benchmark.Benchmark(rows, rows, Tiling((10_000, 10_000), 128, True), "cpu", 100, 1).measure(None, 3)
    assert timing[:3] == pytest.approx((0.3, 1e-3, 0.01))


@pytest.mark.parametrize(
    "rows, options, reference",
    [(1, {}, None), (9, {"value": "emd"}, None), (9, {"unbalanced": 5, "value": "divergence"}, "largest lam")],
)
def test_jobs_with_nothing_exact_to_compare(digits, rows, options, reference):
    found = dsink.estimate(digits[:rows], **options)
    assert found.reference == reference and all(choice.gap is None for choice in found.choices)
    assert f"pairs   {rows * (rows + 1) // 2} in" in str(found)


@pytest.mark.parametrize(
    "search", [{"k": 3}, {"radius": 0.3}, {"k": 2, "candidates": np.arange(1200).reshape(-1, 4) % 97}]
)
def test_a_search_is_estimated_as_neighbors_would_run_it(digits, client, store, search, monkeypatch):
    monkeypatch.setattr(searching, "SEARCH_SECONDS", 1e6)
    monkeypatch.setattr(searching, "ROUND_SECONDS", 1e6)
    found = dsink.estimate(digits[:300], **search, lams=[], cluster=client)
    real = dsink.neighbors(digits[:300], **search, out=store, cluster=client)
    assert found.pairs == pytest.approx(real.pairs_solved, rel=0 if "candidates" in search else 0.6)
    assert found.matrix_bytes == pytest.approx(12 * real.to_sparse(include_self=False).nnz, rel=0.5)
    assert found.tiles == real.status().tiles_total and "the whole matrix would take" in str(found)
    assert found.disk_bytes >= sum(path.stat().st_size for path in store.rglob("*") if path.is_file())


def test_a_searchs_growth_is_carried_on_to_the_whole_collection(digits, monkeypatch):
    """Four times the candidates double the solving, and the collection is four times the larger sample."""
    samples = [searching.SearchSample(n, 10 * n**0.5 + n, n, n**0.5, 3, 0, 0, 0) for n in (25, 100)]
    monkeypatch.setattr(searching, "sample_search", lambda *_: samples)
    monkeypatch.setattr(time_model.Benchmark, "measure", lambda *_: benchmark.Timing(0, 1e6, 0, 0, 0))
    found = dsink.estimate(digits[:50], digits[50:450], k=3, lams=[], workers=1)
    assert found.pairs == 50 * 20 and found.seconds == pytest.approx(50 * (200 + 400), rel=0.01)


def test_the_command_estimates_a_search_by_its_own_default_value(digits, tmp_path, monkeypatch, capsys):
    values = []
    build_problem = estimation.build_problem
    monkeypatch.setattr(
        estimation,
        "build_problem",
        lambda *x, **given: values.append(given["settings"].value) or build_problem(*x, **given),
    )
    np.save(tmp_path / "x.npy", digits[:20])
    (tmp_path / "job.toml").write_text('input = "x.npy"\nk = 2\n')
    for words in (["job.toml"], ["x.npy", "-k", "2", "--value", "sinkhorn"], ["x.npy", "--lam", "5"]):
        assert main(["estimate", str(tmp_path / words[0]), *words[1:], "--lams", "none"]) == 0
    assert values == ["divergence", "sinkhorn", "sinkhorn"] and capsys.readouterr().out.count("graph") == 2
    assert main(["estimate", str(tmp_path / "x.npy"), "-k", "2", "--paired"]) == 2


def test_a_search_among_clouds_is_estimated():
    samples = dsink.Clouds([np.random.default_rng(at).normal(10 * at, 1, (5, 2)) for at in range(30)])
    found = dsink.estimate(samples, k=2, lams=[], workers=1)
    assert 30 <= found.pairs < 150 and found.seconds < found.matrix_seconds


def test_the_command_takes_a_job_file(digits, tmp_path, capsys):
    np.save(tmp_path / "x.npy", digits[:20])
    (tmp_path / "job.toml").write_text('input = "x.npy"\nout = "out.zarr"\nreg = 0.5\n')
    assert main(["estimate", str(tmp_path / "job.toml"), "--lams", "3,30", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["pairs"], [choice["reg"] for choice in found["choices"]][1]) == (210, 0.5)
    assert main(["estimate", str(tmp_path / "x.npy"), "--lams", "many"]) == 2
