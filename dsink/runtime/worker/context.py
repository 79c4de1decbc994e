"""What a worker keeps between the tasks of a job: the open store, the solver and recent rows."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

from dsink.devices import Device
from dsink.errors import DamagedStoreError
from dsink.problem.flags import Flag
from dsink.runtime.worker.neighbors import NeighborsContext
from dsink.solvers import Solved, Solver
from dsink.storage.records import Contents
from dsink.storage.store import Store
from dsink.tiling import Tile

JOBS_KEPT = 8
ROW_BLOCKS_KEPT = 4


class ContextKey(NamedTuple):
    """What decides whether two tasks can share a workshop."""

    url: str
    token: str
    device: Device


class MatrixContext:
    def __init__(self, store: Store, device: Device) -> None:
        self.store, self.tiling = store, store.manifest.tiling
        self.solver = Solver(store.inputs.spec(), device, store.manifest.max_iter)
        # With no cycle through the cache, a GPU's memory is freed as soon as the run is forgotten.
        self._rows = lru_cache(ROW_BLOCKS_KEPT)(partial(type(self)._read_rows, weakref.proxy(self)))
        self._own: dict[tuple[str, int], Solved] = {}

    def _read_rows(self, side: str, index: int) -> sparse.csr_array:
        block = self.store.inputs.rows(side, self.tiling.extent(Tile(index, index))[side == "y"])
        return self.solver.spec.rows(block)

    def _own_terms(self, side: str, index: int, pause: Callable[[], None]) -> Solved:
        if (side, index) not in self._own:
            self._own[side, index] = self.solver.own(self._rows(side, index), pause)
        return self._own[side, index]

    def solve(self, tile: Tile, retry: bool, pause: Callable[[], None]) -> tuple[Contents, str]:
        """A tile's contents and the path that solved them. A `retry` solves only what did not converge."""
        first, second = ("x", tile.row), ("x" if self.store.manifest.against_itself else "y", tile.column)
        contents, wanted = self._starting_point(tile, retry)
        own = (self._own_terms(*first, pause), self._own_terms(*second, pause)) if self.solver.needs_own else None
        solved = self.solver.solve(self._rows(*first), self._rows(*second), wanted, pause, own)
        contents.distances[wanted], contents.flags[wanted] = solved.values, solved.flags
        return contents, solved.path

    def _starting_point(self, tile: Tile, retry: bool) -> tuple[Contents, np.ndarray]:
        """What is already known of a tile, from a first try or from before an extension, and what is left to solve."""
        wanted, tiles = self.tiling.pairs(tile), self.store.tiles
        contents = Contents(*(np.full(wanted.shape, fill, dtype) for dtype, fill in tiles.layouts.values()))
        if tiles.record(tile, whole=False):
            with suppress(DamagedStoreError):  # the whole tile is then solved again
                distances, flags = (tiles.read(name, tile, whole=False) for name in Contents._fields)
                known = np.s_[: flags.shape[0], : flags.shape[1]]
                contents.distances[known], contents.flags[known] = distances, flags
                wanted[known] &= retry & (flags == Flag.NOT_CONVERGED)
        return contents, wanted


_lock = threading.Lock()
_workshops: OrderedDict[ContextKey, MatrixContext | NeighborsContext] = OrderedDict()
_solving = 0


def workshop_for(bench: ContextKey, open_store: Callable[[], Store]) -> MatrixContext | NeighborsContext:
    with _lock:
        if bench not in _workshops:
            store = open_store()
            _workshops[bench] = (MatrixContext if store.manifest.k is None else NeighborsContext)(store, bench.device)
            if len(_workshops) > JOBS_KEPT:
                _workshops.popitem(last=False)
        _workshops.move_to_end(bench)
        return _workshops[bench]


def forget(token: str) -> None:
    """Free what this process kept for a run."""
    with _lock:
        for bench in [bench for bench in _workshops if bench.token == token]:
            del _workshops[bench]


_controller = cache(ThreadpoolController)
_limits: list[Any] = []


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Dask already runs a task on each core, and a product's bits may depend on how many threads share it.

    The limit is the whole process's, so it is lifted only when the last task ends.
    """
    global _solving
    with _lock:
        _limits.append(_controller().limit(limits=1, user_api="blas"))
        _solving += 1
        del _limits[1:]  # the first knows what the limits were before
    try:
        yield
    finally:
        with _lock:
            _solving -= 1
            if not _solving:
                _limits.pop().restore_original_limits()
