"""Which GPU a worker solves on.

A worker of Dask's takes the first card that its process sees, which is how dask-cuda and Slurm give out theirs. One of
dsink's own takes the first that it can use. Where there are several of those, each has a process that sees only one.
"""

import math
import sys

from dask.system import CPU_COUNT

from dsink.devices import Device, cards_for
from dsink.devices.gpu import THREADS_PER_GPU
from dsink.errors import warn
from dsink.problem.formulation import formulation_of
from dsink.problem.settings import Settings
from dsink.runtime.current import current_worker

SMALL_JOB_SECONDS = 10.0  # Of one core. Compiling and testing a card's kernels may take as long.


def device_for(settings: Settings, wanted: str, core_seconds: float = math.inf) -> str:
    """The device that a job asks its workers for, if one core would need roughly `core_seconds` for it.

    The exact distance has no GPU solver, so it takes every core. The number of workers plays no part, because a
    result's bits must not depend on it.
    """
    if not formulation_of(settings).runs_on_gpu:
        if wanted == "gpu":
            warn(f"device is 'gpu', but {settings.value} is solved on the CPU")
        return "cpu"
    return "cpu" if wanted == "auto" and core_seconds < SMALL_JOB_SECONDS else wanted


def local_cards(workers: int | None, wanted: str) -> int:
    """How many cards dsink's own workers would take. No card is given a CUDA context."""
    if sys.platform == "win32":  # A card's process inherits a pipe by its descriptor, which Windows does not allow.
        workers = 1
    return len(cards_for(wanted)[:workers])


def local_layout(workers: int | None, wanted: str) -> tuple[int, int]:
    """The number of dsink's own workers, and of threads in each. It tests a card, in this process."""
    if cards := local_cards(workers, wanted):
        from dsink.solvers.selftest import trusted_device

        if not trusted_device(wanted, any_card=True)[0].is_host:
            return cards, THREADS_PER_GPU
    return workers or CPU_COUNT, 1


def worker_device(wanted: str) -> tuple[Device, tuple[str, ...]]:
    """The device of the worker that calls this, self-tested on first use, and what the user must be told about it."""
    from dsink.solvers.selftest import trusted_device

    return trusted_device(wanted, current_worker().takes_any_card)
