"""The outcome of a permutation test, read from its store."""

from pathlib import Path
from typing import Any

import numpy as np

from dsink.analysis.lists import LIST_ENDINGS, write_list
from dsink.analysis.outputs import checked_export, staged
from dsink.api.options import Place
from dsink.api.results.base import StoredResult
from dsink.extras import optional
from dsink.kinds.permutations.tiles import STATISTICS


class PermutationTest(StoredResult):
    """Each sample against the control and against chance, from `permutation_test`, `resume` or `open`.

    Its length is the number of samples. If a sample or any of its permutations is flagged, all of its numbers are NaN.

    Examples
    --------
    >>> import dsink
    >>> samples = dsink.Clouds({"a": [[0], [1], [2]], "control": [[5], [6], [7]]})
    >>> [*dsink.permutation_test(samples["a"], samples["control"]).to_pandas().columns]
    ['value', 'null_mean', 'null_std', 'z', 'p']
    """

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<dsink.PermutationTest: {len(self):,} samples by {self.value} at {self.path}>"

    @property
    def permutations(self) -> int:
        """How many permutations each sample had."""
        return self._store.tiles.options["permutations"]

    def to_pandas(self) -> Any:
        """A line for each sample, with its id as the index. It needs the `formats` extra.

        Returns
        -------
        pandas.DataFrame
            `value` is the sample's value against the control. `null_mean` and `null_std` describe the values of its
            permutations, and `z` is `(value - null_mean) / null_std`. `p` is `(1 + k) / (1 + permutations)`, where k
            permutations have a value at least as large. It is not corrected for the number of samples.
        """
        return optional("pandas", "formats").DataFrame(self._columns(), self.row_ids)

    def export(self, file: Place, *, overwrite: bool = False) -> list[Path]:
        """Write the table of `to_pandas`, with the ids in a first column, `row`.

        Parameters
        ----------
        file
            Its ending picks the format: .csv, .tsv, .csv.gz, .tsv.gz or .parquet.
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
        """
        path, _ = checked_export(file, overwrite, LIST_ENDINGS, "a test")
        lines = {"row": np.arange(len(self)), **self._columns()}
        with staged(path) as temporary:
            write_list(temporary, [lines], self._store.inputs)
        return [path]

    def _columns(self) -> dict[str, np.ndarray]:
        every_row = slice(0, len(self))
        statistics = {name: self._column_at(name, every_row) for name in STATISTICS}
        return {"value": self._column_at("distances", every_row), **statistics}
