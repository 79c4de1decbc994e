"""Nothing that is missing or altered is read as data, and verify and resume put it right."""

import json
import shutil

import numpy as np
import pytest

import dsink
from dsink.cli import main
from dsink.kinds import open_store
from dsink.outcomes import PairValues
from dsink.storage.files import files_at
from dsink.storage.records import Solved, Work
from dsink.tiling import Tile
from tests.processes import assert_totals_match_records, chunks, records


@pytest.fixture(scope="module")
def job(digits, client):
    return {"x": digits[:20].reshape(20, -1), "cost": dsink.Points(np.arange(64.0)), "tile": 8, "cluster": client}


@pytest.fixture(scope="module")
def sound(job, tmp_path_factory):
    path = tmp_path_factory.mktemp("sound") / "sound.zarr"
    dsink.pairwise(**job, ids=[f"r{row}" for row in range(20)], out=path)
    return path


@pytest.fixture
def copy(sound, store):
    return shutil.copytree(sound, store)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 4
    path.write_bytes(data)


def forge(store):
    """A wrong value under a valid record."""
    tiles = open_store(files_at(store)).tiles
    tile = Tile(0, 1)
    contents = PairValues.unflagged(tiles.read("distances", tile) * 1.01)
    tiles.write([Solved(tile, contents, Work("cpu", "a forger", 0.0, {}))])


HARMS = {
    "a flipped bit": lambda store: flip(store / "distances/c/0/1"),
    "a flipped bit in the mirror": lambda store: flip(store / "distances/c/1/0"),
    "a missing chunk": lambda store: (store / "distances/c/0/1").unlink(),
    "a truncated chunk": lambda store: (store / "distances/c/0/1").write_bytes(b""),
    "another tile's chunk": lambda store: shutil.copy(store / "distances/c/0/0", store / "distances/c/0/1"),
    "a missing record": lambda store: (store / "work/tiles/0.1").unlink(),
    "a garbled record": lambda store: (store / "work/tiles/0.1").write_text("{"),
    "another tile's record": lambda store: shutil.copy(store / "work/tiles/0.2", store / "work/tiles/0.1"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_damage_is_never_read(copy, harm):
    HARMS[harm](copy)
    result = dsink.open(copy)
    for read in (result.to_numpy, lambda: result[[0, 9], [9, 0]], lambda: result.to_dask().compute(scheduler="sync")):
        with pytest.raises((dsink.DamagedStoreError, dsink.IncompleteError)):
            read()
    assert np.isfinite(result[16:]).all()


@pytest.mark.parametrize("harm", [*HARMS.values(), forge], ids=[*HARMS, "a wrong value"])
def test_verify_marks_damage_and_resume_repairs_only_that(copy, sound, client, harm, capsys):
    harm(copy)
    assert main(["verify", str(copy), "--sample", "12"]) == 1
    assert "tile (0, 1)" in capsys.readouterr().out
    kept, status = records(copy), dsink.status(copy)
    assert (status.state, status.tiles_done, len(kept)) == ("incomplete", 5, 5)
    assert_totals_match_records(copy)
    dsink.resume(copy, cluster=client)
    assert_totals_match_records(copy)
    assert kept.items() < records(copy).items() and chunks(copy) == chunks(sound)


def test_verify_passes_a_sound_store_without_writing(copy):
    before = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    found = dsink.verify(copy, sample=30)
    assert (found.ok, found.tiles_checked, found.pairs_checked) == (True, 6, 30) and 0 < found.largest_error < 1
    assert before == {path: path.stat().st_mtime_ns for path in copy.rglob("*")}


@pytest.mark.parametrize("harm", [flip, lambda path: path.unlink()], ids=["flipped", "missing"])
@pytest.mark.parametrize("key", ["x/weights/c/0", "x/indices/c/0", "x/indptr/c/0", "cost/coordinates/c/0/0"])
def test_damaged_inputs_are_never_solved_and_the_same_run_restores_them(copy, sound, job, key, harm):
    harm(copy / "inputs" / key)
    (copy / "work/tiles/0.1").unlink()
    kept = records(copy)
    for action in (lambda: dsink.verify(copy), lambda: dsink.resume(copy, cluster=job["cluster"])):
        with pytest.raises(dsink.DamagedStoreError, match="repeat the original run"):
            action()
    dsink.pairwise(**job, ids=[f"r{row}" for row in range(20)], out=copy)
    assert kept.items() < records(copy).items() and chunks(copy) == chunks(sound)


@pytest.mark.parametrize("harm", [flip, lambda path: path.unlink()], ids=["flipped", "missing"])
def test_the_summary_is_rebuilt_from_the_records(copy, harm):
    harm(copy / "work/summary")
    assert (dsink.status(copy).state, dsink.status(copy).pairs_done) == ("complete", 210)


def test_a_chunk_without_a_record_is_not_data(copy):
    (copy / "work/tiles/0.1").unlink()
    missing = np.isnan(dsink.open(copy, partial=True).to_numpy())
    assert missing[:8, 8:16].all() and missing[8:16, :8].all() and missing.sum() == 128
    for read in (dsink.open(copy).to_pandas, dsink.open(copy).to_xarray, dsink.open(copy).condensed):
        with pytest.raises(dsink.IncompleteError):
            read()


def test_a_newer_format_is_refused_by_name(copy, job):
    root = json.loads((copy / "zarr.json").read_text())
    root["attributes"]["dsink"]["format"] = 99
    (copy / "zarr.json").write_text(json.dumps(root))
    for action in (dsink.open, dsink.resume, dsink.status, lambda out: dsink.pairwise(**job, out=out, overwrite=True)):
        with pytest.raises(dsink.InputError, match=r"store format 99.*upgrade"):
            action(copy)
