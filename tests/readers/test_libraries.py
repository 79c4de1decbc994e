"""Files that other libraries wrote give what those libraries read from them."""

import json
from pathlib import Path

import anndata
import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scanpy
import scipy.io
import xarray
import zarr
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

import dsink
from tests.readers.advice import read_and_listen

pytestmark = pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning", "ignore:.*(Zarr|Moving element)")

VALUES = np.array([[0.25, 0, 1.5, 2], [1, 2.75, 0, 0.5], [0, 1, 3, 0.25]])
IDS = ["p", "q", "r"]
BINS = [400.5, 410.0, 425.0, 430.0]
PBMC = Path(scanpy.__file__).parent / "datasets" / "10x_pbmc68k_reduced.h5ad"
needs_old_file = pytest.mark.skipif(not PBMC.exists(), reason="only older releases of Scanpy include this file")


@needs_old_file
def test_a_file_from_before_anndata_0_7():
    cells = anndata.read_h5ad(PBMC)
    raw = dsink.read(f"{PBMC}:raw")
    assert (raw.row_names, raw.column_names) == ([*cells.obs_names], [*cells.raw.var_names])
    np.testing.assert_array_equal(raw, cells.raw.X.toarray())
    np.testing.assert_array_equal(dsink.read(f"{PBMC}:varm/PCs"), cells.varm["PCs"])
    with pytest.raises(dsink.InputError, match=r"raw counts: 10x_pbmc68k_reduced.h5ad:raw\. If each"):
        dsink.pairwise(PBMC, cost=dsink.Grid(765))
    with pytest.raises(dsink.InputError, match=r"from: X, raw, obsm/X_pca, obsm/X_umap, varm/PCs$"):
        dsink.read(f"{PBMC}:counts")


@needs_old_file
def test_such_a_file_can_be_annotated(client, tmp_path):
    raw = dsink.read(f"{PBMC}:raw")
    result = dsink.pairwise(raw, cost=dsink.Grid(765), value="independence", cluster=client)
    result.export(tmp_path / "out.h5ad", annotate=PBMC, key="ot")
    with pytest.raises(dsink.InputError, match="already has obsp/distances"):
        result.export(tmp_path / "other.h5ad", annotate=PBMC, key="distances")
    cells = anndata.read_h5ad(tmp_path / "out.h5ad")
    np.testing.assert_array_equal(cells.obsp["ot"], result.to_numpy())
    np.testing.assert_array_equal(cells.raw.X.toarray(), raw)


def spectra():
    return xarray.DataArray(VALUES, {"sample": IDS, "nm": BINS}, name="counts")


def assert_spectra(table):
    assert (table.row_names, table.column_names) == (IDS, [*map(str, BINS)])
    np.testing.assert_allclose(table, VALUES, atol=1e-9)


@pytest.mark.parametrize("encoding", [{}, {"dtype": "int16", "scale_factor": 0.25, "add_offset": -3, "_FillValue": -1}])
@pytest.mark.parametrize("kind", ["zarr 2", "zarr 3", "nc", "h5"])
def test_what_xarray_wrote(kind, encoding, tmp_path):
    def write(array, path, **options):
        if kind.startswith("zarr"):
            array.to_dataset().to_zarr(path, zarr_format=int(kind[-1]), encoding={"counts": {**encoding}}, **options)
        else:
            array.to_netcdf(path, engine="h5netcdf", encoding={"counts": {**encoding}}, **options)
        return path

    suffix = kind.split()[0]
    path = write(spectra(), tmp_path / f"a.{suffix}")
    for source in [path, f"{path}:counts", *[path / "counts"] * (suffix == "zarr")]:
        assert_spectra(dsink.read(source))
    assert_spectra(dsink.read(write(spectra().T, tmp_path / f"b.{suffix}", group="run"), transpose=True))
    gaps = write(spectra().where(VALUES != 3), tmp_path / f"c.{suffix}")
    with pytest.raises(dsink.InputError, match=r'row 2 \("r"\) of x has nan in bin 2'):
        dsink.pairwise(gaps, cost=dsink.Grid(4))


