"""Stores that earlier releases wrote, and stores read without dsink."""

import shutil
import warnings
from pathlib import Path

import anndata
import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr
from scipy.spatial.distance import cdist

import dsink
from tests.problems import assert_promise, true_cloud_matrix, true_matrix
from tests.processes import chunks, records

STORES = Path(__file__).parents[1] / "stores"
ROWS = np.arange(1, 31).reshape(6, 5) ** 3 % 11
COST = np.abs(np.subtract.outer(range(5), range(5))).astype(float)


def test_a_complete_store_of_format_1_opens_whole():
    result = dsink.open(STORES / "format-1-complete.zarr")
    assert (result.status().state, result.reg, [*result.row_ids]) == ("complete", 0.5, [*"abcdef"])
    assert_promise(result.to_numpy(), true_matrix(ROWS, COST, 0.5), COST)
    assert dsink.verify(result.path).ok


@pytest.mark.parametrize("by", ["resume", "the same run"])
def test_a_half_finished_store_of_format_1_resumes(store, client, by):
    shutil.copytree(STORES / "format-1-half.zarr", store)
    kept, kept_chunks, status = records(store), chunks(store), dsink.status(store)
    assert (status.state, status.tiles_done, status.tiles_total) == ("incomplete", 3, 6)
    if by == "resume":
        result = dsink.resume(store, cluster=client)
    else:
        result = dsink.pairwise(ROWS, ROWS[:4], cost=COST, reg=0.5, value="divergence", out=store, cluster=client)
    assert kept.items() < records(store).items() and kept_chunks.items() < chunks(store).items()
    assert_promise(result.to_numpy(), true_matrix(ROWS, COST, 0.5, "divergence", ROWS[:4]), COST)


def test_neighbours_of_format_1_open_whole():
    found, true = dsink.open(STORES / "format-1-neighbors.zarr"), true_matrix(ROWS, COST, 0.5, "divergence")
    np.testing.assert_array_equal(found.indices, true.argsort()[:, 1:3])
    assert_promise(found.distances, np.sort(true)[:, 1:3], COST)
    assert dsink.verify(found.path).ok


def test_an_interrupted_extension_of_format_1_resumes(store, client):
    shutil.copytree(STORES / "format-1-growing.zarr", store)
    old = dsink.open(store, partial=True)[:3, :3]
    matrix = dsink.resume(store, cluster=client).to_numpy()
    np.testing.assert_array_equal(matrix[:3, :3], old)
    assert_promise(matrix, true_matrix(ROWS, COST, 0.5), COST)


def test_features_of_format_1_keep_their_cost_and_names(store, client):
    shutil.copytree(STORES / "format-1-features.zarr", store)
    cost = cdist(ROWS[:4].T, ROWS[:4].T, "cosine").clip(0)
    cost /= cost.max()
    result = dsink.extend(store, pd.DataFrame(ROWS[4:, ::-1], columns=[*"zyxwv"]).assign(empty=0), cluster=client)
    assert_promise(result.to_numpy(), true_matrix(ROWS, cost, 0.5), cost)


def test_clouds_of_format_2_open_whole_and_grow(store, client):
    shutil.copytree(STORES / "format-2-clouds.zarr", store)
    samples = [ROWS[:2, :2], ROWS[2:3, :2], ROWS[3:, :2], ROWS[:4, 3:]]
    masses = [sample.sum(axis=1) for sample in samples]
    new = dsink.Clouds({"d": pd.DataFrame(samples[3][:, ::-1], columns=[*"vu"])}, weights=masses[3:])
    assert dsink.verify(store).ok
    result = dsink.extend(store, new, cluster=client)
    assert_promise(result.to_numpy(), true_cloud_matrix(samples, masses, 5, "divergence"), COST)
    result.export(store.with_suffix(".h5ad"))
    assert anndata.read_h5ad(store.with_suffix(".h5ad")).obs["group"].dropna().to_dict() == {"a": 1, "b": 1, "c": 2}
    assert zarr.open_group(store, mode="r").attrs["dsink"]["format"] == 3


def test_a_search_within_a_radius_of_format_2_opens_whole():
    found, true = dsink.open(STORES / "format-2-radius.zarr"), true_matrix(ROWS, COST, 0.5, "divergence")
    assert_promise(found.to_sparse().toarray(), np.where(true <= 0.3, true, 0), COST)
    assert found.radius == 0.3 and dsink.verify(found.path).ok


