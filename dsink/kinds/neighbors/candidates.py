"""The only pairs that an approximate search ranks."""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from dsink.errors import InputError
from dsink.samples.inputs import JobInputs
from dsink.storage.copying import ExtraInput, IntegerArray
from dsink.storage.manifest import integers_digest

CANDIDATES = "candidates"  # Their name among the inputs, where they are stored in CSR form.
INDPTR = f"{CANDIDATES}/indptr"
INDICES = f"{CANDIDATES}/indices"


def checked_candidates(given: Any, shape: tuple[int, int], against_itself: bool) -> sparse.csr_array:
    """A mask of the pairs, from positions or from a sparse graph. No row is its own candidate."""
    rows, columns = _pairs_of_graph(given, shape) if sparse.issparse(given) else _pairs_of_positions(given, shape)
    is_kept = (columns >= 0) & ~((rows == columns) & against_itself)
    if not is_kept.any():
        raise InputError("candidates names no pair of two rows; give each row the positions of some others")
    return sparse.csr_array((np.ones(is_kept.sum(), bool), (rows[is_kept], columns[is_kept])), shape)


def as_extra_input(candidates: sparse.csr_array) -> ExtraInput:
    parts = {INDPTR: candidates.indptr, INDICES: candidates.indices}
    arrays = {path: IntegerArray(part.shape, partial(iter, [part])) for path, part in parts.items()}
    return ExtraInput(CANDIDATES, arrays, integers_digest(parts.values()))


def candidates_of(inputs: JobInputs, rows: slice) -> tuple[np.ndarray, np.ndarray]:
    """The row, counted from the first of these, and the column of each of their candidates."""
    ends = inputs.integers(INDPTR, slice(rows.start, rows.stop + 1))
    columns = inputs.integers(INDICES, slice(int(ends[0]), int(ends[-1])))
    return np.repeat(np.arange(len(ends) - 1), np.diff(ends)), columns


def _pairs_of_graph(graph: Any, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """A stored zero counts, since it is the distance to a duplicate."""
    if graph.shape != shape:
        raise InputError(
            f"the graph of candidates has shape {graph.shape}, and the search {shape}; "
            "give it a row for each row of x, and a column for each row that is searched"
        )
    entries = graph.tocoo()
    return entries.row, entries.col


def _pairs_of_positions(given: Any, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    try:
        positions = np.asarray(given)
    except ValueError:
        raise InputError("the rows of candidates differ in length; fill the shorter ones with -1") from None
    if positions.ndim != 2 or len(positions) != shape[0] or positions.dtype.kind not in "iuf":
        raise InputError(
            f"candidates must be a sparse graph, or positions with a row for each of the {shape[0]:,} rows of x, "
            f"not an array of {positions.dtype} with shape {positions.shape}"
        )
    is_bad = ~((positions >= -1) & (positions < shape[1]) & (positions == np.floor(positions)))
    if is_bad.any():
        row, place = np.unravel_index(is_bad.argmax(), is_bad.shape)
        raise InputError(
            f"row {row} of candidates has {positions[row, place]:g}; give positions from 0 to {shape[1] - 1:,}, or -1 "
            "for none, and not distances"
        )
    return np.repeat(np.arange(shape[0]), positions.shape[1]), positions.ravel().astype(np.int64)
