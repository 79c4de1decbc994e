"""Sharing out work whose results several of a worker's threads need."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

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
