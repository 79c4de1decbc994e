"""A small file that declares too much is refused from its shape, after a look at its first rows at most."""

import numpy as np
import pytest
import zarr

import dsink
from dsink.cli import main
from dsink.readers import lazy


@pytest.mark.parametrize(
    ("command", "shape", "cause"),
    [
        ("run BIG", (10**11, 16), "past the limit"),
        ("run BIG", (6 * 10**10, 16), "of memory"),
        ("run BIG --transpose", (16, 6 * 10**10), "of memory"),
        ("run BIG", (12 * 10**6, 16), "the limit is 4,000,000"),
        ("run BIG --tile 16", (10**6, 16), "use a larger tile"),
        ("run BIG", (10**7, 16), "is free"),
        ("run x.npy --against BIG --tile 1", (10**7, 16), "the limit is 4,000,000"),
        ("neighbors BIG -k 1 --tile 1", (10**7, 16), "the limit is 4,000,000"),
        ("paired x.npy --pairs BIG", (10**12, 2), "past the limit"),
        ("paired x.npy --pairs BIG --tile 8", (10**8, 2), "the limit is 4,000,000"),
        ("extend small.zarr BIG", (12 * 10**6, 16), "the limit is 4,000,000"),
        ("extend small.zarr BIG", (10**7, 16), "is free"),
    ],
)
def test_a_limit_is_checked_before_reading(tmp_path, monkeypatch, capsys, command, shape, cause):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.eye(16)[:3])
    dsink.pairwise("x.npy", cost=dsink.Grid(16), out="small.zarr")
    zarr.create_array("BIG.zarr", shape=shape, chunks=[min(length, 1000) for length in shape], dtype="i8", fill_value=1)
    read = []
    monkeypatch.setattr(lazy, "_read", lambda stored, index: read.append(index) or np.asarray(stored[index]))
    flags = [] if command.startswith("extend") else ["--grid", "16", "-o", "out.zarr"]
    assert main([*command.replace("BIG", "BIG.zarr").split(), *flags]) == 2
    assert cause in capsys.readouterr().err and len(read) <= 4 and not (tmp_path / "out.zarr").exists()


@pytest.mark.parametrize("sizes", ["100000000000 16 1", "1 100000000000 1", "16 16 100000000000000"])
def test_a_matrix_market_file_is_refused_by_its_first_line(tmp_path, sizes):
    (tmp_path / "x.mtx").write_text(f"%%MatrixMarket matrix coordinate real general\n{sizes}\n1 1 1\n")
    with pytest.raises(dsink.InputError, match="memory"):
        dsink.read(tmp_path / "x.mtx")
