"""The energy distance and the permutation test, against SciPy and against every possible deal."""

import shutil
import warnings
from itertools import combinations

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray
from scipy import stats
from scipy.spatial.distance import cdist, pdist

import dsink
from dsink.cli import main
from dsink.solvers.dealing import deal, energies
from tests.problems import make_evaluator, solve_all, true_cloud_matrix
from tests.processes import records
from tests.storage.test_format import ROWS, STORES

RNG = np.random.default_rng(0)
SAMPLES = [RNG.normal(shift, 1, (size, 3)) for shift, size in ((0, 7), (3, 12), (0, 1), (0, 40), (0.5, 2))]
CONTROL = RNG.normal(0, 1, (25, 3))
X = dsink.Clouds(SAMPLES, ids=[*"abcde"])
Y = dsink.Clouds([CONTROL])


def energy(first, second, metric="euclidean"):
    within = [pdist(points, metric).mean() if len(points) > 1 else 0 for points in (first, second)]
    return 2 * cdist(first, second, metric).mean() - sum(within)


def test_the_energy_of_clouds_is_the_unbiased_estimate_by_every_route(monkeypatch):
    monkeypatch.setattr("dsink.solvers.exact.independence.BLOCK_SIDE_BINS", 16)
    true = np.array([[energy(a, b) * (a is not b) for b in SAMPLES] for a in SAMPLES])
    result = dsink.pairwise(X, value="energy", tile=3, workers=1)
    assert true.min() < 0 and not result.to_numpy().diagonal().any() and dsink.verify(result.path).ok
    listed = dsink.paired(X, pairs=np.argwhere(true == true), value="energy", workers=1).values.reshape(5, 5)
    index = dsink.Index.build(X, value="energy")
    for found in (result.to_numpy(), listed, index.distances(X)):
        np.testing.assert_allclose(found, true, atol=1e-5)
    assert dsink.distance(X[0], X[1], value="energy", cost="cityblock") == pytest.approx(
        energy(*SAMPLES[:2], "cityblock")
    )
    nearest = dsink.neighbors(X, k=2, value="energy", cost="sqeuclidean", workers=1).indices
    squared = [[energy(a, b, "sqeuclidean") if a is not b else np.inf for b in SAMPLES] for a in SAMPLES]
    np.testing.assert_array_equal(nearest, np.argsort(squared)[:, :2])


def test_the_energy_of_histograms_is_scipys_squared(device):
    rows = RNG.random((6, 9)) ** 3
    true = [[stats.energy_distance(range(9), range(9), a, b) ** 2 for b in rows] for a in rows]
    evaluator = make_evaluator(dsink.Grid(9), value="energy", device=device)
    np.testing.assert_allclose(solve_all(evaluator, rows)[0], true, atol=1e-12)
    np.testing.assert_allclose(dsink.pairwise(rows, cost=dsink.Grid(9), value="energy").to_numpy(), true, atol=1e-6)


def test_weighted_clouds_lose_the_bias_of_their_effective_size():
    a, b = RNG.dirichlet(np.ones(7)), RNG.dirichlet(np.ones(12))
    terms = [w @ cdist(points, points) @ w / (1 - w @ w) for w, points in zip((a, b), SAMPLES, strict=False)]
    clouds = dsink.Clouds(SAMPLES[:2], weights=[a, b])
    true = 2 * a @ cdist(*SAMPLES[:2]) @ b - sum(terms)
    assert dsink.distance(clouds[0], clouds[1], value="energy") == pytest.approx(true)


@pytest.mark.parametrize("size", [1, 2, 9])
def test_each_deal_has_the_energy_of_its_two_parts(device, size):
    parts = deal(RNG.random((20, size)), 25)
    true = [energy(CONTROL[part], np.delete(CONTROL, part, axis=0)) for part in parts]
    costs = np.pad(cdist(CONTROL, CONTROL), (0, 3), constant_values=np.nan)
    np.testing.assert_allclose(energies(costs, 25, parts, device).values, true, atol=1e-12)


