"""Files that were once misread in silence. Each must give the right values, or name the option that does."""

from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scanpy
import scipy.io

import dsink
from dsink.cli import main
from tests.readers.advice import advised, read_and_listen

CASES = Path(__file__).parent / "cases"


def csv(name, **options):
    return pd.read_csv(CASES / name, **options)


def feature_counts(name):
    return csv(name, sep="\t", comment="#").filter(like=".bam").T


def anndata_element(name, place):
    with h5py.File(CASES / name) as file:
        return anndata.io.read_elem(file[place]).toarray()


def vectors(name, width):
    return [[float(cell) for cell in line.split()[-width:]] for line in (CASES / name).read_text().splitlines()[1:]]


# The file, the options, the flag whose advice must be followed, a word that must be said, and the right values.
READINGS = [
    (
        "10x-h5/two_genomes.h5:human",
        {},
        None,
        "",
        lambda: scanpy.read_10x_h5(CASES / "10x-h5/two_genomes.h5", genome="human").X.toarray(),
    ),
    (
        "10x-renamed/counts",
        {},
        None,
        "",
        lambda: scipy.io.mmread(CASES / "10x-renamed/counts/counts.mtx", spmatrix=False).T.toarray(),
    ),
    (
        "10x-renamed/suffix",
        {"transpose": True},
        None,
        "",
        lambda: scipy.io.mmread(CASES / "10x-renamed/suffix/matrix_A.mtx", spmatrix=False).T.toarray(),
    ),
    (
        "axis/falling.csv",
        {"transpose": True},
        "id-column",
        "Wavenumber",
        lambda: csv("axis/falling.csv", index_col=0).T,
    ),
    ("axis/x_y1.csv", {"transpose": True}, "id-column", '"x"', lambda: csv("axis/x_y1.csv", index_col=0).T),
    ("axis/sieves.csv", {}, None, "", lambda: csv("axis/sieves.csv", index_col=0)),
    (
        "annotations/one_exon.txt",
        {"transpose": True},
        "drop-columns",
        "Length",
        lambda: feature_counts("annotations/one_exon.txt"),
    ),
    (
        "annotations/many_exons.txt",
        {"transpose": True},
        "drop-columns",
        "Length",
        lambda: feature_counts("annotations/many_exons.txt"),
    ),
    ("annotations/shared.tsv", {"drop_columns": "label"}, None, "numOtus", None),
    (
        "annotations/shared.tsv",
        {"columns": "Otu*"},
        None,
        "",
        lambda: csv("annotations/shared.tsv", sep="\t").iloc[:, 3:],
    ),
    ("first-row/name_first.vec", {}, None, "", lambda: vectors("first-row/name_first.vec", 10)),
    ("first-row/short_first.csv", {}, None, "line 1", None),
    (
        "ids-as-mass/label_second.csv",
        {},
        "drop-columns",
        "label",
        lambda: csv("ids-as-mass/label_second.csv").iloc[:, 2:],
    ),
    ("ids-as-mass/saved_twice.csv", {}, None, "", lambda: csv("ids-as-mass/saved_twice.csv").iloc[:, 2:]),
    ("ids-as-mass/plot_plover.csv", {}, None, "", lambda: csv("ids-as-mass/plot_plover.csv", index_col=0)),
    ("matlab/documents.mat", {}, None, "cell arrays", None),
    ("matlab/documents.mat:BOW_X", {}, None, "", lambda: [[1, 2, 1, 2], [3, 3, 2, 2], [1, 3, 2, 1]]),
    (
        "old-anndata/before_0_7.h5ad:raw",
        {},
        None,
        "",
        lambda: anndata.read_h5ad(CASES / "old-anndata/before_0_7.h5ad").raw.X.toarray(),
    ),
    ("old-anndata/v0_7.zarr", {}, None, "", lambda: anndata.read_zarr(CASES / "old-anndata/v0_7.zarr").X.toarray()),
    (
        "old-anndata/no_index_attribute.h5ad:raw",
        {},
        None,
        "",
        lambda: anndata_element("old-anndata/no_index_attribute.h5ad", "raw/X"),
    ),
    ("mass-as-ids/name.csv", {}, "columns", '"name"', lambda: csv("mass-as-ids/name.csv")),
    (
        "mass-as-ids/words.parquet",
        {},
        "columns",
        '"word"',
        lambda: pd.read_parquet(CASES / "mass-as-ids/words.parquet"),
    ),
    ("mass-as-ids/weights.csv", {}, "columns", '"word"', lambda: csv("mass-as-ids/weights.csv", index_col=0)),
    ("totals/crosstab.csv", {}, None, "All", lambda: [[1, 4, 2], [5, 0, 1], [2, 2, 6]]),
    ("totals/first.csv", {}, None, "Total", lambda: [[1, 2, 3], [4, 5, 6], [7, 8, 1]]),
    ("word-vectors/three_dimensions.vec", {}, None, "", lambda: vectors("word-vectors/three_dimensions.vec", 3)),
    ("word-vectors/space.vec", {}, None, "", lambda: vectors("word-vectors/space.vec", 10)),
]


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
@pytest.mark.parametrize("name, options, flag, word, expected", READINGS, ids=[case[0] for case in READINGS])
def test_a_file_gives_its_values(name, options, flag, word, expected):
    table, said = read_and_listen(f"{CASES}/{name}", **options)
    assert word in said if word else not said
    if flag:
        table, _ = read_and_listen(f"{CASES}/{name}", **options, **advised(said, flag))
    if expected:
        np.testing.assert_allclose(table, expected(), rtol=1e-12)


@pytest.mark.parametrize(
    "arguments, distance, report",
    [
        ("ids-as-coordinates/rows.csv --points ids-as-coordinates/headed.csv", 0.5, "4 points"),
        ("ids-as-coordinates/rows.csv --points ids-as-coordinates/nodes.vec", 0.5, "of 8 coordinates"),
        ("hash-header/rows.csv --cost hash-header/cost.csv", 1, 'cost.csv: 3 rows ["home", "near", ...] of 3 costs'),
        ("xarray/packed.zarr:s --grid 4", 3, "2 histograms"),
    ],
)
def test_a_job_gives_its_distance(arguments, distance, report, store, active_client, monkeypatch, capsys):
    monkeypatch.chdir(CASES)
    assert main(["run", *arguments.split(), "--value", "emd", "-o", str(store)]) == 0
    assert dsink.open(store)[0, 1] == pytest.approx(distance)
    assert report in capsys.readouterr().err