def test_a_search_among_candidates_of_format_2_resumes_from_its_first_halves(store, client):
    shutil.copytree(STORES / "format-2-candidates.zarr", store)
    kept, true = records(store), true_matrix(ROWS, COST, 0.5, "divergence")
    found = dsink.resume(store, cluster=client)
    is_candidate = np.isin((np.arange(6) - np.arange(6)[:, None]) % 6, [1, 2, 3])
    np.testing.assert_array_equal(found.indices, np.where(is_candidate, true, np.inf).argsort()[:, :2])
    assert kept.items() < records(store).items() and found.pairs_solved < is_candidate.sum() - 2


def test_a_half_finished_list_of_pairs_of_format_2_resumes(store, client):
    shutil.copytree(STORES / "format-2-pairs.zarr", store)
    kept = records(store)
    found = dsink.resume(store, cluster=client)
    assert len(kept) == 1 and kept.items() < records(store).items() and dsink.verify(store).ok
    assert (found.rows.tolist(), found.columns.tolist()) == ([5, 0, 2, 2, 1], [1, 3, 2, 4, 5])
    assert_promise(found.values, true_matrix(ROWS, COST, 0.5)[found.rows, found.columns], COST)


def test_an_index_of_format_2_opens_whole_and_grows(store):
    """It was built of three rows and an empty one, and then one more was added."""
    shutil.copytree(STORES / "format-2-index.zarr", store)
    dsink.Index.open(store).add(dict(zip("vwxyz", ROWS[4], strict=True)), ["e"])
    index = dsink.Index.open(store)
    assert index.ids.tolist() == ["a", "b", "c", "empty", "d", "e"]
    true = true_matrix(ROWS[5:], COST, 0.5, "divergence", ROWS[:5])
    row = dict(zip("vwxyz", ROWS[5], strict=True))
    assert_promise(np.delete(index.distances(row), 3, axis=1), true, COST)
    assert index.ids[index.query(row, k=2).indices[0]].tolist() == ["abcde"[at] for at in true[0].argsort()[:2]]


@pytest.mark.parametrize("ids", [None, ["007", "=1+1", "é", "", "NA", "a,b"]])
def test_zarr_dask_and_xarray_read_a_store_without_warnings(store, client, ids):
    cost = np.where(COST > 1, np.inf, COST)
    with pytest.warns(dsink.DsinkWarning, match="infeasible"):
        matrix = dsink.pairwise(ROWS, cost=cost, tile=4, ids=ids, out=store, cluster=client).to_numpy()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        group, dataset = zarr.open_group(store, mode="r"), xarray.open_zarr(store, consolidated=False)
        assert {"distances", "flags", "row", "column", "inputs"} <= set(group)
        lazy = dask.array.from_zarr(str(store), "distances")
        for read in (group["distances"][:], lazy.compute(scheduler="sync"), dataset.distances.values):
            np.testing.assert_array_equal(read, matrix)
    np.testing.assert_array_equal(dataset.flags.values == 2, np.isnan(matrix))
    assert dataset.row.values.tolist() == dataset.column.values.tolist() == (ids or [*range(6)])
    np.testing.assert_array_equal(group["inputs/x/totals"][:], ROWS.sum(axis=1))


@pytest.mark.parametrize("kind", ["matrix", "candidates", "pairs"])
def test_a_half_finished_store_of_format_3_resumes(store, client, kind):
    shutil.copytree(STORES / f"format-3-{kind}.zarr", store)
    kept, true = records(store), true_matrix(ROWS, COST, 0.5, "divergence")
    found = dsink.resume(store, cluster=client)
    assert kept and kept.items() < records(store).items() and dsink.verify(store).ok
    if kind == "matrix":
        assert_promise(found.to_numpy(), true, COST)
    elif kind == "pairs":
        assert_promise(found.values, true[[5, 0, 2, 2, 1], [1, 3, 2, 4, 5]], COST)
    else:
        is_candidate = np.isin((np.arange(6) - np.arange(6)[:, None]) % 6, [1, 2, 3])
        np.testing.assert_array_equal(found.indices, np.where(is_candidate, true, np.inf).argsort()[:, :2])


def test_an_index_of_format_3_opens_whole():
    index = dsink.Index.open(STORES / "format-3-index.zarr")
    assert_promise(index.distances(ROWS), true_matrix(ROWS, COST, 0.5, "divergence"), COST)
