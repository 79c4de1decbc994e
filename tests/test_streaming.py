"""Inputs larger than memory are copied into the store a block at a time."""

import tracemalloc

import dask.array
import numpy as np
import psutil
import pytest
import zarr
from distributed import Client, LocalCluster

from dsink import arrays
from dsink.api.inputs import build_problem
from dsink.readers import lazy
from dsink.samples import histograms
from dsink.storage.files import files_at
from dsink.storage.manifest import Manifest
from dsink.storage.store import claim
from tests.processes import LOOPBACK


def copy_into(store, source):
    problem = build_problem(source)
    with claim(files_at(store), problem, Manifest.of(problem, 100), False, False) as (opened, _):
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
    for module in (arrays, histograms, lazy):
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
