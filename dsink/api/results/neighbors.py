"""A neighbour search's result: read from its store, or held in memory."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dsink.analysis.annotated import Samples
from dsink.analysis.graphs import Graph, export_graph
from dsink.api.options import Place
from dsink.api.results.base import Facts, StoredResult
from dsink.devices import require_memory
from dsink.errors import IncompleteError
from dsink.kinds.neighbors.tiles import NeighborTiles
from dsink.outcomes import PlacedValues
from dsink.problem.neighborhood import Neighborhood, NeighborLists
from dsink.problem.settings import Settings
from dsink.storage.progress import Status
from dsink.tiling import Tile


class Neighbors(StoredResult):
    """Each row's neighbours, nearest first, from `neighbors`, `Result.neighbors`, `Index.query`, `resume` or `open`.

    `shape` is that of the matrix that was searched. Where a row has fewer neighbours than others, the rest of its
    `indices` are -1 and its `distances` NaN. `to_sparse` gives the lists without that padding.

    Every read of a store is checked: a damaged chunk raises `DamagedStoreError`, and an unsolved one raises
    `IncompleteError` unless the store was opened with `partial=True`.

    Examples
    --------
    >>> import dsink
    >>> rows = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    >>> found = dsink.neighbors(rows, k=1, cost=dsink.Grid(4), workers=1)
    >>> found.indices.tolist()
    [[1], [0], [1]]
    """

    @property
    def k(self) -> int | None:
        """The most neighbours that a row has, or None if only a radius was given."""
        return self._wanted.k

    @property
    def radius(self) -> float | None:
        """The largest distance at which a row counts as a neighbour, or None if only k was given."""
        return self._wanted.radius

    @cached_property
    def indices(self) -> np.ndarray:
        """The neighbours' positions in the collection that was searched, as rows x k, or as wide as the longest."""
        return self._graph.lists.padded_indices(self._width())

    @cached_property
    def distances(self) -> np.ndarray:
        """The value between each row and each of its neighbours, in the shape of `indices`."""
        return self._graph.lists.padded_distances(self._width())

    @property
    def pairs_solved(self) -> int:
        """How many pairs were solved, as no bound ruled them out. A pair that two tiles need counts twice."""
        return sum(stats.solved for stats in self._store.tile_progress().stats.values())

    def __repr__(self) -> str:
        return f"<dsink.Neighbors: {self._wanted} of {self.shape[0]:,} rows by {self.value} at {self.path}>"

    def to_sparse(self, include_self: bool = True, *, symmetric: bool = False) -> sparse.csr_matrix:
        """Give the graph that scikit-learn takes with `metric="precomputed"`.

        scikit-learn refuses negative distances, so a negative divergence becomes 0.

        Parameters
        ----------
        include_self
            Within one collection, begin each row with itself at distance 0, as scikit-learn expects.
        symmetric
            Within one collection, join two rows if either lists the other, as UMAP and HDBSCAN require. Where each
            lists the other, the larger value stands. Those libraries take 0 for no edge, so between two rows it
            becomes the smallest positive float32.

        Returns
        -------
        scipy.sparse.csr_matrix
            A matrix of `shape`, with each row's neighbours stored nearest first.

        Raises
        ------
        InputError
            `symmetric` is given for a search in a second collection.

        Examples
        --------
        >>> import dsink
        >>> found = dsink.neighbors([[1, 0, 0], [0, 1, 0], [0, 1, 1]], k=1, cost=dsink.Grid(3), workers=1)
        >>> found.to_sparse().nnz, found.to_sparse(include_self=False).nnz
        (6, 3)
        >>> found.to_sparse(include_self=False, symmetric=True).nnz
        4
        """
        graph = self._graph.symmetric() if symmetric else self._graph
        return graph.to_sparse(include_self)

    def export(
        self, file: Place, *, annotate: Place | None = None, key: str = "neighbors", overwrite: bool = False
    ) -> list[Path]:
        """Write the graph to a file that other tools read.

        Parameters
        ----------
        file
            Its ending picks the format: .h5ad, .npz for SciPy's sparse matrix, or .csv, .tsv or .parquet for a list.
            An .h5ad file of one collection has the connectivities too, for `scanpy.tl.leiden` and `scanpy.tl.umap`.
        annotate
            An .h5ad file of the same cells. `file` is then a copy of it with the graph added.
        key
            Scanpy's name for the graph in an .h5ad file, as in `scanpy.pp.neighbors(key_added=...)`.
        overwrite
            Replace `file` if it exists.

        Returns
        -------
        list of pathlib.Path
            The files that were written.

        Raises
        ------
        InputError
            The format is unknown, or `file` exists and `overwrite` is not given.

        Examples
        --------
        >>> import dsink
        >>> found = dsink.neighbors([[1, 0, 0], [0, 1, 0], [0, 1, 1]], k=1, cost=dsink.Grid(3), workers=1)
        >>> [path.name for path in found.export("graph.csv")]
        ['graph.csv']
        """
        return [export_graph(self._graph, file, annotate, key, overwrite)]

    @property
    def _wanted(self) -> Neighborhood:
        return self._tiles.wanted

    @property
    def _tiles(self) -> NeighborTiles:
        assert isinstance(self._store.tiles, NeighborTiles)
        return self._store.tiles

    @cached_property
    def _graph(self) -> Graph:
        parts = []
        for tile in (Tile(band, 0) for band in range(self._tiling.grid[0])):
            try:
                parts.append(self._tiles.lists(tile))
            except IncompleteError:
                if not self._partial:
                    raise
                parts.append(NeighborLists.empty(self._tiling.tile_shape(tile)[0], self.dtype))
        manifest = self._store.manifest
        lists = NeighborLists.joined(parts)
        return Graph(lists, self.shape[1], manifest.against_itself, self._wanted, manifest.settings, self._store.inputs)

    def _width(self) -> int:
        width = min(self.k, self.shape[1]) if self.k else self._graph.lists.longest
        what = f"an array of {self.shape[0]:,} x {width:,} neighbours"
        require_memory(8 * self.shape[0] * width, what, "use to_sparse(), which holds the lists without padding")
        return width


