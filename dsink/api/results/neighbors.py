"""A neighbour search's result, read from its store."""

from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import sparse

from dsink.analysis.graphs import export_graph, sparse_graph
from dsink.api.options import Place
from dsink.api.results.base import StoredResult
from dsink.errors import IncompleteError
from dsink.tiling import Tile


class Neighbors(StoredResult):
    """Each row's k nearest, nearest first, from `neighbors`, `resume` or `open`.

    `shape` is that of the matrix that was searched. Where fewer than k of a row's pairs have a value, the rest of
    its `indices` are -1 and its `distances` NaN. Reads are checked as those of a `Result` are.
    """

    @property
    def k(self) -> int:
        return self._store.tiles.array_shape[1]

    @cached_property
    def indices(self) -> np.ndarray:
        """Rows x k positions in the collection that was searched."""
        return self._read("indices")

    @cached_property
    def distances(self) -> np.ndarray:
        return self._read("distances")

    @property
    def pairs_solved(self) -> int:
        """How many ordered pairs were solved, because no bound ruled them out."""
        return sum(findings.solved for findings in self._store.tile_progress().findings.values())

    def __repr__(self) -> str:
        return f"<dsink.Neighbors: {self.k} nearest of {self.shape[0]:,} rows by {self.value} at {self.path}>"

    def to_sparse(self, include_self: bool = True) -> sparse.csr_matrix:
        """The graph that scikit-learn takes with `metric="precomputed"`.

        Within one collection each row begins with itself at distance 0, as scikit-learn expects, unless
        `include_self` is False. It refuses negative distances, so a negative divergence becomes 0.
        """
        with_self = include_self and self._store.manifest.against_itself
        return sparse_graph(self.indices, self.distances, self.shape[1], with_self)

    def export(
        self, file: Place, *, annotate: Place | None = None, key: str = "neighbors", overwrite: bool = False
    ) -> list[Path]:
        """Write the graph, and return the files written.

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
        """
        return [export_graph(self, self._store.manifest.against_itself, file, annotate, key, overwrite)]

    def _read(self, array: str) -> np.ndarray:
        tiles = self._store.tiles
        values = np.full(tiles.array_shape, tiles.layouts[array].fill, tiles.layouts[array].dtype)
        for tile in (Tile(row, 0) for row in range(self._tiling.grid[0])):
            try:
                values[self._tiling.extent(tile)[0]] = tiles.read(array, tile)
            except IncompleteError:
                if not self._partial:
                    raise
        return values
