"""A *self term* is a row's objective against itself, which a divergence subtracts. A process solves each one once."""

import threading
from collections.abc import Callable, Hashable, Sequence

from dsink.samples.clouds import Rows
from dsink.solvers.values import Evaluator, PairValues


class SelfTermCache:
    """The self terms of the blocks of rows that a worker's threads have asked for."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._known: dict[Hashable, PairValues] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def get(self, blocks: Sequence[tuple[Hashable, Rows]], check_cancelled: Callable[[], None]) -> list[PairValues]:
        """The self terms of some blocks, each given as a key and its rows. Only new ones report any work."""
        solved = {}
        # A thread waits for a block that another is solving only once it has solved all the free ones.
        for waits in (False, True):
            for at, (key, rows) in enumerate(blocks):
                lock = self._locks.setdefault(key, threading.Lock())
                if not lock.acquire(blocking=waits):
                    continue
                try:
                    if key not in self._known:
                        solved[at] = self._evaluator.self_terms(rows, check_cancelled)
                        self._known[key] = solved[at]._replace(solvers={})
                finally:
                    lock.release()
        return [solved.get(at, self._known[key]) for at, (key, _) in enumerate(blocks)]
