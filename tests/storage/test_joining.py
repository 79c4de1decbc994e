"""An extension joins tiles that have become too small for the matrix."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import zarr

import dsink
from dsink.api.results.tile_reader import TileReader
from dsink.kinds import open_store
from dsink.kinds.matrix import kind
from dsink.storage.files import files_at
from tests.benchmarks.kills import attempt
from tests.problems import assert_promise, true_matrix
from tests.processes import assert_totals_match_records, chunks, records

pytestmark = pytest.mark.usefixtures("active_client")
STORES = Path(__file__).parents[1] / "stores"
TWENTY_ROWS = STORES / "format-1-tile-16.zarr"  # From dsink 0.1.0, of ROWS[:20] with JOB.
ROWS = np.arange(1, 501).reshape(100, 5) ** 3 % 101 + 1
COST = np.abs(np.subtract.outer(range(5), range(5))).astype(float)
JOB = {"cost": COST, "reg": 0.5}


def manifest(store):
    return json.loads((store / "zarr.json").read_text())["attributes"]["dsink"]


@pytest.mark.parametrize("job", [{}, {"cost": COST + np.triu(COST)}, {"y": ROWS[:50]}])
def test_joined_tiles_keep_their_values_flags_errors_and_work(store, job):
    job = JOB | job | {"max_iter": 3}
    rows = np.tile(ROWS, (3, 1))[: 300 if "y" in job else 100]
    with warnings.catch_warnings(action="ignore", category=dsink.DsinkWarning):
        first = dsink.pairwise(rows[:37], **job, out=store)
        tile, values, errors = manifest(store)["tile"], first.to_numpy(), first.marginal_errors()
        zarr.open(store / "distances", mode="r+").attrs["note"] = "mine"
        extended = dsink.extend(store, rows[37:])
    assert manifest(store)["tile"] == 2 * tile
    assert len(errors) and np.isfinite(values).any() and not (store / "work/staging").exists()
    for result in (first, extended):  # The first was opened when the tiles were small.
        np.testing.assert_array_equal(result[:37, : values.shape[1]], values)
        listed = result.marginal_errors()
        np.testing.assert_array_equal(listed[(listed["row"] < 37) & (listed["column"] < values.shape[1])], errors)
    assert first.status().state == "complete"
    plain = zarr.open(store / "distances", mode="r")
    np.testing.assert_array_equal(plain[...], extended)
    assert plain.attrs["note"] == "mine" and dsink.verify(store, sample=0).ok
    assert_totals_match_records(store)


def test_a_retry_that_was_due_is_still_due(store):
    with warnings.catch_warnings(action="ignore", category=dsink.DsinkWarning):
        dsink.pairwise(ROWS[:20], **JOB, max_iter=3, out=store)
        open_store(files_at(store)).with_max_iter(10_000)  # As by a retry that was killed at once.
        dsink.extend(store, ROWS[20:])
    assert np.isfinite(dsink.resume(store)).all()


def test_a_tile_that_the_user_gave_is_kept_until_there_would_be_too_many(store, monkeypatch):
    dsink.pairwise(ROWS[:20], **JOB, tile=16, out=store)
    assert dsink.extend(store, ROWS[20:99]).status().settings["tile"] == 16
    monkeypatch.setattr(kind, "MAX_TILES", 27)
    assert dsink.extend(store, ROWS[99:]).status().settings["tile"] == 32


def test_a_large_matrix_is_not_copied_for_a_few_rows(store, monkeypatch):
    monkeypatch.setattr(kind, "QUICKLY_COPIED_PAIRS", 0)
    shutil.copytree(TWENTY_ROWS, store)
    dsink.extend(store, ROWS[20:90])
    assert dsink.extend(store, ROWS[90:]).status().settings["tile"] == 16


def test_a_read_that_is_under_way_follows_the_tiles(store, monkeypatch):
    opened = dsink.open(shutil.copytree(TWENTY_ROWS, store))
    block = TileReader.block

    def extend_first(*arguments):
        monkeypatch.undo()
        dsink.extend(store, ROWS[20:])
        return block(*arguments)

    monkeypatch.setattr(TileReader, "block", extend_first)
    np.testing.assert_array_equal(opened.to_numpy(), dsink.open(TWENTY_ROWS))


def test_a_damaged_tile_is_not_copied(store):
    shutil.copytree(TWENTY_ROWS, store)
    shutil.copy(store / "distances/c/0/0", store / "distances/c/0/1")
    with pytest.raises(dsink.DamagedStoreError, match="dsink verify"):
        dsink.extend(store, ROWS[20:])
    assert manifest(store) == manifest(TWENTY_ROWS)


@pytest.mark.parametrize("tile", [None, 16])
def test_a_staged_store_of_format_2_opens_and_the_run_of_all_its_rows_resumes_it(store, tile):
    shutil.copytree(STORES / "format-2-staged.zarr", store)
    np.testing.assert_array_equal(dsink.open(store)[:20, :20], dsink.open(TWENTY_ROWS))
    result = dsink.pairwise(ROWS, **JOB, tile=tile, out=store)
    np.testing.assert_array_equal(result[:20, :20], dsink.open(TWENTY_ROWS))
    assert_promise(result[-3:, :30], true_matrix(ROWS[-3:], COST, 0.5, "sinkhorn", ROWS[:30]), COST)


def test_the_run_of_a_store_with_an_older_default_tile_resumes_it(store, monkeypatch):
    shutil.copytree(TWENTY_ROWS, store)
    (store / "work/tiles/0.1").unlink()
    kept = records(store)
    monkeypatch.setattr("dsink.problem.sizing.default_tile", lambda *_, **__: 48)
    dsink.pairwise(ROWS[:20], **JOB, out=store)
    assert kept.items() < records(store).items() and manifest(store)["tile"] == 16


@pytest.fixture(scope="module")
def undisturbed(client, tmp_path_factory):
    store = shutil.copytree(TWENTY_ROWS, tmp_path_factory.mktemp("joining") / "store")
    dsink.extend(store, ROWS[20:], cluster=client)
    return chunks(store)


# While the tiles are staged, while the old ones are replaced (79 to 96), and afterwards.
@pytest.mark.parametrize("sync", [10, 20, 77, 79, 80, 81, 86, 90, 97, 124])
def test_a_kill_leaves_the_old_values_and_a_store_that_resumes(undisturbed, store, sync):
    old = dsink.open(TWENTY_ROWS).to_numpy()
    opened = dsink.open(shutil.copytree(TWENTY_ROWS, store))
    assert attempt({"new": ROWS[20:], "workers": 1}, store, False, sync)
    np.testing.assert_array_equal(opened, old)
    np.testing.assert_array_equal(dsink.open(store)[:20, :20], old)
    plain = zarr.open(store / "distances", mode="r")[:20, :20]
    assert (plain == old).all() or (manifest(store)["format"] == 3 and ((plain == old) | np.isnan(plain)).all())
    assert dsink.verify(store, sample=0).ok
    if len(dsink.resume(store)) == 20:
        dsink.extend(store, ROWS[20:])
    assert chunks(store) == undisturbed
    assert not (store / "work/staging").exists()
