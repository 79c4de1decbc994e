"""The task: for each of some tiles, read the rows, solve, and write. Running it again is harmless.

The scheduler and the driver import this module too, so the solvers are imported only when a function is called.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from zict import LRU

from dsink.devices import Device
from dsink.devices.cores import sharing_cores
from dsink.devices.forks import after_fork
from dsink.errors import StoreError
from dsink.kinds import kind_of, open_store
from dsink.kinds.base import TileSolver
from dsink.runtime.clusters import tls
from dsink.runtime.clusters.gpus import worker_device
from dsink.runtime.current import current_worker, worker_memory, worker_name
from dsink.runtime.writer import TileWriter
from dsink.storage.files import Files, files_at
from dsink.storage.lease import holds
from dsink.storage.records import Record, Solved, Work
from dsink.storage.tiles import Tiles
from dsink.tiling import Tile

SOLVERS_KEPT = 8
LEASE_CHECK_SECONDS = 0.5  # Between looks at the lease while solving.
OVERRUN_SECONDS = 10.0  # After this long, a task hands back the tiles that it has not begun.
FIRST_TASK_SECONDS = 0.25  # The same for a CPU's first tasks, which were sized without knowing its speed.
# How long a task waits for the store. It then fails, so that the driver can say why and give its tiles to others.
STORE_WAIT_SECONDS = 30.0

# The tokens of the latest runs that have ended. A driver keeps its lease until its own workers have stopped.
_ended_runs: deque[str] = deque(maxlen=64)
# A process keeps a run's solver between its tasks, so that it reads the cost and builds kernels once.
_solvers: LRU[tuple["TaskSpec", Device], TileSolver] = LRU(SOLVERS_KEPT, {})
_solvers_lock = threading.Lock()


class TaskSpec(NamedTuple):
    """All that a task is told about its job. It reads the rest from the store."""

    url: str
    job_id: str
    token: str  # Of the run's lease.
    device: str


class Report(NamedTuple):
    """What a task tells the driver."""

    finished: dict[Tile, Record]
    solved: int  # How many of those tiles this task solved, as opposed to found finished.
    seconds: float
    warnings: tuple[str, ...] = ()  # About the worker's device.


class LeaseLostError(Exception):
    """The run that sent this task no longer holds the store."""


class Fence:
    """Keeps a late task from writing to a store that has since been resumed, overwritten or released."""

    def __init__(self, files: Files, token: str) -> None:
        self._files = files
        self._token = token
        self._next_check = time.monotonic() + LEASE_CHECK_SECONDS

    def check(self) -> None:
        """Raise `LeaseLostError` unless the task's run still has the lease."""
        began = time.monotonic()
        if not holds(self._files, self._token):
            raise LeaseLostError
        # Checks are rarer where they are slow, as on S3, so that they stay a small share of the time.
        now = time.monotonic()
        self._next_check = now + min(max(LEASE_CHECK_SECONDS, 50 * (now - began)), OVERRUN_SECONDS)

    def check_if_due(self) -> None:
        """As `check`, but cheap enough for a solver to call often. It also raises once the run has ended."""
        if self._token in _ended_runs:
            raise LeaseLostError
        if time.monotonic() > self._next_check:
            self.check()

    def check_if_wanted(self) -> None:
        """As `check`, but it also raises once the run has ended."""
        if self._token in _ended_runs:
            raise LeaseLostError
        self.check()


def solve_tiles(spec: TaskSpec, tiles: list[Tile], is_first: bool = False) -> Report:
    """Solve and store those of `tiles` that are unfinished. Tiles are written while the next are solved.

    `is_first` says that the driver does not know yet how fast this worker is.
    """
    files = files_at(spec.url)
    fence = Fence(files, spec.token)
    files.retries.limit = STORE_WAIT_SECONDS
    files.retries.guard = fence.check_if_wanted
    device, warnings = worker_device(spec.device)
    try:
        solver = _solver_for(spec, device, files, fence)
        began = time.monotonic()  # Building the solver says nothing about how long a tile takes.
        records = {tile: solver.tiles.record(tile) for tile in tiles}
    except LeaseLostError:
        return Report({}, 0, 0.0, warnings)

    found = _final(records, solver.tiles)
    unfinished = {tile: record is not None for tile, record in records.items() if tile not in found}
    # A GPU is not stopped soon, because that would waste the launches that it has begun.
    deadline = began + (FIRST_TASK_SECONDS if is_first and device.is_host else OVERRUN_SECONDS)
    write = partial(_write_tiles, solver.tiles, fence)
    written = solve_and_write(solver, unfinished, write, fence.check_if_due, deadline)
    _, warnings = worker_device(spec.device)  # Solving may have self-tested more of a GPU's kernels.
    return Report(found | written, len(written), time.monotonic() - began, warnings)


