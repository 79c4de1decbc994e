"""Choosing the reader for a path or an object."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dsink.errors import InputError
from dsink.readers.annotated import from_anndata, read_h5ad
from dsink.readers.arrays import read_npy, read_npz, read_zarr
from dsink.readers.files import parsing, pick
from dsink.readers.frames import from_frame, read_parquet
from dsink.readers.hdf5 import read_hdf5, read_mat
from dsink.readers.images import read_images
from dsink.readers.market import matrices_in, read_mtx
from dsink.readers.table import Table
from dsink.readers.text.layout import Hints
from dsink.readers.text.table import read_text

TEXT = (".csv", ".tsv", ".txt", ".tab", ".dat", ".vec")  # these and .mtx may be gzipped
READERS: dict[str, Callable[[Path, str | None], Table]] = {
    ".npy": read_npy,
    ".npz": read_npz,
    ".zarr": read_zarr,
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".h5ad": read_h5ad,
    ".mtx": read_mtx,
    ".h5": read_hdf5,
    ".hdf5": read_hdf5,
    ".mat": read_mat,
}
ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
NO_HINTS = Hints()


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def read(source: Any, hints: Hints = NO_HINTS) -> Table:
    """An array, a DataFrame, an AnnData, or a path, which may end in `:NAME` to pick an array in a container."""
    if isinstance(source, Table):
        return source
    if is_path(source):
        return _read_path(*_split(os.fspath(source)), hints)
    if hasattr(source, "var_names"):
        return from_anndata(source)
    if hasattr(source, "columns") and hasattr(source, "to_pandas"):  # Polars and Arrow
        return from_frame(source.to_pandas())
    if hasattr(source, "columns") and hasattr(source, "iloc"):
        return from_frame(source.compute() if hasattr(source, "compute") else source)
    return Table(source)


def _read_path(path: Path, name: str | None, hints: Hints) -> Table:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir() and suffix not in (".parquet", ".zarr"):
        with parsing(path, "a folder"):
            return _read_folder(path, name)
    if suffix in TEXT:
        return read_text(path, name, hints)
    if suffix in READERS and (suffix == ".mtx" or path.suffix.lower() == suffix):
        return READERS[suffix](path, name)
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a workbook; save the sheet as CSV UTF-8")
    raise InputError(
        f"dsink does not read {path.name}; give a {', '.join((*TEXT, *READERS))} file, "
        "a 10x folder or a folder of images"
    )


def _read_folder(folder: Path, name: str | None) -> Table:
    if any((folder / mark).exists() for mark in ZARR_MARKS):
        return read_zarr(folder, name)
    matrices = {path.name: path for path in matrices_in(folder)}
    if len(matrices) > 1:
        return read_mtx(matrices[pick(folder, name, [*matrices])], None)
    return read_mtx(matrices.popitem()[1], name) if matrices else read_images(folder, name)


def _split(given: str) -> tuple[Path, str | None]:
    file, _, name = given.rpartition(":")
    for path, chosen in ((given, None), (file, name)):
        if path and os.path.exists(os.path.expanduser(path)):
            return Path(path).expanduser(), chosen
    raise InputError(f"{given} does not exist")