def test_every_subset_is_dealt_equally_often():
    _, counts = np.unique(np.sort(deal(RNG.random((20_000, 3)), 6)), axis=0, return_counts=True)
    assert len(counts) == 20 and stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("value", ["energy", "divergence"])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_the_null_is_that_of_every_possible_deal(value, size, monkeypatch):
    monkeypatch.setattr("dsink.kinds.permutations.solve.DEALT_POINTS", 6000)
    points = np.random.default_rng(size).normal(np.arange(6)[:, None] < size, 1, (6, 2))
    options = {"value": value, "permutations": 4000} | ({"reg": 1.0} if value == "divergence" else {})
    found = dsink.permutation_test(dsink.Clouds([points[:size]]), dsink.Clouds([points[size:]]), **options, workers=1)
    deals = [(points[[*part]], np.delete(points, part, axis=0)) for part in combinations(range(6), size)]
    if value == "energy":
        null = np.array([energy(*parts) for parts in deals])
    else:
        masses = [np.ones(size), np.ones(6 - size)]
        null = np.array([true_cloud_matrix(parts, masses, 1.0, value)[0, 1] for parts in deals])
    line = found.to_pandas().iloc[0]
    assert line["value"] == pytest.approx(null[0], rel=1e-3)
    assert line["null_mean"] == pytest.approx(null.mean(), abs=0.06 * null.std())
    assert line["null_std"] == pytest.approx(null.std(), rel=0.06)
    assert line["p"] == pytest.approx(np.mean(null >= null[0] - 1e-9), abs=0.025)
    assert line["z"] == pytest.approx((line["value"] - line["null_mean"]) / line["null_std"], rel=1e-5)


@pytest.mark.parametrize("value", ["energy", "divergence"])
def test_p_is_uniform_on_samples_that_are_like_their_control(value):
    rng = np.random.default_rng(1)
    samples = dsink.Clouds([rng.normal(size=(size, 2)) for size in rng.integers(3, 12, 150)])
    control = dsink.Clouds([rng.normal(size=(150, 2))])
    p = dsink.permutation_test(samples, control, value=value, permutations=39, workers=1).to_pandas()["p"]
    assert stats.kstest(p - rng.random(150) / 40, "uniform").pvalue > 0.01


def test_a_test_resumes_to_the_same_bits_with_any_tile_and_plain_zarr_reads_it(store, client):
    whole = dsink.permutation_test(X, Y, permutations=50, seed=3, tile=5, workers=1).to_pandas()
    assert whole["value"].tolist() == pytest.approx([energy(sample, CONTROL) for sample in SAMPLES], rel=1e-5)
    assert whole.loc["b", "p"] == 1 / 51
    dsink.permutation_test(X, Y, permutations=50, seed=3, tile=2, out=store, cluster=client)
    (store / "work/tiles/1.0").unlink()
    assert dsink.status(store).tiles_done == 2 and dsink.open(store, partial=True).to_pandas()["z"][2:4].isna().all()
    (store / "p/c/2").unlink()
    with pytest.warns(dsink.DsinkWarning, match="lost files"):
        pd.testing.assert_frame_equal(dsink.resume(store, cluster=client).to_pandas(), whole)
    assert dsink.verify(store).pairs_checked == 5 and dsink.verify(store).ok
    assert xarray.open_zarr(store, consolidated=False).p.to_series().to_dict() == whole["p"].to_dict()
    for other in ({"seed": 4, "permutations": 50}, {"seed": 3, "permutations": 60}):
        with pytest.raises(dsink.InputError, match=r"seed \(3 there|permutations \(50 there"):
            dsink.permutation_test(X, Y, **other, out=store)
    with pytest.raises(dsink.InputError, match="cannot be extended"):
        dsink.extend(store, X)
    dsink.pairwise(X, out=store, overwrite=True, workers=1)
    assert not (store / "null_mean").exists()


def test_a_kept_store_of_a_test_resumes(store, client):
    shutil.copytree(STORES / "format-3-permutations.zarr", store)
    kept = records(store)
    found = dsink.resume(store, cluster=client).to_pandas()
    assert kept and kept.items() < records(store).items() and dsink.verify(store).ok
    true = [energy(points, ROWS[:, 3:]) for points in (ROWS[:2, :2], ROWS[2:, :2])]
    assert found["value"].tolist() == pytest.approx(true) and found["p"].between(0.1, 1).all()


def test_the_control_itself_is_no_hit_and_no_damage():
    found = dsink.permutation_test(dsink.Clouds([CONTROL]), Y, permutations=20, workers=1)
    assert found.to_pandas().loc[0, ["value", "p"]].tolist() == [0, 1] and dsink.verify(found.path).ok


