"""Odd text, closed pipes, full disks and kills end in no traceback, and leave no litter."""

import errno
import io
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from xml.etree import ElementTree

import anndata
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import dsink
from dsink.analysis.annotated import h5ad_file
from dsink.analysis.outputs import staged
from dsink.cli import main
from tests.benchmarks.kills import PROCESSES
from tests.processes import command

pytestmark = pytest.mark.usefixtures("active_client")
COST = np.abs(np.subtract.outer(np.arange(6.0), np.arange(6.0)))
ROWS = np.random.default_rng(0).random((60, 6))
ODD_IDS = ["\x1b[2Jred", "a\0b", "bell\a\x9b\u202e", "x" * 100_000]
NOT_UTF_8 = os.fsdecode(b"caf\xe9")


@pytest.fixture(scope="module")
def matrix(client):
    return dsink.pairwise(ROWS, cost=COST, ids=[f"r{row}" for row in range(60)], tile=60, cluster=client)


@pytest.fixture(scope="module")
def graph(client):
    return dsink.neighbors(ROWS, k=40, cost=COST, tile=60, cluster=client)


@contextmanager
def files_limited_to(size):
    """A larger write fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("kind", "ending"),
    [("matrix", ending) for ending in ("h5ad", "npy", "csv.gz", "parquet", "svg")]
    + [("graph", ending) for ending in ("h5ad", "npz", "csv", "parquet")],
)
def test_a_failed_write_is_one_error_and_leaves_the_old_file(kind, ending, request, tmp_path):
    result = request.getfixturevalue(kind)
    write = result.plot if ending == "svg" else result.export
    path = tmp_path / f"{NOT_UTF_8}.{ending}"
    write(path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    # HDF5 writes at many moments, and last as it closes the file.
    for share in (0.05, 0.5, 0.99) if ending == "h5ad" else (0.5,):
        with pytest.raises(dsink.StoreError, match="File too large"), files_limited_to(int(share * len(before[path]))):
            write(path, overwrite=True)
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_hdf5_reads_back_what_a_full_disk_did_not_take(tmp_path):
    samples = SimpleNamespace(ids=lambda side: ["a", "b"], annotations=lambda side: None)
    numbers = np.arange(1.0, 100_000)
    with (
        pytest.raises(OSError, match="File too large"),
        files_limited_to(numbers.nbytes // 2),
        h5ad_file(tmp_path / "x.h5ad", samples, False, None) as (file, raise_if_failed),
    ):
        file["numbers"] = numbers
        file.flush()
        read_back = file["numbers"][:]
        raise_if_failed()
        read_back = None
    np.testing.assert_array_equal(read_back, numbers)


def die_while_writing(path):
    with staged(path) as temporary:
        temporary.write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)


def test_the_next_export_removes_what_a_killed_one_left_and_spares_a_live_one(matrix, tmp_path):
    process = PROCESSES.Process(target=die_while_writing, args=[tmp_path / "killed.csv"])
    process.start()
    process.join()
    assert len([*tmp_path.glob(".*/killed.csv")]) == 1
    with staged(tmp_path / "live.csv") as temporary:
        temporary.write_text("whole")
        matrix.export(tmp_path / "next.csv")
    assert sorted(os.listdir(tmp_path)) == ["live.csv", "next.csv"]


def test_an_npy_file_never_has_another_matrix_s_ids_beside_it(matrix, tmp_path):
    path = tmp_path / "d.npy"
    dsink.pairwise(ROWS[:2], ROWS[:2], cost=COST, ids=[*"ab"], y_ids=[*"cd"]).export(path)
    matrix.export(path, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["d.ids.csv", "d.npy"]
    assert pd.read_csv(tmp_path / "d.ids.csv")["id"].tolist() == [*matrix.row_ids]
    unnamed = dsink.pairwise(ROWS[:2], cost=COST)
    path.unlink()
    with pytest.raises(dsink.InputError, match=r"d\.ids\.csv exists"):
        unnamed.export(path)
    assert unnamed.export(path, overwrite=True) == [*tmp_path.iterdir()] == [path]


@pytest.mark.parametrize("kind", ["png", "npy", "parquet"])
def test_a_file_s_name_that_is_not_utf_8_becomes_an_id(kind, tmp_path):
    folder = tmp_path / NOT_UTF_8
    folder.mkdir()
    for row, name in enumerate((NOT_UTF_8, "café")):
        points, path = ROWS[row].reshape(3, 2), folder / f"{name}.{kind}"
        if kind == "png":
            Image.fromarray((255 * points).astype(np.uint8)).save(path)
        elif kind == "npy":
            np.save(path, points)
        else:
            path.write_bytes(pd.DataFrame(points, columns=[*"uv"]).to_parquet())
    result = dsink.pairwise(folder if kind == "png" else dsink.Clouds.from_files(folder), out=f"{folder}.zarr")
    assert [label.removesuffix(".png") for label in result.row_ids] == ["café", "caf\\xe9"]


@pytest.mark.parametrize("loaded_entries", [0, 1000])
def test_a_parquet_file_is_read_from_a_folder_whose_name_is_not_utf_8(loaded_entries, tmp_path, monkeypatch):
    monkeypatch.setattr("dsink.samples.source.MAX_LOADED_ENTRIES", loaded_entries)
    path = tmp_path / NOT_UTF_8 / "rows.parquet"
    path.parent.mkdir()
    path.write_bytes(pd.DataFrame({"masses": list(ROWS)}).to_parquet())
    np.testing.assert_array_equal(dsink.read(path), ROWS)


def test_so_is_a_list_of_pairs(tmp_path):
    path = tmp_path / f"{NOT_UTF_8}.parquet"
    path.write_bytes(pd.DataFrame({"row": [0, 2], "column": [1, 3]}).to_parquet())
    found = dsink.paired(ROWS, cost=COST, pairs=path).values
    np.testing.assert_array_equal(found, dsink.paired(ROWS, cost=COST, pairs=[(0, 1), (2, 3)]).values)


def test_odd_ids_are_escaped_wherever_they_are_shown_and_kept_in_the_data(tmp_path):
    result = dsink.pairwise(ROWS[:4], cost=COST, ids=ODD_IDS)
    result.plot(tmp_path / "d.svg")
    ElementTree.parse(tmp_path / "d.svg")
    for shown in ((tmp_path / "d.svg").read_text(), result._repr_html_()):
        assert "\\x1b[2Jred" in shown and "x" * 100 not in shown and shown.replace("\n", "").isprintable()
    for name in ("d.parquet", "d.h5ad"):
        result.export(tmp_path / name)
    assert [*pd.read_parquet(tmp_path / "d.parquet").index] == [*result.row_ids] == ODD_IDS
    assert [*anndata.read_h5ad(tmp_path / "d.h5ad").obs_names] == [label.replace("\0", "\\x00") for label in ODD_IDS]


@pytest.mark.parametrize("name", [ODD_IDS[0], ODD_IDS[2], ODD_IDS[3]], ids=["escape", "others", "long"])
@pytest.mark.parametrize("fault", ["negative", "repeated", "unknown bin", "cost's row"])
def test_messages_hold_no_control_character_and_no_flood(name, fault, tmp_path, capsys):
    bins = [name, "b", "c"]
    table, cost = pd.DataFrame(ROWS[:2, :3], [name, "other"], bins, copy=True), pd.DataFrame(COST[:3, :3], bins, bins)
    if fault == "negative":
        table.iloc[0, 0] = -1
    elif fault == "repeated":
        table = pd.DataFrame(0.0, [name, name], bins)
    elif fault == "unknown bin":
        table.columns = [name.upper(), "b", "c"]
    else:
        cost.columns = [*"abc"]
    table.to_csv(tmp_path / "x.csv")
    cost.to_csv(tmp_path / "cost.csv")
    assert main(["run", str(tmp_path / "x.csv"), "--cost", str(tmp_path / "cost.csv"), "-o", str(tmp_path / "o")]) == 2
    shown = capsys.readouterr().err
    assert len(shown) < 1500 and shown.replace("\n", "").isprintable()


@contextmanager
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stream:
        yield stream


def test_a_list_may_go_to_a_reader_that_stops_early(store):
    with pytest.warns(dsink.DsinkWarning):
        dsink.pairwise(ROWS, cost=COST, max_iter=1, tile=60, out=store)
    with closed_pipe() as stream:
        done = subprocess.run(command("status", store, "--flagged"), stdout=stream, stderr=subprocess.PIPE, timeout=300)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_closed_pipe_neither_stops_a_job_nor_hides_its_exit_code(store, tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", ROWS[:4])
    np.save(tmp_path / "cost.npy", COST)
    arguments = ["run", tmp_path / "x.npy", "--cost", tmp_path / "cost.npy", "--max-iter", 1, "-o", store]
    with closed_pipe() as stdout, closed_pipe() as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "stderr", stderr)
        assert main([*map(str, arguments)]) == 3
    assert dsink.status(store).state == "complete"


def test_output_that_cannot_be_saved_is_an_error(matrix, tmp_path, capsys, monkeypatch):
    class FullDisk(io.TextIOWrapper):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    with FullDisk((tmp_path / "out").open("wb")) as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        assert main(["status", matrix.path, "--json"]) == 1
    assert capsys.readouterr().err == "dsink: error: cannot write to standard output: No space left on device\n"
