"""Each format that holds one point a row. `keys` names the columns that group and weigh the points."""

import os
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from dsink.errors import InputError, warn
from dsink.extras import optional
from dsink.labels import as_text, listed, shortened
from dsink.readers.annotated import from_stored_anndata, is_stored_anndata, stored_obs
from dsink.readers.arrays import is_zarr, read_npy
from dsink.readers.clouds.table import Column, PointTable, feature_places, find_column
from dsink.readers.clouds.text import PointsInText
from dsink.readers.dispatch import TEXT_SUFFIXES, is_path, split_name
from dsink.readers.files import format_suffix, parsing, refuse_name
from dsink.readers.foreign import refuse_by_suffix
from dsink.readers.frames import FRAME, JUDGED_CELLS, NUMERIC, values_of
from dsink.readers.hints import Hints
from dsink.readers.selection import Axis
from dsink.readers.table import Table
from dsink.readers.text.notation import CellKind, count, is_padded
from dsink.readers.text.table import reading_text, text_lines
from dsink.readers.workbook import sheet_lines

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
SAMPLE_SUFFIXES = (".fcs", ".npy", *PARQUET_SUFFIXES, *TEXT_SUFFIXES, *WORKBOOK_SUFFIXES)  # Of a file of one sample.
TIMING_CHANNELS = ("time", "event_length", "cell_length")  # They describe the acquisition, and not the cell.
MANY_FEATURES = 200  # An AnnData's X of more columns than this is probably not what was meant.


def read_points(source: Any, rep: str | None, keys: Sequence[str], hints: Hints) -> PointTable:
    """An AnnData, a DataFrame or a path, which may end in `:NAME` to pick an array or a sheet."""
    if is_path(source):
        path, name = split_name(os.fspath(source))
        if rep is not None and name is not None:
            raise InputError(f"rep and :{name} both choose the coordinates; give only one")
        return read_file(path, name or rep, keys, hints)
    if hasattr(source, "obs") and hasattr(source, "obsm"):
        return _from_anndata(source, rep, keys, hints)
    if not hasattr(source, "columns"):
        raise InputError(f"the table must be an AnnData, a DataFrame or a path, not a {type(source).__name__}")
    if rep is not None:
        raise InputError("rep applies only to an AnnData; choose a DataFrame's features with columns=")
    return from_frame(source, FRAME, keys, hints)


def read_file(path: Path, name: str | None, keys: Sequence[str], hints: Hints) -> PointTable:
    suffix = format_suffix(path)
    if suffix == ".h5ad" or is_zarr(path):
        return _read_anndata(path, name, keys, hints)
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
            return from_frame(optional("pandas", "formats").read_parquet(path), path, keys, hints)
    if suffix == ".fcs":
        return _read_fcs(path, keys, hints)
    for column in keys:
        find_column(column, (), path)
    return PointTable.of_array(read_npy(path, None), path, hints, {})


def from_frame(frame: Any, origin: object, keys: Sequence[str], hints: Hints) -> PointTable:
    """A pandas, Polars, Arrow or Dask table. A key may also be a level of the index."""
    frame = frame.to_pandas() if hasattr(frame, "to_pandas") else frame
    frame = frame.compute() if hasattr(type(frame), "compute") else frame
    if levels := [name for name in keys if name in frame.index.names and name not in frame.columns]:
        frame = frame.reset_index(levels)
    axis = Axis(origin, "column", as_text(frame.columns), frame.shape[1], hints)
    is_numeric = [_holds_numbers(column, hints) for _, column in frame.items()]
    places = feature_places(axis, is_numeric, keys)
    others = frame.iloc[:, [at for at in range(axis.count) if at not in places]]
    if hints.columns is None:
        _warn_of_numbers_as_text(others, origin, keys)
    with parsing(origin, "a table of numbers", TypeError):
        points = values_of(frame.iloc[:, places])
    names = [axis.name(at) for at in places] if points.shape[1] == len(places) else None  # Or a column of vectors.
    table = PointTable.of_array(Table(points, None, names), origin, Hints(), _columns_of(others))
    return table._replace(may_hold_labels=hints.columns is None)


def _holds_numbers(column: Any, hints: Hints) -> bool:
    """Truth values count only if they are chosen, and categories never do."""
    if column.dtype.kind in "biuf":
        return column.dtype.kind != "b" or hints.columns is not None
    if column.dtype != object or not len(column):
        return column.dtype == object
    kind = optional("pandas", "formats").api.types.infer_dtype(column)
    return (kind in NUMERIC and kind != "boolean") or isinstance(column.iloc[0], np.ndarray | list)


def _warn_of_numbers_as_text(others: Any, origin: object, keys: Sequence[str]) -> None:
    """Warn of a feature that a decimal comma or a stray word has turned into text."""
    for name, column in others.items():
        if str(name) in keys or column.dtype.kind != "O" or column.dtype.name == "category":
            continue
        cells = as_text(column.iloc[:JUDGED_CELLS])
        is_varied = 2 * len({*cells}) > len(cells) and not all(cell.isdecimal() for cell in cells)
        if is_varied and 2 * count(CellKind.NUMBER, cells) > len(cells) and not is_padded(cells):
            warn(
                f'column "{shortened(str(name))}" of {origin} holds numbers as text, such as "{shortened(cells[0])}", '
                "and is left out; convert it to numbers if it is a feature"
            )