def test_a_sample_with_a_permutation_that_fails_has_no_numbers_until_it_is_retried(store):
    with pytest.warns(dsink.DsinkWarning, match="not converged"):
        found = dsink.permutation_test(X[:2], Y, value="sinkhorn", permutations=5, max_iter=1, out=store, workers=1)
    assert found.to_pandas().isna().all(axis=None) and len(found.failed_pairs()) == 2
    assert dsink.resume(store, max_iter=1000, workers=1).to_pandas().notna().all(axis=None)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X, X, {}, "one control, and y has 5"),
        (X, None, {}, "one control, and y has 0"),
        (np.eye(3), np.eye(3)[:1], {"cost": dsink.Grid(3)}, "x was read as histograms"),
        (dsink.Clouds(SAMPLES[:1], weights=[range(1, 8)]), Y, {}, "sample 0 of x have unequal weights"),
        (X, Y, {"permutations": 0}, "permutations must be"),
        (X, Y, {"permutations": None}, "permutations must be"),
        (X, Y, {"seed": -1}, "seed must be"),
        (X, Y, {"lam": 9}, "'energy' takes no lam"),
        (X, dsink.Clouds([np.zeros((10**6, 3))]), {}, "max_points"),
    ],
)
def test_bad_input_is_refused_before_work_starts(x, y, options, message, store):
    with pytest.raises(dsink.InputError, match=message):
        dsink.permutation_test(x, y, **options, out=store)
    assert not store.exists()


def test_the_commands_take_a_control_by_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    guides = np.repeat([*"abcde", "non-targeting"], [*map(len, SAMPLES), 25])
    obs = pd.DataFrame({"guide": guides}).rename(index=str)
    anndata.AnnData(obs=obs, obsm={"X_pca": np.vstack([*SAMPLES, CONTROL])}).write_h5ad("cells.h5ad")
    flags = ["cells.h5ad:obsm/X_pca", "--by", "guide", "--control", "non-targeting", "--permutations", "30"]
    assert main(["estimate", *flags]) == 0 and "pairs   5 in" in capsys.readouterr().out
    assert main(["permutation-test", *flags, "--seed", "7", "-o", "a.zarr"]) == 0
    assert main(["export", "a.zarr", "a.csv"]) == 0 and main(["plot", "a.zarr", "a.png"]) == 2
    expected = dsink.permutation_test(X, Y, permutations=30, seed=7, workers=1).to_pandas()
    np.testing.assert_allclose(pd.read_csv("a.csv", index_col="row").loc[expected.index], expected, rtol=1e-6)
    job = 'input = "cells.h5ad:obsm/X_pca"\nby = "guide"\ncontrol = "a"\nout = "b.zarr"\nworkers = 1\n'
    (tmp_path / "job.toml").write_text(job)
    assert main(["run", "job.toml"]) == 2 and "dsink permutation-test" in capsys.readouterr().err
    assert main(["permutation-test", "job.toml", "--detach"]) == 0
    assert dsink.Job("b.zarr").result().row_ids.tolist() == [*"bcde", "non-targeting"]
    assert main(["permutation-test", *flags[:4], "other", "-o", "c.zarr"]) == 2


@pytest.mark.parametrize("function", [dsink.pairwise, dsink.permutation_test])
def test_a_negative_energy_is_neither_counted_nor_warned_of(function, store, capsys):
    assert min(energy(sample, CONTROL) for sample in SAMPLES) < 0
    with warnings.catch_warnings(action="error", category=dsink.DsinkWarning):
        result = function(X, Y, value="energy", out=store, workers=1)
    assert result.status().pairs_negative == 0
    assert main(["status", str(store)]) == 0 and "negative" not in capsys.readouterr().out


def test_an_estimate_of_a_test_or_of_a_list_speaks_of_no_matrix():
    test = dsink.estimate(X, Y, permutations=30, workers=1)
    assert "for a test of 5 samples" in str(test) and "to load the table" in str(test)
    table = dsink.permutation_test(X, Y, permutations=30, workers=1).to_pandas()
    assert test.matrix_bytes == table.memory_usage(index=False).sum()
    listed = dsink.estimate(X, pairs=[(0, 1)], value="energy", workers=1)
    assert (test.kind, listed.kind) == ("permutations", "pairs") and "matrix" not in f"{test}{listed}"


def test_an_estimate_says_when_values_follow_the_samples_sizes():
    rng = np.random.default_rng(0)
    alike = dsink.Clouds([rng.normal(size=(size, 20)) for size in np.geomspace(5, 150, 16).astype(int)])
    biased, unbiased = (dsink.estimate(alike, value=value, lams=[], workers=1) for value in ("divergence", "energy"))
    assert biased.size_correlation > 0.8 and biased.between_halves > biased.between_samples
    assert "permutation test" in str(biased) and "between halves of one sample" in str(biased)
    assert unbiased.size_correlation < 0.4 and "permutation test" not in str(unbiased)
    apart = dsink.estimate(dsink.Clouds([rng.normal(9 * at, 1, (50, 2)) for at in range(6)]), lams=[], workers=1)
    assert apart.between_samples > 20 * apart.between_halves and apart.size_correlation is None
