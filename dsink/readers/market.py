"""Matrix Market files, and the output of 10x Genomics' Cell Ranger, which has one cell a column."""

import re
from collections.abc import Mapping
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from scipy import sparse

from dsink.errors import InputError
from dsink.labels import as_text, listed
from dsink.readers.files import checked_source, format_suffix, open_bytes, open_text, parsing, pick, refuse_name
from dsink.readers.hints import Hints
from dsink.readers.table import Table, take
from dsink.samples.source import from_compressed

GENES = "Gene Expression"
CELL_LIST = "barcode|cell"
FEATURE_LIST = "feature|gene|peak"
LIST_SUFFIXES = (".tsv", ".txt", ".csv", ".bed", ".mtx_rows", ".mtx_cols", "")


def matrices_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if format_suffix(path) == ".mtx" and path.name[0] != ".")


def read_mtx(path: Path, name: str | None, hints: Hints) -> Table:
    """A matrix as it stands, unless the files beside it show that Cell Ranger wrote it."""
    with parsing(path, "Matrix Market", OverflowError):
        matrix = scipy.io.mmread(path, spmatrix=False)
    barcodes = _standard_list(path, "barcodes")
    features = _standard_list(path, "features") or _standard_list(path, "genes")
    if barcodes and features:
        return _from_lists(path, name, matrix, barcodes, features)

    lengths = _list_lengths(path, max(matrix.shape) + 2)
    cells = barcodes or _renamed_list(path, CELL_LIST, lengths, matrix.shape[1])
    genes = features or _renamed_list(path, FEATURE_LIST, lengths, matrix.shape[0])
    if cells and genes and cells != genes:
        table = _from_lists(path, name, matrix, cells, genes)
        return table.transposed() if hints.transpose else table  # The columns that are asked for are the rows already.
    if standard := barcodes or features:
        raise InputError(
            f"{path} has {standard.name} beside it, but no {'features' if barcodes else 'barcodes'}.tsv.gz; "
            "a 10x folder needs both"
        )
    refuse_name(path, name)
    if hints.role == "histograms" and not hints.transpose and hints.rows is None:
        _refuse_lists_of_other_axis(path, matrix.shape, lengths)
    return Table(matrix)


def _refuse_lists_of_other_axis(path: Path, shape: tuple[int, int], lengths: dict[Path, int]) -> None:
    """Refuse a matrix whose histograms may be its columns, going by the lists beside it. A list may have a header."""
    entries = {file.name: lines - (lines not in shape) for file, lines in lengths.items()}
    of_rows, of_columns = ([name for name, count in entries.items() if count == size] for size in shape)

    def has(word: str, files: list[str]) -> bool:
        return any(_is_named(file, word, path) for file in files)

    samples = f"{CELL_LIST}|sample|doc"
    bins = f"{FEATURE_LIST}|term|word|vocab"
    are_rows = has(samples, of_rows) or has(bins, of_columns)
    are_columns = has(samples, of_columns) or has(bins, of_rows)
    if are_columns or (of_rows and of_columns and not are_rows):
        raise InputError(
            f"{path} is {shape[0]:,} x {shape[1]:,}, and {listed([*dict.fromkeys(of_rows + of_columns)])} beside it "
            "may list its rows or columns; give --transpose if the histograms are its columns, or --rows : if they are "
            "its rows. To keep the names, call the files matrix.mtx, barcodes.tsv and features.tsv"
        )


def _standard_list(matrix: Path, what: str) -> Path | None:
    """The list that Cell Ranger would put beside a matrix. GEO puts the sample's name before each file's."""
    prefix = re.sub(r"(matrix)?\.mtx(\.gz)?$", "", matrix.name, flags=re.IGNORECASE)
    paths = (matrix.with_name(f"{prefix}{what}.tsv{ending}") for ending in (".gz", ""))
    return next((path for path in paths if path.exists()), None)


