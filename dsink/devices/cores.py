"""Lending the cores that no task is using to a task that can use several."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from queue import Empty, SimpleQueue

from dsink.devices.base import T
from dsink.devices.forks import after_fork

_cores: ContextVar[int] = ContextVar("cores", default=1)
_lock = threading.Lock()
_busy_threads = 0  # In this process: those inside `sharing_cores`, and those that are helping them.


@after_fork
def _forget_threads() -> None:
    global _lock, _busy_threads
    _lock = threading.Lock()
    _busy_threads = 0


@contextmanager
def sharing_cores(cores: int) -> Iterator[None]:
    """Count this thread as busy, and let it use any others of this process's `cores` while they are idle."""
    token = _cores.set(cores)
    _count_busy(1)
    try:
        yield
    finally:
        _count_busy(-1)
        _cores.reset(token)


def run_on_idle_cores(run: Callable[[int], T], count: int, check_cancelled: Callable[[], None]) -> list[T]:
    """What `run` gives for each number below `count`. It is called on this thread and on one for each idle core.

    A helping thread gives its core back between two calls, if a task has started on it.
    """
    cores = _cores.get()
    results: dict[int, T] = {}
    numbers: SimpleQueue[int] = SimpleQueue()
    for number in range(count):
        numbers.put(number)

    def waiting() -> Iterator[int]:
        while True:
            try:
                yield numbers.get_nowait()
            except Empty:
                return

    def help_out() -> None:
        try:
            is_free = _count_busy(1) <= cores
            while is_free and (number := next(waiting(), None)) is not None:
                results[number] = run(number)
                is_free = _busy_threads <= cores
        finally:
            _count_busy(-1)

    n_helpers = min(cores - max(_busy_threads, 1), count - 1)
    with ThreadPoolExecutor(max(n_helpers, 1), "dsink-helper") as pool:
        try:
            helpers = [pool.submit(help_out) for _ in range(n_helpers)]
            for number in waiting():
                check_cancelled()
                results[number] = run(number)
        finally:
            list(waiting())  # After an exception, this leaves the helpers nothing more to do.
    for helper in helpers:
        helper.result()
    return [results[number] for number in range(count)]


def _count_busy(change: int) -> int:
    global _busy_threads
    with _lock:
        _busy_threads += change
        return _busy_threads
