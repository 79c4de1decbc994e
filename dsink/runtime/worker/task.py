"""The Dask task: for each of a run of tiles, read the rows, solve, and write. Running it twice is harmless.

The scheduler and the driver import this module too, so the solvers are imported only when a function is called.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from dsink.errors import StoreError
from dsink.runtime.clusters.gpus import worker_device
from dsink.storage.files import Files, files_at
from dsink.storage.lease import holds
from dsink.storage.records import Record, TileStats
from dsink.storage.store import Store
from dsink.tiling import Tile

CHECK_SECONDS = 0.5  # between looks at the lease while solving
OVERRUN_SECONDS = 10.0  # after which a task hands back the tiles that it has not begun


class TaskSpec(NamedTuple):
    """All that a task is told about its job. The rest it reads from the store."""

    url: str
    job_id: str
    token: str
    device: str


class Report(NamedTuple):
    finished: dict[Tile, TileStats]
    solved: int  # how many of those this task solved, as opposed to found finished
    seconds: float
    warnings: tuple[str, ...] = ()  # about the worker's device


class EvictedError(Exception):
    """The run that sent this task no longer holds the store."""


class Fence:
    """Keeps a late task from writing to a store that was since resumed, overwritten or let go."""

    def __init__(self, files: Files, token: str) -> None:
        self.files, self.token, self.due = files, token, time.monotonic() + CHECK_SECONDS

    def check(self) -> None:
        began = time.monotonic()
        if not holds(self.files, self.token):
            raise EvictedError
        # Rarer where a look is slow, as on S3, so that looking stays a small share of the time.
        self.due = time.monotonic() + min(max(CHECK_SECONDS, 50 * (time.monotonic() - began)), OVERRUN_SECONDS)

    def check_if_due(self) -> None:
        if time.monotonic() > self.due:
            self.check()


def check_worker(order: TaskSpec) -> None:
    """Raise unless this process has the device, and sees the very store that the run holds."""
    import dsink.runtime.worker.context  # noqa: F401 - so that a broken Numba is the worker's fault, and no tile's

    worker_device(order.device)
    if not holds(files_at(order.url), order.token):
        raise StoreError(f"it does not see the store at {order.url}; use a shared file system or S3")


def end_run(token: str) -> None:
    from dsink.runtime.worker.context import drop_contexts

    drop_contexts(token)


def solve_tiles(order: TaskSpec, tiles: list[Tile]) -> Report:
    from dsink.runtime.worker.context import ContextKey, context_for, one_blas_thread

    files = files_at(order.url)
    fence, (device, warnings) = Fence(files, order.token), worker_device(order.device)

    def open_store() -> Store:
        store = Store.open(files)
        fence.check()
        if store.manifest.job_id != order.job_id:
            raise StoreError(f"a worker sees another job's store at {order.url}")
        return store

    def write(tile: Tile, contents: Any, path: str) -> None:
        fence.check()
        # A worker that was given up for lost may wake to find its tile finished by another.
        record = standing(tile) or store.tiles.write(tile, contents, device.name, path, store.manifest.max_iter)
        finished[tile] = record.findings

    def standing(tile: Tile) -> Record | None:
        record = store.tiles.record(tile)
        return record if record and not record.findings.worth_retrying(store.manifest.max_iter) else None

    finished: dict[Tile, TileStats] = {}
    solved, began = 0, time.monotonic()
    # One tile is written while the next is solved.
    with suppress(EvictedError), one_blas_thread(), ThreadPoolExecutor(1, "dsink-writer") as writer:
        context = context_for(ContextKey(order.url, order.token, device), open_store)
        store, began = context.store, time.monotonic()
        writing: Future[None] | None = None
        for tile in tiles:
            if solved and time.monotonic() - began > OVERRUN_SECONDS:
                break
            record = store.tiles.record(tile)
            if record and not record.findings.worth_retrying(store.manifest.max_iter):
                finished[tile] = record.findings
                continue
            contents, solvers = context.solve(tile, retry=record is not None, check_cancelled=fence.check_if_due)
            path = "+".join(sorted(name for name, stats in solvers.items() if stats.pairs))
            if writing:
                writing.result()
            writing, solved = writer.submit(write, tile, contents, path), solved + 1
        if writing:
            writing.result()
    return Report(finished, solved, time.monotonic() - began, warnings)
