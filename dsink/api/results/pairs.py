"""The values of a list of pairs, read from its store."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dsink.analysis.formats import write_npy
from dsink.analysis.lists import LIST_ENDINGS, Part, write_list
from dsink.analysis.outputs import checked_export, staged
from dsink.api.options import Place
from dsink.api.results.base import StoredResult
from dsink.devices import require_memory
from dsink.extras import optional
from dsink.kinds.pairs.tiles import PAIRS
from dsink.problem.pairs import BLOCK_PAIRS


class Pairs(StoredResult):
    """A value for each pair of a list, in the list's order, from `paired`, `resume` or `open`. A flagged pair is NaN.

    Its length is the number of pairs, and `shape` is that of the matrix from which they are taken. `row_ids[rows]`
    and `column_ids[columns]` are the pairs' labels.

    Every read is checked: a damaged chunk raises `DamagedStoreError`, and an unsolved one raises `IncompleteError`
    unless the store was opened with `partial=True`.

    Examples
    --------
    >>> import dsink
    >>> found = dsink.paired([[1, 0, 0], [0, 1, 0], [0, 0, 1]], pairs=[(2, 0), (0, 1)], cost=dsink.Grid(3))
    >>> found.rows.tolist(), found.columns.tolist(), found.values.round(2).tolist()
    ([2, 0], [0, 1], [2.0, 1.0])
    """

    def __len__(self) -> int:
        return self._tiling.pair_count

    def __repr__(self) -> str:
        return f"<dsink.Pairs: {len(self):,} pairs by {self.value} at {self.path}>"

    @cached_property
    def values(self) -> np.ndarray:
        """The value of each pair."""
        return self._joined(self._values_in_runs(), self.dtype)

    @cached_property
    def rows(self) -> np.ndarray:
        """The position in x of each pair's first row."""
        return self._joined((self._store.inputs.integers(PAIRS, places)[:, 0] for places in self._runs()), np.int64)

    @cached_property
    def columns(self) -> np.ndarray:
        """The position of each pair's second row: in y, or in x if there is no y."""
        return self._joined((self._store.inputs.integers(PAIRS, places)[:, 1] for places in self._runs()), np.int64)

    def to_pandas(self) -> Any:
        """The pairs with their ids and their values, in memory. It needs the `formats` extra.

        Returns
        -------
        pandas.DataFrame
            A line for each pair, with the columns `row`, `column` and `distance`.

        Examples
        --------
        >>> import dsink
        >>> rows = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
        >>> dsink.paired(rows, pairs=[("c", "a")], ids=["a", "b", "c"], cost=dsink.Grid(3)).to_pandas().round(2)
          row column  distance
        0   c      a       2.0
        """
        table = {"row": self.row_ids[self.rows], "column": self.column_ids[self.columns], "distance": self.values}
        return optional("pandas", "formats").DataFrame(table)

    def export(self, file: Place, *, overwrite: bool = False) -> list[Path]:
        """Write the values to a file, in the list's order, without holding them in memory.

        Parameters
        ----------
        file
            Its ending picks the format. .csv, .tsv, .csv.gz, .tsv.gz and .parquet have the columns of `to_pandas`,
            and .npy has the values alone.
        overwrite
            Replace `file` if it exists.

        Returns
        -------
        list of pathlib.Path
            The file that was written.

        Raises
        ------
        InputError
            The format is unknown, or `file` exists and `overwrite` is not given.
        IncompleteError
            The job is unfinished, and the store was not opened with `partial=True`.

        Examples
        --------
        >>> import dsink
        >>> found = dsink.paired([[1, 0]], [[0, 1]], cost=dsink.Grid(2))
        >>> [path.name for path in found.export("pairs.csv")]
        ['pairs.csv']
        """
        path, ending = checked_export(file, overwrite, (".npy", *LIST_ENDINGS), "pairs")
        self._require_readable()
        with staged(path) as temporary:
            if ending == ".npy":
                write_npy(temporary, (len(self),), self.dtype, self._values_in_runs())
            else:
                write_list(temporary, map(self._lines_at, self._runs()), self._store.inputs)
        return [path]

    def _runs(self) -> Iterator[slice]:
        """The whole list, in runs of whole tiles."""
        step = max(BLOCK_PAIRS // self._tiling.size, 1) * self._tiling.size
        return (slice(start, min(start + step, len(self))) for start in range(0, len(self), step))

    def _values_in_runs(self) -> Iterator[np.ndarray]:
        return (self._column_at("distances", places) for places in self._runs())

    def _lines_at(self, places: slice) -> Part:
        rows, columns = self._store.inputs.integers(PAIRS, places).T
        return {"row": rows, "column": columns, "distance": self._column_at("distances", places)}

    def _joined(self, runs: Iterator[np.ndarray], dtype: Any) -> np.ndarray:
        needed = len(self) * np.dtype(dtype).itemsize
        require_memory(needed, f"an array of {len(self):,} pairs", "export them, or read the store with Zarr")
        joined = np.empty(len(self), dtype)
        for places, run in zip(self._runs(), runs, strict=True):
            joined[places] = run
        return joined