class Ids(NamedTuple):
    """The `Samples` of which only the labels, or else the positions, are known."""

    rows: np.ndarray
    columns: np.ndarray

    def ids(self, side: str) -> np.ndarray:
        return self.rows if side == "x" else self.columns

    def annotations(self, side: str) -> None:
        return None

    def sizes(self, side: str) -> np.ndarray:
        raise KeyError("sizes go with annotations, and there are none")


class HeldNeighbors(Neighbors):
    """Neighbours that are in memory, and have no store of their own.

    `path` is that of the store that the neighbours were found in, if there is one.
    """

    def __init__(self, graph: Graph, failures: PlacedValues, pairs_solved: int = 0, path: str = "") -> None:
        self._graph = graph
        self._failures = failures
        self._pairs_solved = pairs_solved
        self._facts = Facts(path, graph.shape, graph.settings, graph.samples)

    @classmethod
    def of(
        cls, nearest: Any, settings: Settings, samples: Samples, against_itself: bool = False, path: str = ""
    ) -> "HeldNeighbors":
        """What a search's `TopK` holds. The `samples` may be `Ids`."""
        graph = Graph(nearest.lists, len(samples.ids("y")), against_itself, nearest.wanted, settings, samples)
        return cls(graph, nearest.failures, nearest.pairs_solved, path)

    def __reduce__(self) -> Any:
        graph = self._graph._replace(samples=Ids(self.row_ids, self.column_ids))
        return HeldNeighbors, (graph, self._failures, self._pairs_solved, self.path)

    def __repr__(self) -> str:
        return f"<dsink.Neighbors: {self._wanted} of {self.shape[0]:,} rows by {self.value}, in memory>"

    @property
    def pairs_solved(self) -> int:
        return self._pairs_solved

    def status(self) -> Status:
        pairs = self.shape[0] * self.shape[1]
        return Status("complete", 0, 0, pairs, pairs, len(self._failures.rows))

    @property
    def _wanted(self) -> Neighborhood:
        return self._graph.wanted

    def _flagged(self) -> PlacedValues:
        return self._failures
