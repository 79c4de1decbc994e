import gzip
import struct
import zlib

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.stats
from PIL import Image
from scipy import sparse

import dsink
from dsink.api.inputs import collection
from dsink.cli import main
from dsink.readers import read

COUNTS = np.array([[3, 0, 1, 0], [0, 2, 2, 5], [1, 1, 0, 7]])
CELLS, GENES = ["007", "b", "c"], ["g1", "g2", "g3", "g4"]


def assert_counts(table, cells=CELLS, genes=GENES, is_sparse=False):
    assert (table.row_names, table.column_names, sparse.issparse(table.data)) == (cells, genes, is_sparse)
    rows = sparse.vstack([block for _, block in collection(table, "x").raw_blocks()])
    np.testing.assert_array_equal(rows.toarray(), COUNTS)


def annotated(x, **parts):
    obs, var = (pd.DataFrame(index=pd.Index(names, dtype=object)) for names in (CELLS, GENES))
    return anndata.AnnData(x, obs, var, **parts)


def test_frames(tmp_path):
    frame = pd.DataFrame(COUNTS, CELLS, GENES)
    with_column = frame.reset_index(names="specimen")
    for form in (frame, frame.astype("Int64"), frame.astype(object), with_column):
        assert_counts(read(form))
        form.to_parquet(tmp_path / "t.parquet")
        assert_counts(read(tmp_path / "t.parquet"))
    frame.assign(id=[5, 6, 7]).to_parquet(tmp_path / "t.parquet", index=False)
    assert_counts(read(tmp_path / "t.parquet"), cells=["5", "6", "7"])
    pd.DataFrame({"word": CELLS, "vector": COUNTS.tolist()}).to_parquet(tmp_path / "t.parquet")
    assert_counts(read(tmp_path / "t.parquet"), genes=None)
    with pytest.raises(dsink.InputError, match=r'"g2"\) holds numbers as text'):
        read(frame.assign(g2=["0,5", "1", "2"]))


@pytest.mark.parametrize("dtype", [int, float])
def test_a_sparse_frame_stays_sparse(dtype):
    frame = pd.DataFrame.sparse.from_spmatrix(sparse.csr_array(COUNTS.astype(dtype)), CELLS, GENES)
    assert_counts(read(frame), is_sparse=True)
    assert_counts(read(frame.assign(g2=COUNTS[:, 1])), is_sparse=True)
    assert_counts(read(pd.DataFrame(COUNTS, CELLS, GENES).astype(pd.SparseDtype(dtype, 1))), is_sparse=True)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_anndata(tmp_path, kind):
    cells, is_sparse = annotated(kind(COUNTS), varm={"pca": np.eye(4, 2)}), kind is not np.asarray
    cells.write_h5ad(tmp_path / "c.h5ad")
    for source in (cells, cells[:, GENES], tmp_path / "c.h5ad", anndata.read_h5ad(tmp_path / "c.h5ad", backed="r")):
        assert_counts(read(source), is_sparse=is_sparse)
    assert dsink.Points(dsink.read(f"{tmp_path}/c.h5ad:varm/pca")).names == GENES


@pytest.mark.filterwarnings("ignore:.*[Zz]arr")
@pytest.mark.parametrize("name", ["c.h5ad", "c.zarr"])
def test_scaled_cells_point_to_their_counts(tmp_path, name):
    cells = annotated(sparse.csr_matrix(COUNTS), layers={"counts": COUNTS})
    cells.raw = cells.copy()
    cells = cells[:, :3].copy()
    cells.X = COUNTS[:, :3] - 1.5
    (cells.write_h5ad if name == "c.h5ad" else cells.write_zarr)(tmp_path / name)
    with pytest.raises(dsink.InputError, match=f"raw counts: {name}:raw or {name}:counts"):
        dsink.pairwise(tmp_path / name, cost=dsink.Features())
    with pytest.raises(dsink.InputError, match=r'adata.raw or adata.to_df\("counts"\)'):
        dsink.pairwise(cells, cost=dsink.Grid(3))
    for source in (f"{tmp_path / name}:raw", cells.raw):
        assert_counts(read(source), is_sparse=True)
    np.testing.assert_array_equal(read(f"{tmp_path / name}:counts"), COUNTS[:, :3])
    with pytest.raises(dsink.InputError, match="from: X, raw, counts"):
        read(f"{tmp_path / name}:spliced")


