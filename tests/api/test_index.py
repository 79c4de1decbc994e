"""An index answers as the full matrix would, in this process, and its store survives anything."""

import gc
import os
import pickle
import shutil
import threading
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import sparse
from scipy.spatial.distance import cdist

import dsink
from dsink.cli import main
from dsink.storage.files import files_at
from dsink.storage.index import read_index
from dsink.storage.lease import lease
from dsink.storage.store import Store
from tests.problems import assert_promise, true_cloud_matrix, true_matrix

RNG = np.random.default_rng(0)
WORDS = pd.DataFrame(RNG.normal(size=(12, 3)), [f"w{letter}" for letter in "abcdefghijkl"], [*"xyz"])
COST = cdist(WORDS, WORDS)
COUNTS = RNG.poisson(0.8, (14, 12)) + np.eye(14, 12, dtype=int)
COUNTS[5] = COUNTS[2]
OLD, NEW = COUNTS[:10], COUNTS[10:]
IDS = [f"doc{at}" for at in range(14)]


def built(rows=OLD, **options):
    return dsink.Index.build(rows, cost=COST, reg=0.5, **options)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def assert_query_follows_distances(index, rows, k=None, radius=None):
    matrix = index.distances(rows)
    found = index.query(rows, k, radius)
    for row, indices, distances in zip(matrix, found.indices, found.distances, strict=True):
        expected = np.sort(row[row <= (np.inf if radius is None else radius)])[:k]
        np.testing.assert_allclose(distances[indices >= 0], expected, rtol=2e-3, atol=4e-4)
        np.testing.assert_allclose(row[indices[indices >= 0]], expected, rtol=2e-3, atol=4e-4)


@pytest.mark.parametrize("value", ["divergence", "sinkhorn", "objective"])
def test_histograms(value):
    index = built(value=value)
    queries = np.vstack([NEW, OLD[2]])
    matrix = index.distances(queries)
    assert_promise(matrix, true_matrix(queries, COST, 0.5, value, OLD), COST)
    assert_query_follows_distances(index, queries, k=3)
    assert_query_follows_distances(index, queries, radius=np.sort(matrix, None)[20:22].mean())


def test_a_duplicate_is_at_zero_and_ties_go_by_position():
    found = built().query(OLD[5], k=2)
    assert found.indices.tolist() == [[2, 5]] and found.distances.tolist() == [[0, 0]]


def test_clouds_are_saved_added_to_and_queried(store):
    samples = [RNG.normal(at % 3, 1, (size, 2)) for at, size in enumerate([5, 9, 1, 7, 4, 6])]
    masses = [RNG.random(len(sample)) + 0.1 for sample in samples]
    clouds = dsink.Clouds(samples, weights=masses, ids=[*"abcdef"])
    dsink.Index.build(clouds[:3], reg=1, out=store).add(clouds[3:5])
    index = dsink.Index.open(store)
    true = true_cloud_matrix(samples, masses, 1, "divergence")
    assert_promise(index.distances(clouds[4:]), true[4:, :5], np.ones((1, 1)))
    assert_query_follows_distances(index, clouds[4:], k=2)
    assert index.ids.tolist() == [*"abcde"] and index.query(clouds[5], k=1).row_ids.tolist() == ["f"]
    with pytest.raises(dsink.InputError, match="clouds of points"):
        index.query(OLD, k=1)


def test_answering_starts_no_cluster_and_writes_nothing(store, tmp_path, monkeypatch):
    expected = built(out=store).distances(NEW)
    before = snapshot(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("distributed.Scheduler.__init__", None)
    index = dsink.Index.open(store)
    monkeypatch.setattr("dsink.search.held.HeldSearch.prepare", None)  # The store has what it would give.
    np.testing.assert_array_equal(index.distances(NEW), expected)
    assert index.query(NEW, k=1).indices.ravel().tolist() == expected.argmin(axis=1).tolist()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(index)).distances(NEW), expected)
    assert snapshot(tmp_path) == before
    assert zarr.open_group(store, mode="r").attrs["dsink"]["format"] == 3


def test_one_row_in_any_form(store, digits):
    dsink.Index.build(pd.DataFrame(OLD, columns=WORDS.index), cost=dsink.Points(WORDS), reg=0.5, out=store)
    index = dsink.Index.open(store)
    series = pd.Series(NEW[0], WORDS.index)
    true = true_matrix(NEW[:1], COST, 0.5, "divergence", OLD)
    for row in (series, series[::-1].to_frame().T, series[series > 0], Counter(series.index.repeat(series))):
        assert_promise(index.distances(row), true, COST)
    for row in (NEW[0], NEW[0].tolist(), sparse.csr_array(NEW)[0]):
        assert_promise(built().distances(row), true, COST)
    assert dsink.Index.build(digits[:5]).query(digits[3], k=1).indices.tolist() == [[3]]


