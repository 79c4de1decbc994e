"""AnnData: in memory, in an .h5ad file or in Zarr. Cells are histograms, and genes are bins.

A file is read one element at a time, because `anndata.read_h5ad` loads every layer even in its backed mode. Before
AnnData 0.7, a table was one array of records, and so were `obsm` and `varm`; `raw` was kept as `raw.X` and `raw.var`.
"""

from pathlib import Path
from typing import Any

from dsink.errors import InputError, ignoring
from dsink.extras import optional
from dsink.labels import as_text
from dsink.readers.files import checked_source, parsing, pick
from dsink.readers.lazy import lazy_file
from dsink.readers.table import Table
from dsink.samples.source import RowSource

# The tables whose indexes name the rows and the columns of each kind of element.
AXES = {
    "X": ("obs", "var"),
    "raw": ("obs", "raw/var"),
    "raw.X": ("obs", "raw.var"),
    "layers": ("obs", "var"),
    "obsm": ("obs", None),
    "varm": ("var", None),
    "obsp": ("obs", "obs"),
    "varp": ("var", "var"),
}
MAX_SUGGESTED_LAYERS = 4


def from_anndata(cells: Any) -> Table:
    """The X of an AnnData object, or of its `raw`."""
    others = [f'adata.to_df("{layer}")' for layer in getattr(cells, "layers", ()) if layer is not None]
    if getattr(cells, "raw", None) is not None:
        others.insert(0, "adata.raw")
    if cells.X is None:
        raise InputError(f"the AnnData has no X; give {' or '.join(others[:MAX_SUGGESTED_LAYERS]) or 'it the counts'}")
    data = _sparse_rows("the AnnData", cells.X) if hasattr(cells.X, "to_memory") else cells.X
    return Table(data, [*cells.obs_names], [*cells.var_names], if_negative=_advice_on_negatives(others))


def read_h5ad(path: Path, name: str | None) -> Table:
    with parsing(path, "AnnData", KeyError):
        return from_stored_anndata(path, optional("h5py", "formats").File(path, "r"), name)


def is_stored_anndata(root: Any) -> bool:
    """Whether an HDF5 or Zarr group is an AnnData. Before 0.8 it was not marked as one, but it had the two tables."""
    if root.attrs.get("encoding-type") == "anndata":
        return True
    if not _is_group(root) or "obs" not in root or "var" not in root:
        return False
    return "_index" in root["obs"].attrs or (not _is_group(root["obs"]) and root["obs"].dtype.names is not None)


def from_stored_anndata(path: Path, root: Any, name: str | None) -> Table:
    """The element `name`, or else X. Only that element is read, and a large one stays on disk."""
    candidates = (("X", "X"), ("raw", "raw/X"), ("raw", "raw.X"))
    places = {label: place for label, place in candidates if _holds_array(root, place)}
    layers = _members(root, "layers")
    # A layer goes by its bare name, unless that is taken, as "raw" often is.
    places |= {f"layers/{layer}" if layer in places else layer: f"layers/{layer}" for layer in layers}
    counts = [*places]
    for group in ("obsm", "varm", "obsp", "varp"):
        places |= {f"{group}/{member}": f"{group}/{member}" for member in _members(root, group)}
    aliases = {place: label for label, place in places.items()} | {"raw/X": "raw", "raw.X": "raw"}
    if name is None and "X" in places:
        name = "X"
    chosen = pick(path, aliases.get(name or "", name), [*places])
    kind, _, member = places[chosen].partition("/")
    data = _read_array(path, root[kind], member)
    rows, columns = (index_of(root[axis]) if axis and axis in root else None for axis in AXES[kind])
    if hasattr(data, "columns"):
        columns = as_text(data.columns)
        data = data.to_numpy()
    others = [f"{path.name}:{other}" for other in counts if other != chosen]
    return Table(data, rows, columns, if_negative=_advice_on_negatives(others))


def stored_obs(root: Any) -> tuple[Any, list[str], list[str], bool, bool]:
    """A stored AnnData's `obs` as a DataFrame, the keys of its `obsm` and its layers, and whether it has raw and X."""
    obs = optional("pandas", "formats").DataFrame(_read_element(root["obs"]))
    has_raw = _holds_array(root, "raw/X") or _holds_array(root, "raw.X")
    return obs, _members(root, "obsm"), _members(root, "layers"), has_raw, _holds_array(root, "X")


def index_of(frame: Any) -> list[str]:
    """The names of the rows of a stored `obs` or `var`."""
    if not _is_group(frame):
        return as_text(frame[...][frame.dtype.names[0]])
    return as_text(_read_element(frame[frame.attrs.get("_index", "_index")]))


def _is_group(element: Any) -> bool:
    return not hasattr(element, "dtype")


def _members(root: Any, group: str) -> list[str]:
    if group not in root:
        return []
    return [*root[group]] if _is_group(root[group]) else [*(root[group].dtype.names or ())]


def _holds_array(root: Any, place: str) -> bool:
    return place in root and root[place].attrs.get("encoding-type") != "null"


def _read_element(element: Any) -> Any:
    anndata = optional("anndata", "formats")
    with ignoring(anndata.OldFormatWarning):
        return anndata.io.read_elem(element)


def _read_array(path: Path, parent: Any, member: str) -> Any:
    if member and not _is_group(parent):
        return parent[...][member]
    element = parent[member] if member else parent
    if not _is_group(element):
        return lazy_file(element)
    if "indptr" in element:
        return _sparse_rows(path, optional("anndata.io", "formats").sparse_dataset(element))
    return _read_element(element)


def _sparse_rows(origin: object, dataset: Any) -> Any:
    """One of anndata's sparse datasets: loaded if it is small, and otherwise as a source of rows."""
    entries = dataset.group["data"].shape[0]
    if dataset.format == "csr":
        rows = RowSource(dataset.shape, entries, lambda start, stop: dataset[start:stop], type(dataset[:1]))
        return checked_source(origin, rows).loaded_if_small()
    kind = type(dataset[:, :1])
    columns = RowSource(dataset.shape[::-1], entries, lambda start, stop: dataset[:, start:stop].T, kind)
    return checked_source(origin, columns).transpose().loaded_if_small()


def _advice_on_negatives(others: list[str]) -> str:
    if others:
        places = " or ".join(others[:MAX_SUGGESTED_LAYERS])
        return f"these values look scaled, and masses cannot be negative, so give the raw counts: {places}"
    return "these values look scaled, and there is no raw or layer beside them, so go back to the raw counts"
