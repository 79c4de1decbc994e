"""Keeping BLAS to one thread while tasks run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from dsink.devices.forks import after_fork

_blas_lock = threading.Lock()
_blas_controller = cache(ThreadpoolController)
_blas_limits: list[Any] = []  # One for each task that is solving. The first knows the limits from before any task.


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
    with _blas_lock:
        _blas_limits.append(_blas_controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _blas_lock:
            limit = _blas_limits.pop()
            if not _blas_limits:
                limit.restore_original_limits()
