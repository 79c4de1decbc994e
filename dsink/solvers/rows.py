"""Views of sparse rows that several solvers need."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.costs import Cost


class Row(NamedTuple):
    """One row on its support, or several that are padded to one length."""

    masses: np.ndarray
    bins: np.ndarray

    @classmethod
    def of(cls, rows: sparse.csr_array, index: int) -> "Row":
        entries = slice(rows.indptr[index], rows.indptr[index + 1])
        return cls(rows.data[entries], rows.indices[entries])

    @classmethod
    def padded(cls, rows: sparse.csr_array, which: np.ndarray) -> "Row":
        """The rows `which`. The padding repeats a row's first bin with no mass, so that its costs stay finite."""
        first = rows.indptr[which, None]
        end = rows.indptr[which + 1, None]
        entries = first + np.arange((end - first).max())
        is_real = entries < end
        entries = np.where(is_real, entries, first)
        return cls(rows.data[entries] * is_real, rows.indices[entries])


def has_empty_rows(rows: sparse.csr_array) -> bool:
    return bool((rows.indptr[1:] == rows.indptr[:-1]).any())


def filled_bins(rows: sparse.csr_array, which: np.ndarray) -> np.ndarray:
    """The supports of the distinct rows among `which`, one after another. SciPy's indexing takes far longer on few."""
    distinct = np.flatnonzero(np.bincount(which))
    if len(distinct) == rows.shape[0]:
        return rows.indices
    return Row.of(rows, distinct[0]).bins if len(distinct) == 1 else rows[distinct].indices


def used_bins(rows: sparse.csr_array, which: np.ndarray) -> np.ndarray:
    """The bins in which any of the rows `which` has mass."""
    used = np.zeros(rows.shape[1], bool)
    used[filled_bins(rows, which)] = True
    return np.flatnonzero(used)


def renumbered(which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that `which` names, each once, and where each of `which` is among them. Nothing is sorted."""
    is_used = np.bincount(which) > 0
    return np.flatnonzero(is_used), which if is_used.all() else (np.cumsum(is_used) - 1)[which]


def are_equal(
    cost: Cost, sources: sparse.csr_array, source: np.ndarray, targets: sparse.csr_array, target: np.ndarray
) -> np.ndarray:
    """For each k, whether row `source[k]` of `sources` equals row `target[k]` of `targets`."""
    numbers: dict[tuple[bytes, bytes], int] = {}  # Equal rows get the same number.

    def numbered(rows: sparse.csr_array, which: np.ndarray) -> np.ndarray:
        distinct, positions = np.unique(which, return_inverse=True)
        found = np.empty(len(distinct), int)
        for position, index in enumerate(distinct):
            row = Row.of(rows, index)
            found[position] = numbers.setdefault((cost.identity(row.bins), row.masses.tobytes()), len(numbers))
        return found[positions]

    # Comparing the first masses rules out nearly every pair, at far less cost than comparing whole rows.
    equal = sources.data[sources.indptr[source]] == targets.data[targets.indptr[target]]
    equal[equal] = numbered(sources, source[equal]) == numbered(targets, target[equal])
    return equal
