"""A search in the calling process, among rows that are held in memory with what their bounds need."""

from collections.abc import Mapping

import numpy as np

from dsink.problem.neighborhood import Neighborhood
from dsink.samples.clouds import Rows
from dsink.search.knn import KnnSearch, RowGroup
from dsink.search.top_k import TopK
from dsink.solvers.base import never_cancelled
from dsink.solvers.values import Evaluator, PairValues

Prepared = Mapping[str, np.ndarray]  # What a search computes once for each row. Every array has an entry for each.


class HeldSearch:
    """Rows are given as `DistanceSpec.rows` gives them. Threads may query together, but not while one adds."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._search = KnnSearch(evaluator, against_itself=False)
        self._groups: list[RowGroup] = []

    def __len__(self) -> int:
        return sum(group.rows.shape[0] for group in self._groups)

    @property
    def self_terms(self) -> PairValues | None:
        """Those of all the rows, if the value needs any."""
        terms = [group.self_terms for group in self._groups if group.self_terms]
        return PairValues.joined(terms) if terms else None

    def prepare(self, rows: Rows) -> Prepared:
        """The arrays to save with these rows, so that `add` need not compute them again."""
        if not self._search.evaluator.needs_self_terms:
            return {}
        values, flags, errors, _ = self._search.evaluator.self_terms(rows)
        return {"self_terms": values, "self_flags": flags, "self_errors": errors}

    def add(self, rows: Rows, prepared: Prepared) -> None:
        """Put rows after the others."""
        size = self._search.group_size
        for start in range(0, rows.shape[0], size):
            part = slice(start, start + size)
            terms = None
            if prepared:
                values, flags, errors = (prepared[name][part] for name in ("self_terms", "self_flags", "self_errors"))
                terms = PairValues(values, flags, errors, {})
            self._groups.append(self._search.group(len(self), rows[part], True, never_cancelled, terms))

    def nearest(self, rows: Rows, wanted: Neighborhood) -> TopK:
        queries = self._search.group(0, rows, False, never_cancelled)
        nearest = TopK(rows.shape[0], wanted, self._search.evaluator.spec.settings.dtype)
        for group in self._groups:
            self._search.improve(nearest, queries, group, never_cancelled)
        return nearest
