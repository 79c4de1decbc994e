"""A neighbour search's result, read from its store."""

from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import sparse

from dsink.analysis.graphs import export_graph, sparse_graph
from dsink.api.options import Place
from dsink.api.results.base import StoredResult
from dsink.errors import IncompleteError
from dsink.tiling import tiles_in


class Neighbors(StoredResult):
    """Each row's k nearest neighbours, nearest first. `neighbors`, `resume` and `open` return one.

    `shape` is that of the matrix that was searched. Where fewer than k of a row's pairs have a value, the rest of
    its `indices` are -1 and its `distances` NaN.

    Every read is checked: a damaged chunk raises `DamagedStoreError`, and an unsolved one raises `IncompleteError`
    unless the store was opened with `partial=True`.

    Examples
    --------
    >>> import dsink
    >>> rows = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    >>> found = dsink.neighbors(rows, k=1, cost=dsink.Grid(4), workers=1)
    >>> found.indices.tolist()
    [[1], [0], [1]]
    """

    @property
    def k(self) -> int:
        """The number of neighbours of each row."""
        return self._store.tiles.array_shape[1]

    @cached_property
    def indices(self) -> np.ndarray:
        """The neighbours' positions in the collection that was searched, as rows x k."""
        return self._read("indices")

    @cached_property
    def distances(self) -> np.ndarray:
        """The value between each row and each of its neighbours, as rows x k."""
        return self._read("distances")

    @property
    def pairs_solved(self) -> int:
        """How many ordered pairs were solved, because no bound ruled them out."""
        return sum(stats.solved for stats in self._store.tile_progress().stats.values())

    def __repr__(self) -> str:
        return f"<dsink.Neighbors: {self.k} nearest of {self.shape[0]:,} rows by {self.value} at {self.path}>"

    def to_sparse(self, include_self: bool = True) -> sparse.csr_matrix:
        """Give the graph that scikit-learn takes with `metric="precomputed"`.

        scikit-learn refuses negative distances, so a negative divergence becomes 0.

        Parameters
        ----------
        include_self
            Within one collection, begin each row with itself at distance 0, as scikit-learn expects.

        Returns
        -------
        scipy.sparse.csr_matrix
            A matrix of `shape`, with each row's neighbours stored nearest first.

        Examples
        --------
        >>> import dsink
        >>> found = dsink.neighbors([[1, 0, 0], [0, 1, 0], [0, 1, 1]], k=1, cost=dsink.Grid(3), workers=1)
        >>> found.to_sparse().nnz, found.to_sparse(include_self=False).nnz
        (6, 3)
        """
        with_self = include_self and self._store.manifest.against_itself
        return sparse_graph(self.indices, self.distances, self.shape[1], with_self)

    def export(
        self, file: Place, *, annotate: Place | None = None, key: str = "neighbors", overwrite: bool = False
    ) -> list[Path]:
        """Write the graph to a file that other tools read.

        Parameters
        ----------
        file
            Its ending picks the format: .h5ad, .npz for SciPy's sparse matrix, or .csv, .tsv or .parquet for a list.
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
        return [export_graph(self, self._store.inputs, file, annotate, key, overwrite)]

    def _read(self, array: str) -> np.ndarray:
        tiles = self._store.tiles
        values = np.full(tiles.array_shape, tiles.layouts[array].fill, tiles.layouts[array].dtype)
        for tile in tiles_in(self._tiling.tiles_to_solve()):
            try:
                values[self._tiling.extent(tile)[0]] = tiles.read(array, tile)
            except IncompleteError:
                if not self._partial:
                    raise
        return values
