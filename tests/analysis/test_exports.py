import csv
import gzip

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import squareform
from sklearn.manifold import TSNE
from sklearn.metrics import silhouette_score

import dsink
from dsink.analysis import exports, matrices
from dsink.cli import main

IDS = ["=1+1", "007", '+a,"b"', "@Zoë", "-3", "'=quoted", "<b>$x^$", "id", *(f"row {at}" for at in range(29))]


@pytest.fixture(scope="module")
def square(digits, client):
    return dsink.pairwise(digits[: len(IDS)], ids=IDS, value="divergence", tile=16, cluster=client)


@pytest.fixture(scope="module")
def oblong(digits, client):
    return dsink.pairwise(digits[:20], digits[20:25], ids=IDS[:20], dtype="float64", tile=16, cluster=client)


@pytest.fixture(params=["square", "oblong"])
def result(request, monkeypatch):
    monkeypatch.setattr(matrices, "MAX_BAND_ENTRIES", 200)
    monkeypatch.setattr(exports, "PARQUET_GROUP_ENTRIES", 70 if request.param == "oblong" else 300)
    return request.getfixturevalue(request.param)


def text_of(ids):
    return [*map(str, ids)]


def test_npy(result, tmp_path):
    assert result.export(tmp_path / "d.npy") == [tmp_path / "d.npy", tmp_path / "d.ids.csv"]
    np.testing.assert_array_equal(np.load(tmp_path / "d.npy"), result.to_numpy(), strict=True)
    assert pd.read_csv(tmp_path / "d.ids.csv", dtype=str)["id"][:4].tolist() == ["'=1+1", "007", '\'+a,"b"', "'@Zoë"]


def test_condensed(square, oblong, tmp_path):
    assert main(["export", square.path, str(tmp_path / "d.npy"), "--form", "condensed"]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "d.npy"), squareform(square.to_numpy()))
    assert main(["export", oblong.path, str(tmp_path / "e.npy"), "--form", "condensed"]) == 2


@pytest.mark.parametrize("name", ["d.csv", "d.tsv.gz"])
def test_text_reads_back_and_holds_no_formula(result, tmp_path, name):
    result.export(tmp_path / name)
    table = dsink.read(tmp_path / name, id_column=1)
    assert (table.row_names, table.column_names) == (text_of(result.row_ids), text_of(result.column_ids))
    np.testing.assert_array_equal(table.data.astype(result.dtype), result.to_numpy())
    with (gzip.open if name.endswith("gz") else open)(tmp_path / name, "rt", encoding="utf-8-sig") as file:
        rows = [*csv.reader(file, delimiter="," if name == "d.csv" else "\t")]
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "+", "@"))]


def test_parquet(result, tmp_path):
    result.export(tmp_path / "d.parquet")
    frame = pd.read_parquet(tmp_path / "d.parquet")
    assert ([*frame.index], [*frame.columns]) == ([*result.row_ids], text_of(result.column_ids))
    np.testing.assert_array_equal(frame, result.to_numpy(), strict=True)


@pytest.mark.parametrize("name, load", [("d.parquet", pd.read_parquet), ("d.csv", pd.read_csv)])
def test_long_form(result, tmp_path, name, load):
    result.export(tmp_path / name, form="long")
    frame, (_, width) = load(tmp_path / name), result.shape
    np.testing.assert_allclose(frame["distance"], result.to_numpy().ravel(), rtol=1e-7)
    assert text_of(frame.iloc[19 * width + 1, :2]) == text_of([result.row_ids[19], result.column_ids[1]])


def test_h5ad(result, tmp_path):
    result.export(tmp_path / "d.h5ad")
    cells = anndata.read_h5ad(tmp_path / "d.h5ad")
    assert [*cells.obs_names] == [*result.row_ids]
    np.testing.assert_array_equal(cells.X if cells.n_vars else cells.obsp["distances"], result.to_numpy())
    assert cells.uns["distances"]["reg"] == result.reg


def test_annotating_keeps_what_the_file_had(square, tmp_path):
    base, out = tmp_path / "cells.h5ad", tmp_path / "out.h5ad"
    with (
        anndata.settings.override(allow_write_nullable_strings=True),
        pd.option_context("mode.string_storage", "python"),
    ):
        cells = anndata.AnnData(np.ones((len(IDS), 2)), pd.DataFrame(index=IDS), obsp={"distances": np.eye(len(IDS))})
        cells.write_h5ad(base)
        cells[::-1].copy().write_h5ad(tmp_path / "other.h5ad")
    with pytest.raises(dsink.InputError, match="--key"):
        square.export(out, annotate=base)
    with pytest.raises(dsink.InputError, match="the file that the job read"):
        square.export(out, annotate=tmp_path / "other.h5ad", key="ot")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cells.h5ad", "other.h5ad"]
    square.export(out, annotate=base, key="ot")
    both = anndata.read_h5ad(out)
    np.testing.assert_array_equal(both.obsp["ot"], square.to_numpy())
    np.testing.assert_array_equal(both.obsp["distances"], np.eye(len(IDS)))
    assert both.X.all()


def test_zero_diagonal(digits, client, tmp_path):
    result = dsink.pairwise(digits[:20], tile=16, cluster=client)
    result.export(tmp_path / "d.npy", zero_diagonal=True)
    assert result[19, 19] > 0
    np.testing.assert_array_equal(np.load(tmp_path / "d.npy"), result.to_numpy() * (1 - np.eye(20)))


def test_nothing_is_replaced_unasked_or_by_a_part(digits, client, store, tmp_path):
    whole, file = dsink.pairwise(digits[:20], tile=16, out=store, cluster=client).to_numpy(), tmp_path / "d.npy"
    file.write_text("mine")
    assert main(["export", str(store), str(file)]) == 2
    (store / "work/tiles/1.1").unlink()
    assert main(["export", str(store), str(file), "--overwrite"]) == 1
    assert file.read_text() == "mine"
    assert main(["export", str(store), str(file), "--overwrite", "--partial"]) == 0
    whole[16:, 16:] = np.nan
    np.testing.assert_array_equal(np.load(file), whole)


def test_a_divergence_goes_straight_into_scipy_and_sklearn(square):
    np.testing.assert_array_equal(squareform(square), square.condensed())
    assert silhouette_score(square, np.arange(len(IDS)) % 10, metric="precomputed") > 0
    points = TSNE(metric="precomputed", init="random", perplexity=5, max_iter=250, method="exact").fit_transform(square)
    assert np.isfinite(points).all()


def test_the_notebook_view_shows_ids_as_text(digits, client):
    result = dsink.pairwise(digits[:2], ids=["<b>", "&"], cluster=client)
    html = result._repr_html_()
    assert "<th>&lt;b&gt;</th>" in html and f"<td>{result[0, 1]:.4g}</td>" in html and "complete" in html
