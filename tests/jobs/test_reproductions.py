"""The reproductions, on small data."""

import hashlib
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pandas as pd
import pytest

import dsink
from jobs import single_cell
from jobs.common import Download
from jobs.paper import __main__ as paper
from jobs.paper import classification, gap, iterations, speed
from jobs.paper.data import Digits, synthetic
from tests.processes import DIGITS


@pytest.fixture
def served(tmp_path):
    """A folder, and its address on a loopback server."""
    folder = tmp_path / "served"
    folder.mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """No test may fall back on a real host, or send a loopback request to a proxy."""
    monkeypatch.setattr(paper, "MNIST", None)
    monkeypatch.setattr(single_cell, "CELLS", None)
    monkeypatch.setenv("no_proxy", "*")


def test_the_paper_downloads_runs_and_resumes(tmp_path, served, client, monkeypatch, capsys):
    folder, address = served
    data = np.load(DIGITS)
    chosen = np.flatnonzero(data["labels"] < 3)[:60]
    np.savez(folder / "mnist.npz", x_train=data["images"][chosen], y_train=data["labels"][chosen])
    digest = hashlib.sha256((folder / "mnist.npz").read_bytes()).hexdigest()
    monkeypatch.setattr(paper, "MNIST", Download(f"{address}/mnist.npz", digest))
    for module, smaller in (
        (gap, {"SIDE": 5, "LAMS": (50, 100)}),
        (iterations, {"PAIRS": 1, "LAMS": (1, 9, 20)}),
        (classification, {"PENALTIES": (100,), "BANDWIDTHS": classification.BANDWIDTHS[::3]}),
    ):
        for name, constant in smaller.items():
            monkeypatch.setattr(module, name, constant)
    monkeypatch.setattr(speed, "synthetic", lambda bins, count: synthetic(bins, 2))
    out = tmp_path / "out"
    arguments = f"--digits 48 --emd-digits 40 --repeats 1 --most-bins 64 --cluster {client.scheduler.address}".split()
    arguments += ["--out", str(out), "--lams", "5", "9"]

    assert paper.main(arguments) == 0
    report = (out / "report.md").read_text("utf-8")
    assert all(f"## {title}" in report and (out / f"{name}.png").exists() for name, title in paper.TITLES.items())
    trials = sorted(out.glob("results/classification/*"))
    assert len(trials) == 4 * (7 + 6)
    assert np.mean([json.loads(path.read_text())["error"] for path in trials if "sinkhorn" in path.name]) < 0.2
    counts = [json.loads((out / f"results/iterations/64-{lam}.json").read_text()) for lam in (1, 9, 20)]
    assert counts == sorted(set(counts))

    (folder / "mnist.npz").unlink()
    trials[0].unlink()
    capsys.readouterr()
    assert paper.main(arguments) == 0
    assert capsys.readouterr().err.count("computing") == 1
    assert (out / "report.md").read_text("utf-8") == report

    assert paper.main([*arguments, "--data", str(DIGITS), "--only", "gap"]) == 2
    assert "results for other data" in capsys.readouterr().err


def test_a_bad_download_is_not_kept(tmp_path, served):
    folder, address = served
    (folder / "cut.npz").write_bytes(b"half")
    with pytest.raises(dsink.InputError, match=r"did not arrive whole.*--data"):
        Download(f"{address}/cut.npz", hashlib.sha256(b"half and half").hexdigest()).into(tmp_path / "out")
    with pytest.raises(dsink.InputError, match=r"404.*--data"):
        Download(f"{address}/gone.npz", "").into(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_digits_are_cropped_to_their_centre(tmp_path):
    image = np.arange(28 * 28)
    np.savez(tmp_path / "flat.npz", images=[image], labels=[7])
    assert (Digits.load(tmp_path / "flat.npz").images[0] == image.reshape(28, 28)[4:24, 4:24]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "absent.npz"], "No such file"),
        (["--data", __file__], "cannot be read as a .npz file"),
        (["--data", str(DIGITS)], "lower --digits"),
        (["--data", str(DIGITS), "--digits", "30"], "raise --digits"),
        (["--most-bins", "10"], "start at 64"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, capsys, arguments, message):
    assert paper.main([*arguments, "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_cells_cluster_alike_from_a_table_and_from_counts(tmp_path, client, capsys):
    rng, lines = np.random.default_rng(0), np.repeat(["HCT", "Hela", "K562"], 6)
    counts = rng.poisson(np.repeat(rng.gamma(0.5, 40, (3, 30)), 6, axis=0) + 0.5)
    np.savez(tmp_path / "cells.npz", counts=counts, labels=lines)
    table = pd.DataFrame(np.log2(counts.T + 1), columns=[f"Cell_{k}_{line}" for k, line in enumerate(lines)])
    table.to_csv(tmp_path / "cells.csv.gz")
    table.to_csv(tmp_path / "semicolons.csv", sep=";")

    def run(name):
        out, cluster = tmp_path / f"{name}.out", client.scheduler.address
        return single_cell.main(["--data", str(tmp_path / name), "--out", str(out), "--cluster", cluster])

    assert run("cells.npz") == run("cells.csv.gz") == 0
    first, second = ((tmp_path / f"{name}.out/report.md").read_text() for name in ("cells.npz", "cells.csv.gz"))
    assert first == second
    silhouette, rand = map(float, first.splitlines()[2].split("|")[2:4])
    assert silhouette > 0.8
    assert rand == 1
    assert run("semicolons.csv") == 2
    assert "needs commas" in capsys.readouterr().err
