"""The Dask task: for each of some tiles, read the rows, solve, and write. Running it again is harmless.

The scheduler and the driver import this module too, so the solvers are imported only when a function is called.
"""

import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from distributed import get_worker

from dsink.errors import StoreError
from dsink.runtime.clusters.gpus import worker_device
from dsink.storage.files import Files, files_at
from dsink.storage.lease import holds
from dsink.storage.records import Record, Work
from dsink.storage.store import Store
from dsink.tiling import Tile

LEASE_CHECK_SECONDS = 0.5  # Between looks at the lease while solving.
OVERRUN_SECONDS = 10.0  # After this long, a task hands back the tiles that it has not begun.

_ended_runs: set[str] = set()  # Their tokens. A driver keeps its lease until its own cluster has closed.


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


def solve_tiles(spec: TaskSpec, tiles: list[Tile]) -> Report:
    """Solve and store those of `tiles` that are unfinished. One tile is written while the next is solved."""
    from dsink.runtime.worker.context import ContextKey, context_for, one_blas_thread

    files = files_at(spec.url)
    fence = Fence(files, spec.token)
    device, warnings = worker_device(spec.device)
    finished: dict[Tile, Record] = {}
    solved = 0
    began = time.monotonic()
    with suppress(LeaseLostError), one_blas_thread(), ThreadPoolExecutor(1, "dsink-writer") as writer:
        context = context_for(ContextKey(spec.url, spec.token, device), partial(_open_store, spec, files, fence))
        store = context.store
        began = time.monotonic()  # Building the context says nothing about how long a tile takes.
        writes: dict[Tile, Future[Record]] = {}
        records = {tile: store.tiles.record(tile) for tile in tiles}
        finished = {tile: record for tile, record in records.items() if record and _is_final(record, store)}
        unfinished = {tile: record is not None for tile, record in records.items() if tile not in finished}
        with closing(context.solve(unfinished, fence.check_if_due)) as solving:
            tile_began = time.monotonic()
            for tile, contents, solvers in solving:
                work = Work(device.name, _worker_name(), time.monotonic() - tile_began, solvers)
                solved += 1
                finished |= _wait_for(writes)  # So that at most two tiles are in memory.
                writes = {tile: writer.submit(_write_tile, store, fence, tile, contents, work)}
                tile_began = time.monotonic()
                if tile_began - began > OVERRUN_SECONDS:
                    break
        finished |= _wait_for(writes)
    return Report(finished, solved, time.monotonic() - began, warnings)


def _open_store(spec: TaskSpec, files: Files, fence: Fence) -> Store:
    store = Store.open(files)
    fence.check()
    if store.manifest.job_id != spec.job_id:
        raise StoreError(f"a worker sees another job's store at {spec.url}")
    return store


def _is_final(record: Record, store: Store) -> bool:
    """Whether solving a finished tile again could not improve it."""
    return not record.stats.worth_retrying(store.manifest.max_iter)


def _write_tile(store: Store, fence: Fence, tile: Tile, contents: Any, work: Work) -> Record:
    fence.check()
    record = store.tiles.record(tile)
    if record and _is_final(record, store):
        return record  # This worker was given up for lost, and another has finished its tile.
    return store.tiles.write(tile, contents, work)


def _wait_for(writes: dict[Tile, Future[Record]]) -> dict[Tile, Record]:
    return {tile: write.result() for tile, write in writes.items()}


def _worker_name() -> str:
    """This machine's name, and the address by which Dask and the driver's log know the worker."""
    try:
        return f"{socket.gethostname()} {get_worker().address}"
    except ValueError:  # The task was called directly.
        return socket.gethostname()


def check_worker(spec: TaskSpec) -> None:
    """Raise unless this process has the device, and sees the very store that the run holds."""
    import dsink.runtime.worker.context  # noqa: F401 - A broken Numba then counts against the worker, and no tile.

    worker_device(spec.device)
    if not holds(files_at(spec.url), spec.token):
        raise StoreError(f"it does not see the store at {spec.url}; use a shared file system or S3")


def end_run(token: str) -> None:
    """Stop this worker's solvers of a run, and free what it kept for that run."""
    from dsink.runtime.worker.context import drop_contexts

    _ended_runs.add(token)
    drop_contexts(token)
