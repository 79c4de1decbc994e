"""An AnnData, in memory or on disk, as a table with one point a cell."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import zarr

from dsink.errors import InputError
from dsink.extras import optional
from dsink.labels import as_text, listed, shortened
from dsink.readers.annotated import from_stored_anndata, is_stored_anndata, stored_obs
from dsink.readers.clouds.table import PointTable, carried_places, from_array
from dsink.readers.files import parsing
from dsink.readers.frames import labels_of, values_of
from dsink.readers.hints import Hints
from dsink.readers.selection import Axis
from dsink.readers.table import Table

MANY_FEATURES = 200  # An AnnData's X of more columns than this is probably not what was meant.


def from_anndata(cells: Any, rep: str | None, hints: Hints) -> PointTable:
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
    return _with_obs(Table(data, None, names), cells.obs, origin, rep, [*cells.obsm], hints)


def read_anndata(path: Path, rep: str | None, hints: Hints) -> PointTable:
    """Only `obs` and the chosen element are read."""
    with parsing(path, "AnnData", KeyError):
        root = zarr.open(path, mode="r") if path.is_dir() else optional("h5py", "formats").File(path, "r")
        if not is_stored_anndata(root):
            raise InputError(f"{path} is not an AnnData, so it has no column that names each point's sample")
        obs, embeddings, layers, has_raw, has_x = stored_obs(root)
        group, member = _element(path, rep, embeddings, layers, has_raw, has_x)
        table = from_stored_anndata(path, root, f"{group}/{member}" if member else group)
        return _with_obs(table, obs, path, rep, embeddings, hints)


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
    table: Table, obs: Any, origin: object, rep: str | None, embeddings: list[str], hints: Hints
) -> PointTable:
    if rep is None and hints.columns is None and embeddings and table.shape[1] > MANY_FEATURES:
        raise InputError(
            f"{origin} has {table.shape[1]:,} columns in X, and also embeddings; say which are the coordinates, with "
            f"rep= (FILE:NAME) one of {listed([*embeddings, 'X'], 8)}"
        )
    with hints.for_several_files() as shared:  # A column to drop may be one of the coordinates or one of obs.
        axis = Axis(f"the obs of {origin}", "column", as_text(obs.columns), obs.shape[1], shared)
        keys = {name: axis.named(name) for name in hints.keys}
        labels = {axis.name(at): labels_of(obs.iloc[:, at]) for at in carried_places(axis, [*keys.values()])}
        points = from_array(table, origin, replace(shared, rows=None, drop_rows=None))
    points = replace(
        points, keys={name: labels_of(obs.iloc[:, at]) for name, at in keys.items()}, labels=labels, carried=[*labels]
    )
    if hints.rows is None and hints.drop_rows is None:
        return points
    samples = points.keys[hints.by[0]].texts() if hints.by else None
    return points.take(Axis(origin, "row", as_text(obs.index), len(obs), hints, samples).chosen())
