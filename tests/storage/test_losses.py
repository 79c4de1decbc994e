"""A store that has lost files says so, and `resume` or the commands that made it put them back."""

import json
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

import dsink
from dsink.cli import main
from tests.processes import assert_totals_match_records, chunks, records
from tests.storage.test_manifest import consolidate

pytestmark = [pytest.mark.usefixtures("active_client"), pytest.mark.filterwarnings("ignore::dsink.DsinkWarning")]
STORES = sorted((Path(__file__).parents[1] / "stores").iterdir())
JOBS = [path for path in STORES if "index" not in path.stem]
COST = np.abs(np.subtract.outer(np.arange(6.0), np.arange(6.0)))
ROWS = np.random.default_rng(0).random((11, 6))
TABLE = pd.DataFrame(ROWS * [1, 1, 0, 1, 1, 1], [f"r{row}" for row in range(11)], [*"abcdef"])


def files_of(store):
    """The contents of every file but those that differ between two runs of a job."""
    paths = (path for path in store.rglob("*") if path.is_file())
    found = {path.relative_to(store).as_posix(): path.read_bytes() for path in paths}
    return {key: data for key, data in found.items() if not key.startswith(("work/summary", "work/tiles", "zarr"))}


def is_of_a_first_half(path):
    """A finished search no longer needs what format 2 kept of each band's first half."""
    return any(path.parents[2].glob("work/halves")) and (path.parent.name == "halves" or path.match("tiles/*.1"))


def assert_no_loss_goes_unnoticed(store):
    assert dsink.status(store).state == "complete"
    for turn, path in enumerate(sorted(path for path in store.rglob("*") if path.is_file())):
        if path not in (store / "work/summary", store / "zarr.json") and not is_of_a_first_half(path):
            data = path.read_bytes()
            path.write_bytes(b"") if turn % 3 == 0 else path.unlink()
            assert dsink.status(store).state == "incomplete", path
            path.write_bytes(data)


@pytest.mark.parametrize("kept", JOBS, ids=lambda path: path.stem)
def test_status_notices_the_loss_of_any_file_of_any_kind_of_job(kept, store):
    if dsink.status(shutil.copytree(kept, store)).state == "complete":
        assert_no_loss_goes_unnoticed(store)
    else:
        assert "lost" not in (dsink.status(store).error or "")


@pytest.fixture(scope="module", params=["matrix", "neighbors"])
def flagged(request, client, tmp_path_factory):
    """A store with every file that a tile can have."""
    path = tmp_path_factory.mktemp("flagged") / "store"
    job = {"cost": COST, "max_iter": 1, "tile": 4, "out": path, "cluster": client}
    with warnings.catch_warnings(action="ignore"):
        dsink.pairwise(ROWS[:6], **job) if request.param == "matrix" else dsink.neighbors(ROWS[:6], k=2, **job)
    return path


def test_status_notices_the_loss_of_flags_and_errors(flagged, store):
    assert any(key.startswith("work/marginal_errors") for key in files_of(flagged))
    assert_no_loss_goes_unnoticed(shutil.copytree(flagged, store))


