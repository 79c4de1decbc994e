"""A search in the calling process, among rows that are held in memory with what their bounds need."""

from collections.abc import Mapping

import numpy as np

from dsink.problem.neighborhood import Neighborhood
from dsink.problem.sizing import MAX_SEARCH_TILE_ROWS
from dsink.samples.clouds import Rows, stack_rows
from dsink.search.bounds import Bounds, RowGroup
from dsink.search.knn import BandSearch
from dsink.search.top_k import TopK
from dsink.solvers.base import never_cancelled
from dsink.solvers.values import Evaluator, PairValues

Prepared = Mapping[str, np.ndarray]  # What a search computes once for each row. Every array has an entry for each.
SELF_TERM_NAMES = ("self_terms", "self_flags", "self_errors")


class HeldSearch:
    """Rows are given as `DistanceSpec.rows` gives them. Threads may query together, but not while one adds."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._bounds = Bounds(evaluator, support=1)
        self._groups: list[RowGroup] = []
        self._last: Prepared = {}  # Of the last group.

    def __len__(self) -> int:
        return sum(group.size for group in self._groups)

    @property
    def self_terms(self) -> PairValues | None:
        """Those of all the rows, if the value needs any."""
        terms = [group.self_terms for group in self._groups if group.self_terms]
        return PairValues.joined(terms) if terms else None

    def prepare(self, rows: Rows) -> Prepared:
        """The arrays to save with these rows, so that `add` need not compute them again."""
        prepared = {}
        if self._evaluator.needs_self_terms:
            prepared = dict(zip(SELF_TERM_NAMES, self._evaluator.self_terms(rows)[:3], strict=True))
        planes = self._bounds.planes(rows, True)
        return prepared if planes is None else prepared | {"planes": planes}

    def add(self, rows: Rows, prepared: Prepared) -> None:
        """Put rows after the others."""
        if not self._groups:
            self._bounds = Bounds(self._evaluator, max(rows.indptr[-1] / rows.shape[0], 1))
        size = self._bounds.group_size
        # A query takes some rounds for each group, so the last is joined to the new rows unless it is far larger.
        if self._groups and self._groups[-1].size < min(size, max(16 * rows.shape[0], MAX_SEARCH_TILE_ROWS)):
            rows = stack_rows([self._groups.pop().rows, rows])
            prepared = {
                name: np.concatenate([self._last[name], prepared[name]]) for name in {*prepared} & {*self._last}
            }
        for start in range(0, rows.shape[0], size):
            self._last = {name: array[start : start + size] for name, array in prepared.items()}
            self_terms = None
            if SELF_TERM_NAMES[0] in prepared:
                values, flags, errors = (self._last[name] for name in SELF_TERM_NAMES)
                self_terms = PairValues(values, flags, errors, {})
            planes = self._last.get("planes") if self._bounds.has_few_bins else None
            part = rows[start : start + size]
            self._groups.append(self._bounds.group(len(self), part, True, never_cancelled, self_terms, planes))

    def nearest(self, rows: Rows, wanted: Neighborhood) -> TopK:
        nearest = TopK(rows.shape[0], wanted, self._evaluator.spec.settings.dtype)
        for start in range(0, rows.shape[0], MAX_SEARCH_TILE_ROWS):
            queries = self._bounds.group(start, rows[start : start + MAX_SEARCH_TILE_ROWS], False, never_cancelled)
            band = BandSearch(self._bounds, queries, wanted, never_cancelled)
            for group in self._groups:
                band.search(group)
            nearest.add_band(start, band.nearest)
        return nearest
