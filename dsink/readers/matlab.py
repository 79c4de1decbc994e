"""MATLAB's files, which are HDF5 from version 7.3 on. `NAME.FIELD` picks a field of a struct."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from scipy import sparse

from dsink.arrays import in_memory
from dsink.errors import InputError
from dsink.extras import optional
from dsink.readers.files import parsing, pick
from dsink.readers.lazy import lazy_file
from dsink.readers.table import Table

NUMBER_CLASSES = ("double", "single", "int", "uint", "logical", "sparse")


def read_mat(path: Path, name: str | None) -> Table:
    """An array, a field of a struct, or a cell array whose cells each hold one histogram."""
    with parsing(path, "a MATLAB file", scipy.io.matlab.MatReadError, KeyError, IndexError, TypeError):
        wanted = name and name.partition(".")[0]
        if scipy.io.matlab.matfile_version(path)[0] < 2:
            variables = _load_classic(path, wanted)
        else:
            root = optional("h5py", "formats").File(path, "r")
            keys = [wanted] if wanted and wanted in root else [key for key in root if not key.startswith("#")]
            variables = {key: _from_hdf5(root[key]) for key in keys}
        arrays = dict(pair for key, value in variables.items() for pair in _arrays_in(key, value))
        tables = [key for key, value in arrays.items() if _is_more_than_a_number(value)]
        noun = "array or cell array" if any(isinstance(value, list) for value in arrays.values()) else "array"
        chosen = pick(path, name, [*arrays] if name else tables, noun)
        array = arrays[chosen]
        if hasattr(array, "check_format"):
            array.check_format()
        return Table(_stacked(f"{path}:{chosen}", array) if isinstance(array, list) else array)


def _load_classic(path: Path, wanted: str | None) -> dict[str, Any]:
    """The variable `wanted`, or else all of them. Structs become dicts, and cell arrays lists."""
    loaded = scipy.io.loadmat(path, variable_names=wanted and [wanted], spmatrix=False)
    if wanted and wanted not in loaded:
        return _load_classic(path, None)
    return {name: _from_classic(value) for name, value in loaded.items() if not name.startswith("__")}


def _from_classic(value: Any) -> Any:
    if sparse.issparse(value):
        return value
    if type(value) is not np.ndarray:  # It is a string, a table, a function or another of MATLAB's objects.
        return None
    if value.dtype.names:
        # In an array of structs, a field has one value for each struct, as a cell array has.
        fields = {field: _from_classic(value[field]) for field in value.dtype.names}
        return {field: cells[0] for field, cells in fields.items()} if value.size == 1 else fields
    if value.dtype == object:
        return _cells([_from_classic(cell) for cell in value.ravel("F")], value.shape)
    return value if value.dtype.kind in "biuf" else None


def _from_hdf5(member: Any) -> Any:
    kind = member.attrs.get("MATLAB_class", b"").decode()
    if "MATLAB_sparse" in member.attrs:
        # A matrix of zeros has neither values nor rows.
        values, rows, ends = (
            member[part][...] if part in member else np.zeros(0, int) for part in ("data", "ir", "jc")
        )
        return sparse.csc_array((values, rows, ends), (int(member.attrs["MATLAB_sparse"]), len(ends) - 1))
    if kind == "struct" and hasattr(member, "items"):
        return {field: _from_hdf5(value) for field, value in member.items()}
    if "MATLAB_empty" in member.attrs or not hasattr(member, "dtype"):
        return None
    if member.dtype == object:
        return _cells([_from_hdf5(member.file[reference]) for reference in member[...].ravel()], member.shape[::-1])
    if not kind.startswith(NUMBER_CLASSES):
        return None
    # MATLAB stores the axes in reverse. What a cell refers to is small, and is read at once.
    return member[...].T if member.name.startswith("/#refs#") else lazy_file(member).T


def _cells(cells: list[Any], shape: tuple[int, ...]) -> list[Any]:
    """The cells, which come column by column. A table with one number in each cell gives its rows instead."""
    if len(shape) == 2 and min(shape) > 1 and all(getattr(cell, "shape", None) == (1, 1) for cell in cells):
        return [*np.reshape(cells, shape, order="F")]
    return cells


def _arrays_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The arrays of numbers and the lists of them in a variable, by the names that pick them."""
    if isinstance(value, dict):
        for field, member in value.items():
            yield from _arrays_in(f"{name}.{field}", member)
    elif isinstance(value, list):
        if value and all(hasattr(cell, "shape") for cell in value):
            yield name, value
    elif value is not None:
        yield name, value


def _is_more_than_a_number(value: Any) -> bool:
    return isinstance(value, list) or max(value.shape) > 1


def _stacked(origin: str, cells: list[Any]) -> np.ndarray:
    """One histogram for each cell."""
    arrays = [np.squeeze(in_memory(cell)) for cell in cells]
    for number, array in enumerate(arrays, 1):
        if array.shape != arrays[0].shape:
            raise InputError(
                f"{origin} is a cell array whose cells differ in size: cell 1 is {cells[0].shape} and cell {number} is "
                f"{cells[number - 1].shape}; put them on common bins, and save one matrix with a histogram in each row"
            )
    return arrays[0] if len(arrays) == 1 and arrays[0].ndim > 1 else np.stack(arrays)
