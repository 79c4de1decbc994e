"""A neighbour graph as a sparse matrix, and as the files that other tools read."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from dsink.analysis.annotated import h5ad_file, put
from dsink.analysis.exports import csv_writer, id_cells, open_text
from dsink.analysis.outputs import checked_path, staged
from dsink.errors import InputError
from dsink.extras import optional
from dsink.storage.inputs import Inputs

ENDINGS = (".h5ad", ".npz", ".csv", ".tsv", ".parquet")


def sparse_graph(indices: np.ndarray, distances: np.ndarray, columns: int, with_self: bool) -> sparse.csr_matrix:
    """The neighbours as a sparse matrix that keeps each row's order and its zeros, as scikit-learn needs."""
    if with_self:
        indices = np.column_stack([np.arange(len(indices)), indices])
        distances = np.pad(distances, ((0, 0), (1, 0)))
    found = indices >= 0
    values = np.maximum(distances[found], 0)  # scikit-learn refuses a negative distance.
    row_starts = np.r_[0, np.cumsum(found.sum(axis=1))]
    return sparse.csr_matrix((values, indices[found], row_starts), (len(indices), columns))


def export_graph(
    graph: Any,
    inputs: Inputs,
    file: str | os.PathLike[str],
    annotate: str | os.PathLike[str] | None,
    key: str,
    overwrite: bool,
) -> Path:
    """Write a `Neighbors` in the format that the file's ending names. `Neighbors.export` describes the options."""
    path = checked_path(file, overwrite)
    ending = path.suffix.lower()
    against_itself = inputs.manifest.against_itself
    if ending not in ENDINGS:
        raise InputError(
            f"dsink does not write neighbours to {path.name}; end the name with one of {', '.join(ENDINGS)}"
        )
    if annotate is not None and (ending != ".h5ad" or not against_itself):
        raise InputError("annotate adds a collection's own graph to an .h5ad file; leave it out here")
    with staged(path) as temporary:
        if ending == ".h5ad":
            _write_h5ad(graph, inputs, temporary, annotate, key)
        elif ending == ".npz":
            with temporary.open("wb") as archive:
                sparse.save_npz(archive, graph.to_sparse())
        else:
            _write_edge_list(graph, temporary, ending)
    return path


def _write_h5ad(graph: Any, inputs: Inputs, path: Path, annotate: Any, key: str) -> None:
    if not key or "/" in key:
        raise InputError(f"key must be a name without a slash, not {key!r}")
    against_itself = inputs.manifest.against_itself
    with h5ad_file(path, inputs, not against_itself, annotate) as file:
        name = "distances" if key == "neighbors" else f"{key}_distances"
        put(file, f"obsp/{name}" if against_itself else "X", graph.to_sparse(include_self=False))
        # Scanpy counts a cell among its own neighbours.
        n_neighbors = graph.k + 1 if against_itself else graph.k
        settings = {"n_neighbors": n_neighbors, "method": "dsink", "metric": graph.value}
        if graph.reg is not None:
            settings["reg"] = graph.reg
        put(file, f"uns/{key}", {"distances_key": name, "params": settings})


def _write_edge_list(graph: Any, path: Path, ending: str) -> None:
    row, rank = np.nonzero(graph.indices >= 0)
    column = graph.indices[row, rank]
    values = graph.distances[row, rank]
    if ending == ".parquet":
        arrow = optional("pyarrow", "formats")
        edges = {"row": graph.row_ids[row], "rank": rank + 1, "column": graph.column_ids[column], "distance": values}
        optional("pyarrow.parquet", "formats").write_table(arrow.table(edges), path)
        return
    separator = "\t" if ending == ".tsv" else ","
    rows = np.array(id_cells(graph.row_ids), object)[row]
    columns = np.array(id_cells(graph.column_ids), object)[column]
    with open_text(path) as file:
        print("row", "rank", "column", "distance", sep=separator, file=file)
        csv_writer(file, separator).writerows(zip(rows, rank + 1, columns, values, strict=True))