@pytest.mark.parametrize("lost", ["distances/c", "[dw]*/zarr.json", "row"])
def test_verify_finds_a_loss_and_resume_alone_mends_it(flagged, store, lost, capsys):
    checked = shutil.copytree(flagged, store.with_name("checked"))
    for path in (*shutil.copytree(flagged, store).glob(lost), *checked.glob(lost)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert main(["verify", str(checked), "--sample", "0"]) == 1
    assert "dsink resume" in capsys.readouterr().out and "dsink resume" in dsink.status(store).error
    dsink.resume(store)
    assert files_of(store) == files_of(flagged) and dsink.status(store).state == "complete"
    assert (records(store).keys(), dsink.verify(store, sample=0).ok) == (records(flagged).keys(), True)


def test_only_the_tile_that_was_cut_short_is_solved_again(store):
    dsink.pairwise(ROWS, cost=COST, tile=4, out=store)
    before, kept = chunks(store), records(store)
    (store / "distances/c/2/1").write_bytes(before["distances/c/2/1"][:-9])
    assert (dsink.status(store).tiles_done, dsink.status(store).tiles_total) == (5, 6)
    with pytest.warns(dsink.DsinkWarning, match="1 finished tiles .* have lost files"):
        dsink.resume(store)
    assert chunks(store) == before and dict(kept.items() - records(store).items()).keys() == {"1.2"}
    assert_totals_match_records(store)


@pytest.mark.parametrize("change", [{"shape": [4, 4]}, {"data_type": "int32"}, {"fill_value": 0.0}])
def test_metadata_with_which_zarr_would_misread_is_replaced_and_its_attributes_kept(store, change):
    matrix = dsink.pairwise(ROWS[:6], cost=COST, out=store).to_numpy()
    path = store / "distances/zarr.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change | {"attributes": {"note": "mine"}}))
    assert dsink.verify(store, sample=0).damaged_metadata == ["distances/zarr.json"]
    dsink.resume(store)
    np.testing.assert_array_equal(zarr.open(store / "distances", mode="r")[...], matrix, strict=True)
    assert zarr.open(store / "distances", mode="r").attrs["note"] == "mine"


def test_a_copy_that_lacks_its_manifest_is_not_called_a_stranger(store):
    (shutil.copytree(STORES[0], store) / "zarr.json").unlink()
    with pytest.raises(dsink.InputError, match="finish copying it"):
        dsink.status(store)


@pytest.mark.parametrize("group", ["", "inputs/x"])
def test_an_extension_is_not_misled_by_consolidated_metadata(store, group):
    dsink.pairwise(TABLE[:6], cost=COST, out=store)
    consolidate(store / group)
    dsink.extend(store, TABLE[6:])
    assert dsink.verify(store, sample=0).ok
    assert zarr.open_group(store / group, mode="r")["inputs/x/totals".removeprefix(f"{group}/")].shape == (11,)
    dsink.pairwise(TABLE, cost=COST, out=store)  # It has the hashes of the job of all the rows.


def clouds(start, stop):
    return dsink.Clouds({f"s{row}": ROWS[row].reshape(3, 2) for row in range(start, stop)})


JOBS = {
    "positions": (lambda start, stop: ROWS[start:stop], {"cost": COST, "y": ROWS[:3]}),
    "features": (lambda start, stop: TABLE[start:stop], {"cost": dsink.Features()}),
    "clouds": (clouds, {}),
}


@pytest.fixture(scope="module", params=JOBS)
def extended(request, client, tmp_path_factory):
    """A store that was extended twice, and the three commands that made it."""
    rows, job = JOBS[request.param]
    commands = [
        lambda store, stop=5: dsink.pairwise(rows(0, stop), **job, out=store, cluster=client),
        lambda store: dsink.extend(store, rows(5, 9), cluster=client),
        lambda store: dsink.extend(store, rows(9, 11), cluster=client),
    ]
    path = tmp_path_factory.mktemp("extended") / "store"
    with warnings.catch_warnings(action="ignore"):
        for command in commands:
            command(path)
    return path, commands


def test_the_commands_that_made_an_extended_store_restore_its_inputs(extended, store):
    sound, (run, first, second) = extended
    shutil.rmtree(shutil.copytree(sound, store) / "inputs")
    kept = records(store)
    assert "and then each `dsink extend`" in dsink.status(store).error
    for command in (dsink.verify, dsink.resume, first):
        with pytest.raises(dsink.DamagedStoreError, match="repeat the original run and then each `dsink extend`"):
            command(store)
    for command, advice in ((run, "5 of the 11 .* 1 of 2"), (second, "5 of .* 1 of 2"), (first, "9 of .* 2 of 2")):
        with pytest.raises(dsink.DamagedStoreError, match=advice):
            command(store)
    np.testing.assert_array_equal(second(store), dsink.open(sound))
    assert files_of(store) == files_of(sound) and records(store) == kept and dsink.verify(store, sample=0).ok
    with pytest.raises(dsink.InputError, match="extended from 5 to 11 rows") as refusal:
        run(store)
    assert "overwrite" not in str(refusal.value)


@pytest.mark.parametrize("extended", ["features"], indirect=True)
def test_the_original_run_is_enough_to_restore_the_cost_of_an_extended_store(extended, store):
    sound, (run, _, _) = extended
    shutil.rmtree(shutil.copytree(sound, store) / "inputs/cost")
    with pytest.warns(dsink.DsinkWarning, match="extended to 11 rows"):
        assert len(run(store)) == 11
    assert files_of(store) == files_of(sound) and dsink.verify(store, sample=0).ok


@pytest.mark.parametrize("lost", ["inputs/x/weights/c/0", "inputs/cost/values/c/0/0"])
def test_other_rows_than_the_original_ones_restore_nothing(store, lost):
    dsink.pairwise(ROWS[:5], cost=COST, out=store)
    dsink.extend(store, ROWS[5:])
    (store / lost).unlink()
    before = files_of(store)
    with pytest.raises(dsink.InputError, match="original run"):
        with suppress(dsink.DamagedStoreError):
            dsink.pairwise(ROWS[1:6], cost=COST, out=store)
        dsink.extend(store, ROWS[5:])
    assert files_of(store) == before
