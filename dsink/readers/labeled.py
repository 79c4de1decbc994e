"""xarray's objects and files. Coordinates become ids and bin names, and packed values are unpacked."""

import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from dsink.errors import InputError
from dsink.extras import optional
from dsink.headings import GEOGRAPHIC_AXES, geographic_axis
from dsink.labels import coordinate_labels, listed
from dsink.readers.lazy import lazy_file
from dsink.readers.table import Table
from dsink.samples.histograms import CellPlaces, Origin

DIMENSION_KEYS = ("_ARRAY_DIMENSIONS", "_Netcdf4Coordinates", "DIMENSION_LIST")
PACKING = ("scale_factor", "add_offset")  # The attributes with which stored integers stand for other numbers.
MISSING = ("_FillValue", "missing_value")


def from_xarray(array: Any, data: Any = None) -> Table:
    """A DataArray, or a Dataset of one. `data` stands for its values, if they are to stay on disk."""
    if hasattr(array, "data_vars"):
        if (name := main_variable(array)) is None:
            raise InputError(f"the Dataset holds {listed([*array.data_vars])}; give one of them, as dataset[NAME]")
        array = array[name]
    columns = coordinate_labels(array, 1) if array.ndim == 2 else None
    coordinates = [str(name) for name in array.coords if array.ndim > 2 and _places_cells(array, name)]
    origin = Origin(coordinates=coordinates, cells=_cell_places(array, coordinates) if array.ndim == 3 else None)
    return Table(array.data if data is None else data, coordinate_labels(array, 0), columns, origin=origin)


def main_variable(dataset: Any) -> str | None:
    """A Dataset's one variable, apart from single numbers and the bounds of its coordinates."""
    bounds = [coordinate.attrs.get("bounds") for coordinate in dataset.coords.values()]
    names = [name for name, array in dataset.data_vars.items() if array.ndim and name not in bounds]
    return names[0] if len(names) == 1 else None


def _places_cells(array: Any, name: Any) -> bool:
    """Whether a coordinate puts the cells of each image anywhere but 1 apart on a plane."""
    values = array.coords[name]
    if not values.dims or array.dims[0] in values.dims or values.dtype.kind not in "iuf":
        return False
    return _is_angle(values) or values.ndim > 1 or {*np.diff(values).tolist()} - {1} not in (set(), {-1})


def _is_angle(values: Any) -> bool:
    return bool(geographic_axis(str(values.name))) or _units(values).startswith(("deg", "rad"))


def _units(values: Any) -> str:
    return str(values.attrs.get("units", "")).lower()


def _geographic_axis(values: Any) -> str | None:
    """Whether a coordinate is "latitude" or "longitude" in degrees: by CF's units, or else by its name."""
    units = _units(values)
    if match := re.fullmatch(r"degrees?_?(n|e)(orth|ast)?", units):
        return "latitude" if match[1] == "n" else "longitude"
    return geographic_axis(str(values.name)) if units in ("", "deg", "degree", "degrees") else None


def _cell_places(array: Any, coordinates: list[str]) -> CellPlaces | None:
    """The cells of each image on a sphere or on a plane. None if these `coordinates` could mean something else."""
    image = array.isel({array.dims[0]: 0}, drop=True)
    by_axis = [[name for name in coordinates if _geographic_axis(image[name]) == axis] for axis in GEOGRAPHIC_AXES]
    if all(len(names) == 1 for names in by_axis):
        names, metric = [names[0] for names in by_axis], "haversine"
        if {*image[names[0]].dims, *image[names[1]].dims} != {*image.dims}:
            return None
    elif (
        any(_is_angle(image[name]) or name not in image.dims for name in coordinates)
        or len({*filter(None, (_units(image[name]) for name in image.dims))}) > 1
    ):
        return None
    else:
        names, metric = [*image.dims], "euclidean"
    axes = [image[name] for name in names]  # xarray gives a dimension that has no coordinate its positions.
    if any(axis.dtype.kind not in "iuf" for axis in axes):
        return None
    points = np.stack([axis.variable.set_dims(dict(image.sizes)).values.ravel() for axis in axes], axis=1)
    return CellPlaces(points.astype(np.float64), [*map(str, names)], metric)


def main_array(arrays: Mapping[str, Any]) -> str | None:
    """The one array of a Zarr or HDF5 file that xarray wrote which is not a coordinate, if there is just one."""
    # By CF's conventions, an array names the arrays that hold its cells' bounds and its further coordinates.
    mentioned = [array.attrs.get(key, "") for array in arrays.values() for key in ("bounds", "coordinates")]
    auxiliary = " ".join(text.decode() if isinstance(text, bytes) else str(text) for text in mentioned).split()
    tables = [name for name, array in arrays.items() if len(array.shape) > 1 and name not in auxiliary]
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
    return bool(names and all(names)) or any(key in stored.attrs for key in DIMENSION_KEYS)
