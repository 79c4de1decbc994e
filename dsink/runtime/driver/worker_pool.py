"""The workers as one run knows them. None gets a tile until it has passed its checks."""

import math
import pkgutil
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from dsink.errors import DsinkError, InputError, JobError
from dsink.runtime.driver.client import Outcome, TaskClient
from dsink.runtime.worker.task import TaskSpec, check_worker
from dsink.tiling import Tile
from dsink.version import __version__

# Asked through the standard library, because a process that cannot unpickle a function cannot say why.
VERSION_QUERY = (pkgutil.resolve_name, "dsink:__version__")
LONGEST_BAN_SECONDS = 60.0


class Assignment(NamedTuple):
    """A task in flight."""

    tiles: list[Tile]
    retry: bool = False  # of a tile that has failed before, so that another failure is no mark against the worker
    alone: bool = False  # the worker gets nothing else meanwhile


@dataclass(eq=False)
class WorkerState:
    address: str
    threads: int
    generation: int = 0  # how many workers in a row had died, with no tile finished, when this one joined
    ready: bool = False
    errands: dict[str, Assignment] = field(default_factory=dict)  # by key, oldest first
    rate: float = 0.0  # tiles a second on one thread, in its latest task
    proven: bool = False  # whether it has finished a tile
    strikes: int = 0  # its tasks that failed in a row
    fault: DsinkError | None = None  # why it is given no work
    bans: int = 0
    check_at: float = 0.0

    @property
    def doubt(self) -> tuple[int, bool]:
        """Least for the workers whose failure on a tile would most surely be the tile's fault."""
        return self.strikes, not self.proven

    def ban(self, cause: BaseException) -> None:
        """Give it no work, and check it again after a while that doubles each time."""
        kind = type(cause) if isinstance(cause, DsinkError) else JobError
        self.ready, self.fault = False, kind(f"worker {self.address} is not used: {describe(cause)}")
        self.check_at = time.monotonic() + min(2.0 ** min(self.bans, 10), LONGEST_BAN_SECONDS)
        self.bans += 1


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, DsinkError) else f"{type(error).__name__}: {error}"


def version_fault(found: object) -> InputError | None:
    """Why a process that answered the version query with `found`, or raised it, cannot take part."""
    if found == __version__:
        return None
    has = f"cannot import dsink ({found})" if isinstance(found, BaseException) else f"has dsink {found}"
    return InputError(f"it {has}, and the job is run by dsink {__version__}; install that version there")


class WorkerPool:
    def __init__(self, link: TaskClient, order: TaskSpec, trusted: bool) -> None:
        """`trusted` workers are threads of this process, and need no checks."""
        self.link, self.order, self.trusted = link, order, trusted
        self.members: dict[str, WorkerState] = {}
        self._checks: dict[str, tuple[WorkerState, bool]] = {}  # by key: whom, and whether it is the version query

    @property
    def ready(self) -> list[WorkerState]:
        return [member for member in self.members.values() if member.ready]

    @property
    def refused(self) -> list[WorkerState]:
        return [member for member in self.members.values() if member.fault and not member.ready]

    def refresh(self, generation: int) -> list[tuple[WorkerState, bool]]:
        """Start the checks that are due. Returns those who left, and for each whether it may have died."""
        active = self.link.workers(active_only=True)
        left = [self.members.pop(address) for address in self.members.keys() - active.keys()]
        present = self.link.workers(active_only=False) if left else active
        for key in [key for key, (member, _) in self._checks.items() if member in left]:
            self.link.drop(key)
            del self._checks[key]
        for address in active.keys() - self.members.keys():
            self.members[address] = WorkerState(address, active[address], generation, ready=self.trusted)
        for member in self.members.values():
            if not member.ready and time.monotonic() >= member.check_at:
                member.check_at = math.inf
                self._checks[self.link.start(member.address, *VERSION_QUERY, urgent=True)] = member, True
        return [(member, member.address not in present) for member in left]

    def take_check(self, outcome: Outcome) -> bool:
        """Act on `outcome` if it is that of a check."""
        if outcome.key not in self._checks:
            return False
        member, of_version = self._checks.pop(outcome.key)
        if fault := version_fault(outcome.error or outcome.value) if of_version else outcome.error:
            member.ban(fault)
        elif of_version:
            self._checks[self.link.start(member.address, check_worker, self.order, urgent=True)] = member, False
        else:
            member.ready = True
        return True
