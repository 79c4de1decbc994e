"""The Dask worker in which a task is running."""

import socket

from distributed import Worker, get_worker

from dsink.devices.memory import memory_limit


def current_worker() -> Worker | None:
    """None if the task was called directly."""
    try:
        return get_worker()
    except ValueError:
        return None


def worker_name() -> str:
    """This machine's name, and the address by which Dask and the driver's log know the worker."""
    worker = current_worker()
    return f"{socket.gethostname()} {worker.address}" if worker else socket.gethostname()


def worker_memory() -> int:
    """The bytes that Dask allows the worker, or else those that the system allows its process."""
    worker = current_worker()
    return (worker and worker.memory_manager.memory_limit) or memory_limit().size
