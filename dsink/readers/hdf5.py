"""HDF5 files: those of AnnData, Cell Ranger, xarray and netCDF, and any other that holds arrays."""

from pathlib import Path
from typing import Any

from dsink.errors import InputError
from dsink.extras import optional
from dsink.readers.annotated import from_stored_anndata, is_stored_anndata
from dsink.readers.files import parsing, pick
from dsink.readers.foreign import BIOM, LOOM
from dsink.readers.labeled import from_stored, from_xarray, main_array, main_variable
from dsink.readers.market import from_10x_groups, is_10x_group
from dsink.readers.table import Table


def read_hdf5(path: Path, name: str | None) -> Table:
    with parsing(path, "HDF5", KeyError):
        root = optional("h5py", "formats").File(path, "r")  # It closes when the last array that reads from it goes.
        if is_stored_anndata(root):
            return from_stored_anndata(path, root, name)
        if any("pandas_type" in member.attrs for member in root.values()):
            raise ValueError("pandas wrote it in a layout of its own; save the frame with to_parquet instead")
        name = name and name.lstrip("/")
        members: list[str] = []
        root.visit(members.append)
        arrays = {member: root[member] for member in members if _is_numeric(root[member])}
        matrices = {key: group for key, group in root.items() if is_10x_group(group)}
        if matrices and name not in arrays:
            return from_10x_groups(path, name, matrices)
        if name is None and "observation/matrix" in root and "sample/matrix" in root:
            raise InputError(f"{path} is {BIOM}")
        if name is None and all(member in root for member in ("matrix", "row_attrs", "col_attrs")):
            raise InputError(f"{path} is {LOOM}")
        array = arrays[pick(path, name or main_array(arrays), [*arrays])]
        return from_stored(path, array, array.parent)


def read_netcdf(path: Path, name: str | None) -> Table:
    """Version 4 is HDF5. xarray writes version 3, which is not, where SciPy is its only engine."""
    if optional("h5py", "formats").is_hdf5(path):
        return read_hdf5(path, name)
    with parsing(path, "netCDF", TypeError, IndexError):
        dataset = optional("xarray", "formats").load_dataset(path, engine="scipy", decode_timedelta=False)
        tables = [key for key, array in dataset.items() if array.ndim > 1]
        return from_xarray(dataset[pick(path, name or main_variable(dataset), tables)])


def _is_numeric(member: Any) -> bool:
    return hasattr(member, "dtype") and member.dtype.kind in "biuf" and bool(member.shape)