def cell_ranger(folder, prefix="", genes="features", ending=".gz"):
    opener = gzip.open if ending else open
    features = [f"{gene}\tSAME\tGene Expression" for gene in GENES] + ["CD3\tCD3\tAntibody Capture"]
    with opener(folder / f"{prefix}matrix.mtx{ending}", "wb") as file:
        scipy.io.mmwrite(file, sparse.coo_array(np.c_[COUNTS, [9, 8, 7]].T))
    for name, lines in (("barcodes", CELLS), (genes, features)):
        with opener(folder / f"{prefix}{name}.tsv{ending}", "wt") as file:
            file.write("\r\n".join(lines) + "\n")


@pytest.mark.parametrize("layout", [(), ("GSM1_",), ("", "genes", "")])
def test_10x_folder(tmp_path, layout):
    cell_ranger(tmp_path, *layout)
    for source in (tmp_path, next(tmp_path.glob("*.mtx*"))):
        assert_counts(read(source), is_sparse=True)
    assert np.asarray(read(f"{tmp_path}:Antibody Capture")).tolist() == [[9], [8], [7]]
    next(tmp_path.glob("*barcodes*")).unlink()
    with pytest.raises(dsink.InputError, match="no barcodes"):
        read(tmp_path)


def test_10x_hdf5(tmp_path):
    matrix = sparse.csc_array(COUNTS.T)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        for part in ("data", "indices", "indptr", "shape"):
            file[f"matrix/{part}"] = getattr(matrix, part)
        file["matrix/barcodes"], file["matrix/features/id"] = np.array(CELLS, "S"), np.array(GENES, "S")
        file["matrix/features/feature_type"] = np.array(["Gene Expression"] * 4, "S")
    assert_counts(read(tmp_path / "m.h5"), is_sparse=True)


def test_containers(tmp_path):
    scipy.io.mmwrite(tmp_path / "m.mtx", sparse.coo_array(COUNTS))
    assert_counts(read(tmp_path / "m.mtx"), None, None, is_sparse=True)
    scipy.io.savemat(tmp_path / "m.mat", {"dense": COUNTS, "thin": sparse.csc_array(COUNTS), "note": "text"})
    assert_counts(read(f"{tmp_path}/m.mat:dense"), None, None)
    assert_counts(read(f"{tmp_path}/m.mat:thin"), None, None, is_sparse=True)
    with pytest.raises(dsink.InputError, match=r"m.mat:NAME, from: dense, thin$"):
        read(tmp_path / "m.mat")
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["run/columns"], file["note"] = COUNTS.T, "text"
    assert_counts(dsink.read(tmp_path / "m.h5", transpose=True), None, None)


def test_matlab_73(tmp_path):
    thin = sparse.csc_array(COUNTS)
    with h5py.File(tmp_path / "m.mat", "w", userblock_size=512) as file:
        file["dense"], file["thin/data"], file["thin/ir"], file["thin/jc"] = (
            COUNTS.T,
            thin.data,
            thin.indices,
            thin.indptr,
        )
        file["dense"].attrs["MATLAB_class"] = file["thin"].attrs["MATLAB_class"] = np.bytes_("double")
        file["thin"].attrs["MATLAB_sparse"] = 3
        file["zeros/jc"] = np.zeros(5, np.uint64)
        file["zeros"].attrs.update(file["thin"].attrs)
    with open(tmp_path / "m.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    assert_counts(read(f"{tmp_path}/m.mat:dense"), None, None)
    assert_counts(read(f"{tmp_path}/m.mat:thin"), None, None, is_sparse=True)
    assert not read(f"{tmp_path}/m.mat:zeros").data.nnz


def test_matlab_variables_that_are_no_arrays_of_numbers_do_not_block_the_file(tmp_path):
    def element(kind, data):
        return struct.pack("<II", kind, len(data)) + data + b"\0" * (-len(data) % 8)

    scipy.io.savemat(tmp_path / "m.mat", {"X": COUNTS})
    handle = element(6, struct.pack("<II", 13, 0)) + element(5, struct.pack("<ii", 6, 1)) + element(1, b"")
    handle += element(6, struct.pack("<6I", 0xDD000000, 2, 1, 1, 1, 1))
    names = b"".join(element(1, text) for text in (b"labels", b"MCOS", b"string"))
    with open(tmp_path / "m.mat", "ab") as file:  # Class 17 is an object, here an array of strings.
        file.write(element(14, element(6, struct.pack("<II", 17, 0)) + names + element(14, handle)))
    for name in "m.mat", "m.mat:X":
        assert_counts(read(f"{tmp_path}/{name}"), None, None)


@pytest.mark.parametrize("folder", ["x.parquet", "x"])
def test_the_parts_of_a_parquet_folder_come_in_the_order_of_their_numbers(tmp_path, folder):
    frame = pd.DataFrame(np.random.default_rng(0).random((24, 4)), columns=GENES)
    (tmp_path / folder).mkdir()
    for part in range(12):
        frame[2 * part : 2 * part + 2].to_parquet(tmp_path / folder / f"part.{part}.parquet", index=False)
    np.testing.assert_array_equal(read(tmp_path / folder), frame)


def test_colour_is_refused_in_any_image_until_a_channel_is_chosen(tmp_path):
    pixels = (COUNTS * 30).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "1.png")
    Image.fromarray(np.dstack([0 * pixels, pixels, 0 * pixels])).save(tmp_path / "2.png")
    with pytest.raises(dsink.InputError, match=r"2.png is in colour.*--channel"):
        dsink.pairwise(tmp_path)
    np.testing.assert_array_equal(dsink.read(tmp_path, channel="green"), [pixels, pixels])
    np.testing.assert_allclose(dsink.read(tmp_path, channel="brightness"), [pixels, 0.587 * pixels], rtol=1e-5)


