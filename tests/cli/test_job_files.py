"""Job files, through the command line."""

import inspect
import json
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import dsink
from dsink.cli import main
from dsink.cli.jobfile import read_job
from dsink.problem.cluster_tables import Address, Local, Slurm
from tests.processes import DIGITS
from tests.services import ROOT


@pytest.fixture
def job(tmp_path, digits, monkeypatch):
    """Writes a job file beside x.npy, in a folder that is not the current one."""
    folder = tmp_path / "my jobs"
    folder.mkdir()
    np.save(folder / "x.npy", digits[:12].reshape(12, 64))
    monkeypatch.chdir(tmp_path)

    def write(text, start='input = "x.npy"\nout = "out.zarr"\n', **options):
        (folder / "job.toml").write_text(start + text, **{"encoding": "utf-8"} | options)
        return "my jobs/job.toml"

    return write


def test_a_job_file_gives_what_the_same_arguments_do(job, digits, capsys, tmp_path):
    points = np.random.default_rng(0).random((64, 2))
    np.savez("my jobs/more.npz", points=points, others=digits[12:15].reshape(3, 64))
    name = job(
        'against = "more.npz:others"\npoints = "more.npz:points"\nmetric = "cityblock"\nlam = 5\nmax-iter = 900\n'
        "[cluster]\nworkers = 1\n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    assert main(["run", name]) == 0
    cost = dsink.Points(points, "cityblock")
    expected = dsink.pairwise(digits[:12], digits[12:15], cost=cost, lam=5, workers=1).to_numpy()
    np.testing.assert_array_equal(dsink.open("my jobs/out.zarr").to_numpy(), expected)
    assert [path.name for path in tmp_path.iterdir()] == ["my jobs"]
    assert main(["resume", name]) == 0
    capsys.readouterr()
    assert main(["status", name, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["state"] == "complete"


def test_a_flag_overrides_its_key_even_with_the_default_value(job):
    name = job('grid = [8, 8]\nvalue = "objective"\noverwrite = true\n[cluster]\naddress = "tls://127.0.0.1:1"\n')
    flags = ["run", name, "--workers", "1", "-o", "here.zarr"]
    assert main([*flags, "--value", "sinkhorn"]) == 0
    assert dsink.open("here.zarr").value == "sinkhorn"
    assert main([*flags, "--overwrite=false"]) == 2
    assert main(flags) == 0
    assert dsink.open("here.zarr").value == "objective"


def test_every_flag_that_names_a_file_is_relative_to_the_job_file(job, tmp_path):
    from dsink.cli.sources import Sources

    described = [
        field.name
        for field in fields(Sources)
        if inspect.getdoc(Sources).split(f"\n{field.name}\n")[1].strip().startswith(("A file", "A second collection"))
    ]
    assert {"against", "cost", "points"} <= {*described}
    found = read_job(job("".join(f'{name} = "a/b"\n' for name in described)))
    assert {Path(found[name]) for name in described} == {tmp_path / "my jobs/a/b"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lamda = 3\ncolour = 1", "'lamda' (did you mean 'lam'?), 'colour'"),
        ('lam = "nine"', "lam in my jobs/job.toml is wrong"),
        ("grid = '8x8'\nlam = -1", "lam must be a positive"),
        ('value = "distance"', "value in my jobs/job.toml is wrong"),
        ("max_iter = 5\nmax-iter = 6", "gives a key twice"),
        ("grid = 8x8", "not valid TOML"),
        ("metric = \N{LEFT DOUBLE QUOTATION MARK}cosine\N{RIGHT DOUBLE QUOTATION MARK}", "straight quotes"),
        ("[cluster]\nlam = 3", "move it above"),
        ('[cluster]\nkind = "pbs"', "one of local, address, slurm"),
        ("[cluster]\ncores = 4", "unknown key in [cluster] of my jobs/job.toml (kind = \"local\"): 'cores'"),
        ('[cluster]\nkind = "slurm"\ncores = 4', "needs memory"),
        ('[cluster]\nkind = "slurm"\ncores = 0\nmemory = "4GB"', "cores in [cluster]"),
        ('grid = "8x8"\n[cluster]\naddress = "tls://127.0.0.1:1"\ntls_cert = "absent.crt"', "no file"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(job, capsys, tmp_path, text, message):
    assert main(["run", job(text)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "my jobs/out.zarr").exists()


def test_a_file_that_cannot_be_a_job_is_refused(job, capsys):
    for name, message in (
        (lambda: "absent.toml", "cannot read the job file"),
        (lambda: job("", encoding="utf-16"), "save it as UTF-8"),
        (lambda: job("", start='out = "out.zarr"'), "names no collection"),
        (lambda: job("", start='input = "x.npy"'), "--out"),
    ):
        assert main(["run", name()]) == 2
        assert message in capsys.readouterr().err


def test_a_time_needs_no_quotes(job, tmp_path):
    cluster = read_job(job('[cluster]\nkind = "slurm"\ncores = 1\nmemory = "1GB"\nwalltime = 01:30:00'))["cluster"]
    assert (cluster.walltime, cluster.logs) == ("01:30:00", str(tmp_path / "my jobs/dsink-logs"))


@pytest.mark.parametrize(("name", "kind"), [("digits", Local), ("remote", Address), ("slurm", Slurm)])
def test_the_examples_run(name, kind, digits, tmp_path):
    example = ROOT / "jobs" / f"{name}.toml"
    assert isinstance(read_job(str(example))["cluster"], kind)
    assert DIGITS.samefile(read_job(str(example))["input"].rpartition(":")[0])
    for folder in ("jobs", "dsink/data"):  # a clone with fewer digits
        (tmp_path / folder).mkdir(parents=True)
    np.savez(tmp_path / "dsink/data/digits.npz", images=digits[:12])
    copy, store = shutil.copy(example, tmp_path / "jobs"), tmp_path / "digits.zarr"
    assert main(["run", copy, "--workers", "1", *(["-o", str(store)] if kind is Address else [])]) == 0
    assert dsink.open(store).shape == (12, 12)