def test_packing_without_dimensions_and_a_fill_value_of_zero(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["counts"] = (VALUES * 4 + 8).astype(np.uint8)
        file["counts"].attrs.update(scale_factor=0.25, add_offset=-2)
    np.testing.assert_array_equal(dsink.read(tmp_path / "a.h5"), VALUES)
    group = zarr.open_group(tmp_path / "a.zarr", zarr_format=2)
    group.create_array("counts", data=VALUES, attributes={"_ARRAY_DIMENSIONS": ["row", "bin"]})
    group.create_array("other", data=np.arange(3))
    np.testing.assert_array_equal(dsink.read(tmp_path / "a.zarr"), VALUES)


def test_a_data_array_is_matched_by_its_coordinates(client):
    assert_spectra(dsink.read(spectra().to_dataset()))
    expected = dsink.pairwise(VALUES, cost=dsink.Points(BINS), value="emd", cluster=client).to_numpy()
    line = spectra().nm[::-1]
    for cost in dsink.Points(line), abs(line - line.rename(nm="to")):
        result = dsink.pairwise(spectra(), cost=cost, value="emd", cluster=client)
        assert [*result.row_ids] == IDS
        np.testing.assert_allclose(result.to_numpy(), expected, rtol=1e-5, atol=1e-6)


def cell_array(*cells):
    array = np.empty(len(cells), object)
    for at, cell in enumerate(cells):
        array[at] = cell
    return array


def test_matlab_cells_and_structs(tmp_path):
    records = np.array([(row, name) for row, name in zip(VALUES, IDS, strict=True)], [("counts", "O"), ("name", "O")])
    variables = {"rows": cell_array(*VALUES), "run": {"inner": {"table": VALUES}, "note": "text"}, "each": records}
    scipy.io.savemat(tmp_path / "a.mat", variables | {"ragged": cell_array([1, 2], [1, 2, 3]), "ids": cell_array(*IDS)})
    for name in "rows", "run.inner.table", "each.counts":
        np.testing.assert_array_equal(dsink.read(f"{tmp_path}/a.mat:{name}"), VALUES)
    assert read_and_listen(tmp_path / "a.mat")[1].endswith("from: rows, run.inner.table, each.counts, ragged")
    assert "cells differ in size" in read_and_listen(f"{tmp_path}/a.mat:ragged")[1]
    scipy.io.savemat(tmp_path / "b.mat", {"table": VALUES, "ids": cell_array(*IDS), "settings": {"gain": 2}})
    table, said = read_and_listen(tmp_path / "b.mat")
    assert (table.data.tolist(), said) == (VALUES.tolist(), "")


def test_a_matlab_table_of_cells_and_a_table_beside_a_number(tmp_path):
    for variables in {"cells": VALUES.astype(object)}, {"table": VALUES, "rows": 3}:
        scipy.io.savemat(tmp_path / "a.mat", variables)
        assert dsink.read(tmp_path / "a.mat").data.tolist() == VALUES.tolist()


def test_matlab_73_cells_and_structs(tmp_path):
    with h5py.File(tmp_path / "m.mat", "w", userblock_size=512) as file:

        def put(name, values, kind="double", **options):
            file.create_dataset(name, data=values, **options).attrs["MATLAB_class"] = np.bytes_(kind)
            return file[name].ref

        put(
            "rows", [[put(f"#refs#/{at}", row[:, None])] for at, row in enumerate(VALUES)], "cell", dtype=h5py.ref_dtype
        )
        put("run/table", VALUES.T)
        file["run"].attrs["MATLAB_class"] = np.bytes_("struct")
    with open(tmp_path / "m.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    for name in "rows", "run.table":
        np.testing.assert_array_equal(dsink.read(f"{tmp_path}/m.mat:{name}"), VALUES)


def test_a_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.create_sheet("notes").append(["Read me"])
    for row in [["Survey of 2024"], [], [None, "site", "a", "b"], [None, "007", 1.234, 0], [None, "010", 2, 1e-7]]:
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    table, said = read_and_listen(tmp_path / "a.xlsx")
    assert (table.row_names, table.data.tolist(), said) == (["007", "010"], [[1.234, 0], [2, 1e-7]], "")
    workbook["notes"].append([4, 1])
    workbook.save(tmp_path / "a.xlsx")
    assert "holds 2 sheets" in read_and_listen(tmp_path / "a.xlsx")[1]
    assert dsink.read(f"{tmp_path}/a.xlsx:notes", header="none").data.tolist() == [[4, 1]]


@pytest.mark.parametrize("name, sizes", [("a.vec", "5 3\n"), ("a.txt", "5 3\n"), ("a.vec", ""), ("a.txt.gz", "")])
def test_any_word_can_have_a_vector(saved, name, sizes):
    words = ["name", "#", ". . .", "2024", "route 66"]
    vectors = [[0.5, -1.5, 0.25], [1, 2, 3], [1, 0.5, -2], [0, 1, 1e-3], [2, 2, 1]]
    text = sizes + "".join(f"{word} {' '.join(map(str, row))} \n" for word, row in zip(words, vectors, strict=True))
    table, said = read_and_listen(saved(text, name))
    assert (table.row_names, table.data.tolist(), said) == (words, vectors, "")
    for damaged in "cat 0.5 1\n", "cat 0.5 1 2 3\n":
        assert "is not a word and 3 numbers" in read_and_listen(saved(text + damaged, name))[1]


@pytest.mark.parametrize("words", [["a", '"a"', "'=", "="], ["3", "1", "2", "0"], ["1990", "of", "a", "to"]])
def test_words_are_kept_as_they_are_written(saved, words):
    table, said = read_and_listen(saved("".join(f"{word} 0.5 -1.5 0.25\n" for word in words), "a.vec"))
    assert (table.row_names, table.shape, said) == (words, (4, 3), "")


def test_word_vectors_that_were_cut_short(saved):
    with pytest.raises(dsink.InputError, match="announcing 9 words"):
        dsink.read(saved("9 2\na 1 2\nb 2 1\n", "a.vec"))


def test_10x_lists_under_other_names(saved, tmp_path):
    scipy.io.mmwrite(tmp_path / "umi.mtx", sparse.coo_array(VALUES.T))
    saved("p\nq\nr\n", "columns.txt")
    saved("g1\ng2\ng3\ng4\n", "rows")
    table, said = read_and_listen(tmp_path)
    assert table is None and "columns.txt" in said and "--transpose" in said
    assert (dsink.read(tmp_path, transpose=True).shape, dsink.read(tmp_path, rows=":").shape) == ((3, 4), (4, 3))
    saved("p\nq\nr\n", "S1.Barcodes.txt.gz")
    saved("g1,A\ng2,B\ng3,C\ng4,D\n", "S1.genes.csv")
    table, _ = read_and_listen(tmp_path)
    assert (table.row_names, table.column_names[0], np.asarray(table).tolist()) == (IDS, "g1", VALUES.tolist())


@pytest.mark.parametrize(
    "matrix, cells, genes, values",
    [
        ("matrix.mtx", "cells.tsv", "genes.tsv", VALUES.T),
        ("cells_x_genes.mtx", "cells_x_genes.barcodes.txt", "cells_x_genes.genes.txt", VALUES),
    ],
)
def test_cells_become_rows_whichever_way_they_are_stored(saved, tmp_path, matrix, cells, genes, values):
    scipy.io.mmwrite(tmp_path / matrix, sparse.coo_array(values))
    saved("p\nq\nr\n", cells)
    saved("g1\ng2\ng3\ng4\n", genes)
    table, said = read_and_listen(tmp_path)
    assert not said
    np.testing.assert_array_equal(table, VALUES)


def test_the_lists_of_an_expression_atlas_are_named(saved, tmp_path):
    scipy.io.mmwrite(tmp_path / "E.mtx", sparse.coo_array(VALUES.T))
    saved("p\nq\nr\n", "E.mtx_cols")
    saved("g1\ng2\ng3\ng4\n", "E.mtx_rows")
    assert "--transpose if the histograms are its columns" in read_and_listen(tmp_path)[1]


def test_10x_genomes_must_be_picked():
    path = Path(__file__).parent / "cases" / "10x-h5" / "two_genomes.h5"
    assert read_and_listen(path)[1].endswith("holds 2 genomes; pick one as two_genomes.h5:NAME, from: human, mouse")


def test_foreign_formats_are_named(saved, tmp_path):
    dump_svmlight_file(VALUES, [1, 0, 1], str(tmp_path / "train.txt"), comment="three rows")
    series = '!Series_title\t"A study"\n!series_matrix_table_begin\n"ID_REF"\t"GSM1"\t"GSM2"\n"a"\t1\t2\n"b"\t4\t3\n'
    with h5py.File(tmp_path / "loom.h5", "w") as file:
        file["matrix"] = VALUES
        file["row_attrs/size"] = file["col_attrs/size"] = [1, 2, 3]
    with h5py.File(tmp_path / "biom.h5", "w") as file:
        file["observation/matrix/data"] = file["sample/matrix/data"] = [1, 2]
    for path, advice in [
        (tmp_path / "train.txt", "load_svmlight_file"),
        (saved("1 3:0.5\n", "a9a"), "load_svmlight_file"),
        (saved("1 3:0.5\n", "a.libsvm"), "load_svmlight_file"),
        (saved("pos 1:0.5 3:2\nneg 2:1\n", "named.txt"), "load_svmlight_file"),
        (saved(series + "!series_matrix_table_end\n", "GSE1_series_matrix.txt.gz"), "GEO"),
        (saved("", "a.loom"), "read_loom"),
        (saved("ply", "a.ply"), "trimesh"),
        (saved("", "a.swc"), "loadtxt"),
        (saved("", "a.mzML"), "pyteomics"),
        (tmp_path / "loom.h5", "read_loom"),
        (tmp_path / "biom.h5", "biom convert"),
        (
            saved(json.dumps({"format": "Biological Observation Matrix 1.0.0", "data": [[0, 1, 2]]}), "a.txt"),
            "biom convert",
        ),
    ]:
        with pytest.raises(dsink.InputError, match=advice):
            dsink.read(path)


def test_no_error_is_long(saved, tmp_path):
    np.savez(tmp_path / "many.npz", **{f"{'long' * 100}{at}": VALUES for at in range(300)})
    long = "x" * 50_000
    pd.DataFrame({long: ["1", "2"], "b": [1, 2]}).to_parquet(tmp_path / "a.parquet")
    for source in tmp_path / "many.npz", tmp_path / "a.parquet", saved(f"a,{long}\n1,2\n3,4\n5,{long}\n"), long:
        table, said = read_and_listen(source)
        assert table is None and len(said) < 1200


@pytest.mark.parametrize("layer", ["raw", "X"])
def test_a_layer_may_be_named_like_another_element(layer, tmp_path):
    cells = anndata.AnnData(VALUES, layers={layer: VALUES + 1})
    cells.raw = anndata.AnnData(VALUES)
    cells.write_h5ad(tmp_path / "a.h5ad")
    np.testing.assert_array_equal(dsink.read(f"{tmp_path}/a.h5ad:layers/{layer}"), VALUES + 1)
    np.testing.assert_array_equal(dsink.read(f"{tmp_path}/a.h5ad:{layer}"), VALUES)


def test_an_anndata_that_is_lazy_or_has_no_x(tmp_path):
    cells = anndata.AnnData(sparse.csr_matrix(VALUES), layers={"counts": VALUES})
    cells.write_zarr(tmp_path / "a.zarr")
    np.testing.assert_array_equal(np.asarray(dsink.read(anndata.experimental.read_lazy(tmp_path / "a.zarr"))), VALUES)
    cells.X = None
    assert read_and_listen(cells)[1] == 'the AnnData has no X; give adata.to_df("counts")'


def test_netcdf_3(tmp_path):
    packing = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 1, "_FillValue": -99}
    array = xarray.DataArray(VALUES, {"sample": IDS, "nm": BINS}, name="s")
    array.to_netcdf(tmp_path / "a.nc", engine="scipy", encoding={"s": packing})
    table = dsink.read(tmp_path / "a.nc")
    assert (table.row_names, table.column_names, table.data.tolist()) == (IDS, [*map(str, BINS)], VALUES.tolist())