def deep_png(channels):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = np.dstack([COUNTS * 30] * channels).astype(">u2")
    header = struct.pack(">IIBBBBB", 4, 3, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    "name, contents",
    [*(("a.png", deep_png(channels)) for channels in (2, 3, 4)), ("a.ppm", b"P6 1 1 65535 " + b"\0\1" * 3)],
    ids=["grey and alpha", "RGB", "RGBA", "PPM"],
)
def test_bits_that_would_be_lost_are_refused(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(dsink.InputError, match="more than 8 bits"):
        dsink.read(tmp_path, channel="brightness")


def test_folder_of_images(tmp_path):
    pixels = (COUNTS * 30).astype(np.uint8)
    (tmp_path / "more").mkdir()
    (tmp_path / "._2.png").write_text("left by macOS")
    Image.fromarray(pixels).save(tmp_path / "2.png")
    Image.fromarray(pixels).convert("RGB").save(tmp_path / "10.BMP")
    Image.fromarray(pixels.astype(np.uint16) * 200).save(tmp_path / "more" / "deep.tif")
    Image.fromarray(np.dstack([np.full_like(pixels, 255), pixels])).save(tmp_path / "more" / "faint.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # shown turned to the right
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "more" / "turned.png", exif=exif)
    table = read(tmp_path)
    assert table.row_names == ["2.png", "10.BMP", "more/deep.tif", "more/faint.png", "more/turned.png"]
    np.testing.assert_allclose(table, np.multiply.outer([1, 1, 200, 1, 1], pixels), rtol=1e-5)
    Image.new("L", (9, 9), 1).save(tmp_path / "3.png")
    with pytest.raises(dsink.InputError, match=r"3.png is 9 x 9 pixels"):
        dsink.pairwise(tmp_path)


@pytest.mark.parametrize("junk", [b"", b"\x89not what the name says\xff" * 20])
@pytest.mark.parametrize(
    "name",
    ["a.npy", "a.npz", "a.parquet", "a.h5ad", "a.mtx", "a.mtx.gz", "a.h5", "a.mat", "a.csv.gz", "a.xlsx", "a.png"],
)
def test_a_file_that_is_not_what_it_says(tmp_path, name, junk):
    (tmp_path / name).write_bytes(junk)
    with pytest.raises(dsink.InputError, match=name):
        read(tmp_path if name == "a.png" else tmp_path / name)


def test_a_run_says_what_it_read_and_matches_the_points(tmp_path, store, capsys):
    pd.DataFrame(COUNTS, CELLS, GENES).T.to_csv(tmp_path / "x.csv", sep=";")
    (tmp_path / "points.csv").write_text("gene;x\ng4;6,5\ng2;1\ng1;0\ng3;3\n")
    flags = ["--transpose", "--points", tmp_path / "points.csv", "--value", "emd", "-o", store]
    assert main(["run", *map(str, [tmp_path / "x.csv", *flags])]) == 0
    assert '3 histograms ["007", "b", ...] of 4 bins ["g1"' in capsys.readouterr().err.splitlines()[0]
    frame, line = dsink.open(store).to_pandas(), [0, 1, 3, 6.5]
    assert frame.loc["007", "c"] == pytest.approx(scipy.stats.wasserstein_distance(line, line, COUNTS[0], COUNTS[2]))
