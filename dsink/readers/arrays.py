"""NumPy's and SciPy's files, and Zarr arrays."""

from pathlib import Path

import numpy as np
import zarr
from scipy import sparse

from dsink.readers.annotated import from_stored_anndata, is_stored_anndata
from dsink.readers.files import parsing, pick, refuse_name
from dsink.readers.labeled import from_stored, main_array
from dsink.readers.table import Table

CSR_PARTS = ("data", "indices", "indptr", "shape")
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")


def read_npy(path: Path, name: str | None) -> Table:
    refuse_name(path, name)
    with parsing(path, "a NumPy array"):
        return Table(np.lib.format.open_memmap(path, "r"))


def read_npz(path: Path, name: str | None) -> Table:
    """One array of an archive, or a sparse matrix: as SciPy saves it, or as the four parts of a CSR matrix."""
    with parsing(path, "a NumPy archive"), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        if name is None and "format" in archive and "data" in archive:
            matrix = sparse.load_npz(path)
        elif name is None and all(part in archive for part in CSR_PARTS):
            *parts, shape = (archive[part] for part in CSR_PARTS)
            matrix = sparse.csr_array(tuple(parts), tuple(shape))
        else:
            return Table(archive[pick(path, name, archive.files)])
        if hasattr(matrix, "check_format"):
            matrix.check_format()
        return Table(matrix)


def is_zarr(folder: Path) -> bool:
    return any((folder / file).exists() for file in ZARR_METADATA)


def read_zarr(path: Path, name: str | None) -> Table:
    """An array, or an array in a group, which AnnData or xarray may have written."""
    with parsing(path, "a Zarr array", KeyError):
        node = zarr.open(path, mode="r")
        if isinstance(node, zarr.Array):
            refuse_name(path, name)
            if not is_zarr(path.absolute().parent):
                return from_stored(path, node, None)
            # The array's coordinates are in its group.
            group = zarr.open_group(path.absolute().parent, mode="r", use_consolidated=False)
            return from_stored(path.absolute().parent, group[path.absolute().name], group)
        if is_stored_anndata(node):
            return from_stored_anndata(path, node, name)
        arrays = {key: member for key, member in node.members(None) if isinstance(member, zarr.Array)}
        chosen = pick(path, name or main_array(arrays), sorted(arrays))
        parent = chosen.rpartition("/")[0]
        return from_stored(path, arrays[chosen], node[parent] if parent else node)
