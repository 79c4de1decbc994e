"""A neighbour graph as a sparse matrix, and as the files that other tools read."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dsink.analysis.annotated import Samples, h5ad_file, put, require_key
from dsink.analysis.lists import Part, write_list
from dsink.analysis.outputs import checked_export, staged
from dsink.errors import InputError
from dsink.problem.neighborhood import Neighborhood, NeighborLists
from dsink.problem.settings import Settings

ENDINGS = (".h5ad", ".npz", ".csv", ".tsv", ".parquet")
SMALLEST_EDGE = float(np.finfo(np.float32).tiny)
BISECTIONS = 40
MIN_WIDTH_SHARE = 1e-3  # Of a row's mean distance. UMAP keeps the width of a row's weights above this.


class Graph(NamedTuple):
    """Each row's list, and what the lists are of."""

    lists: NeighborLists
    columns: int
    against_itself: bool
    wanted: Neighborhood
    settings: Settings
    samples: Samples

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lists.counts), self.columns

    def to_sparse(self, include_self: bool) -> sparse.csr_matrix:
        """A matrix that keeps each row's order and its zeros, as scikit-learn needs. It refuses a negative distance."""
        counts, indices, distances = self.lists
        starts = np.r_[0, np.cumsum(counts)]
        if include_self and self.against_itself:
            indices = np.insert(indices, starts[:-1], np.arange(len(counts)))
            distances = np.insert(distances, starts[:-1], 0)
            starts += np.arange(len(starts))
        return sparse.csr_matrix((np.maximum(distances, 0), indices.copy(), starts), self.shape)

    def edges(self) -> Part:
        """A line for each row and each of its neighbours."""
        lists = self.lists
        return {"row": lists.rows, "rank": lists.ranks + 1, "column": lists.indices, "distance": lists.distances}

    def symmetric(self) -> "Graph":
        """The graph with every edge in both directions, at the larger of its values. No edge is 0."""
        if not self.against_itself:
            raise InputError("only a collection's own graph can be symmetric, and this search was in a second one")
        directed = self.to_sparse(include_self=False)
        np.maximum(directed.data, SMALLEST_EDGE, out=directed.data)
        both = directed.maximum(directed.T).tocoo()
        order = np.lexsort((both.col, both.data, both.row))
        counts = np.bincount(both.row, minlength=self.columns)
        return self._replace(lists=NeighborLists(counts, both.col[order], both.data[order]))

    def connectivities(self) -> sparse.csr_matrix:
        """The edges' weights as UMAP defines them (McInnes, Healy and Melville, 2018), and as Scanpy stores them.

        A row gives a neighbour the weight exp(-excess / width), where the excess is the distance beyond the row's
        nearest positive one. The width makes a row's weights sum to log2 of their number, counting the row itself.
        An edge then has the chance that at least one of its two directions holds.
        """
        graph = self.to_sparse(include_self=False)
        counts = self.lists.counts
        rows = self.lists.rows
        distances = graph.data.astype(np.float64)
        nearest = np.full(len(counts), np.inf)
        np.minimum.at(nearest, rows, np.where(distances > 0, distances, np.inf))
        excess = np.maximum(distances - nearest[rows], 0)
        means = np.bincount(rows, distances, len(counts)) / (counts + 1)

        low = np.maximum(MIN_WIDTH_SHARE * means, SMALLEST_EDGE)
        high = low * (counts + 1) / MIN_WIDTH_SHARE**2
        for _ in range(BISECTIONS):
            width = np.sqrt(low * high)
            is_wide = np.bincount(rows, np.exp(-excess / width[rows]), len(counts)) > np.log2(counts + 1)
            high = np.where(is_wide, width, high)
            low = np.where(is_wide, low, width)
        graph.data = np.exp(-excess / high[rows]).astype(np.float32)
        graph.sort_indices()
        return (graph + graph.T - graph.multiply(graph.T)).tocsr()


def export_graph(
    graph: Graph, file: str | os.PathLike[str], annotate: str | os.PathLike[str] | None, key: str, overwrite: bool
) -> Path:
    """Write a graph in the format that the file's ending names. `Neighbors.export` describes the options."""
    path, ending = checked_export(file, overwrite, ENDINGS, "neighbours")
    if annotate is not None and (ending != ".h5ad" or not graph.against_itself):
        raise InputError("annotate adds a collection's own graph to an .h5ad file; leave it out here")
    with staged(path, annotate) as temporary:
        if ending == ".h5ad":
            _write_h5ad(graph, temporary, annotate, key)
        elif ending == ".npz":
            with temporary.open("wb") as archive:
                sparse.save_npz(archive, graph.to_sparse(include_self=True))
        else:
            write_list(temporary, [graph.edges()], graph.samples)
    return path


def _write_h5ad(graph: Graph, path: Path, annotate: Any, key: str) -> None:
    require_key(key)
    prefix = "" if key == "neighbors" else f"{key}_"
    # Scanpy counts a cell among its own neighbours. Its `method` names the kind of the connectivities.
    params: dict[str, Any] = {
        "n_neighbors": (graph.wanted.k or graph.lists.longest) + graph.against_itself,
        "method": "umap" if graph.against_itself else "dsink",
        "metric": graph.settings.value,
    }
    numbers = {"reg": graph.settings.reg, "radius": graph.wanted.radius}
    params |= {name: number for name, number in numbers.items() if number is not None}
    description = {"distances_key": f"{prefix}distances", "params": params}
    with h5ad_file(path, graph.samples, not graph.against_itself, annotate) as (file, _):
        put(file, f"obsp/{prefix}distances" if graph.against_itself else "X", graph.to_sparse(include_self=False))
        if graph.against_itself:
            put(file, f"obsp/{prefix}connectivities", graph.connectivities())
            description["connectivities_key"] = f"{prefix}connectivities"
        put(file, f"uns/{key}", description)
