"""Samples of points from tables and files, in Python and on the command line."""

from pathlib import Path

import anndata
import flowio
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import dsink
from dsink import Clouds
from dsink.cli import main

pytestmark = pytest.mark.filterwarnings("error::dsink.DsinkWarning")

RNG = np.random.default_rng(0)
MARKERS = ["CD4", "CD8", "CD3"]
CELLS = pd.DataFrame(RNG.normal(0, 40, (30, 3)).round(1), columns=MARKERS)
CELLS.insert(0, "patient", np.tile(["p10", "007", "Zoë"], 10))
CELLS["mass"] = RNG.uniform(0.5, 2, 30).round(2)
PATIENTS = dict([*CELLS.groupby("patient", sort=False)])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_patients(clouds, transform=lambda points: points):
    assert sorted(clouds.ids) == sorted(PATIENTS)
    for label, points in zip(clouds.ids, clouds.points, strict=True):
        np.testing.assert_allclose(points, transform(PATIENTS[label][MARKERS]), rtol=1e-6)


def annotated():
    obs = CELLS[["patient", "mass"]].rename(index=str)
    cells = anndata.AnnData(np.ones((30, 3)), obs, layers={"scaled": CELLS[MARKERS].to_numpy()})
    cells.obsm["X_pca"] = CELLS[MARKERS].to_numpy()
    return cells


def write_fcs(path, events, markers=MARKERS):
    """The markers, and then a clock."""
    events = np.column_stack([events, np.arange(len(events))])
    detectors = [f"FL{MARKERS.index(marker) + 1}-A" for marker in markers]
    with open(path, "wb") as file:
        flowio.create_fcs(file, events.ravel(), [*detectors, "Time"], [*markers, ""])


def fcs_folder():
    Path("fcs").mkdir()
    for turn, (label, cells) in enumerate(PATIENTS.items()):
        markers = np.roll(MARKERS, -turn).tolist() if label != "007" else MARKERS
        write_fcs(f"fcs/{label}.fcs", cells[markers], markers)
    return "fcs"


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("cells.csv", lambda name: CELLS.to_csv(name)),
        ("cells.csv", lambda name: CELLS.to_csv(name, sep=";", decimal=",", index=False, encoding="utf-8-sig")),
        ("cells.tsv.gz", lambda name: CELLS.to_csv(name, sep="\t", index=False)),
        ("cells.csv", lambda name: Path(name).write_text(f"Export\n\n{CELLS.to_csv(index=False)}\n", "utf-8")),
        ("cells.parquet", lambda name: CELLS.set_index("patient").to_parquet(name)),
        ("cells.xlsx", lambda name: CELLS.to_excel(name, index=False)),
        ("cells.h5ad:obsm/X_pca", lambda name: annotated().write_h5ad("cells.h5ad")),
    ],
)
def test_a_long_table_in_each_format(name, write):
    write(name)
    clouds = Clouds.from_table(name, by="patient", weights="mass")
    assert clouds.ids == [*PATIENTS]
    assert_patients(clouds)
    np.testing.assert_allclose(clouds.weights, [cells["mass"] for cells in PATIENTS.values()])


@pytest.mark.parametrize("rep", ["X_pca", "scaled"])
def test_an_anndata_in_memory(rep):
    assert_patients(Clouds.from_table(annotated(), by="patient", rep=rep))


def test_a_view_of_a_backed_sparse_anndata():
    cells = annotated()
    cells.X = sparse.csr_matrix(CELLS[MARKERS].to_numpy())
    cells.write_h5ad("cells.h5ad")
    backed = anndata.read_h5ad("cells.h5ad", backed="r")
    assert_patients(Clouds.from_table(backed, by="patient"))
    assert_patients(Clouds.from_table(backed[np.ones(30, bool)], by="patient"))


def test_a_wide_x_beside_embeddings_must_be_asked_for():
    cells = anndata.AnnData(np.ones((30, 201)), annotated().obs, obsm=annotated().obsm)
    with pytest.raises(dsink.InputError, match=r"rep=.*X_pca"):
        Clouds.from_table(cells, by="patient")
    assert Clouds.from_table(cells, by="patient", rep="X").points[0].shape == (10, 201)


def test_fcs_files_are_matched_by_marker_without_their_clock():
    clouds = Clouds.from_files(fcs_folder(), asinh=5)
    assert clouds.features == MARKERS
    assert_patients(clouds, lambda points: np.arcsinh(points / 5))
    assert Clouds.from_files("fcs", columns=["FL2-A", "CD4"]).features == ["FL2-A", "CD4"]
    with pytest.raises(dsink.InputError, match=r"asinh=5.0 and asinh=None"):
        dsink.distance(clouds[0], Clouds.from_files("fcs")[0], value="independence")


