"""Nothing that the user left out, kept private or put in a URL gets further through dsink."""

import os
import stat
import sys

import anndata
import numpy as np
import pandas as pd
import pytest
import zarr

import dsink
from dsink import Clouds
from dsink.access import Access
from dsink.cli import main

pytestmark = pytest.mark.usefixtures("active_client")
needs_modes = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")

RNG = np.random.default_rng(0)
FACTS = {"name": ["Ada Example", "Bo Sample"], "born": [19610402, 19741130], "arm": ["drug", "placebo"]}
CELLS = pd.DataFrame(RNG.normal(size=(16, 2)), columns=["CD4", "CD8"]).assign(code=np.repeat(["P1", "P2"], 8))
CELLS = CELLS.assign(**{name: np.repeat(values, 8) for name, values in FACTS.items()})
ROWS = RNG.random((3, 4))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def carried(store):
    text = str(zarr.open_array(f"{store}/inputs/x/annotations", mode="r")[...])
    return [name for name, values in FACTS.items() if any(str(value) in text for value in values)]


def read_by(route, **options):
    if route == "frame":
        return Clouds.from_table(CELLS, by="code", **options)
    if route == "AnnData":
        cells = anndata.AnnData(CELLS[["CD4", "CD8"]].rename(index=str), CELLS[["code", *FACTS]].rename(index=str))
        return Clouds.from_table(cells, by="code", **options)
    os.mkdir("samples")
    for code, rows in CELLS.groupby("code"):
        rows.to_csv(f"samples/{code}.csv", index=False)
    return Clouds.from_files("samples", **options)


@pytest.mark.parametrize("route", ["frame", "AnnData", "files"])
@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, [*FACTS]),
        ({"columns": "CD*"}, []),
        ({"drop_columns": "name,born"}, ["arm"]),
        ({"annotations": "arm"}, ["arm"]),
        ({"columns": "CD*", "annotations": ["born", "arm"]}, ["born", "arm"]),
    ],
)
def test_only_the_columns_that_the_user_leaves_in_reach_the_store(route, options, expected):
    clouds = read_by(route, **options)
    assert clouds.features == ["CD4", "CD8"]
    assert carried(dsink.pairwise(clouds, value="independence", out="s.zarr").path) == expected


def test_an_extension_brings_no_column_that_the_store_lacks():
    CELLS[:8].to_csv("old.csv")
    CELLS.to_csv("all.csv")
    assert main(["run", "old.csv", "--by", "code", "--columns", "CD*", "--annotations", "arm", "-o", "s.zarr"]) == 0
    assert main(["extend", "s.zarr", "all.csv", "--by", "code"]) == 0
    assert carried("s.zarr") == ["arm"]


def test_an_annotation_that_varies_is_refused():
    with pytest.raises(dsink.InputError, match="varies within a sample"):
        Clouds.from_table(CELLS.assign(kind=[*"BT"] * 8), by="code", annotations="kind")


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@needs_modes
@pytest.mark.parametrize("file_mode, store_mode", [(0o600, 0o700), (0o640, 0o750), (0o644, 0o755)])
@pytest.mark.parametrize(
    "private, command",
    [
        ("x.npy", "run x.npy --grid 4"),
        ("y.npy", "neighbors x.npy --against y.npy -k 1 --grid 4"),
        ("cost.npy", "run x.npy --cost cost.npy"),
        ("cost.npy", "index x.npy --points cost.npy"),
        ("pairs.npy", "paired x.npy --pairs pairs.npy --grid 4"),
        ("samples/P2.csv", "index samples --clouds"),
    ],
)
def test_a_store_is_no_more_readable_than_any_file_that_it_copies(private, command, file_mode, store_mode):
    for name, array in {"x": ROWS, "y": ROWS, "cost": 1 - np.eye(4), "pairs": [[0, 1]]}.items():
        np.save(name, array)
    read_by("files")
    os.chmod(private, file_mode)
    assert main([*command.split(), "--value", "independence", "-o", "s.zarr"]) == 0
    assert mode("s.zarr") == store_mode


@needs_modes
def test_private_rows_close_the_store_that_they_join_and_any_copy_of_it():
    np.save("new.npy", ROWS[2:])
    os.chmod("new.npy", 0o600)
    dsink.extend(dsink.pairwise(ROWS[:2], cost=dsink.Grid(4), out="s.zarr").path, "new.npy")
    dsink.Index.build(ROWS[:2], cost=dsink.Grid(4), out="i.zarr").add(np.load("new.npy", mmap_mode="r"))
    dsink.Index.open("i.zarr").save("copy.zarr")
    assert [mode(name) for name in ("s.zarr", "i.zarr", "copy.zarr")] == [0o700] * 3


@needs_modes
def test_another_group_does_not_count_as_the_files_own():
    os.mkdir("folder")
    Access(False, os.stat("folder").st_gid + 1).restrict("folder")
    assert mode("folder") == 0o700


@needs_modes
def test_a_replaced_file_keeps_its_mode_and_an_annotated_copy_takes_the_originals():
    anndata.AnnData(ROWS).write_h5ad("cells.h5ad")
    os.chmod("cells.h5ad", 0o600)
    for result in (
        dsink.pairwise("cells.h5ad", cost=dsink.Grid(4)),
        dsink.neighbors("cells.h5ad", k=1, cost=dsink.Grid(4)),
    ):
        result.export("copy.h5ad", annotate="cells.h5ad")
        result.export("list.csv", overwrite=True)
        os.chmod("list.csv", 0o660)
        result.export("list.csv", overwrite=True)
        assert (mode("copy.h5ad"), mode("list.csv")) == (0o600, 0o660)
        os.remove("copy.h5ad")


URL = "https://user:hun/ter@2@127.0.0.1/x.csv?sig=TOKEN"


@pytest.mark.parametrize(
    "call",
    [
        lambda: dsink.read(URL),
        lambda: dsink.read(URL.replace("user", "user" * 200)),
        lambda: Clouds.from_files(URL),
        lambda: Clouds.from_table(URL, by="code"),
        lambda: dsink.pairwise(ROWS, cost=URL),
        lambda: dsink.paired(ROWS, pairs=URL, cost=dsink.Grid(4)),
        lambda: dsink.pairwise(ROWS, cost=dsink.Grid(4)).export(URL),
        lambda: dsink.open(URL),
    ],
)
def test_no_error_holds_a_urls_password_or_query(call):
    with pytest.raises(dsink.InputError) as caught:
        call()
    assert not any(secret in f"{caught.value} {caught.value!r}" for secret in ("hun", "ter@", "TOKEN"))


@pytest.mark.parametrize(
    "words", [["run", URL, "-o", "s.zarr"], ["run", "x.npy", "--lam", URL], ["status", f"{URL}.toml"]]
)
def test_no_command_prints_them(words, capsys):
    assert main(["--verbose", *words]) == 2
    assert not any(secret in "".join(capsys.readouterr()) for secret in ("hun", "TOKEN"))
