"""The code of the tutorial and of the guides, on fewer rows, and on small files of the kinds that they name."""

import os
import re
from pathlib import Path

import anndata
import flowio
import iris_sample_data
import numpy as np
import pandas as pd
import pytest
import scanpy
import xarray
from matplotlib import pyplot
from sklearn import datasets

import dsink
from dsink.cli import main
from tests.docs import pages
from tests.docs.pictures import pictures_of


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Follows a page with only the first `digits` of scikit-learn's, and checks that it draws its pictures."""

    def run(page, digits=240, **options):
        few = datasets.load_digits()
        few.update({key: few[key][:digits] for key in ("images", "data", "target")})
        monkeypatch.setattr(datasets, "load_digits", lambda: few)
        names = pages.follow(page, **options)
        assert all(Path(name).exists() for name in pictures_of(page))
        return names

    monkeypatch.chdir(tmp_path)
    pages.save_digits()
    yield run
    pyplot.close("all")


def grouped_counts(rows, bins):
    """Three groups of rows, each of which favours a third of the bins."""
    groups = np.arange(rows) % 3
    return np.random.default_rng(0).poisson(np.where(groups[:, None] == np.arange(bins) % 3, 6, 0.3)), groups


def test_every_guide_has_a_test():
    tested = {name.removeprefix("test_") for name in globals()} | {"neighbors"}  # That one has its own file.
    assert {page.stem for page in pages.DOCS.glob("guides/*.md")} <= tested


def test_tutorial(follow):
    found = follow("tutorial.md", digits=500)
    assert found["result"][0, 10] < found["result"][0, 1]
    assert np.mean(found["digits"].target[found["nearest"]] == found["digits"].target) > 0.95
    assert pd.read_csv("sharp.csv", index_col=0).shape == (500, 500)


def test_cells(follow, monkeypatch):
    few = scanpy.datasets.pbmc68k_reduced()[:40].copy()
    monkeypatch.setattr(scanpy.datasets, "pbmc68k_reduced", lambda: few)
    counts, _ = grouped_counts(15, 30)
    table = pd.DataFrame(np.log2(counts + 1)).T.add_prefix("cell").add_prefix("gene", axis=0)
    table.to_csv("cells.csv.gz")
    assert [*follow("guides/cells.md")["result"].row_ids] == [*few.obs_names]
    assert [*anndata.read_h5ad("all.h5ad").obs_names] == [*table.columns]


def test_patients(follow):
    Path("fcs").mkdir()
    for number, points in enumerate(np.random.default_rng(0).normal(0, 100, (3, 20, 2))):
        with open(f"fcs/{number}.fcs", "wb") as file:
            flowio.create_fcs(file, points.ravel(), ["FL1", "FL2"], ["CD4", "CD8"])
    found = follow("guides/patients.md")
    obs = found["samples"]
    assert sorted(pd.crosstab(obs["cluster"], obs["diagnosis"]).to_numpy().ravel()) == [0, 0, 6, 6]
    assert found["test"]["p-value"] < 0.01
    assert found["coordinates"]["PC1"].gt(0).eq(found["ill"]).nunique() == 1
    by_type = found["by_type"]
    assert [*by_type.index[by_type["ill"] > 0]] == [*by_type.index[by_type["healthy"] < 0]] == ["monocyte"]
    between = found["result"].to_pandas().loc[found["ill"], ~found["ill"]].to_numpy().mean()
    np.testing.assert_allclose(by_type.sum(), between / 2, rtol=1e-2)
    assert [*anndata.read_h5ad("patients.h5ad").obs["diagnosis"]] == [*obs["diagnosis"]]
    assert dsink.open("fcs.zarr").shape == (3, 3)


def test_screen(follow):
    found = follow("guides/screen.md")
    table = found["table"]
    planted = {f"g{number}" for number in range(6)}
    assert {*table.index[:6]} == planted <= {*found["hits"].index} and len(found["hits"]) <= 8
    assert table["divergence"].corr(table["n_points"], "spearman") < -0.9
    assert len({*table.nlargest(6, "divergence").index} & planted) <= 2
    np.testing.assert_allclose(pd.read_csv("tests.csv", index_col="row").loc[table.index, "p"], table["p"], rtol=1e-5)


