"""The task: for each of some tiles, read the rows, solve, and write. Running it again is harmless.

The scheduler and the driver import this module too, so the solvers are imported only when a function is called.
"""

import time
from collections import deque
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from dsink.devices.cores import sharing_cores
from dsink.errors import StoreError
from dsink.runtime.clusters import tls
from dsink.runtime.clusters.gpus import worker_device
from dsink.runtime.current import current_worker, worker_name
from dsink.runtime.worker.writer import TileWriter
from dsink.storage.files import Files, files_at
from dsink.storage.lease import holds
from dsink.storage.records import Record, Solved, Work
from dsink.storage.store import Store
from dsink.tiling import Tile

LEASE_CHECK_SECONDS = 0.5  # Between looks at the lease while solving.
OVERRUN_SECONDS = 10.0  # After this long, a task hands back the tiles that it has not begun.
FIRST_TASK_SECONDS = 0.25  # The same for a CPU's first tasks, which were sized without knowing its speed.
# How long a task waits for the store. It then fails, so that the driver can say why and give its tiles to others.
STORE_WAIT_SECONDS = 30.0

# The tokens of the latest runs that have ended. A driver keeps its lease until its own workers have stopped.
_ended_runs: deque[str] = deque(maxlen=64)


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

    def check_before_repeat(self) -> None:
        """Raise unless a request that has failed is still wanted, and allowed."""
        if self._token in _ended_runs:
            raise LeaseLostError
        self.check()


def solve_tiles(spec: TaskSpec, tiles: list[Tile], is_first: bool = False) -> Report:
    """Solve and store those of `tiles` that are unfinished. Tiles are written while the next are solved.

    `is_first` says that the driver does not know yet how fast this worker is.
    """
    from dsink.devices.blas import one_blas_thread
    from dsink.runtime.worker.context import ContextKey, context_for

    files = files_at(spec.url)
    fence = Fence(files, spec.token)
    files.retries.limit = STORE_WAIT_SECONDS
    files.retries.guard = fence.check_before_repeat
    device, warnings = worker_device(spec.device)
    worker = worker_name()
    # A GPU is not stopped soon, because that would waste the launches that it has begun.
    seconds = FIRST_TASK_SECONDS if is_first and device.is_host else OVERRUN_SECONDS
    try:
        context = context_for(ContextKey(spec.url, spec.token, device), partial(_open_store, spec, files, fence))
        store = context.store
        began = time.monotonic()  # Building the context says nothing about how long a tile takes.
        records = {tile: store.tiles.record(tile) for tile in tiles}
    except LeaseLostError:
        return Report({}, 0, 0.0, warnings)

    found = _final(records, store)
    unfinished = {tile: record is not None for tile, record in records.items() if tile not in found}
    writer = TileWriter(partial(_write_tiles, store, fence), store.tiles.tile_bytes)
    solving = context.solve(unfinished, fence.check_if_due)
    with suppress(LeaseLostError), one_blas_thread(), sharing_cores(current_worker().cores), writer, closing(solving):
        tile_began = time.monotonic()
        for tile, contents, solvers in solving:
            writer.add(Solved(tile, contents, Work(device.name, worker, time.monotonic() - tile_began, solvers)))
            tile_began = time.monotonic()
            if tile_began - began > seconds:
                break
    _, warnings = worker_device(spec.device)  # Solving may have self-tested more of a GPU's kernels.
    return Report(found | writer.finished, len(writer.finished), time.monotonic() - began, warnings)


def _open_store(spec: TaskSpec, files: Files, fence: Fence) -> Store:
    store = Store.open(files)
    fence.check()
    if store.manifest.job_id != spec.job_id:
        raise StoreError(f"a worker sees another job's store at {spec.url}")
    return store


def _final(records: dict[Tile, Record | None], store: Store) -> dict[Tile, Record]:
    """The records of the finished tiles that solving again could not improve."""
    max_iter = store.manifest.max_iter
    return {tile: record for tile, record in records.items() if record and not record.stats.worth_retrying(max_iter)}


def _write_tiles(store: Store, fence: Fence, group: list[Solved]) -> dict[Tile, Record]:
    fence.check()
    # If this worker was given up for lost, another may have finished its tiles.
    found = _final({solved.tile: store.tiles.record(solved.tile) for solved in group}, store)
    return found | store.tiles.write([solved for solved in group if solved.tile not in found])


def check_worker(spec: TaskSpec) -> None:
    """Raise unless this process has the device, and sees the very store that the run holds."""
    import dsink.runtime.worker.context  # noqa: F401 - A broken Numba then counts against the worker, and no tile.

    if tls.is_encrypted(current_worker().address):
        tls.guard(spec.token)
    worker_device(spec.device)
    if not holds(files_at(spec.url), spec.token):
        raise StoreError(f"it does not see the store at {spec.url}; use a shared file system or S3")


def end_run(token: str) -> None:
    """Stop this worker's solvers of a run, and free what it kept for that run."""
    from dsink.runtime.worker.context import drop_contexts

    _ended_runs.append(token)
    drop_contexts(token)
    tls.release(token)
