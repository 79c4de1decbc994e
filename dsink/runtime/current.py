"""The worker in which a task is running: one of dsink's own, or one of Dask's."""

import socket
import threading
from contextlib import suppress
from typing import NamedTuple

from distributed import get_worker

from dsink.devices.memory import memory_limit


class WorkerFacts(NamedTuple):
    """What a task knows of its worker."""

    address: str = ""  # By which the driver and its log know it.
    cores: int = 1  # The cores that it may use: its own threads or, among dsink's own workers, those of them all.
    memory_limit: int = 0
    takes_any_card: bool = True  # Whether it goes on to its process's other cards if the first is of no use.


_thread = threading.local()


def become_worker(facts: WorkerFacts) -> None:
    """Make the calling thread one of dsink's own workers."""
    _thread.worker = facts


def current_worker() -> WorkerFacts:
    """The calling thread's worker. It has no address if the task was called directly."""
    if hasattr(_thread, "worker"):
        return _thread.worker
    with suppress(ValueError):  # This thread is not one of Dask's.
        worker = get_worker()
        memory = worker.memory_manager.memory_limit or 0
        return WorkerFacts(worker.address, worker.state.nthreads, memory, takes_any_card=False)
    return WorkerFacts()


def worker_name() -> str:
    """This machine's name, and the worker's address."""
    return f"{socket.gethostname()} {current_worker().address}".strip()


def worker_memory() -> int:
    """The bytes that Dask allows the worker, or else those that the system allows its process."""
    return current_worker().memory_limit or memory_limit().size
