"""An AnnData, in memory or on disk, as a table with one point a cell."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from dsink.errors import InputError, warn
from dsink.extras import optional
from dsink.labels import as_text, listed, shortened
from dsink.readers.annotated import from_stored_anndata, is_stored_anndata, stored_obs
from dsink.readers.clouds.frames import columns_of
from dsink.readers.clouds.table import PointTable, find_column
from dsink.readers.files import parsing
from dsink.readers.frames import values_of
from dsink.readers.hints import Hints
from dsink.readers.table import Table

MANY_FEATURES = 200  # An AnnData's X of more columns than this is probably not what was meant.


def from_anndata(cells: Any, rep: str | None, keys: Sequence[str], hints: Hints) -> PointTable:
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


def read_anndata(path: Path, rep: str | None, keys: Sequence[str], hints: Hints) -> PointTable:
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
    return PointTable.of_array(table, origin, hints, columns_of(obs))
