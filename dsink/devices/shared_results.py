"""Sharing out work whose results several of a worker's threads need."""

import threading
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedResults(Generic[T]):
    """Results that several threads need at once. They share out the work, and nothing that is `kept` is made twice."""

    def __init__(self, kept: MutableMapping[Hashable, T] | None = None) -> None:
        self._kept = {} if kept is None else kept
        self._locks: dict[Hashable, threading.Lock] = {}

    def get(self, jobs: Mapping[Any, Callable[[], T]]) -> list[T]:
        """The result for each key, given the function that makes it. No result may be None."""
        found: dict[Hashable, T] = {}
        # A thread waits for a result that another is making only once it has made all the free ones.
        for waits in (False, True):
            for key, make in jobs.items():
                lock = self._locks.setdefault(key, threading.Lock())
                if key in found or not lock.acquire(blocking=waits):
                    continue
                try:
                    result = self._kept.get(key)
                    if result is None:
                        result = make()
                        self._kept[key] = result
                    found[key] = result
                finally:
                    lock.release()
        return [found[key] for key in jobs]
