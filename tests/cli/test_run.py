import json
import re
import subprocess
import sys

import numpy as np
import pytest

import dsink
from dsink.cli import main
from tests.problems import assert_promise, true_matrix

LINE = np.abs(np.subtract.outer(np.arange(6.0), np.arange(6.0)))
ROWS = np.random.default_rng(0).integers(1, 9, (4, 6))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", rows=ROWS, columns=ROWS.T, images=ROWS[:, None], line=np.arange(6.0), cost=LINE)
    with client.as_current():
        yield


def cli(line):
    return main(line.split())


@pytest.mark.parametrize(
    ("arguments", "cost"),
    [
        ("data.npz:images", LINE),
        ("data.npz:images --metric sqeuclidean", LINE**2),
        ("data.npz:rows --grid 6x1 --spacing 2x1", 2 * LINE),
        ("data.npz:rows --cost data.npz:cost", LINE),
        ("data.npz:columns --against data.npz:columns --transpose --points data.npz:line", LINE),
    ],
)
def test_each_way_to_give_a_cost(arguments, cost, capsys):
    assert cli(f"run {arguments} --reg 0.5 -o out.zarr") == 0
    assert_promise(dsink.open("out.zarr").to_numpy(), true_matrix(ROWS, cost, 0.5), cost)
    assert re.search(r"100% .* pairs/s", capsys.readouterr().err)


def test_flagged_pairs_exit_3_and_are_listed_until_a_resume_solves_them(capsys):
    assert cli("run data.npz:images --max-iter 1 --tile 2 -o out.zarr") == 3
    assert capsys.readouterr().err.count("warning") == 1
    assert cli("status out.zarr --json --flagged") == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["tiles_done"], status["tiles_total"]) == ("complete", 3, 3)
    assert status["pairs_failed"] == len(status["flagged"]) and [0, 1, "not converged"] in status["flagged"]
    assert cli("resume out.zarr --max-iter 500") == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run data.npz -o out.zarr", "data.npz:NAME, from: rows, columns"),
        ("run data.npz:nope -o out.zarr", "has no array 'nope'"),
        ("run data.npz:rows -o out.zarr", "--grid"),
        ("run data.npz:rows --grid 2by3 -o out.zarr", "such as 28x28"),
        ("run data.npz:rows --grid 6 --features -o out.zarr", "keep one"),
        ("run data.npz:images --metric taxicab -o out.zarr", "choose from euclidean"),
        ("run data.npz:images --lam nine -o out.zarr", "--lam"),
        ("run data.npz:images --lam -1 -o out.zarr", "lam must be"),
        ("run data.npz:images", "--out"),
        ("run data.npz:images -o .", "not a dsink store"),
        ("status out.zarr", "no dsink store"),
        ("resume out.zarr", "no dsink store"),
    ],
)
def test_a_mistake_gives_one_message_and_exit_2(line, message, capsys, tmp_path):
    assert cli(line) == 2
    errors = capsys.readouterr().err
    assert errors.count("dsink: error:") == 1 and message in errors
    assert [path.name for path in tmp_path.iterdir()] == ["data.npz"]


def test_verbose_logs_a_jobs_steps(capsys):
    assert cli("run data.npz:images -o out.zarr --verbose") == 0
    assert re.search(r"DEBUG dsink\S+: claiming \S+out.zarr for 4 x 4 pairs", capsys.readouterr().err)


def test_help_loads_nothing_heavy():
    heavy = "dask", "zarr", "numba", "cupy", "scipy", "numpy"
    code = f"import sys, dsink.cli; dsink.cli.main(['--help']); print(set({heavy}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("set()\n")