def _list_lengths(matrix: Path, most: int) -> dict[Path, int]:
    """The number of lines, up to `most`, in each text file beside a matrix."""
    lengths = {}
    for path in sorted(matrix.parent.iterdir()):
        if format_suffix(path) in LIST_SUFFIXES and path.is_file():
            try:
                with open_bytes(path) as file:
                    lengths[path] = sum(1 for _ in islice(filter(bytes.strip, file), most))
            except (OSError, EOFError):
                continue  # An unreadable file may have nothing to do with the matrix.
    return lengths


def _renamed_list(matrix: Path, word: str, lengths: dict[Path, int], length: int) -> Path | None:
    """The list of the right length whose name holds `word`. Of several, it is the one named most like the matrix."""
    paths = [path for path, lines in lengths.items() if lines == length and _is_named(path.name, word, matrix)]
    return max(paths, key=lambda path: SequenceMatcher(None, path.name, matrix.name).ratio(), default=None)


def _is_named(file: str, word: str, matrix: Path) -> bool:
    """Whether a list's name holds `word`. In cells_x_genes.barcodes.txt, only the end says what it lists."""
    stem = matrix.name.lower().partition(".mtx")[0]
    return bool(re.search(word, file.lower().removeprefix(f"{stem}.")))


def _from_lists(path: Path, name: str | None, matrix: Any, barcodes: Path, features: Path) -> Table:
    cells = [row[0] for row in _read_list(barcodes)]
    rows = _read_list(features)
    if format_suffix(features) == ".bed":
        rows = [["-".join(row[:3])] for row in rows]
    kinds = [row[2] if len(row) > 2 else GENES for row in rows]
    return _one_feature_type(path, name, Table(sparse.csr_array(matrix).T, cells, [row[0] for row in rows]), kinds)


def _read_list(path: Path) -> list[list[str]]:
    with parsing(path, "a list of names"), open_text(path) as file:
        return [line.strip().split("," if format_suffix(path) == ".csv" else "\t") for line in file if line.strip()]


def is_10x_group(group: Any) -> bool:
    return hasattr(group, "keys") and {"barcodes", "data", "indices", "indptr", "shape"} <= set(group)


def from_10x_groups(path: Path, name: str | None, groups: Mapping[str, Any]) -> Table:
    """The matrix in Cell Ranger's HDF5 file. `name` is a genome's group, a type of feature, or `GROUP/TYPE`."""
    group_name, _, kind = (name or "").partition("/")
    if len(groups) == 1 and group_name not in groups:
        kind = name or ""
        group_name = ""
    group = groups[pick(path, group_name or None, [*groups], "genome")]
    # One cell a column in CSC form is one cell a row in CSR form.
    cells = from_compressed(group["data"], group["indices"], group["indptr"], int(group["shape"][0]))
    genes = as_text(group["features/id" if "features" in group else "genes"][...])
    kinds = as_text(group["features/feature_type"][...]) if "features" in group else [GENES] * len(genes)
    table = Table(checked_source(path, cells).loaded_if_small(), as_text(group["barcodes"][...]), genes)
    return _one_feature_type(path, kind or None, table, kinds)


def _one_feature_type(path: Path, name: str | None, table: Table, kinds: list[str]) -> Table:
    """Counts of antibodies or peaks are on other scales than those of genes, so one type of feature is taken."""
    cells, features = table.shape
    barcodes = len(table.row_names or ())
    if (cells, features) != (barcodes, len(kinds)):
        raise InputError(
            f"{path} is {features:,} x {cells:,}, but comes with {len(kinds):,} features and {barcodes:,} barcodes; "
            "give files from one run of Cell Ranger"
        )
    types = [*dict.fromkeys(kinds)]
    chosen = pick(path, GENES if name is None and GENES in types else name, types)
    return table if len(types) == 1 else take(table, columns=np.flatnonzero(np.array(kinds) == chosen).tolist())
