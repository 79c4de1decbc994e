"""A manifest that dsink does not understand is refused, and what is not dsink's survives every rewrite."""

import json
import math
import warnings

import numpy as np
import pytest
import zarr

import dsink
from dsink.cli import main

pytestmark = pytest.mark.usefixtures("active_client")
COST = np.abs(np.subtract.outer(np.arange(6.0), np.arange(6.0)))
ROWS = np.random.default_rng(0).random((9, 6))
NOTES = {"study": "é\ud800", "dose": math.nan, "count": 10**30, "nested": {"dsink": [1, None]}}
NODES = ("", "distances", "flags", "row", "column", "inputs")


def run(store, rows=ROWS[:6], **options):
    return dsink.pairwise(rows, cost=COST, reg=0.5, tile=4, out=store, **options)


def read_root(store):
    return json.loads((store / "zarr.json").read_text())


def edit_manifest(store, edit):
    root = read_root(store)
    edit(root["attributes"]["dsink"])
    (store / "zarr.json").write_text(json.dumps(root))


def snapshot(store):
    return {path: path.read_bytes() if path.is_file() else None for path in store.rglob("*")}


def consolidate(store):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Zarr warns that its specification does not have this yet.
        zarr.consolidate_metadata(store)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda manifest: manifest.update(kind="radius"), "the kind 'radius'"),
        (lambda manifest: manifest["settings"].update(blur=0.1), "the setting blur=0.1"),
        (lambda manifest: manifest["settings"].update(value="sliced"), "the setting value='sliced'"),
        (lambda manifest: manifest["settings"].update(dtype="float16"), "the setting dtype='float16'"),
    ],
)
def test_an_unknown_kind_or_setting_is_refused_and_the_store_is_untouched(store, edit, named):
    run(store)
    (store / "work/tiles/0.1").unlink()
    edit_manifest(store, edit)
    before = snapshot(store)
    for action in (
        dsink.open,
        dsink.status,
        dsink.resume,
        dsink.verify,
        dsink.cancel,
        lambda store: dsink.extend(store, ROWS[6:]),
        run,
        lambda store: run(store, overwrite=True),
    ):
        with pytest.raises(dsink.InputError, match=f"{named}.*upgrade dsink"):
            action(store)
    assert main(["resume", str(store)]) == 2
    assert snapshot(store) == before


def test_a_manifest_with_a_value_of_the_wrong_type_is_damaged_and_can_be_overwritten(store):
    run(store)
    edit_manifest(store, lambda manifest: manifest["settings"].update(reg="half"))
    with pytest.raises(dsink.DamagedStoreError):
        dsink.open(store)
    assert run(store, overwrite=True).reg == 0.5


def restore_inputs(store):
    (store / "inputs/x/weights/c/0").unlink()
    return run(store)


def finish(store):
    (store / "work/tiles/0.1").unlink()
    return dsink.resume(store)


@pytest.mark.parametrize("consolidated", [False, True])
@pytest.mark.parametrize(
    "rewrite",
    [
        lambda store: dsink.extend(store, ROWS[6:]),
        lambda store: dsink.resume(store, max_iter=20_000),
        restore_inputs,
        finish,
    ],
    ids=["extend", "max_iter", "restored inputs", "resume"],
)
def test_other_keys_survive_a_rewrite(store, rewrite, consolidated):
    run(store)
    if consolidated:
        consolidate(store)  # Before the notes are added, so that its copy of the metadata lacks them.
    for node in NODES:
        zarr.open(store / node, mode="r+").attrs.update(NOTES)
    edit_manifest(store, lambda manifest: manifest.update(comment="from a later dsink"))

    result = rewrite(store)

    assert read_root(store)["attributes"]["dsink"]["comment"] == "from a later dsink"
    for node in NODES:
        attributes = zarr.open(store / node, mode="r").attrs
        assert json.dumps({key: attributes[key] for key in NOTES}) == json.dumps(NOTES)
    np.testing.assert_array_equal(zarr.open_group(store, mode="r")["distances"][...], result.to_numpy())
    assert dsink.verify(store, sample=5).ok


def test_consolidated_metadata_is_kept_until_an_array_changes(store):
    run(store)
    consolidate(store)
    dsink.resume(store, max_iter=20_000)
    assert read_root(store)["consolidated_metadata"]["metadata"]["distances"]["shape"] == [6, 6]
    dsink.extend(store, ROWS[6:])
    assert "consolidated_metadata" not in read_root(store)
