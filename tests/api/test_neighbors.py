import anndata
import numpy as np
import pandas as pd
import pytest
import xarray
from scipy import sparse
from sklearn.manifold import Isomap
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import dsink
from dsink.cli import main
from dsink.estimators import SinkhornNeighbors
from dsink.search import bounds
from tests.processes import DIGITS, records, started, wait_until

pytestmark = pytest.mark.usefixtures("active_client")
LINE = np.abs(np.subtract.outer(np.arange(12.0), np.arange(12.0)))


def assert_nearest(found, matrix, itself):
    """The same distances as the matrix's smallest, at the places that the indices name."""
    matrix = np.where(np.eye(*matrix.shape, dtype=bool) & itself, np.inf, matrix)
    slack = {"rtol": 2e-3, "atol": 2e-4 * np.median(matrix)}
    np.testing.assert_allclose(found.distances, np.sort(matrix)[:, : found.k], **slack)
    np.testing.assert_allclose(found.distances, np.take_along_axis(matrix, found.indices, 1), **slack)
    assert all(len(set(row)) == found.k for row in found.indices.tolist())


def jobs(digits):
    rng = np.random.default_rng(0)
    words = sparse.random_array((40, 3000), density=0.004, rng=rng) + sparse.eye_array(40, 3000)
    return {
        "sparse": {"x": digits[:90]},
        "dense": {"x": rng.random((60, 12)), "cost": LINE},
        "duplicated": {"x": digits[rng.integers(15, size=60)]},
        "asymmetric": {"x": rng.random((60, 12)) ** 4, "cost": LINE + 2 * np.triu(LINE)},
        "another collection": {"x": digits[:20], "y": digits[20:90]},
        "objective": {"x": digits[:60], "value": "objective"},
        "sharp": {"x": digits[:40], "cost": dsink.Grid((8, 8), "sqeuclidean"), "lam": 500},
        "vocabulary": {"x": words, "cost": dsink.Points(rng.random((3000, 2)))},
        "separable": {"x": rng.random((14, 30, 30)) ** 9, "cost": dsink.Grid((30, 30), "cityblock")},
        "sinkhorn": {"x": digits[:40], "value": "sinkhorn"},
        "emd": {"x": rng.random((30, 12)), "cost": LINE, "value": "emd"},
        "unbalanced": {"x": rng.random((20, 12)), "cost": LINE, "unbalanced": 2.0},
        "the paper's mode": {"x": digits[:30], "value": "sinkhorn", "iterations": 1},
    }