def test_rows_without_names_are_refused_by_an_index_with_names(store):
    dsink.Index.build(pd.DataFrame(OLD, columns=WORDS.index[::-1]), cost=dsink.Points(WORDS), out=store)
    with pytest.raises(dsink.InputError, match="their order is unknown"):
        dsink.Index.open(store).query(NEW, k=1)


@pytest.mark.parametrize("value", ["divergence", "objective", "sinkhorn"])
def test_unknown_words(store, value):
    documents = pd.DataFrame(OLD, columns=WORDS.index).assign(yeti=0)
    documents.loc[10] = [0] * 12 + [1]
    with pytest.warns(dsink.DsinkWarning, match="1 of 11 rows of x are left empty"):
        dsink.Index.build(documents, cost=dsink.Points(WORDS), value=value, unknown_bins="ignore", out=store)
    index = dsink.Index.open(store)
    with pytest.warns(dsink.DsinkWarning) as warned:
        found = index.query(documents[9:], k=3)
        matrix = index.distances(documents[9:])
    assert len(warned) == 2
    assert np.isnan(matrix[1]).all() and np.isnan(matrix[0]).nonzero()[0].tolist() == [10]
    assert found.indices.tolist() == [matrix[0].argsort(kind="stable")[:3].tolist(), [-1] * 3]
    assert (1, "empty row") in found.failed_pairs()[["row", "reason"]].tolist()
    with pytest.warns(dsink.DsinkWarning, match="left empty"):
        assert index.query({"yeti": 1}, k=1).indices.tolist() == [[-1]]
    with pytest.raises(dsink.InputError, match="yeti"):
        index.query({"wa": 1, "yeti": 1}, k=1, unknown_bins="error")


def test_pairs_that_fail_are_nan_with_a_warning():
    index = dsink.Index.build([[1, 0, 0], [0, 0, 1]], cost=[[0, 1, np.inf], [1, 0, 1], [np.inf, 1, 0]])
    with pytest.warns(dsink.DsinkWarning, match="1 infeasible"):
        np.testing.assert_array_equal(index.distances([1, 0, 0]), [[0, np.nan]])


def test_adding_keeps_the_cost_and_takes_up_what_others_added(store):
    first = dsink.Index.build(OLD, cost=dsink.Features(), ids=IDS[:10], out=store)
    reg, old = first.reg, first.distances(NEW)
    dsink.Index.open(store).add(NEW[:2], IDS[10:12])
    first.add(NEW[2:], IDS[12:])
    with pytest.warns(dsink.DsinkWarning, match="not added again"):
        first.add(NEW[:2], IDS[10:12])
    for index in (first, dsink.Index.open(store)):
        assert (index.ids.tolist(), index.reg) == (IDS, reg)
        assert index.query(NEW, k=1).indices.ravel().tolist() == [10, 11, 12, 13]
        np.testing.assert_allclose(index.distances(NEW)[:, :10], old, rtol=2e-3, atol=1e-4)


def test_an_index_in_memory_grows_and_can_be_saved(store):
    index = built()
    index.add(NEW)
    index.save(store)
    assert_promise(
        dsink.Index.open(store).distances(NEW[:1]), true_matrix(NEW[:1], COST, 0.5, "divergence", COUNTS), COST
    )


def test_an_addition_that_stops_after_any_write_leaves_all_of_its_rows_or_none(store, tmp_path, monkeypatch):
    """The store is copied after each write. tests/runtime/test_kills.py has real kills."""
    index = built(ids=IDS[:10], out=store)
    copies = []
    one_at_a_time = threading.Lock()

    def replace_and_copy(*paths, replace=os.replace):
        with one_at_a_time:
            replace(*paths)
            ignored = shutil.ignore_patterns("partial", "lease")
            copies.append(shutil.copytree(store, tmp_path / str(len(copies)), ignore=ignored))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_copy)
        index.add(NEW, IDS[10:])
    indexes = [dsink.Index.open(copy) for copy in copies]  # Opening checks every hash.
    lengths = [*map(len, indexes)]
    assert lengths == sorted(lengths) and {*lengths} == {10, 14}
    last_unchanged = indexes[lengths.index(14) - 1]
    last_unchanged.add(NEW[3], ["other"])
    assert dsink.Index.open(last_unchanged.path).query(NEW[3], k=1).indices.tolist() == [[10]]


def test_any_lost_or_altered_file_is_found(store, tmp_path):
    built(ids=IDS[:10], out=store)
    for path in [path for path in store.rglob("c/**/*") if path.is_file() and "column" not in path.parts]:
        sound = path.read_bytes()
        path.unlink()
        if "index" in path.relative_to(store).parts:  # What is prepared is computed again.
            assert len(dsink.Index.open(store)) == 10
        else:
            with pytest.raises(dsink.DamagedStoreError, match="build the index again"):
                dsink.Index.open(store)
        path.write_bytes(sound)
    assert dsink.verify(store).ok
    (store / "inputs/x/weights/c/0").write_bytes(b"altered")
    with pytest.raises(dsink.DamagedStoreError):
        dsink.verify(store)
    built(ids=IDS[:10], out=store)
    assert dsink.verify(store).ok


