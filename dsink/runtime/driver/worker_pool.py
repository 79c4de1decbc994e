"""The workers as one run knows them. None gets a tile until it has passed its checks."""

import logging
import math
import pkgutil
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from rich import filesize

from dsink.errors import DsinkError, InputError, JobError
from dsink.runtime.clusters.versions import mismatch
from dsink.runtime.driver.tasks import Outcome, Tasks, WorkerDetails
from dsink.runtime.task import TaskSpec, check_worker
from dsink.tiling import Tile
from dsink.version import __version__

logger = logging.getLogger(__name__)

# The version is asked through the standard library, because a process that cannot unpickle a function cannot say why.
VERSION_QUERY = (pkgutil.resolve_name, "dsink:__version__")
MAX_RECHECK_SECONDS = 60.0


class Assignment(NamedTuple):
    """The tiles of a task in flight."""

    tiles: list[Tile]
    has_failed: bool = False  # The tile has failed before, so another failure does not count against the worker.
    alone: bool = False  # The worker gets nothing else meanwhile.


@dataclass(eq=False)
class WorkerState:
    """What the driver knows of one worker."""

    address: str
    threads: int
    deaths_before: int = 0  # How many workers in a row had died, with no tile finished, when this one joined.
    mismatch: str = ""  # How its Python or Dask differs from the driver's, to end a message about its failure.
    ready: bool = False
    assignments: dict[str, Assignment] = field(default_factory=dict)  # By the task's key, oldest first.
    rate: float = 0.0  # Mean tiles a second on one thread, in its latest task.
    has_solved: bool = False
    failures: int = 0  # How many of its tasks have failed in a row.
    fault: DsinkError | None = None  # Why it was last refused work, until it solves a tile.
    refusals: int = 0
    next_check: float = 0.0

    @property
    def unreliability(self) -> tuple[int, bool]:
        """A sort key that is least for the workers whose failure on a tile would most surely be the tile's fault."""
        return self.failures, not self.has_solved

    def refuse(self, cause: BaseException) -> None:
        """Give it no work, and check it again after a delay that doubles each time."""
        error_type = type(cause) if isinstance(cause, DsinkError) else JobError
        fault = error_type(f"worker {self.address} is not used: {describe(cause)}{self.mismatch}")
        if str(fault) != str(self.fault):  # The same refusal recurs at every check.
            logger.info("%s", fault)
        self.ready = False
        self.fault = fault
        self.next_check = time.monotonic() + min(2.0 ** min(self.refusals, 10), MAX_RECHECK_SECONDS)
        self.refusals += 1


class Check(NamedTuple):
    """A check in flight. A worker is asked for its version first, and then runs `check_worker`."""

    worker: WorkerState
    is_version_query: bool


def describe(error: BaseException) -> str:
    """An error in one line, with its type unless it is one of dsink's own."""
    return str(error) if isinstance(error, DsinkError) else f"{type(error).__name__}: {error}"


def version_fault(found: object) -> InputError | None:
    """Why a process that answered the version query with `found`, or raised it, cannot take part."""
    if found == __version__:
        return None
    has = f"cannot import dsink ({found})" if isinstance(found, BaseException) else f"has dsink {found}"
    return InputError(f"it {has}, and the job is run by dsink {__version__}; install that version there")


def _pause_message(address: str, worker: WorkerDetails) -> str:
    return (
        f"worker {address} is paused, since it uses {filesize.decimal(worker.memory)} of its "
        f"{filesize.decimal(worker.memory_limit)} of memory; if that lasts, give it a higher --memory-limit"
    )


class WorkerPool:
    """Follows the workers that join and leave the cluster, and checks each newcomer."""

    def __init__(self, tasks: Tasks, spec: TaskSpec) -> None:
        self._tasks = tasks
        self._spec = spec
        self._checks: dict[str, Check] = {}  # By the task's key.
        self.workers: dict[str, WorkerState] = {}  # By address.
        self.paused: dict[str, str] = {}  # A message for each worker that Dask has paused, which leaves `workers`.

    @property
    def ready(self) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if worker.ready]

    @property
    def refused(self) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if worker.fault and not worker.ready]

    def refresh(self, deaths_in_a_row: int) -> list[tuple[WorkerState, bool]]:
        """Start the checks that are due. Returns the workers that left, and for each whether it may have died."""
        active = self._tasks.workers(active_only=True)
        connected = self._tasks.workers(active_only=False)
        left = [self.workers.pop(address) for address in self.workers.keys() - active.keys()]
        for key in [key for key, check in self._checks.items() if check.worker in left]:
            self._tasks.drop(key)
            del self._checks[key]
        joined = active.keys() - self.workers.keys()
        inactive = connected.keys() - active.keys()
        self.paused = {address: message for address, message in self.paused.items() if address in inactive}
        # A worker of another version may not outlive its first task, so the scheduler is asked about it before that.
        unknown = joined | (inactive - self.paused.keys())
        details = self._tasks.details(unknown) if unknown else {}
        for address in sorted(joined):
            logger.info("worker %s joined; threads: %d", address, active[address])
            versions = mismatch(details[address].packages) if address in details else ""
            is_ready = self._tasks.embedded
            self.workers[address] = WorkerState(address, active[address], deaths_in_a_row, versions, is_ready)
        for address in inactive & details.keys():
            if details[address].is_paused:
                self.paused[address] = _pause_message(address, details[address])
        for worker in self.workers.values():
            worker.threads = active[worker.address]  # A card's process knows its number only once it has started.
            if not worker.ready and time.monotonic() >= worker.next_check:
                worker.next_check = math.inf
                key = self._tasks.start(worker.address, *VERSION_QUERY, urgent=True)
                self._checks[key] = Check(worker, is_version_query=True)
        return [(worker, worker.address not in connected) for worker in left]

    def finish_check(self, outcome: Outcome) -> None:
        """Refuse the worker that was checked, or start its next check, or admit it."""
        worker, is_version_query = self._checks.pop(outcome.key)
        fault = version_fault(outcome.error or outcome.value) if is_version_query else outcome.error
        if fault:
            worker.refuse(fault)
        elif is_version_query:
            key = self._tasks.start(worker.address, check_worker, self._spec, urgent=True)
            self._checks[key] = Check(worker, is_version_query=False)
        else:
            logger.debug("worker %s passed its checks", worker.address)
            worker.ready = True
