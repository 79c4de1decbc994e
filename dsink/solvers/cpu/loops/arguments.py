"""A batch and its solution as plain arrays, which is how the compiled loops take them."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.solvers.base import PairBatch, SearchHints, Solution
from dsink.solvers.cpu.loops.jit import inlined


class RowArrays(NamedTuple):
    """Sparse rows in CSR form, whose bins are positions in a block of the cost."""

    indptr: np.ndarray
    bins: np.ndarray
    masses: np.ndarray  # Each row sums to 1.
    totals: np.ndarray  # What it summed to before.

    @classmethod
    def on(cls, rows: sparse.csr_array, bins: np.ndarray) -> "RowArrays":
        """The rows on the block that has these bins. A row with mass in any other bin must not be used."""
        if len(bins) == rows.shape[1]:
            return cls.of(rows)
        positions = np.zeros(rows.shape[1], np.int64)
        positions[bins] = np.arange(len(bins))
        return cls.of(rows)._replace(bins=positions[rows.indices])

    @classmethod
    def of(cls, rows: sparse.csr_array) -> "RowArrays":
        """The rows on the whole cost."""
        totals = rows.sum(axis=1)
        masses = rows.data / np.repeat(totals, np.diff(rows.indptr))
        return cls(rows.indptr.astype(np.int64), rows.indices.astype(np.int64), masses, totals)


@inlined
def entries_of(rows: RowArrays, row: int) -> slice:
    """Where a row's bins and masses are."""
    return slice(rows.indptr[row], rows.indptr[row + 1])


class Output(NamedTuple):
    """The arrays of a `Solution` that a loop writes to."""

    values: np.ndarray
    n_iter: np.ndarray
    potentials: np.ndarray  # This and the next are empty unless the potentials are wanted.
    potential_starts: np.ndarray

    @classmethod
    def of(cls, solution: Solution) -> "Output":
        if solution.potentials is None:
            return cls(solution.values, solution.n_iter, np.empty(0), np.empty(0, np.int64))
        return cls(
            solution.values, solution.n_iter, solution.potentials.data, solution.potentials.indptr.astype(np.int64)
        )


class PairArrays(NamedTuple):
    """The pairs of one call, as in `PairBatch`, and where their results go."""

    sources: RowArrays
    targets: RowArrays
    output: Output
    source: np.ndarray  # This and the rest have an entry for each pair.
    target: np.ndarray
    offset: np.ndarray
    position: np.ndarray  # Where each pair's results go in the `output`.
    limit: np.ndarray  # A pair is dropped once its dual passes this.
    term: np.ndarray  # The row of a warm start's terms that each pair starts from.

    @classmethod
    def of(
        cls, batch: PairBatch, which: np.ndarray, sources: RowArrays, targets: RowArrays, output: Output
    ) -> "PairArrays":
        target = batch.target[which]
        limit = np.full(len(which), np.inf)
        return cls(sources, targets, output, batch.source[which], target, batch.offset[which], which, limit, target)

    def take(self, which: np.ndarray) -> "PairArrays":
        """Some of the pairs, whose results keep their places."""
        return PairArrays(self.sources, self.targets, self.output, *(array[which] for array in self[3:]))

    def with_hints(self, hints: SearchHints, starts_from_planes: bool) -> "PairArrays":
        limits = np.maximum(hints.source_limits[self.source], hints.target_limits[self.target])
        term = hints.plane_rows[self.target] if starts_from_planes else self.term
        return self._replace(limit=limits + self.offset, term=term)