def solve_and_write(
    solver: TileSolver,
    is_retry: dict[Tile, bool],
    write: Callable[[list[Solved]], dict[Tile, Record]],
    check_cancelled: Callable[[], None],
    deadline: float,
) -> dict[Tile, Record]:
    """Solve the tiles that are the keys of `is_retry`, and return the records of those that were begun by the deadline.

    Each is written while the next are solved.
    """
    from dsink.devices.blas import one_blas_thread

    device = solver.evaluator.device.name
    worker = worker_name()
    writer = TileWriter(write, solver.tiles.tile_bytes)
    results = solver.solve(is_retry, check_cancelled)
    with suppress(LeaseLostError), one_blas_thread(), sharing_cores(current_worker().cores), writer, closing(results):
        began = time.monotonic()
        for tile, contents, work in results:
            writer.add(Solved(tile, contents, Work(device, worker, time.monotonic() - began, work)))
            began = time.monotonic()
            if began > deadline:
                break
    return writer.finished


def _solver_for(spec: TaskSpec, device: Device, files: Files, fence: Fence) -> TileSolver:
    """The solver that this process keeps for a run. The first task to ask opens the store and builds it."""
    from dsink.solvers.evaluator import Evaluator

    with _solvers_lock:
        if (solver := _solvers.get((spec, device))) is None:
            store = open_store(files)
            fence.check_if_wanted()
            manifest = store.manifest
            if manifest.job_id != spec.job_id:
                raise StoreError(f"a worker sees another job's store at {spec.url}")
            evaluator = Evaluator(
                store.inputs.spec(), device, manifest.max_iter, against_itself=manifest.against_itself
            )
            solver = kind_of(store).tile_solver()(store.inputs, evaluator, store.tiles, worker_memory())
            _solvers[spec, device] = solver
        return solver


@after_fork
def _forget_solvers() -> None:
    global _solvers, _solvers_lock
    _solvers = LRU(SOLVERS_KEPT, {})
    _solvers_lock = threading.Lock()


def _final(records: dict[Tile, Record | None], stored: Tiles) -> dict[Tile, Record]:
    """The records of the finished tiles that solving again could not improve."""
    max_iter = stored.manifest.max_iter
    return {tile: record for tile, record in records.items() if record and not record.stats.worth_retrying(max_iter)}


def _write_tiles(stored: Tiles, fence: Fence, group: list[Solved]) -> dict[Tile, Record]:
    fence.check()
    # If this worker was given up for lost, another may have finished its tiles.
    found = _final({solved.tile: stored.record(solved.tile) for solved in group}, stored)
    return found | stored.write([solved for solved in group if solved.tile not in found])


def check_worker(spec: TaskSpec) -> None:
    """Raise unless this process has the device, and sees the very store that the run holds."""
    import dsink.solvers.evaluator  # noqa: F401 - A broken Numba then counts against the worker, and no tile.

    if tls.is_encrypted(current_worker().address):
        tls.guard(spec.token)
    worker_device(spec.device)
    if not holds(files_at(spec.url), spec.token):
        raise StoreError(f"it does not see the store at {spec.url}; use a shared file system or S3")


def end_run(token: str) -> None:
    """Stop this worker's solvers of a run, and free what it kept for that run."""
    _ended_runs.append(token)
    with _solvers_lock:
        for key in [key for key in _solvers if key[0].token == token]:
            del _solvers[key]
    tls.release(token)
