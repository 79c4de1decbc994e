"""Inputs larger than memory are copied into the store a block at a time."""

import pickle
import tracemalloc

import anndata
import dask.array
import h5py
import numpy as np
import pandas as pd
import psutil
import pytest
import zarr
from distributed import Client, LocalCluster
from scipy import sparse

import dsink
from dsink import arrays
from dsink.readers import lazy
from dsink.readers.text import table as text_table
from dsink.samples import source as row_sources
from dsink.storage.claiming import claim
from dsink.storage.files import files_at
from tests.problems import new_job
from tests.processes import LOOPBACK


def copy_into(store, source, cost=None):
    job = new_job(source, cost=cost)
    with claim(job.store_at(files_at(store)), job.inputs, False) as (opened, _):
        return opened.manifest.hashes["x"]


def saved(kind, images, path):
    if kind == "memmap":
        np.save(path.with_suffix(".npy"), images)
        return path.with_suffix(".npy")
    stored = zarr.create_array(path, data=images, chunks=(256, 32, 32))
    return {"zarr": stored, "zarr path": path, "dask": dask.array.from_zarr(stored) + 0}[kind]


@pytest.fixture(scope="module")
def images():
    rng = np.random.default_rng(0)
    return rng.random((8000, 32, 32), np.float32) * (rng.random((8000, 32, 32), np.float32) < 0.02)


@pytest.fixture(scope="module")
def expected(images, tmp_path_factory):
    return copy_into(tmp_path_factory.mktemp("whole") / "out.zarr", images)


@pytest.mark.parametrize("kind", ["memmap", "zarr", "zarr path", "dask"])
def test_a_copy_holds_a_small_part_of_its_input(kind, images, expected, tmp_path, monkeypatch):
    for module in (arrays, lazy):
        monkeypatch.setattr(module, "BLOCK_ENTRIES", 2**18)
    source = saved(kind, images, tmp_path / "x.zarr")
    tracemalloc.start()
    try:
        assert copy_into(tmp_path / "out.zarr", source) == expected
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_mapped_pages_are_let_go_and_changes_to_them_are_not(mode, images, tmp_path):
    np.save(tmp_path / "x.npy", images)
    mapped, total = np.load(tmp_path / "x.npy", mmap_mode=mode), images.sum(dtype=float)
    if mode != "r":
        mapped[-1, 0, 0] += 1024
        total += 1024
    assert sum(part.sum(dtype=float) for _, part in arrays.row_blocks(mapped, 500)) == pytest.approx(total)
    if mode != "c" and psutil.LINUX:
        assert sum(held.rss for held in psutil.Process().memory_maps() if held.path.endswith("x.npy")) < 2**20


def test_a_large_chunk_is_not_computed_again_for_every_block():
    computed = []
    rows = dask.array.arange(1000, chunks=500).map_blocks(lambda part: computed.append(1) or part, meta=np.arange(0))
    blocks = [*arrays.row_blocks(rows[:, None], 30)]
    assert [start for start, _ in blocks] == [*range(0, 1000, 30)]
    np.testing.assert_array_equal(np.concatenate([part for _, part in blocks]).ravel(), np.arange(1000))
    assert len(computed) <= 4


@pytest.mark.timeout(120)
def test_a_file_is_read_here_even_if_the_active_client_has_no_workers(images, tmp_path):
    path = saved("zarr path", images[:200], tmp_path / "x.zarr")
    with LocalCluster(n_workers=0, processes=False, **LOOPBACK) as cluster, Client(cluster):
        assert copy_into(tmp_path / "a.zarr", path) == copy_into(tmp_path / "b.zarr", images[:200])


@pytest.fixture
def small_blocks(monkeypatch):
    """A few megabytes count as a large file."""
    monkeypatch.setattr(row_sources, "MAX_LOADED_ENTRIES", 2**14)
    for module in (arrays, text_table):
        monkeypatch.setattr(module, "BLOCK_ENTRIES", 2**14)
    monkeypatch.setattr(text_table, "HEAD_CELLS", 0)