def test_sea(follow, monkeypatch):
    """A warm pool moves 40 degrees east, across the date line."""
    longitudes = np.arange(0.0, 360, 5)
    pools = 300 + 4 * np.exp(-(((longitudes - np.array([[160], [170], [200]])) / 15) ** 2))
    kelvins = np.repeat(pools[:, None], 3, axis=1)
    kelvins[:, :, 2:8] = np.nan
    times = pd.to_datetime(["2007-12-16", "2008-12-16", "2009-12-16"])
    coordinates = {"time": times, "latitude": [-4.0, 0, 4], "longitude": longitudes}
    xarray.DataArray(kelvins, coordinates, name="surface_temperature").to_netcdf("ostia_monthly.nc")
    monkeypatch.setattr(iris_sample_data, "path", ".")
    found = follow("guides/sea.md")
    before, after, shifts = found["maps"].values()
    assert before.sum("latitude").idxmax() < 180 < after.sum("latitude").idxmax()
    assert float(before.sum() + after.sum()) == pytest.approx(found["result"][0, 2], rel=1e-2)
    assert float(shifts.mean()) == pytest.approx(40, abs=2) and found["crossed"] > 0.95


@pytest.mark.filterwarnings("ignore:.*bins that the cost lacks")
def test_documents(follow, active_client):
    counts, topics = grouped_counts(22, 24)
    words = np.array([letter * 4 for letter in "abcdefghijklmnopqrstuvwxyz"], object)
    words[24:] = "striker", "goal"
    vectors = np.eye(3)[np.arange(26) % 3] + np.random.default_rng(1).normal(0, 0.1, (26, 3))
    pd.DataFrame(counts, columns=words[:24]).assign(TOPIC=topics).to_parquet("counts.parquet")
    pd.DataFrame(vectors, words).sample(frac=1, random_state=0).to_csv("vectors.txt", sep=" ", header=False)
    texts = [" ".join(np.repeat(words[:24], row)) for row in counts[:3]]
    Path("articles").mkdir()
    for name, text in zip("abcde", [*texts, f"{texts[1]} unheard", "A goal by the striker"], strict=True):
        Path(f"articles/{name}.txt").write_text(text, "utf-8")
    found = follow("guides/documents.md")
    assert next(iter(found["nearest"])) == "e" and [*found["distinct"]] == [*"abce"]
    assert found["score"] == 1
    by_name = found["model"][0].fit_transform(found["counts"][:3])
    np.testing.assert_allclose(found["to_distances"].fit_transform(texts), by_name, rtol=2e-3, atol=1e-4)


def test_digits(follow):
    found = follow("guides/digits.md")
    assert np.mean(found["predicted"] == found["test_labels"]) > 0.9 and found["score"] > 0.7
    assert len([*Path("folds").iterdir()]) == 6  # two for each fold, the refit and the test, whatever t and C


def test_files(follow):
    counts = pd.DataFrame(grouped_counts(12, 9)[0]).add_prefix("gene").add_prefix("cell", axis=0)
    counts[:9].to_csv("train.csv")
    counts[9:].to_csv("test.csv")
    assert [*follow("guides/files.md")["result"].row_ids] == ["north", "south", "hill"]
    assert dsink.open("test.zarr").reg == dsink.open("train.zarr").reg


def test_clouds(follow):
    assert follow("guides/clouds.md")["plan"].shape == (40, 25)


def test_choosing(follow):
    assert round(follow("guides/choosing.md")["exact"]) == 93


def test_estimating(follow, capsys):
    follow("guides/estimating.md")
    assert "same neighbours" in capsys.readouterr().out


def test_queries(follow):
    found = follow("guides/queries.md")
    assert len(found["index"]) == 220 and len(dsink.Index.open("shell.zarr")) == 65
    assert found["model"][0].index_.reg == pytest.approx(found["index"].reg * 9 / 20)


def test_pairs(follow):
    assert len(follow("guides/pairs.md")["changes"]) == 10
    assert [*pd.read_parquet("values.parquet")["column"]] == [10, 1, 3]


def test_outputs(follow):
    result = follow("guides/outputs.md")["result"]
    np.testing.assert_array_equal(np.load("spectra.npy"), result.condensed())


def test_stores(follow):
    follow("guides/stores.md")
    assert dsink.open("digits.zarr").shape == (65, 65)


def test_gpu(follow):
    follow("guides/gpu.md")


def test_clusters(follow, client):
    here = {"/shared/": "", "tls://scheduler:8786": client.scheduler.address}
    assert follow("guides/clusters.md", replacements=here)["result"].shape == (60, 60)
    assert dsink.status("out.zarr").state == "complete"


def test_the_job_file_for_slurm(tmp_path, monkeypatch):
    sbatch = tmp_path / "sbatch"  # An estimate asks Slurm to try the job, and must not reach a real one.
    sbatch.write_text("#!/bin/sh\n")
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    (job,) = re.findall(r"```toml\n(.*?)```", (pages.DOCS / "guides/clusters.md").read_text("utf-8"), re.S)
    (tmp_path / "job.toml").write_text(job, "utf-8")
    anndata.AnnData(grouped_counts(6, 9)[0]).write_h5ad(tmp_path / "cells.h5ad")
    assert main(["estimate", str(tmp_path / "job.toml"), "--lams", "none"]) == 0