def test_mistakes_are_refused(store, tmp_path, client):
    index = built(ids=IDS[:10], out=store)
    job = dsink.pairwise(OLD, cost=COST, reg=0.5, value="divergence", out=tmp_path / "job.zarr", cluster=client).path
    for message, mistake in [
        ("k must be given, or radius", lambda: index.query(NEW)),
        ("only 10 others", lambda: index.query(NEW, k=11)),
        ("share their bins", lambda: index.distances(NEW[:, 1:])),
        ("give them ids too", lambda: index.add(NEW)),
        ("another index, which differs in the input", lambda: built(NEW, ids=IDS[10:], out=store)),
        ("its kind", lambda: built(out=job)),
        ("its kind", lambda: dsink.pairwise(OLD, cost=COST, out=store, cluster=client)),
        ("no index", lambda: dsink.Index.open(job)),
        *(("holds an index", lambda use=use: use(store)) for use in (dsink.open, dsink.status, dsink.resume)),
    ]:
        with pytest.raises(dsink.InputError, match=message):
            mistake()
    with lease(files_at(store)), pytest.raises(dsink.BusyError):
        index.add(NEW, IDS[10:])
    assert len(built(NEW, out=store, overwrite=True)) == 4
    with pytest.raises(dsink.StoreError, match="overwritten"):
        index.add(NEW, IDS[10:])


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(COUNTS, ["=1+1", *IDS[1:]], WORDS.index)
    table[:10].to_csv("old.csv")
    table[10:].to_csv("new.csv")
    WORDS.to_csv("words.csv")
    (tmp_path / "job.toml").write_text('input = "old.csv"\npoints = "words.csv"\nreg = 0.5\nout = "words.zarr"\n')
    assert main(["index", "job.toml"]) == main(["index", "new.csv", "-o", "words.zarr", "--add"]) == 0
    assert "an index of 14 rows" in capsys.readouterr().out
    assert main(["query", "words.zarr", "old.csv", "-k", "2"]) == 0
    assert capsys.readouterr().out.splitlines()[:2] == ["row\trank\tcolumn\tdistance", '"\'=1+1"\t1\t"\'=1+1"\t0.0']
    assert main(["query", "job.toml", "new.csv", "--radius", "0", "-o", "same.parquet"]) == 0
    assert pd.read_parquet("same.parquet")["column"].tolist() == IDS[10:]
    assert main(["query", "words.zarr", "new.csv", "-k", "1", "--points", "words.csv"]) == 2
    assert main(["index", "new.csv", "-o", "words.zarr", "--add", "--lam", "3"]) == 2


def assert_whole(store, count):
    """The store has this many rows, finds each of them, and needs nothing computed again."""
    files = files_at(store)
    assert read_index(Store.open(files, {}))[1] is not None
    assert dsink.Index.open(store).query(SPREAD[:count], k=1).indices.ravel().tolist() == [*range(count)]


SPREAD = np.random.default_rng(0).random((40, 30))
ON_POINTS = {"cost": dsink.Points(np.random.default_rng(1).normal(size=(30, 20)))}


def test_an_index_that_prepared_other_bits_than_its_store_can_grow(store):
    dsink.Index.build(SPREAD[:30], **ON_POINTS, out=store)
    again = dsink.Index.build(SPREAD[:30], **ON_POINTS, out=store)
    again._prepared = again._prepared | {"self_terms": np.nextafter(again._prepared["self_terms"], np.inf)}
    again.add(SPREAD[30:])
    assert_whole(store, 40)


@pytest.mark.parametrize("damage", ["other bits", "lost chunk", "lost array"])
def test_damage_to_what_is_prepared_locks_nobody_out_and_the_next_add_mends_it(store, damage):
    dsink.Index.build(SPREAD[:30], **ON_POINTS, out=store)
    if damage == "other bits":
        zarr.open_array(store / "index/self_terms", mode="r+")[:] *= 2
    else:
        shutil.rmtree(store / "index/self_terms" / ("c" if damage == "lost chunk" else ""))
    index = dsink.Index.open(store)
    np.testing.assert_allclose(index.distances(SPREAD[:30]).diagonal(), 0, atol=1e-4)
    index.add(SPREAD[30:])
    assert_whole(store, 40)


def test_an_index_keeps_nothing_of_the_clouds_that_it_is_asked_about():
    rng = np.random.default_rng(0)
    index = dsink.Index.build(dsink.Clouds(rng.normal(size=(3, 400, 2))))
    for _ in range(10):
        index.query(dsink.Clouds(rng.normal(size=(1, 400, 2))), k=1)
        index.distances(dsink.Clouds(rng.normal(size=(1, 400, 2))))
    gc.collect()
    assert len(index._contents.spec.cost._summaries) == 3
