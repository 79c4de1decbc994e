"""A *self term* is a row's objective against itself, which a divergence subtracts. A process solves each one once."""

import threading
from collections.abc import Callable, Hashable

from dsink.samples.clouds import Rows
from dsink.solvers.values import Evaluator, PairValues


class SelfTermCache:
    """The self terms of the blocks of rows that a worker's threads have asked for."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._known: dict[Hashable, PairValues] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def get(self, block: Hashable, rows: Rows, check_cancelled: Callable[[], None]) -> PairValues:
        """The self terms of `rows`, which `block` names. Only the call that solved them is told of any work."""
        with self._locks.setdefault(block, threading.Lock()):
            if block in self._known:
                return self._known[block]
            solved = self._evaluator.self_terms(rows, check_cancelled)
            self._known[block] = solved._replace(solvers={})
            return solved