@pytest.mark.parametrize("name", jobs(np.load(DIGITS)["images"]))
def test_the_neighbours_are_those_of_the_full_matrix(digits, name, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_GROUP_ROWS", 32)
    job = {"value": "divergence"} | jobs(digits)[name]
    found = dsink.neighbors(**job, k=4, tile=16)
    assert_nearest(found, dsink.pairwise(**job).to_numpy(), "y" not in job)
    assert dsink.verify(found.path, sample=4).ok


def test_most_pairs_are_never_solved(digits):
    found = dsink.neighbors(digits[:600], k=3)
    assert found.value == "divergence" and 600 * 3 <= found.pairs_solved < 0.1 * 600**2


def test_k_may_be_all_the_other_rows_and_no_more(digits, store):
    assert np.sort(dsink.neighbors(digits[:4], k=3).indices).tolist() == [[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]]
    for k in (4, 0, None):
        with pytest.raises(dsink.InputError, match=r"^k "):
            dsink.neighbors(digits[:4], k=k, out=store)
    assert not store.exists()


@pytest.mark.parametrize("value", ["objective", "divergence"])
def test_a_pair_that_fails_is_reported_until_a_resume_solves_it(digits, store, value):
    with pytest.warns(dsink.DsinkWarning, match="not converged"):
        found = dsink.neighbors(digits[:9], k=2, value=value, max_iter=1, tile=4, out=store)
    failed = found.failed_pairs()
    assert len(failed) == found.status().pairs_failed == 72 and set(failed["reason"]) == {"not converged"}
    assert (found.indices == -1).all() and np.isnan(found.distances).all() and found.to_sparse(False).nnz == 0
    assert (xarray.open_zarr(store, consolidated=False).flags == 1).all()
    found = dsink.resume(store, max_iter=1000)
    assert not len(found.failed_pairs())
    assert_nearest(found, dsink.pairwise(digits[:9], value=value).to_numpy(), True)


def test_a_killed_search_resumes_and_damage_is_repaired(digits, store, tmp_path, capsys):
    np.save(tmp_path / "x.npy", digits[:900])
    with started("neighbors", tmp_path / "x.npy", "-k", 5, "--tile", 8, "-o", store):
        wait_until(lambda: len(records(store)) > 2)
    finished, calm = records(store), dsink.neighbors(digits[:900], k=5, tile=8)
    with pytest.raises(dsink.IncompleteError):
        dsink.open(store).to_sparse()
    assert main(["resume", str(store)]) == 0 and "5 nearest" in capsys.readouterr().out
    assert finished.items() < records(store).items()

    (store / "indices/c/3/0").unlink()
    with pytest.raises(dsink.DamagedStoreError):
        dsink.open(store).to_sparse()
    assert [*dsink.verify(store, sample=0).damaged] == [(3, 0)]
    found, plain = dsink.resume(store), xarray.open_zarr(store, consolidated=False)
    for name in ("indices", "distances"):
        np.testing.assert_array_equal(getattr(found, name), getattr(calm, name))
        np.testing.assert_array_equal(plain[name], getattr(calm, name))


def test_a_search_is_submitted_and_is_not_mistaken_for_another_job(digits, store):
    found = dsink.submit_neighbors(digits[:20], k=3, out=store, workers=1).result(240)
    assert_nearest(found, dsink.pairwise(digits[:20], value="divergence").to_numpy(), True)
    with pytest.raises(dsink.InputError, match=r"its kind \(neighbors there, matrix here\)"):
        dsink.pairwise(digits[:20], value="divergence", out=store)
    assert dsink.pairwise(digits[:3], out=store, overwrite=True).shape == (3, 3) and not (store / "indices").exists()


@pytest.mark.filterwarnings("error::sklearn.exceptions.EfficiencyWarning")
def test_scikit_learn_takes_the_graph(digits):
    labels = np.load(DIGITS)["labels"]
    model = make_pipeline(SinkhornNeighbors(n_neighbors=3), KNeighborsClassifier(3, metric="precomputed"))
    predicted = model.fit(digits[:100], labels[:100]).predict(digits[100:140])
    train, test = (dsink.pairwise(x, digits[:100], value="divergence") for x in (digits[:100], digits[100:140]))
    dense = KNeighborsClassifier(3, metric="precomputed").fit(train.to_numpy(), labels[:100])
    np.testing.assert_array_equal(predicted, dense.predict(test.to_numpy()))
    graph = dsink.neighbors(digits[:60], k=20).to_sparse()
    assert np.isfinite(Isomap(n_neighbors=20, metric="precomputed").fit_transform(graph)).all()


def test_scanpy_takes_the_estimator(digits):
    scanpy = pytest.importorskip("scanpy")
    cells = anndata.AnnData(digits[:50].reshape(50, 64).astype("float32"))
    transformer = SinkhornNeighbors(dsink.Grid((8, 8)), n_neighbors=5)
    scanpy.pp.neighbors(cells, use_rep="X", transformer=transformer, method="gauss")
    expected = dsink.neighbors(digits[:50], k=5).to_sparse(include_self=False)
    np.testing.assert_allclose(cells.obsp["distances"].toarray(), expected.toarray())


def test_the_command_takes_a_radius_and_candidates_from_any_file(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    positions = (np.arange(9)[:, None] + [1, 4]) % 9
    graph = sparse.csr_matrix((np.arange(18.0), positions.ravel(), np.arange(0, 19, 2)))  # One edge is 0.
    np.save("x.npy", digits[:9])
    np.save("near.npy", positions)
    np.savetxt("near.csv", positions, "%d", ",")
    sparse.save_npz("near.npz", graph)
    anndata.AnnData(np.ones((9, 1)), obsp={"distances": graph}).write_h5ad("near.h5ad")
    for name in ("near.npy", "near.csv", "near.npz", "near.h5ad:obsp/distances"):
        assert main(["neighbors", "x.npy", "--candidates", name, "-o", "g.zarr", "--overwrite"]) == 0
        np.testing.assert_array_equal(np.sort(dsink.open("g.zarr").indices), np.sort(positions))
    assert main(["neighbors", "x.npy", "--radius", "0.4", "-o", "g.zarr", "--overwrite"]) == 0
    plain = xarray.open_zarr("g.zarr", consolidated=False)
    near = dsink.pairwise(digits[:9], value="divergence").to_numpy() <= 0.4
    assert (
        plain.counts.values.tolist()
        == (near.sum(axis=1) - 1).tolist()
        == (plain.indices >= 0).sum(axis=1).values.tolist()
    )
    assert main(["neighbors", "x.npy", "-o", "h.zarr"]) == 2


def test_every_export_holds_the_graph_and_the_ids(digits, store, tmp_path):
    ids = ["007", "=1+1", *"abcd"]
    found = dsink.neighbors(digits[:6], k=2, ids=ids, out=store)
    for name in ("g.h5ad", "g.npz", "g.csv", "g.parquet"):
        assert main(["export", str(store), str(tmp_path / name)]) == 0
    cells, edges = anndata.read_h5ad(tmp_path / "g.h5ad"), pd.read_parquet(tmp_path / "g.parquet")
    assert [*cells.obs_names] == ids and cells.uns["neighbors"]["params"]["n_neighbors"] == 3
    for graph in (cells.obsp["distances"], sparse.load_npz(tmp_path / "g.npz")):
        np.testing.assert_array_equal(np.take_along_axis(graph.toarray(), found.indices, 1), found.distances)
    assert [*edges["column"]] == [ids[j] for j in found.indices.ravel()] and [*edges["rank"]] == [1, 2] * 6
    text = pd.read_csv(tmp_path / "g.csv", dtype={"row": str, "distance": "float32"})
    assert text["row"][0].endswith("007") and not text["row"][2].startswith("=")
    np.testing.assert_array_equal(text["distance"], found.distances.ravel())


@pytest.mark.filterwarnings("ignore::dsink.DsinkWarning")
@pytest.mark.parametrize("wanted", [{"radius": 9}, {"radius": 9, "k": 20}, {"k": 2}])
def test_a_small_search_with_flagged_pairs_is_found_sound(wanted, store):
    rows = np.vstack([np.eye(4), np.zeros(4)])
    found = dsink.neighbors(rows, cost=dsink.Grid(4), unknown_bins="ignore", out=store, workers=1, **wanted)
    assert found.status().pairs_failed and dsink.verify(store).ok
