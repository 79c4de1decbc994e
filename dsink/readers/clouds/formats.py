"""Choosing the reader for a table with one point a row. `keys` names the columns that group and weigh the points."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dsink.errors import InputError
from dsink.extras import optional
from dsink.readers.arrays import is_zarr, read_npy
from dsink.readers.clouds.annotated import from_anndata, read_anndata
from dsink.readers.clouds.fcs import read_fcs
from dsink.readers.clouds.frames import from_frame
from dsink.readers.clouds.table import PointTable, find_column
from dsink.readers.clouds.text import PointsInText
from dsink.readers.dispatch import PARQUET_SUFFIXES, TEXT_SUFFIXES, WORKBOOK_SUFFIXES, is_path, split_name
from dsink.readers.files import format_suffix, parsing, refuse_name
from dsink.readers.foreign import refuse_by_suffix
from dsink.readers.frames import FRAME
from dsink.readers.hints import Hints
from dsink.readers.parquet import whole_frame
from dsink.readers.text.table import reading_text, text_lines
from dsink.readers.workbook import sheet_lines

SAMPLE_SUFFIXES = (".fcs", ".npy", *PARQUET_SUFFIXES, *TEXT_SUFFIXES, *WORKBOOK_SUFFIXES)  # Of a file of one sample.


def read_points(source: Any, rep: str | None, keys: Sequence[str], hints: Hints) -> PointTable:
    """An AnnData, a DataFrame or a path, which may end in `:NAME` to pick an array or a sheet."""
    if is_path(source):
        path, name = split_name(os.fspath(source))
        if rep is not None and name is not None:
            raise InputError(f"rep and :{name} both choose the coordinates; give only one")
        return read_file(path, name or rep, keys, hints)
    if hasattr(source, "obs") and hasattr(source, "obsm"):
        return from_anndata(source, rep, keys, hints)
    if not hasattr(source, "columns"):
        raise InputError(f"the table must be an AnnData, a DataFrame or a path, not a {type(source).__name__}")
    if rep is not None:
        raise InputError("rep applies only to an AnnData; choose a DataFrame's features with columns=")
    return from_frame(source, FRAME, keys, hints)


def read_file(path: Path, name: str | None, keys: Sequence[str], hints: Hints) -> PointTable:
    suffix = format_suffix(path)
    if suffix == ".h5ad" or is_zarr(path):
        return read_anndata(path, name, keys, hints)
    if suffix in WORKBOOK_SUFFIXES:
        with sheet_lines(path, name) as lines:
            return PointsInText(path, lines, None, hints, keys).read()
    refuse_by_suffix(path, "" if suffix == ".fcs" else suffix)
    if suffix not in SAMPLE_SUFFIXES:
        fix = "give --clouds (Clouds.from_files) for one sample a file" if path.is_dir() else "give one of those"
        raise InputError(f"dsink reads points from .h5ad, {', '.join(SAMPLE_SUFFIXES)} files, not {path.name}; {fix}")
    refuse_name(path, name)
    if suffix in TEXT_SUFFIXES:
        with reading_text(path, hints):
            return PointsInText(path, *text_lines(path, hints), hints, keys).read()
    if suffix in PARQUET_SUFFIXES:
        with parsing(path, "Parquet", optional("pyarrow", "formats").ArrowException):
            return from_frame(whole_frame(path), path, keys, hints)
    if suffix == ".fcs":
        return read_fcs(path, keys, hints)
    for column in keys:
        find_column(column, (), path)
    return PointTable.of_array(read_npy(path, None), path, hints, {})
