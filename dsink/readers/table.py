"""What every reader returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from dsink.arrays import in_memory
from dsink.errors import InputError
from dsink.samples.histograms import Origin
from dsink.samples.source import RowSource


class _LoadedOnUse:
    """The field `Table.data`. It keeps what it is given in `Table.source`, and loads a `RowSource` when first read."""

    def __set__(self, table: "Table", source: Any) -> None:
        vars(table)["source"] = source

    def __get__(self, table: "Table | None", owner: type) -> Any:
        if table is None:
            return self
        if isinstance(table.source, RowSource):
            vars(table)["source"] = table.source.load()
        return table.source


@dataclass(frozen=True, eq=False)
class Table:
    """An array with the names of its rows and columns. `dsink.read` returns one.

    Attributes
    ----------
    data
        The values, as a NumPy, SciPy sparse or Dask array. A large table or sparse file is loaded only when this
        is first used. A job that is given the table itself reads it a block at a time.
    shape
        The shape of `data`, without loading it.
    row_names, column_names
        The names, or None if the file has none.
    if_negative
        What the error for a negative mass advises, such as another layer of the same file.
    origin
        What else dsink knows of the file, for its own use.
    """

    data: Any = _LoadedOnUse()
    row_names: Sequence[Any] | None = None
    column_names: Sequence[Any] | None = None
    if_negative: str | None = field(default=None, kw_only=True)
    origin: Origin = field(default=Origin(), kw_only=True)

    @property
    def source(self) -> Any:
        """The values as they are held, which may be on disk."""
        return vars(self)["source"]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(np.shape(self.source))

    def __repr__(self) -> str:
        return f"<dsink table of shape {self.shape}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "source": self.data}  # An open file cannot be pickled.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(in_memory(self.data), dtype, copy=copy)

    def relabeled(self, **changes: Any) -> "Table":
        """A copy with other names or another origin. `dataclasses.replace` would load the values."""
        return replace(self, data=self.source, **changes)

    def transposed(self) -> "Table":
        """The table with its last axis first, which also suits a stack of images as MATLAB keeps it."""
        axes = len(self.shape)
        if axes < 2 or not hasattr(self.source, "transpose"):
            raise InputError(f"an input of shape {self.shape} has no columns to take as histograms")
        data = self.source.transpose() if axes == 2 else self.source.transpose(axes - 1, *range(axes - 1))
        return replace(self, data=data, row_names=self.column_names, column_names=self.row_names)


def take(table: Table, rows: Sequence[int] | None = None, columns: Sequence[int] | None = None) -> Table:
    """The rows and the columns of a table at these positions. None stands for all."""
    if rows is None and columns is None:
        return table
    row_places, column_places = (None if places is None else np.asarray(places, np.intp) for places in (rows, columns))
    data = table.source
    if isinstance(data, RowSource):
        data = data.take(row_places, column_places)
    else:
        data = sparse.csr_array(data) if sparse.issparse(data) else data
        data = data if rows is None else data[row_places]
        data = data if columns is None else data[:, column_places]
    return replace(
        table, data=data, row_names=_take(table.row_names, rows), column_names=_take(table.column_names, columns)
    )


def _take(names: Sequence[Any] | None, places: Sequence[int] | None) -> Sequence[Any] | None:
    return names if names is None or places is None else [names[at] for at in places]