def test_a_faulty_file_is_named():
    write_fcs(f"{fcs_folder()}/zz.fcs", CELLS[MARKERS[:2]], MARKERS[:2])
    with pytest.raises(dsink.InputError, match=r'zz\.fcs differ.*lacks "CD3"'):
        Clouds.from_files("fcs")
    Path("fcs/zz.fcs").write_bytes(Path("fcs/p10.fcs").read_bytes()[:-50])
    with pytest.raises(dsink.InputError, match=r"zz\.fcs"):
        Clouds.from_files("fcs")


def test_a_folder_of_tables_leaves_out_what_describes_a_sample():
    Path("tables").mkdir()
    for age, (label, cells) in enumerate(PATIENTS.items()):
        cells.drop(columns="mass").assign(age=40.5 + age).to_csv(f"tables/{label}.csv", index=False)
    assert_patients(Clouds.from_files("tables"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("\n007,", "\n,", 1), 'line 3 of cells.csv has no "patient"'),
        (lambda text: text.replace("patient", "donor"), 'no column "patient"; give one of "donor"'),
        (lambda text: text + "p10,1,,3,1\n", r'point 10 \(line 32\) of sample 0 \("p10"\).* nan in .*"CD8"'),
        (lambda text: text + "p10,1,high,3,1\n", 'column 3 .* holds "high" on line 32'),
        (lambda text: text + "P10,1,2,3,1\n", '"p10", "P10" could be one sample or two'),
        (lambda text: text + f"Total,{','.join(map(str, CELLS.iloc[:, 1:].sum()))}\n", "row 31 .* is the sum"),
    ],
)
def test_a_faulty_table_is_refused_or_warned_of(change, message):
    Path("cells.csv").write_text(change(CELLS.to_csv(index=False, lineterminator="\n")), "utf-8")
    with pytest.raises((dsink.InputError, dsink.DsinkWarning), match=message):
        Clouds.from_table("cells.csv", by="patient")


def test_a_subsample_depends_only_on_its_points_and_the_seed():
    first, second = RNG.normal(size=(2, 50, 2))
    kept = Clouds([first], max_points=10).points[0]
    assert len(kept) == 10 and np.isin(kept, first).all()
    np.testing.assert_array_equal(Clouds([second, first], max_points=10).points[1], kept)
    assert not np.array_equal(Clouds([first], max_points=10, seed=1).points[0], kept)
    # A store can be resumed only while the same call draws the same points.
    assert Clouds([np.arange(20)], max_points=4).points[0].ravel().tolist() == [2, 3, 11, 13]


def test_a_subsample_keeps_heavy_points_and_the_total_mass():
    weights = np.r_[np.ones(99), 100]
    clouds = Clouds([np.arange(100)], weights=[weights], max_points=20)
    assert clouds.points[0][-1] == 99 and clouds.weights[0].sum() == pytest.approx(199)
    assert clouds.weights[0][-1] == pytest.approx(100, rel=0.3)


def test_the_command_line_and_a_job_file(active_client, capsys):
    annotated().write_h5ad("cells.h5ad")
    expected = dsink.pairwise(Clouds.from_table(CELLS, by="patient", weights="mass", max_points=8), cost="euclidean")
    flags = ["--by", "patient", "--weights", "mass", "--max-points", "8", "--metric", "euclidean"]
    assert main(["run", "cells.h5ad:obsm/X_pca", *flags, "-o", "table.zarr"]) == 0
    assert '3 samples ("p10", "007", "Zoë") of 8 points, with 3 features' in capsys.readouterr().err
    np.testing.assert_array_equal(dsink.open("table.zarr"), expected)

    Path("job.toml").write_text(f'input = "{fcs_folder()}"\nclouds = true\nasinh = 5\nout = "files.zarr"\n')
    assert main(["run", "job.toml"]) == 0
    write_fcs("fcs/new.fcs", PATIENTS["007"][MARKERS])
    assert main(["extend", "files.zarr", "fcs", "--clouds"]) == 0
    extended = dsink.open("files.zarr")
    assert [*extended.row_ids] == ["007", "Zoë", "p10", "new"]
    np.testing.assert_allclose(extended[3, :3], extended[0, :3], rtol=2e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--clouds"),
        (["--asinh", "5"], "--asinh applies only to samples of points"),
        (["--clouds", "--grid", "3"], "--grid applies only to histograms"),
        (["--clouds", "--by", "patient"], "keep one"),
        (["--clouds", "--max-points", "0"], "max_points must be a whole number"),
    ],
)
def test_flags_that_do_not_fit_are_refused(active_client, capsys, flags, message):
    assert main(["run", fcs_folder(), *flags, "-o", "out.zarr"]) == 2
    assert message in capsys.readouterr().err and not Path("out.zarr").exists()
