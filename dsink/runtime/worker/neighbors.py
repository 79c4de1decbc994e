"""A worker's side of a neighbour search: a tile's queries against every candidate, a group at a time."""

import threading
from collections.abc import Callable, Generator

import numpy as np

from dsink.devices import Device
from dsink.problem.solver_stats import SolverStats, total_stats
from dsink.search.knn import KnnSearch, RowGroup
from dsink.search.top_k import TopK
from dsink.solvers.values import Evaluator
from dsink.storage.neighbors import Found
from dsink.storage.store import Store
from dsink.tiling import Tile

GROUPS_KEPT = 2


class NeighborsContext:
    """What a worker keeps between the tiles of a search: the cost, and the first groups of candidates."""

    def __init__(self, store: Store, device: Device) -> None:
        self.store = store
        evaluator = Evaluator(store.inputs.spec(), device, store.manifest.max_iter)
        self.search = KnnSearch(evaluator, store.manifest.against_itself)
        self._groups: dict[int, RowGroup] = {}
        self._lock = threading.Lock()

    def solve(
        self, tiles: dict[Tile, bool], check_cancelled: Callable[[], None]
    ) -> Generator[tuple[Tile, Found, dict[str, SolverStats]], None, None]:
        """A pair that converges on a retry may rule out others, so a tile is always searched afresh."""
        for tile in tiles:
            yield tile, *self._search_tile(tile, check_cancelled)

    def _search_tile(self, tile: Tile, check_cancelled: Callable[[], None]) -> tuple[Found, dict[str, SolverStats]]:
        manifest = self.store.manifest
        work: list[dict[str, SolverStats]] = []

        def read_group(side: str, rows: slice) -> RowGroup:
            block = self.search.evaluator.spec.rows(self.store.inputs.rows(side, rows))
            group = self.search.group(rows.start, block, side == "y", check_cancelled)
            if group.self_terms:
                work.append(group.self_terms.solvers)
            return group

        queries = read_group("x", manifest.tiling.extent(tile)[0])
        nearest = TopK(queries.rows.shape[0], self.store.tiles.array_shape[1], self.search.evaluator.device)
        for start in range(0, manifest.shape[1], self.search.group_size):
            rows = slice(start, min(start + self.search.group_size, manifest.shape[1]))
            self.search.improve(nearest, queries, self._candidates(rows, read_group), check_cancelled)
        distances = np.where(nearest.indices < 0, np.nan, nearest.distances)
        found = Found(nearest.indices, distances, nearest.failures, nearest.pairs_solved, nearest.marginal_errors)
        return found, total_stats([*work, nearest.solvers])

    def _candidates(self, rows: slice, read_group: Callable[[str, slice], RowGroup]) -> RowGroup:
        """Every tile goes through the groups in the same order, so the first few are the ones to keep."""
        if rows.start >= GROUPS_KEPT * self.search.group_size:
            return read_group("y", rows)
        with self._lock:
            if rows.start not in self._groups:
                self._groups[rows.start] = read_group("y", rows)
            return self._groups[rows.start]
