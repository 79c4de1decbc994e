import json
import shutil

import numba
import numpy as np
import ot
import pytest

import dsink
from dsink.api import estimate as estimation
from dsink.cli import main
from dsink.runtime.estimation import forecast, quality, timing


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(forecast, "JOB_SECONDS", 0.05)
    monkeypatch.setattr(forecast, "CHOICE_SECONDS", 0.05)
    monkeypatch.setattr(quality, "EXACT_SECONDS", 1e6)  # so that a busy machine samples the same pairs
    monkeypatch.setattr(quality, "MAX_QUERIES", 5)


def timed_as(monkeypatch, change):
    """Run each sample, and then replace what was measured with `change(sample, timing)`."""
    time_job = timing.time_job
    monkeypatch.setattr(timing, "time_job", lambda job, *others: change(job, time_job(job, *others)))


def test_large_clouds_are_timed_on_subsamples(monkeypatch):
    def by_entries(job, measured):
        """A clock by which a pair takes a millisecond for each entry of its plan."""
        sizes = job.problem.x.sizes
        timed.append(sizes.max())
        return measured._replace(seconds=measured.pairs * sizes.mean() ** 2 / 1e3)

    timed = []
    timed_as(monkeypatch, by_entries)
    monkeypatch.setattr(forecast, "TIMED_SIZES", (100, 300))
    samples = dsink.Clouds([np.random.default_rng(at).normal(size=(100_000, 2)) for at in range(3)])
    found = dsink.estimate(samples, value="divergence", workers=1, lams=[5])
    assert max(timed) == 300 and (found.bins, found.pairs, len(found.choices)) == (2, 6, 2)
    assert found.seconds == pytest.approx(6 * 1e7, rel=0.01)
    assert found.seconds_by_max_points[20_000] == pytest.approx(6 * 4e5, rel=0.01)
    assert "max_points" in str(found) and "subsamples of up to 300 points" in str(found)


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


def test_a_sample_during_which_numba_compiles_is_timed_again(digits, monkeypatch):
    def compiling_once(job, measured):
        calls.append(numba.njit(lambda: 1)() if not calls else 0)
        return measured._replace(seconds=1e6 if len(calls) == 1 else 100.0)

    calls = []
    timed_as(monkeypatch, compiling_once)
    assert dsink.estimate(digits[:2], lams=[], workers=1).seconds == pytest.approx(100, abs=50)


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
    monkeypatch.setattr(forecast, "JOB_SECONDS", 1e6)
    found = dsink.estimate(digits[:300], **search, lams=[], cluster=client)
    real = dsink.neighbors(digits[:300], **search, out=store, cluster=client)
    assert found.pairs == pytest.approx(real.pairs_solved, rel=0.05)
    assert found.matrix_bytes == pytest.approx(12 * real.to_sparse(include_self=False).nnz, rel=0.01)
    assert found.tiles == real.status().tiles_total and "the whole matrix would take" in str(found)
    assert found.disk_bytes >= sum(path.stat().st_size for path in store.rglob("*") if path.is_file())


def test_a_searchs_growth_is_carried_on_to_the_whole_collection(digits, monkeypatch):
    """The solved pairs and the time grow as the pairs to the power 0.75, and the sample has a quarter of the rows."""
    timed_as(monkeypatch, lambda _, found: found._replace(solved=found.pairs**0.75, seconds=1e6 * found.pairs**0.75))
    for name, value in {"MIN_SAMPLED_ROWS": 64, "SAMPLED_ENTRIES": 1, "JOB_SECONDS": 1e6}.items():
        monkeypatch.setattr(forecast, name, value)
    rows = np.tile(digits[:1], (256, 1, 1)) * np.random.default_rng(0).uniform(1, 2, (256, 8, 8))
    found = dsink.estimate(rows, k=3, lams=[], workers=1, tile=16)
    assert found.pairs == 256**1.5 and found.seconds == pytest.approx(1e6 * 256**1.5, rel=0.01)


def test_the_command_estimates_a_search_by_its_own_default_value(digits, tmp_path, monkeypatch, capsys):
    values = []
    read_job = estimation.read_job

    def noting_value(*given):
        job = read_job(*given)
        values.append(job.problem.spec.settings.value)
        return job

    monkeypatch.setattr(estimation, "read_job", noting_value)
    np.save(tmp_path / "x.npy", digits[:20])
    (tmp_path / "job.toml").write_text('input = "x.npy"\nk = 2\n')
    for words in (["job.toml"], ["x.npy", "-k", "2", "--value", "sinkhorn"], ["x.npy", "--lam", "5"]):
        assert main(["estimate", str(tmp_path / words[0]), *words[1:], "--lams", "none"]) == 0
    assert values == ["divergence", "sinkhorn", "sinkhorn"] and capsys.readouterr().out.count("graph") == 2
    assert main(["estimate", str(tmp_path / "x.npy"), "-k", "2", "--paired"]) == 2


def test_a_search_among_clouds_is_estimated(monkeypatch):
    monkeypatch.setattr(forecast, "JOB_SECONDS", 1e6)
    samples = dsink.Clouds([np.random.default_rng(at).normal(10 * at, 1, (5, 2)) for at in range(30)])
    found = dsink.estimate(samples, k=2, lams=[], workers=1)
    assert 30 <= found.pairs < 150 and found.matrix_seconds > 0


def test_the_command_takes_a_job_file(digits, tmp_path, capsys):
    np.save(tmp_path / "x.npy", digits[:20])
    (tmp_path / "job.toml").write_text('input = "x.npy"\nout = "out.zarr"\nreg = 0.5\n')
    assert main(["estimate", str(tmp_path / "job.toml"), "--lams", "3,30", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["pairs"], [choice["reg"] for choice in found["choices"]][1]) == (210, 0.5)
    assert main(["estimate", str(tmp_path / "x.npy"), "--lams", "many"]) == 2


@pytest.mark.filterwarnings("ignore::dsink.DsinkWarning")
def test_an_empty_row_does_not_keep_lam_from_being_compared_with_the_exact_distance(digits):
    rows = np.concatenate([digits[:20], 0 * digits[:1]])
    found = dsink.estimate(rows[:5], rows, unknown_bins="ignore", lams=[200], workers=1)
    assert found.reference == "emd" and found.choices[-1].agreement > 0.8
