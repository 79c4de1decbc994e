"""Writing a result as AnnData: a new .h5ad file, or a copy of the user's with the result added."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dsink.errors import InputError
from dsink.extras import optional
from dsink.labels import as_text, listed
from dsink.readers.annotated import index_of
from dsink.readers.files import parsing


@contextmanager
def h5ad_file(
    path: Path, ids: Sequence[Any], column_ids: Sequence[Any] = (), base: str | os.PathLike[str] | None = None
) -> Iterator[Any]:
    """An open .h5ad file with a cell for each id. With `base` it begins as a copy of that file."""
    h5py = optional("h5py", "formats")
    pandas = optional("pandas", "formats")
    if base is not None:
        _require_cells(Path(base).expanduser(), as_text(ids))
        shutil.copyfile(Path(base).expanduser(), path)
    with h5py.File(path, "w" if base is None else "r+") as file:
        if base is None:
            file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
            for axis, names in (("obs", ids), ("var", column_ids)):
                put(file, axis, pandas.DataFrame(index=pandas.Index(as_text(names), dtype=object)))
        for group in ("obsp", "uns"):
            if group not in file:
                put(file, group, {})
        yield file


def put(file: Any, place: str, element: Any) -> None:
    """Write anything that AnnData can hold, such as a sparse matrix at obsp/distances."""
    _refuse_taken(file, place)
    optional("anndata.io", "formats").write_elem(file, place, element)


def create_dense(file: Any, place: str, shape: tuple[int, int], dtype: np.dtype) -> Any:
    """An empty array at `place`, which the caller fills a part at a time."""
    _refuse_taken(file, place)
    array = file.create_dataset(place, shape, dtype)
    array.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    return array


def _refuse_taken(file: Any, place: str) -> None:
    # Old files keep their neighbours in uns, and AnnData reads those over anything of the same name in obsp.
    if place in file or (place.startswith("obsp/") and place.replace("obsp", "uns/neighbors", 1) in file):
        raise InputError(f"the file to annotate already has {place}; choose another name with --key (key=)")


def _require_cells(base: Path, ids: list[str]) -> None:
    with parsing(base, "AnnData", KeyError), optional("h5py", "formats").File(base, "r") as file:
        cells = index_of(file["obs"])
    if cells != ids:
        at = next((at for at, (cell, id) in enumerate(zip(cells, ids, strict=False)) if cell != id), 0)
        raise InputError(
            f"{base} has {len(cells):,} cells and the result {len(ids):,} rows, and from row {at} they are "
            f"{listed(cells[at:], 1)} against {listed(ids[at:], 1)}; annotate the file that the job read"
        )
