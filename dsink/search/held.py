"""A search in the calling process, among rows that are held in memory with what their bounds need."""

from dataclasses import replace

from scipy import sparse

from dsink.problem.neighborhood import MAX_BAND_ROWS, Neighborhood
from dsink.samples.rows import Rows
from dsink.search.bounds import Bounds, RowGroup
from dsink.search.knn import BandSearch
from dsink.search.top_k import TopK
from dsink.solvers.base import never_cancelled
from dsink.solvers.evaluator import Evaluator

PLANES = "planes"  # An index stores them under this name.


class HeldSearch:
    """Threads may query together, but not while one adds."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._bounds = Bounds(evaluator, support=1)
        self._groups: list[RowGroup] = []
        self._last: Rows | None = None  # The rows of the last group, with their planes.

    def __len__(self) -> int:
        return sum(group.size for group in self._groups)

    def prepare(self, rows: Rows) -> Rows:
        """The rows with all that is worth saving, so that `add` need not compute it again."""
        rows = self._evaluator.prepare(rows)
        planes = rows.prepared[PLANES] if PLANES in rows.prepared else self._bounds.planes(rows, True)
        return rows if planes is None else replace(rows, prepared={**rows.prepared, PLANES: planes})

    def add(self, rows: Rows) -> None:
        """Put prepared rows after the others."""
        if not self._groups:
            self._bounds = Bounds(self._evaluator, max(rows.weights.nnz / len(rows), 1))
        size = self._bounds.group_size
        # A query takes some rounds for each group, so the last is joined to the new rows unless it is far larger.
        if self._last and len(self._last) < min(size, max(16 * len(rows), MAX_BAND_ROWS)):
            self._groups.pop()
            rows = Rows.joined([self._last, rows])
        for start in range(0, len(rows), size):
            self._last = rows.take(slice(start, start + size))
            planes = self._last.prepared.get(PLANES) if self._bounds.has_few_bins else None
            self._groups.append(self._bounds.group(len(self), without_planes(self._last), True, planes))

    def nearest(self, rows: Rows, wanted: Neighborhood, candidates: sparse.csr_array | None = None) -> TopK:
        """The neighbours of new rows. `candidates` is a mask of the only pairs to rank, which need no bounds."""
        bounds = self._bounds if candidates is None else replace(self._bounds, is_wanted=False)
        nearest = TopK(len(rows), wanted, self._evaluator.spec.settings.dtype)
        for start in range(0, len(rows), MAX_BAND_ROWS):
            queries = self._evaluator.prepare(rows.take(slice(start, start + MAX_BAND_ROWS)))
            band = BandSearch(bounds, bounds.group(start, queries, False), wanted, never_cancelled)
            if candidates is not None:
                band.restrict(*candidates[start : start + MAX_BAND_ROWS].nonzero())
            for group in self._groups:
                band.search(group)
            nearest.add_band(start, band.nearest)
        return nearest


def without_planes(rows: Rows) -> Rows:
    """Planes are large, and would be copied with every few rows that are solved."""
    return replace(rows, prepared={name: array for name, array in rows.prepared.items() if name != PLANES})
