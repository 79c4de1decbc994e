"""BLAS is held to one thread, whichever thread asks."""

import threading
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info, threadpool_limits

from dsink.devices.blas import map_on_blas_threads, one_blas_thread


def blas_threads():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def limited_threads():
    with one_blas_thread():
        return blas_threads()


def test_a_thread_can_limit_blas_after_another_has():
    with threadpool_limits(2), ThreadPoolExecutor(1) as pool:
        before = blas_threads()
        assert limited_threads() == pool.submit(limited_threads).result() == {1}
        assert blas_threads() == before


def test_work_is_shared_among_no_more_threads_than_blas_may_use():
    with threadpool_limits(1):
        found = map_on_blas_threads(lambda number: (number, threading.get_ident()), range(20))
    numbers, threads = zip(*found, strict=True)
    assert numbers == tuple(range(20))
    assert len(set(threads)) == 1