def write_large(kind, values, folder):
    """Save `values` as a file of this kind, and give its path and the options that read it."""
    frame = pd.DataFrame(values).add_prefix("g").add_prefix("cell", axis=0)
    matrix = sparse.csc_matrix(values) if "csc" in kind else sparse.csr_matrix(values)
    path = folder / f"x.{kind.split()[0]}"
    if kind.startswith(("h5ad", "zarr")):
        obs, var = (pd.DataFrame(index=names.astype(object)) for names in frame.axes)
        cells = anndata.AnnData(matrix, obs, var)
        cells.write_h5ad(path) if path.suffix == ".h5ad" else cells.write_zarr(path)
    elif kind == "h5":
        with h5py.File(path, "w") as file:
            file.update({f"hg19/{part}": getattr(matrix, part) for part in ("data", "indices", "indptr")})
            file.update({"hg19/barcodes": np.array(frame.index, "S"), "hg19/genes": np.array(frame.columns, "S")})
            file["hg19/shape"] = values.shape[::-1]
    else:
        frame = frame.T if "transposed" in kind else frame
        frame.to_csv(path) if path.suffix == ".csv" else frame.to_parquet(path, row_group_size=1500)
    return path, {"transpose": "transposed" in kind}


LARGE_KINDS = ["h5ad", "h5ad csc", "zarr", "h5", "parquet", "parquet transposed", "csv", "csv transposed"]


@pytest.mark.filterwarnings("ignore:.*[Zz]arr", "error::dsink.DsinkWarning")
@pytest.mark.parametrize("kind", ["h5ad", "h5ad csc", "h5", "parquet", "csv transposed"])
def test_a_large_file_is_never_held_whole(kind, small_blocks, tmp_path, monkeypatch):
    for module in (arrays, text_table):
        monkeypatch.setattr(module, "BLOCK_ENTRIES", 2**15)
    values = np.random.default_rng(0).poisson(3, (1100, 1100)).astype(float)
    expected = copy_into(tmp_path / "whole.zarr", values, dsink.Grid(1100))
    path, options = write_large(kind, values, tmp_path)
    tracemalloc.start()
    try:
        table = dsink.read(path, **options)
        assert copy_into(tmp_path / "out.zarr", table, dsink.Grid(1100)) == expected
        assert tracemalloc.get_traced_memory()[1] < values.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:.*[Zz]arr")
@pytest.mark.parametrize("kind", LARGE_KINDS)
def test_a_large_table_can_be_cut_and_loaded_like_a_small_one(kind, small_blocks, tmp_path):
    values = np.random.default_rng(0).poisson(3, (200, 200)).astype(float)
    path, options = write_large(kind, values, tmp_path)
    cells, genes = ("columns", "rows") if options["transpose"] else ("rows", "columns")
    table = dsink.read(path, **options, **{f"drop_{cells}": "cell5:cell149", genes: "g9,g2,g100:"})
    expected = np.delete(values, np.s_[5:150], axis=0)[:, [9, 2, *range(100, 200)]]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(table)), expected)
    whole = dsink.read(path, **options)
    assert isinstance(whole.source, row_sources.RowSource)
    assert (whole.shape, whole.row_names[-1], whole.column_names[0]) == (values.shape, "cell199", "g0")
    assert sparse.issparse(whole.data) == (not kind.startswith(("csv", "parquet")))
    np.testing.assert_array_equal(whole, values)


def test_labels_and_totals_in_a_large_parquet_folder(small_blocks, tmp_path):
    values = np.random.default_rng(0).poisson(3, (6000, 5))
    frame = pd.DataFrame(values, columns=[*"abcde"]).assign(All=values.sum(axis=1), batch=np.repeat(["u", "v"], 3000))
    frame.insert(0, "id", np.arange(6000) + 2**60)
    frame.to_parquet(tmp_path / "x.parquet", partition_cols=["batch"], index=False)
    with pytest.warns(dsink.DsinkWarning, match='"All"') as caught:
        table = dsink.read(tmp_path / "x.parquet")
    assert (len(caught), table.row_names[1], table.data.dtype) == (1, str(2**60 + 1), values.dtype)
    np.testing.assert_array_equal(table, values)


def test_a_large_column_of_vectors(small_blocks, tmp_path):
    values = np.random.default_rng(0).poisson(3, (600, 40))
    pd.DataFrame({"word": [f"w{at}" for at in range(600)], "vector": values.tolist()}).to_parquet(tmp_path / "x.pq")
    table = dsink.read(tmp_path / "x.pq")
    assert isinstance(table.source, row_sources.RowSource) and table.row_names[-1] == "w599"
    np.testing.assert_array_equal(table, values)


def test_a_damaged_index_in_a_large_file_is_refused(small_blocks, tmp_path):
    path, _ = write_large("h5ad", np.ones((200, 200)), tmp_path)
    with h5py.File(path, "r+") as file:
        file["X/indices"][-1] = 10**6
    with pytest.raises(dsink.InputError, match="cannot read"):
        new_job(path, cost=dsink.Grid(200))
