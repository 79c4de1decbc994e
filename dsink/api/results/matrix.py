"""A job's matrix, read from its store."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from rich import filesize

from dsink.analysis import notebook, outputs, plots
from dsink.analysis.exports import Export
from dsink.analysis.matrices import above_diagonal
from dsink.analysis.overview import clustered_orders, overview
from dsink.api.options import Place
from dsink.api.progress import describe
from dsink.api.results.base import StoredResult
from dsink.devices import require_memory
from dsink.errors import IncompleteError, InputError, StoreError
from dsink.extras import optional
from dsink.tiling import Tile

DASK_CHUNK = 2048


class Result(StoredResult):
    """A matrix on disk, from `pairwise`, `resume` or `open`. A flagged pair is NaN.

    Every read is checked against the completion records: a damaged chunk raises `DamagedStoreError`, and an
    unsolved one raises `IncompleteError` unless the store was opened with `partial=True`.
    """

    ndim = 2

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<dsink.Result: {self.shape[0]:,} x {self.shape[1]:,} {self.value} at {self.path}>"

    def _repr_html_(self) -> str:
        manifest, corner = self._store.manifest, None
        cost = {name: setting for name, setting in manifest.cost.items() if setting is not None}
        facts = {
            "store": self.path,
            "size": f"{filesize.decimal(math.prod(self.shape) * self.dtype.itemsize)} of {self.dtype}",
            "cost": f"{manifest.bins:,} bins, median {manifest.median:.4g}, "
            + ", ".join(f"{name}={setting}" for name, setting in cost.items()),
            "settings": ", ".join(
                f"{name}={setting:.4g}"
                for name, setting in vars(manifest.settings).items()
                if isinstance(setting, int | float)
            )
            or "none",
        }
        try:
            status = self.status()
            facts[status.state] = describe(status)
            corner = Result(self._store, partial=True)[: notebook.CORNER, : notebook.CORNER]
        except StoreError as error:
            facts["error"] = str(error)
        return notebook.summary_html(self, facts, corner)

    def __getitem__(self, key: Any) -> Any:
        """As NumPy indexes the whole matrix, but reading only the tiles needed. Use `np.ix_` for a block."""
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > 2 or any(part is None for part in keys):
            raise IndexError("index a Result as [rows] or [rows, columns]")
        keys = (*keys, slice(None))[:2]
        rows, columns = (np.arange(length)[part] for length, part in zip(self.shape, keys, strict=True))
        if not any(isinstance(part, slice) or part is Ellipsis for part in keys):
            return self._points(*np.broadcast_arrays(rows, columns))[()]
        return self._block(rows.ravel(), columns.ravel()).reshape(rows.shape + columns.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a Result is on disk, so it cannot become an array without a copy")
        return self.to_numpy().astype(dtype or self.dtype, copy=False)

    def to_numpy(self, zero_diagonal: bool = False) -> np.ndarray:
        """The whole matrix. Its diagonal holds each row's true value against itself, unless `zero_diagonal`."""
        self._require_form("matrix", zero_diagonal)
        matrix = self[:, :]
        if zero_diagonal:
            np.fill_diagonal(matrix, 0)
        return matrix

    def condensed(self) -> np.ndarray:
        """The entries above the diagonal, in the order of SciPy's `pdist`."""
        self._require_form("condensed")
        count = self.shape[0]
        values, filled = self._allocate((count * (count - 1) // 2,)), 0
        for above in above_diagonal(self, self._tiling.size):
            values[filled : filled + len(above)] = above
            filled += len(above)
        return values

    def to_dask(self) -> Any:
        """A lazy array whose chunks are checked as they are read."""
        import dask.array

        if not self._partial:
            self._require_complete()
        side = max(1, DASK_CHUNK // self._tiling.size) * self._tiling.size
        return dask.array.from_array(self, chunks=side, name=False, fancy=False, meta=np.empty((0, 0), self.dtype))

    def to_xarray(self) -> Any:
        """A lazy DataArray with the dimensions `row` and `column`, labelled with the ids."""
        coordinates = {"row": self.row_ids, "column": self.column_ids}
        attributes = {"value": self.value, "reg": self.reg}
        return optional("xarray", "formats").DataArray(
            self.to_dask(), coordinates, [*coordinates], "distances", attributes
        )

    def to_pandas(self) -> Any:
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
        """Write the matrix and its ids without holding it in memory, and return the files written.

        Parameters
        ----------
        file
            Its ending picks the format: .npy, .csv, .tsv, .csv.gz, .tsv.gz, .parquet or .h5ad.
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
        """
        self._require_form(form, zero_diagonal)
        if not self._partial:
            self._require_complete()
        against_itself = self._store.manifest.against_itself
        return Export(self, self._tiling.size, against_itself, form, zero_diagonal, annotate, key).write(
            file, overwrite
        )

    def plot(self, file: Place | None = None, *, clustered: bool = False, overwrite: bool = False) -> Any:
        """A heat map, as a Matplotlib figure. A large matrix is shown as the means of blocks, read tile by tile.

        Parameters
        ----------
        file
            Also save it here, as .png, .pdf or .svg.
        clustered
            Put similar rows side by side.
        overwrite
            Replace `file` if it exists.
        """
        figure, path = plots.new_figure(), None if file is None else outputs.target(file, overwrite)
        if path:
            plots.require_format(figure, path)
        lenient, orders = Result(self._store, partial=True), (np.arange(self.shape[0]), np.arange(self.shape[1]))
        if clustered:
            orders = clustered_orders(lenient, self._store.manifest.against_itself)
        view = overview(lenient._tile, self._tiling, self._store.tile_progress().done, orders, plots.PIXELS)
        plots.draw(figure, self, view, orders, clustered)
        if path:
            plots.save(figure, path)
        return figure

    def _require_form(self, form: str, zero_diagonal: bool = False) -> None:
        if zero_diagonal and not self._store.manifest.against_itself:
            raise InputError("zero_diagonal applies only to a collection against itself")
        if form == "condensed" and not self._tiling.mirrored:
            raise InputError("the condensed form needs a collection against itself, under a symmetric cost")

    def _allocate(self, shape: tuple[int, ...]) -> np.ndarray:
        what = f"an array of {' x '.join(f'{length:,}' for length in shape)} values"
        require_memory(math.prod(shape) * self.dtype.itemsize, what, "read it in slices, or through to_dask()")
        return np.empty(shape, self.dtype)

    def _tile(self, tile: Tile, needed: tuple[int, int] = (1, 1)) -> np.ndarray:
        """A tile of which at least the first `needed` rows and columns are solved, or are NaN if `partial`."""
        tiles, shape = self._store.tiles, self._tiling.tile_shape(tile)
        try:
            solved = tiles.read("distances", tile, whole=False)
        except IncompleteError:
            solved = np.empty((0, 0), self.dtype)
        if solved.shape == shape:
            return solved
        if not self._partial and (solved.shape[0] < needed[0] or solved.shape[1] < needed[1]):
            raise tiles.why_unfinished(tile)
        return np.pad(
            solved, [(0, full - part) for full, part in zip(shape, solved.shape, strict=True)], constant_values=np.nan
        )

    def _block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        block, size = self._allocate((len(rows), len(columns))), self._tiling.size
        column_groups = [*_grouped(columns // size)]
        for row, i in _grouped(rows // size):
            for column, j in column_groups:
                down, across = rows[i] % size, columns[j] % size
                tile = self._tile(Tile(row, column), (down.max() + 1, across.max() + 1))
                block[np.ix_(i, j)] = tile.take(down, axis=0).take(across, axis=1)
        return block

    def _points(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        values, size, across = self._allocate(rows.shape), self._tiling.size, self._tiling.grid[1]
        i, j = rows.ravel(), columns.ravel()
        for place, which in _grouped(i // size * across + j // size):
            within = i[which] % size, j[which] % size
            needed = within[0].max() + 1, within[1].max() + 1
            values.flat[which] = self._tile(Tile(*divmod(place, across)), needed)[within]
        return values


def _grouped(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct label, and where it occurs."""
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)
