"""xarray's objects and files. Coordinates become ids and bin names, and packed values are unpacked."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from dsink.errors import InputError
from dsink.extras import optional
from dsink.labels import coordinate_labels, listed
from dsink.readers.lazy import lazy_file
from dsink.readers.table import Table
from dsink.samples.histograms import Origin

PACKING = ("scale_factor", "add_offset")  # The attributes with which stored integers stand for other numbers.
MISSING = ("_FillValue", "missing_value")


def from_xarray(array: Any, data: Any = None) -> Table:
    """A DataArray, or a Dataset of one. `data` stands for its values, if they are to stay on disk."""
    if hasattr(array, "data_vars"):
        if len(array.data_vars) != 1:
            raise InputError(f"the Dataset holds {listed([*array.data_vars])}; give one of them, as dataset[NAME]")
        (array,) = array.data_vars.values()
    columns = coordinate_labels(array, 1) if array.ndim == 2 else None
    origin = Origin(coordinates=[str(name) for name in array.coords if array.ndim > 2 and _places_cells(array, name)])
    return Table(array.data if data is None else data, coordinate_labels(array, 0), columns, origin=origin)


def _places_cells(array: Any, name: Any) -> bool:
    """Whether a coordinate puts the cells of each image anywhere but 1 apart on a plane."""
    values = array.coords[name]
    if not values.dims or array.dims[0] in values.dims or values.dtype.kind not in "iuf":
        return False
    is_angle = str(name).lower().startswith(("lat", "lon")) or "degree" in str(values.attrs.get("units", ""))
    return is_angle or values.ndim > 1 or {*np.diff(values).tolist()} - {1} not in (set(), {-1})


def main_array(arrays: Mapping[str, Any]) -> str | None:
    """The one array of a Zarr or HDF5 file that xarray wrote which is not a coordinate, if there is just one."""
    tables = [name for name, array in arrays.items() if len(array.shape) > 1]
    return tables[0] if len(tables) == 1 and _has_dimensions(arrays[tables[0]]) else None


def from_stored(path: Path, stored: Any, parent: Any) -> Table:
    """An array in Zarr or HDF5, decoded if xarray or netCDF wrote it. `parent` is its group, if it has one."""
    is_zarr = hasattr(stored, "metadata")
    libraries = ["xarray"] if is_zarr else ["xarray", "h5netcdf"]
    is_packed = any(name in stored.attrs for name in PACKING)
    # Zarr format 2 gives every array a fill value, usually 0, and xarray would take each such zero for a gap.
    is_masked = is_packed or stored.attrs.get("_FillValue", getattr(stored, "fill_value", None)) != 0
    decoding = {"mask_and_scale": is_masked, "decode_times": False, "decode_timedelta": False}
    siblings = [array for _, array in parent.arrays()] if is_zarr and parent is not None else []
    if parent is not None and all(map(_has_dimensions, [stored, *siblings])) and all(map(find_spec, libraries)):
        xarray = optional("xarray", "formats")
        options = (
            {"engine": "zarr", "consolidated": False} if is_zarr else {"engine": "h5netcdf", "phony_dims": "access"}
        )
        dataset = xarray.open_dataset(path, group=parent.name.strip("/") or None, cache=False, **options, **decoding)
        array = dataset[stored.name.rpartition("/")[2]]
        with suppress(ValueError):  # Dates in a calendar that xarray lacks stay numbers.
            array = array.assign_coords(xarray.decode_cf(array.coords.to_dataset()).coords)
        return from_xarray(array, lazy_file(array.variable, stored.chunks))

    # Zarr format 3 holds a float's fill value as text, which only xarray's own reader decodes.
    attributes = {
        name: stored.attrs[name] for name in PACKING + MISSING if not isinstance(stored.attrs.get(name, ""), str)
    }
    if not attributes:
        return Table(lazy_file(stored))
    xarray = optional("xarray", "formats")
    packed = xarray.DataArray(lazy_file(stored), attrs=attributes).to_dataset(name="values")
    return from_xarray(xarray.decode_cf(packed, **decoding))


def _has_dimensions(stored: Any) -> bool:
    """Whether an array names its axes, as xarray's arrays do in Zarr formats 3 and 2 and in HDF5."""
    names = getattr(getattr(stored, "metadata", None), "dimension_names", None)
    return bool(names and all(names)) or "_ARRAY_DIMENSIONS" in stored.attrs or "_Netcdf4Coordinates" in stored.attrs
