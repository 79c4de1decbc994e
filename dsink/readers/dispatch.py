"""Choosing the reader for a path or an object, whatever it is to be read as."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dsink.access import PUBLIC, Access
from dsink.errors import InputError
from dsink.labels import shortened
from dsink.readers.annotated import from_anndata, read_h5ad
from dsink.readers.arrays import is_zarr, read_npy, read_npz, read_zarr
from dsink.readers.files import files_below, format_suffix, parsing, pick
from dsink.readers.foreign import BY_SUFFIX, refuse_foreign_text
from dsink.readers.frames import FrameTable
from dsink.readers.hdf5 import read_hdf5, read_netcdf
from dsink.readers.hints import Hints
from dsink.readers.images import read_images
from dsink.readers.labeled import from_xarray
from dsink.readers.market import matrices_in, read_mtx
from dsink.readers.matlab import read_mat
from dsink.readers.parquet import open_parquet
from dsink.readers.raw import RawTable
from dsink.readers.table import Table
from dsink.readers.text.lines import opening_lines
from dsink.readers.text.table import open_text_table
from dsink.readers.workbook import open_workbook

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", ".vec")
TABLE_READERS: dict[str, Callable[[Path, str | None, Hints], RawTable | Table]] = {
    **dict.fromkeys(TEXT_SUFFIXES, open_text_table),
    **dict.fromkeys((".parquet", ".pq"), open_parquet),
    **dict.fromkeys((".xlsx", ".xlsm"), open_workbook),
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


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def origin_of(source: Any) -> object:
    """What messages call a source."""
    if is_path(source):
        return split_name(source)[0]
    return "the DataFrame" if hasattr(source, "columns") else "the input"


def open_source(source: Any, hints: Hints, origin: object = None) -> RawTable | Table:
    """A table whose columns have yet to be told apart, or an array whose every column holds values.

    A path may end in `:NAME`, to pick an array or a sheet.
    """
    if is_path(source):
        return _open_path(*split_name(source), hints)
    if isinstance(source, Table):
        return source
    if hasattr(source, "var_names"):
        return from_anndata(source)
    if hasattr(source, "dims") and hasattr(source, "indexes"):
        return from_xarray(source)
    if hasattr(source, "columns") and (hasattr(source, "iloc") or hasattr(source, "to_pandas")):
        return FrameTable(source, origin or origin_of(source), hints.keys)
    return Table(source)


def _open_path(path: Path, name: str | None, hints: Hints) -> RawTable | Table:
    suffix = format_suffix(path)
    if path.is_dir() and suffix not in (".parquet", ".pq", ".zarr"):
        with parsing(path, "a folder"):
            return _open_folder(path, name, hints)
    if suffix == ".mtx":
        return read_mtx(path, name, hints)
    if suffix in TEXT_SUFFIXES or path.suffix.lower() == suffix:  # Only text may be gzipped.
        if suffix in TABLE_READERS:
            return TABLE_READERS[suffix](path, name, hints)
        if suffix in ARRAY_READERS:
            return ARRAY_READERS[suffix](path, name)
    if suffix in BY_SUFFIX:
        raise InputError(f"{path} is {BY_SUFFIX[suffix]}")
    opening = []
    with suppress(InputError):  # svmlight has no usual suffix.
        opening = opening_lines(path, hints)
    refuse_foreign_text(path, opening, hints)
    suffixes = ", ".join([*TABLE_READERS, *ARRAY_READERS, ".mtx"])
    raise InputError(f"dsink does not read {path.name}; give a {suffixes} file, a 10x folder or a folder of images")


def _open_folder(folder: Path, name: str | None, hints: Hints) -> RawTable | Table:
    if is_zarr(folder):
        return read_zarr(folder, name)
    matrices = {path.name: path for path in matrices_in(folder)}
    if len(matrices) > 1:
        return read_mtx(matrices[pick(folder, name, [*matrices])], None, hints)
    if matrices:
        return read_mtx(matrices.popitem()[1], name, hints)
    if any(folder.glob("part*.parquet")):
        return open_parquet(folder, name, hints)
    return read_images(folder, name, hints.channel)


def access_of(source: Any) -> Access:
    """Who may read the files behind a source. A mapped array and a backed AnnData know their files."""
    if isinstance(source, Table):
        return source.origin.access
    if not is_path(source):
        file = getattr(source, "filename", None) if hasattr(source, "obs") or hasattr(source, "offset") else None
        return Access.of(str(file)) if is_path(file) and os.path.exists(str(file)) else PUBLIC
    path, _ = split_name(source)
    if not path.is_dir():
        return Access.of(path)
    inside = path.iterdir() if is_zarr(path) else map(path.joinpath, files_below(path))
    return Access.of(path, *filter(Path.exists, inside))


def split_name(source: Any) -> tuple[Path, str | None]:
    """The path, and the name after its last colon unless that is part of the path."""
    given = os.fspath(source)
    file, _, name = given.rpartition(":")
    for path, chosen in ((given, None), (file, name)):
        if path and os.path.exists(os.path.expanduser(path)):
            return Path(path).expanduser(), chosen
    if "://" in given:  # A space would end the URL early, and so show the secrets after it.
        url = shortened(given.replace(" ", "%20"), 300)
        raise InputError(f"{url} does not exist; dsink reads inputs from files, so download it first")
    raise InputError(f"{shortened(given, 300)} does not exist")
