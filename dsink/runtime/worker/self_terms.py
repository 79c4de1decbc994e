"""A *self term* is a row's objective against itself, which a divergence subtracts. A process solves each one once."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Generic, TypeVar

from dsink.samples.clouds import Rows
from dsink.solvers.values import Evaluator, PairValues

T = TypeVar("T")


class SharedResults(Generic[T]):
    """Results that several threads need at once. They share out the work, and nothing is computed twice."""

    def __init__(self) -> None:
        self._known: dict[Hashable, T] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def get(self, jobs: Sequence[tuple[Hashable, Callable[[], T]]]) -> list[tuple[T, bool]]:
        """For each key and the function that makes its result: the result, and whether this call made it."""
        made = set()
        # A thread waits for a result that another is making only once it has made all the free ones.
        for waits in (False, True):
            for at, (key, make) in enumerate(jobs):
                lock = self._locks.setdefault(key, threading.Lock())
                if not lock.acquire(blocking=waits):
                    continue
                try:
                    if key not in self._known:
                        self._known[key] = make()
                        made.add(at)
                finally:
                    lock.release()
        return [(self._known[key], at in made) for at, (key, _) in enumerate(jobs)]


class SelfTermCache:
    """The self terms of the blocks of rows that a worker's threads have asked for."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._shared: SharedResults[PairValues] = SharedResults()

    def get(self, blocks: Sequence[tuple[Hashable, Rows]], check_cancelled: Callable[[], None]) -> list[PairValues]:
        """The self terms of some blocks, each given as a key and its rows. Only new ones report any work."""
        jobs = [(key, partial(self._evaluator.self_terms, rows, check_cancelled)) for key, rows in blocks]
        return [terms if is_new else terms._replace(solvers={}) for terms, is_new in self._shared.get(jobs)]
