"""Choosing the reader for a path or an object."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dsink.errors import InputError
from dsink.labels import shortened
from dsink.readers.annotated import from_anndata, read_h5ad
from dsink.readers.arrays import is_zarr, read_npy, read_npz, read_zarr
from dsink.readers.files import FAULTS, format_suffix, parsing, pick
from dsink.readers.foreign import refuse_by_suffix, refuse_foreign_text
from dsink.readers.frames import from_frame
from dsink.readers.hdf5 import read_hdf5, read_netcdf
from dsink.readers.hints import Hints
from dsink.readers.images import read_images
from dsink.readers.labeled import from_xarray
from dsink.readers.market import matrices_in, read_mtx
from dsink.readers.matlab import read_mat
from dsink.readers.parquet import read_parquet
from dsink.readers.selection import select
from dsink.readers.table import Table
from dsink.readers.text.lines import opening_lines
from dsink.readers.text.table import read_text
from dsink.readers.workbook import read_workbook

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".vec")
PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# A table may hold labels among its values, so its reader applies the hints itself.
TABLE_READERS: dict[str, Callable[[Path, str | None, Hints], Table]] = {
    **dict.fromkeys(TEXT_SUFFIXES, read_text),
    **dict.fromkeys(PARQUET_SUFFIXES, read_parquet),
    **dict.fromkeys(WORKBOOK_SUFFIXES, read_workbook),
}
ARRAY_READERS: dict[str, Callable[[Path, str | None], Table]] = {
    ".npy": read_npy,
    ".npz": read_npz,
    ".zarr": read_zarr,
    ".h5ad": read_h5ad,
    ".mat": read_mat,
    **dict.fromkeys((".h5", ".hdf5"), read_hdf5),
    ".nc": read_netcdf,
}
NO_HINTS = Hints()


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def read(source: Any, hints: Hints = NO_HINTS) -> Table:
    """An array, another library's object, or a path, which may end in `:NAME` to pick an array in a container."""
    table = _read_path(*split_name(os.fspath(source)), hints) if is_path(source) else _read_object(source, hints)
    return table.transposed() if hints.transpose else table


def _read_object(source: Any, hints: Hints) -> Table:
    if isinstance(source, Table):
        table = source
    elif hasattr(source, "var_names"):
        table = from_anndata(source)
    elif hasattr(source, "dims") and hasattr(source, "indexes"):
        table = from_xarray(source)
    elif hasattr(source, "columns") and hasattr(source, "to_pandas"):  # Polars and Arrow.
        return from_frame(source.to_pandas(), hints)
    elif hasattr(source, "columns") and hasattr(source, "iloc"):
        return from_frame(source.compute() if hasattr(source, "compute") else source, hints)
    else:
        table = Table(source)
    return select(table, "the input", hints)


def _read_path(path: Path, name: str | None, hints: Hints) -> Table:
    suffix = format_suffix(path)
    if path.is_dir() and suffix not in (".parquet", ".zarr"):
        with parsing(path, "a folder"):
            return select(_read_folder(path, name, hints), path, hints)
    if suffix == ".mtx":
        return select(read_mtx(path, name, hints.transpose), path, hints)
    if suffix in TEXT_SUFFIXES or path.suffix.lower() == suffix:  # Only text may be gzipped.
        if suffix in TABLE_READERS:
            return TABLE_READERS[suffix](path, name, hints)
        if suffix in ARRAY_READERS:
            return select(ARRAY_READERS[suffix](path, name), path, hints)
    refuse_by_suffix(path, suffix)
    opening = []
    with suppress(*FAULTS):  # svmlight has no usual suffix.
        opening = opening_lines(path, hints)
    refuse_foreign_text(path, opening)
    suffixes = ", ".join([*TABLE_READERS, *ARRAY_READERS, ".mtx"])
    raise InputError(f"dsink does not read {path.name}; give a {suffixes} file, a 10x folder or a folder of images")


def _read_folder(folder: Path, name: str | None, hints: Hints) -> Table:
    if is_zarr(folder):
        return read_zarr(folder, name)
    matrices = {path.name: path for path in matrices_in(folder)}
    if len(matrices) > 1:
        return read_mtx(matrices[pick(folder, name, [*matrices])], None, hints.transpose)
    if matrices:
        return read_mtx(matrices.popitem()[1], name, hints.transpose)
    return read_images(folder, name)


def split_name(given: str) -> tuple[Path, str | None]:
    """The path, and the name after its last colon unless that is part of the path."""
    file, _, name = given.rpartition(":")
    for path, chosen in ((given, None), (file, name)):
        if path and os.path.exists(os.path.expanduser(path)):
            return Path(path).expanduser(), chosen
    raise InputError(f"{shortened(given, 300)} does not exist")