def _columns_of(frame: Any) -> dict[str, Column]:
    columns = {}
    for name, column in frame.items():
        with suppress(TypeError):  # A column of lists cannot name or describe a sample.
            codes, values = column.factorize()
            columns[str(name)] = Column(codes, values.to_numpy(object if values.dtype.kind in "mM" else None))
    return columns


def _from_anndata(cells: Any, rep: str | None, keys: Sequence[str], hints: Hints) -> PointTable:
    origin = "the AnnData"
    layers = [layer for layer in cells.layers if layer is not None]
    group, member = _element(origin, rep, [*cells.obsm], layers, cells.raw is not None, cells.X is not None)
    owner = cells.raw if group == "raw" else cells
    data = getattr(cells, group)[member] if member else owner.X
    names = None if group == "obsm" else as_text(owner.var_names)
    if hasattr(data, "columns"):
        names = as_text(data.columns)
        data = values_of(data)
    if hasattr(data, "to_memory"):
        data = data.to_memory()
    elif cells.isbacked:
        data = np.asarray(data)
    return _with_obs(Table(data, None, names), cells.obs, origin, rep, [*cells.obsm], keys, hints)


def _read_anndata(path: Path, rep: str | None, keys: Sequence[str], hints: Hints) -> PointTable:
    """Only `obs` and the chosen element are read."""
    with parsing(path, "AnnData", KeyError):
        root = zarr.open(path, mode="r") if path.is_dir() else optional("h5py", "formats").File(path, "r")
        if not is_stored_anndata(root):
            raise InputError(f"{path} is not an AnnData, so it has no column that names each point's sample")
        obs, embeddings, layers, has_raw, has_x = stored_obs(root)
        group, member = _element(path, rep, embeddings, layers, has_raw, has_x)
        table = from_stored_anndata(path, root, f"{group}/{member}" if member else group)
        return _with_obs(table, obs, path, rep, embeddings, keys, hints)


def _element(
    origin: object, rep: str | None, embeddings: list[str], layers: list[str], has_raw: bool, has_x: bool
) -> tuple[str, str]:
    """The group of an AnnData that `rep` means, and the key within it."""
    places = [("X", "")] * has_x + [("obsm", name) for name in embeddings] + [("layers", name) for name in layers]
    places += [("raw", "")] * has_raw
    for group, member in places:
        if (rep or "X") in (member or group, f"{group}/{member}"):
            return group, member
    choices = listed([member or group for group, member in places], 8)
    raise InputError(f'{origin} has no "{shortened(str(rep or "X"))}"; give rep= (FILE:NAME) one of {choices}')


def _with_obs(
    table: Table, obs: Any, origin: object, rep: str | None, embeddings: list[str], keys: Sequence[str], hints: Hints
) -> PointTable:
    for name in keys:
        find_column(name, as_text(obs.columns), f"the obs of {origin}")
    if rep is None and hints.columns is None and embeddings and table.shape[1] > MANY_FEATURES:
        warn(
            f"all {table.shape[1]:,} columns of X in {origin} are used as coordinates, which is slow and noisy; give "
            f'rep= (FILE:NAME) one of {listed(embeddings)}, or "X" to silence this'
        )
    return PointTable.of_array(table, origin, hints, _columns_of(obs))


def _read_fcs(path: Path, keys: Sequence[str], hints: Hints) -> PointTable:
    """The events on a linear scale, with the file's gains applied and without compensation."""
    flowio = optional("flowio", "fcs")
    faults = (flowio.exceptions.FlowIOException, LookupError, NotImplementedError, TypeError, struct.error)
    with parsing(path, "FCS", *faults), path.open("rb") as file:
        data = flowio.FlowData(file)
        events = data.as_array()
    names = _channel_names(data.pnn_labels, data.pns_labels, hints)
    axis = Axis(path, "column", names, len(names), hints)
    is_measured = [hints.columns is not None or name.lower() not in TIMING_CHANNELS for name in data.pnn_labels]
    places = feature_places(axis, is_measured, keys)
    others = {name: Column.of_numbers(events[:, find_column(name, names, path)]) for name in keys}
    return PointTable(path, events[:, places], [names[at] for at in places], others)


def _channel_names(detectors: Sequence[str], markers: Sequence[str], hints: Hints) -> list[str]:
    """Each channel's marker, unless it has none of its own or the user calls the channel by its detector."""
    terms: list[Any] = []
    for selection in (hints.columns, hints.drop_columns):
        for item in selection if isinstance(selection, Iterable) and not isinstance(selection, str) else [selection]:
            terms += [item, *item.replace(":", ",").split(",")] if isinstance(item, str) else [item]

    def is_called(name: str) -> bool:
        return any(
            term.search(name) if hasattr(term, "search") else fnmatchcase(name, str(term).strip()) or name == term
            for term in terms
            if term is not None
        )

    markers = [marker.strip() for marker in markers]
    return [
        marker if marker and markers.count(marker) == 1 and (is_called(marker) or not is_called(detector)) else detector
        for detector, marker in zip(detectors, markers, strict=True)
    ]
