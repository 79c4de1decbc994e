"""What the driver needs of a cluster: to run tasks on workers that it chooses, and to hear how they end."""

import itertools
import queue
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple


class SchedulerGoneError(Exception):
    """The Dask scheduler has closed, or does not answer."""


class Outcome(NamedTuple):
    """How a task ended: with a value, or with an error."""

    key: str
    value: Any
    error: BaseException | None


class WorkerDetails(NamedTuple):
    """What a scheduler knows of a worker."""

    is_paused: bool
    memory: int
    memory_limit: int
    packages: dict[str, str | None]  # Their versions.


class Demand(NamedTuple):
    """The work that is left, for a cluster that can grow or shrink."""

    waiting_tiles: int
    running_tiles: int
    tile_seconds: float  # Of one thread, or 0 until a tile is solved.
    threads: int  # That the job has now.


class Tasks(ABC):
    """Runs tasks, and reports their outcomes in the order in which they end.

    No call waits for a worker, so a dead one cannot stall a job.
    """

    embedded: bool  # Whether the workers are threads of this process. Those need no checks, and never leave.
    waiting_for = "workers"  # What a run waits for while it has none.

    def __init__(self) -> None:
        self.while_waiting: Callable[[], None] = lambda: None  # Called again and again while an answer is slow.
        self._ended: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._keys = map(str, itertools.count())
        self._wanted: dict[str, Any] = {}  # What stands for each task, by its key, until its outcome is taken.

    @abstractmethod
    def start(self, worker: str, function: Callable[..., Any], *arguments: Any, urgent: bool = False) -> str:
        """Run a task on that worker alone. Returns the key that its outcome will have."""

    @abstractmethod
    def workers(self, active_only: bool) -> dict[str, int]:
        """Each worker's number of threads, by address. One that has paused, or is being retired, is not active."""

    @abstractmethod
    def close(self, workers: list[str], cleanup: Callable[..., None], *arguments: Any) -> None:
        """Withdraw every task, and call `cleanup` on those of the workers that answer soon."""

    def drop(self, key: str) -> bool:
        """Withdraw a task, whose outcome is then never reported. False if it was withdrawn already."""
        return self._wanted.pop(key, None) is not None

    def next_outcome(self, seconds: float | None) -> Outcome | None:
        """The outcome of the next task to end, or None if none does within `seconds`."""
        try:
            outcome = self._ended.get(timeout=seconds)
        except queue.Empty:
            return None
        return outcome if self.drop(outcome.key) else None

    def details(self, workers: set[str]) -> dict[str, WorkerDetails]:
        """By address, for those of the workers that a scheduler still knows."""
        return {}

    def begin(self) -> str:
        """Prepare for a run. Returns how the scheduler's Python or Dask differs from ours, to end a message."""
        return ""

    def show_demand(self, demand: Demand) -> str | None:
        """Tell the cluster how much work is left. Returns any trouble that it has in growing."""
        return None
