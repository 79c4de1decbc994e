"""Keeping BLAS to one thread while tasks run."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController

from dsink.devices.forks import after_fork

_blas_lock = threading.Lock()
_blas_controller = cache(ThreadpoolController)
_blas_limits: list[Any] = []  # One for each task that is solving. The first knows the limits from before any task.


@contextmanager
def _control_of_blas() -> Iterator[None]:
    """Later versions of threadpoolctl ignore every thread but the first that set a limit, until told otherwise."""
    clear = getattr(OpenBLASController, "clear_controlling_thread", lambda force: None)
    clear(force=True)
    try:
        yield
    finally:
        clear(force=True)


@after_fork
def _lift_limits() -> None:
    global _blas_lock
    _blas_lock = threading.Lock()
    if _blas_limits:
        _blas_limits[0].restore_original_limits()
        _blas_limits.clear()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread: a task runs on each core, and a product's bits may depend on the threads.

    The limit applies to the whole process, so it is lifted only when the last task ends.
    """
    with _blas_lock, _control_of_blas():
        _blas_limits.append(_blas_controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _blas_lock, _control_of_blas():
            limit = _blas_limits.pop()
            if not _blas_limits:
                limit.restore_original_limits()


def map_on_blas_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Share the items among as many threads as BLAS would use. Small products gain far more so than within BLAS."""
    if len(items) == 1:
        return [function(items[0])]
    threads = max((library["num_threads"] for library in _blas_controller().select(user_api="blas").info()), default=1)
    with one_blas_thread(), ThreadPoolExecutor(min(threads, len(items)), "dsink-helper") as pool:
        return list(pool.map(function, items))
