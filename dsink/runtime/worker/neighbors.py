"""A worker's side of a neighbour search: a tile's queries against every candidate, a group at a time."""

import threading
from collections.abc import Callable

import numpy as np

from dsink.devices import Device
from dsink.problem.flags import Flag
from dsink.problem.solver_stats import SolverStats
from dsink.solvers import Solver
from dsink.solvers.neighbors import Group, Search
from dsink.solvers.neighbors.nearest import Nearest
from dsink.storage.neighbors import Found
from dsink.storage.store import Store
from dsink.tiling import Tile

GROUPS_KEPT = 2


class NeighborsContext:
    def __init__(self, store: Store, device: Device) -> None:
        self.store, solver = store, Solver(store.inputs.spec(), device, store.manifest.max_iter)
        self.search = Search(solver, store.manifest.against_itself)
        self._groups: dict[int, Group] = {}
        self._lock = threading.Lock()

    def _group(self, side: str, which: slice, check_cancelled: Callable[[], None]) -> Group:
        rows = self.search.solver.spec.rows(self.store.inputs.rows(side, which))
        return self.search.group(which.start, rows, side == "y", check_cancelled)

    def _candidates(self, start: int, check_cancelled: Callable[[], None]) -> Group:
        """Every tile goes through the groups in the same order, so the first few are the ones to keep."""
        which = slice(start, min(start + self.search.group_size, self.store.manifest.shape[1]))
        if start >= GROUPS_KEPT * self.search.group_size:
            return self._group("y", which, check_cancelled)
        with self._lock:
            if start not in self._groups:
                self._groups[start] = self._group("y", which, check_cancelled)
            return self._groups[start]

    def solve(
        self, tile: Tile, retry: bool, check_cancelled: Callable[[], None]
    ) -> tuple[Found, dict[str, SolverStats]]:
        """A pair that converges on a `retry` may rule out others, so the tile is searched afresh."""
        manifest, which = self.store.manifest, self.store.manifest.tiling.extent(tile)[0]
        queries = self._group("x", which, check_cancelled)
        nearest = Nearest(which.stop - which.start, self.store.tiles.array_shape[1])
        for start in range(0, manifest.shape[1], self.search.group_size):
            self.search.improve(nearest, queries, self._candidates(start, check_cancelled), check_cancelled)
        distances = np.where(nearest.indices < 0, np.nan, nearest.distances)
        errors = np.where(nearest.failures[:, 2] == Flag.NOT_CONVERGED, 1.0, np.nan)
        found = Found(nearest.indices, distances, nearest.failures, nearest.solved, errors)
        return found, {"+".join(sorted(nearest.paths)): SolverStats(pairs=nearest.solved)}
