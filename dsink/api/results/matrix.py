"""A job's matrix, read from its store."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from rich import filesize
from scipy import sparse

from dsink.analysis import notebook, outputs, plots
from dsink.analysis.exports import Export
from dsink.analysis.matrices import above_diagonal
from dsink.analysis.overview import clustered_orders, overview
from dsink.api.options import Place
from dsink.api.progress import describe
from dsink.api.results.base import StoredResult
from dsink.api.results.neighbors import HeldNeighbors, Neighbors
from dsink.api.results.tile_reader import TileReader, allocate
from dsink.errors import InputError, StoreError
from dsink.extras import optional
from dsink.labels import as_text, listed, row_labels, shortened
from dsink.outcomes import PlacedValues
from dsink.problem.neighborhood import Neighborhood
from dsink.storage.temporary import Borrowed
from dsink.tiling import Tile

DASK_CHUNK_SIDE = 2048  # Whole tiles are joined into chunks of at most this side.


class Result(StoredResult):
    """A matrix on disk, from `pairwise`, `resume`, `extend` or `open`. A flagged pair is NaN.

    Index it as a NumPy array to read only the tiles needed, or give it to `numpy.asarray` to read them all.

    Every read is checked against the checksums in the store. A damaged tile raises `DamagedStoreError`, and an
    unsolved one raises `IncompleteError` unless the store was opened with `partial=True`.

    Examples
    --------
    >>> import dsink
    >>> result = dsink.pairwise([[1, 0, 0], [0, 1, 0], [0, 0, 1]], cost=dsink.Grid(3))
    >>> result.shape
    (3, 3)
    >>> result[0, 1:].round(2)
    array([1., 2.], dtype=float32)
    """

    ndim = 2

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<dsink.Result: {self.shape[0]:,} x {self.shape[1]:,} {self.value} at {self.path}>"

    def _repr_html_(self) -> str:
        """What a notebook shows: the job's settings, its progress, and the first rows and columns."""
        manifest = self._store.manifest
        cost = [f"{name}={setting}" for name, setting in manifest.cost.items() if setting is not None]
        numbers = {name: number for name, number in vars(manifest.settings).items() if isinstance(number, int | float)}
        parts = "features" if manifest.holds_clouds else "bins"
        facts = {
            "store": self.path,
            "size": f"{filesize.decimal(math.prod(self.shape) * self.dtype.itemsize)} of {self.dtype}",
            "cost": f"{manifest.bins:,} {parts}, median {manifest.median:.4g}, {', '.join(cost)}",
            "settings": ", ".join(f"{name}={number:.4g}" for name, number in numbers.items()) or "none",
        }
        corner = None
        try:
            status = self.status()
            facts[status.state] = describe(status)
            corner = Result(self._store, partial=True)[: notebook.CORNER, : notebook.CORNER]
        except StoreError as error:
            facts["error"] = str(error)
        return notebook.summary_html(self, facts, corner)

    def __getitem__(self, key: Any) -> Any:
        """Index as NumPy would index the whole matrix, but read only the tiles needed.

        Parameters
        ----------
        key
            `[rows]` or `[rows, columns]`, each a position, a slice, an array of positions or a mask. Two arrays pick
            single entries; use `numpy.ix_` for a block.

        Returns
        -------
        numpy.ndarray or scalar
            The values, in memory.
        """
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > 2 or any(part is None for part in keys):
            raise IndexError("index a Result as [rows] or [rows, columns]")
        if len(keys) < 2:
            keys = (*keys, slice(None))
        rows, columns = (np.arange(length)[part] for length, part in zip(self.shape, keys, strict=True))
        store = self._store.current()
        reader = TileReader(store.tiles, self._partial)
        try:
            if not any(isinstance(part, slice) or part is Ellipsis for part in keys):
                return reader.entries(*np.broadcast_arrays(rows, columns))[()]
            return reader.block(rows.ravel(), columns.ravel()).reshape(rows.shape + columns.shape)
        except StoreError:
            if store.current() is store:
                raise
        return self[key]  # An extension joined the tiles while they were being read.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a Result is on disk, so it cannot become an array without a copy")
        return self.to_numpy().astype(dtype or self.dtype, copy=False)

    def to_numpy(self, zero_diagonal: bool = False) -> np.ndarray:
        """The whole matrix, in memory.

        Parameters
        ----------
        zero_diagonal
            Put 0 on the diagonal. It otherwise holds each row's value against itself, which is above 0 for
            `"sinkhorn"` and `"objective"`.

        Returns
        -------
        numpy.ndarray
            An array of this result's `shape` and `dtype`.

        Raises
        ------
        InputError
            The matrix does not fit in memory, or `zero_diagonal` is asked of two different collections.
        """
        self._require_form("matrix", zero_diagonal)
        matrix = self[:, :]
        if zero_diagonal:
            np.fill_diagonal(matrix, 0)
        return matrix

    def neighbors(self, k: int | None = None, radius: float | None = None) -> Neighbors:
        """Find each row's neighbours among the stored values. It reads a tile at a time, and solves nothing.

        Parameters
        ----------
        k
            How many neighbours each row gets. With `radius`, the most that it gets.
        radius
            The largest value, in the cost's units, at which a row is a neighbour.

        Returns
        -------
        Neighbors
            In memory. Within one collection no row is its own neighbour. A flagged pair is in no list.

        Raises
        ------
        InputError
            Neither k nor `radius` is given, or there are fewer than k rows to choose from.

        Examples
        --------
        >>> import dsink
        >>> result = dsink.pairwise([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]], cost=dsink.Grid(4), workers=1)
        >>> result.neighbors(k=1).indices.tolist()
        [[1], [0], [1]]
        """
        from dsink.search.top_k import TopK  # Not at the top, because opening a store needs no solver.

        manifest = self._store.manifest
        wanted = Neighborhood.of(k, radius)
        wanted.require_candidates(self.shape[1] - manifest.against_itself)
        reader = TileReader(self._store.current().tiles, self._partial)
        tiling = reader.tiling
        nearest = TopK(self.shape[0], wanted, self.dtype)
        for row in range(tiling.grid[0]):
            band = TopK(tiling.tile_shape(Tile(row, 0))[0], wanted, self.dtype)
            for tile in (Tile(row, column) for column in range(tiling.grid[1])):
                values = reader.tile(tile, tiling.tile_shape(tile))
                if manifest.against_itself and tile.row == tile.column:
                    values = np.where(np.eye(len(values), dtype=bool), np.nan, values)
                band.add_block(0, tile.column * tiling.size, values)
            nearest.add_band(row * tiling.size, band)

        failed = self._flagged()
        failed = failed.take((failed.rows != failed.columns) | (not manifest.against_itself))
        nearest.add(PlacedValues.joined([failed, failed.mirrored()]) if tiling.mirrored else failed)
        found = HeldNeighbors.of(nearest, manifest.settings, self._store.inputs, manifest.against_itself, self.path)
        found._keep_alive = self._keep_alive  # Its ids are read from the store.
        return found

    def plan(self, i: Any, j: Any) -> sparse.csr_array:
        """Solve one pair again, with the job's own cost and settings, and give its plan.

        Parameters
        ----------
        i, j
            A row and a column, each by its position or its id. A whole number is a position.

        Returns
        -------
        scipy.sparse.csr_array
            The mass that goes from each bin of i, in C order, to each bin of j. For `Clouds`, it has a row and a
            column for each point as it was given. Those that `max_points` left out move nothing.

        Raises
        ------
        InputError
            There is no such row or column, or the plan does not fit in memory.
        ConvergenceError
            The pair has no plan, or none was found.

        Examples
        --------
        >>> import dsink
        >>> result = dsink.pairwise([[1, 0, 0], [1, 0, 1]], cost=dsink.Grid(3), ids=["a", "b"], workers=1)
        >>> result.plan("a", "b").toarray()[0].round(2)
        array([0.5, 0. , 0.5])
        """
        return self._reasons.plan(i, j)

    def explain(self, rows: Any, columns: Any) -> Any:
        """Share out the divergence of a pair, or its mean between two groups, among their bins or points.

        It explains the divergence at the job's reg, whichever value the job stored. With f the potential of a pair,
        a place of the row a has the share `a * (f_ab - f_aa)`, shifted so that each side holds half. The pairs are
        solved again, a few at a time. It needs the `formats` extra.

        Parameters
        ----------
        rows, columns
            On each side, a position or an id, a list of those, or a mask.

        Returns
        -------
        pandas.DataFrame
            A line for each filled bin, or each point, of each named row and then of each named column. `sample` is its
            id, and `place` the bin's name or index, or the point's position in its sample. `mass` sums to 1 in each
            sample, and `share` sums to the mean divergence. A share is positive where a sample has more mass than the
            other side. If places have coordinates, `shift_FEATURE` is where the plans take the place on average,
            less where its sample's plan against itself does. `side` is `"row"` or `"column"`.

        Raises
        ------
        InputError
            There is no such row or column, or the job has no reg, is unbalanced or has fixed `iterations`.
        ConvergenceError
            A pair has no plan, or none was found.

        Examples
        --------
        >>> import dsink
        >>> result = dsink.pairwise([[1, 0, 0], [0, 0, 1]], cost=dsink.Grid(3), value="divergence", workers=1)
        >>> result.explain(0, 1).round(2)
           sample  place  mass  share  shift_0    side
        0       0      0   1.0    1.0      2.0     row
        1       1      2   1.0    1.0     -2.0  column
        """
        return self._reasons.explain(rows, columns)

    @cached_property
    def _reasons(self) -> Any:
        from dsink.api.results.reasons import Reasons  # Not at the top, because opening a store needs no solver.

        return Reasons(self._store)

    def condensed(self) -> np.ndarray:
        """The entries above the diagonal, in the order of SciPy's `pdist`.

        Returns
        -------
        numpy.ndarray
            The `n * (n - 1) / 2` values of n rows, as `scipy.cluster.hierarchy.linkage` takes them.

        Raises
        ------
        InputError
            The matrix is not that of a collection against itself under a symmetric cost.

        Examples
        --------
        >>> import dsink
        >>> rows = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
        >>> result = dsink.pairwise(rows, cost=dsink.Grid(3), ids=["a", "b", "c"])
        >>> result.condensed().round(2)
        array([1., 2., 1.], dtype=float32)
        """
        self._require_form("condensed")
        values = allocate((math.comb(self.shape[0], 2),), self.dtype)
        filled = 0
        for above in above_diagonal(self, self._tiling.size):
            values[filled : filled + len(above)] = above
            filled += len(above)
        return values

    def to_dask(self) -> Any:
        """The matrix as a lazy array, for one that does not fit in memory.

        Returns
        -------
        dask.array.Array
            An array whose chunks are checked as they are read.
        """
        import dask.array

        self._require_readable()
        side = max(1, DASK_CHUNK_SIDE // self._tiling.size) * self._tiling.size
        source = Result(self._store, self._partial, Borrowed(self._keep_alive))  # No graph carries the matrix.
        return dask.array.from_array(source, chunks=side, name=False, fancy=False, meta=np.empty((0, 0), self.dtype))

    def to_xarray(self) -> Any:
        """The matrix as a lazy array with the ids. It needs the `formats` extra.

        Returns
        -------
        xarray.DataArray
            An array with the dimensions `row` and `column`, and the attributes `value` and `reg`.
        """
        coordinates = {"row": self.row_ids, "column": self.column_ids}
        attributes = {"value": self.value, "reg": self.reg}
        return optional("xarray", "formats").DataArray(
            self.to_dask(), coordinates, [*coordinates], "distances", attributes
        )

    def to_pandas(self) -> Any:
        """The whole matrix with its ids, in memory. It needs the `formats` extra.

        Returns
        -------
        pandas.DataFrame
            A table whose index is `row_ids` and whose columns are `column_ids`.

        Examples
        --------
        >>> import dsink
        >>> rows = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
        >>> result = dsink.pairwise(rows, cost=dsink.Grid(3), ids=["a", "b", "c"])
        >>> result.to_pandas().round(2)
             a    b    c
        a  0.0  1.0  2.0
        b  1.0  0.0  1.0
        c  2.0  1.0  0.0
        """
        return optional("pandas", "formats").DataFrame(self.to_numpy(), self.row_ids, self.column_ids, copy=False)

    def export(
        self,
        file: Place,
        *,
        form: Literal["matrix", "condensed", "long"] = "matrix",
        zero_diagonal: bool = False,
        annotate: Place | None = None,
        key: str = "distances",
        overwrite: bool = False,
    ) -> list[Path]:
        """Write the matrix and its ids to a file, without holding it in memory.

        Parameters
        ----------
        file
            Its ending picks the format: .npy, .csv, .tsv, .csv.gz, .tsv.gz, .parquet or .h5ad. For `Clouds`, an .h5ad
            file has the columns that are constant within each sample in its `obs`.
        form
            `condensed` is SciPy's form, for .npy. `long` has a line for each pair, for text and Parquet.
        zero_diagonal
            Write 0 in place of each row's value against itself.
        annotate
            An .h5ad file of the same cells. `file` is then a copy of it with the matrix added.
        key
            The matrix's name in an .h5ad file's `obsp`.
        overwrite
            Replace `file` if it exists.

        Returns
        -------
        list of pathlib.Path
            The files written. Beside an .npy file, the ids go in files of their own.

        Raises
        ------
        InputError
            `file` exists, or its format cannot hold this form.
        IncompleteError
            The job is unfinished, and the store was not opened with `partial=True`.

        Examples
        --------
        >>> import dsink
        >>> rows = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
        >>> result = dsink.pairwise(rows, cost=dsink.Grid(3), ids=["a", "b", "c"])
        >>> [path.name for path in result.export("distances.npy")]
        ['distances.npy', 'distances.ids.csv']
        """
        self._require_form(form, zero_diagonal)
        self._require_readable()
        against_itself = self._store.manifest.against_itself
        export = Export(self, self._store.inputs, self._tiling.size, against_itself, form, zero_diagonal, annotate, key)
        return export.write(file, overwrite)

    def plot(
        self, file: Place | None = None, *, clustered: bool = False, groups: Any = None, overwrite: bool = False
    ) -> Any:
        """Draw a heat map of the matrix, finished or not. It needs the `plot` extra.

        A large matrix is shown as the means of blocks of pairs, and is read tile by tile.

        Parameters
        ----------
        file
            Also save it here, as .png, .pdf or .svg.
        clustered
            Put similar rows side by side. A collection of up to 4,096 rows against itself also gets its tree.
        groups
            Colour a strip beside the rows: by a column of `obs`, or by one label or number for each row.
        overwrite
            Replace `file` if it exists.

        Returns
        -------
        matplotlib.figure.Figure
            The picture, which a notebook shows.

        Examples
        --------
        >>> import dsink
        >>> rows = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
        >>> result = dsink.pairwise(rows, cost=dsink.Grid(3), ids=["a", "b", "c"])
        >>> figure = result.plot("distances.png", clustered=True)
        """
        figure = plots.new_figure()
        path = None if file is None else plots.checked_picture(figure, file, overwrite)
        strip = None if groups is None else self._groups(groups)
        store = self._store.current()
        orders = (np.arange(self.shape[0]), np.arange(self.shape[1]))
        tree = None
        if clustered:
            orders, tree = clustered_orders(Result(store, partial=True), store.manifest.against_itself)
        reader = TileReader(store.tiles, partial=True)
        view = overview(reader.tile, reader.tiling, store.tile_progress().done, orders, plots.PIXELS)
        plots.draw(figure, self, view, orders, clustered, tree, strip)
        if path:
            with outputs.staged(path) as temporary:
                figure.savefig(temporary)
        return figure

    def _groups(self, groups: Any) -> plots.Groups:
        if isinstance(groups, str):
            obs = self.obs
            if groups not in obs:
                known = f"choose from {listed([*obs], 8)}" if len(obs.columns) else "give one label for each row"
                raise InputError(f'the rows have no column "{shortened(groups)}" to take as groups; {known}')
            groups = obs[groups]
        labels = np.asarray(groups, object)
        if labels.shape != self.shape[:1]:
            raise InputError(f"groups must be a column of obs, or one label for each of the {self.shape[0]:,} rows")
        given_ids = row_labels(groups)
        if given_ids and {*given_ids} == {*as_text(self.row_ids)} and len({*given_ids}) == len(labels):
            labels = np.asarray(groups.set_axis(given_ids)[as_text(self.row_ids)], object)  # A Series is matched by id.
        return plots.Groups(labels, str(getattr(groups, "name", None) or ""))

    def _require_form(self, form: str, zero_diagonal: bool = False) -> None:
        if zero_diagonal and not self._store.manifest.against_itself:
            raise InputError("zero_diagonal applies only to a collection against itself")
        if form == "condensed" and not self._tiling.mirrored:
            raise InputError("the condensed form needs a collection against itself, under a symmetric cost")
