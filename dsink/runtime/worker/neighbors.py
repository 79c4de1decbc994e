"""A worker's side of a neighbour search: a tile's queries against every candidate, a group at a time."""

import threading
from collections.abc import Callable, Generator
from contextlib import nullcontext

from dsink.devices import Device
from dsink.problem.solver_stats import SolverStats, total_stats
from dsink.runtime.worker.self_terms import SelfTermCache
from dsink.samples.clouds import Rows
from dsink.search.knn import MAX_GROUP_ENTRIES, KnnSearch, RowGroup
from dsink.search.top_k import TopK
from dsink.solvers.values import Evaluator, PairValues
from dsink.storage.neighbors import Found
from dsink.storage.store import Store
from dsink.tiling import Tile

GROUPS_KEPT = 2


class NeighborsContext:
    """What a worker keeps between the tiles of a search: the cost, the self terms and the first candidates."""

    def __init__(self, store: Store, device: Device) -> None:
        self.store = store
        evaluator = Evaluator(store.inputs.spec(), device, store.manifest.max_iter)
        self.search = KnnSearch(evaluator, store.manifest.against_itself)
        self.group_size = self.search.group_size
        if store.manifest.holds_clouds:  # A group is then whole tiles' rows, and as many as there is memory for.
            height = store.manifest.tile
            fitting = min(self.group_size, int(MAX_GROUP_ENTRIES / store.inputs.entries_per_row("y")))
            self.group_size = max(fitting // height, 1) * height
        self._self_terms = SelfTermCache(evaluator)
        self._groups: dict[int, RowGroup] = {}
        # Threads share out the self terms of a group of clouds, so none should wait for another to read it.
        self._lock = nullcontext() if store.manifest.holds_clouds else threading.Lock()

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
            self_terms = None
            if self.search.evaluator.needs_self_terms:
                self_terms = self._self_terms_of(side, rows.start, block, check_cancelled)
                work.append(self_terms.solvers)
            return self.search.group(rows.start, block, side == "y", check_cancelled, self_terms)

        queries = read_group("x", manifest.tiling.extent(tile)[0])
        nearest = TopK(
            queries.rows.shape[0], manifest.neighborhood, manifest.settings.dtype, self.search.evaluator.device
        )
        for start in range(0, manifest.shape[1], self.group_size):
            rows = slice(start, min(start + self.group_size, manifest.shape[1]))
            self.search.improve(nearest, queries, self._candidates(rows, read_group), check_cancelled)
        k = self.store.tiles.array_shape[1]
        padded = nearest.lists.padded_indices(k), nearest.lists.padded_distances(k)
        found = Found(*padded, nearest.failures, nearest.pairs_solved, nearest.marginal_errors)
        return found, total_stats([*work, nearest.solvers])

    def _self_terms_of(self, side: str, start: int, rows: Rows, check_cancelled: Callable[[], None]) -> PairValues:
        """Those of clouds are solved a tile's rows at a time, so that the queries and the candidates share them."""
        manifest = self.store.manifest
        count = rows.shape[0]
        step = manifest.tile if manifest.holds_clouds else count
        side = "x" if manifest.against_itself else side
        blocks = [((side, start + at, min(step, count - at)), rows[at : at + step]) for at in range(0, count, step)]
        return PairValues.joined(self._self_terms.get(blocks, check_cancelled))

    def _candidates(self, rows: slice, read_group: Callable[[str, slice], RowGroup]) -> RowGroup:
        """Every tile goes through the groups in the same order, so the first few are the ones to keep."""
        if rows.start >= GROUPS_KEPT * self.group_size:
            return read_group("y", rows)
        with self._lock:
            if rows.start not in self._groups:
                self._groups[rows.start] = read_group("y", rows)
            return self._groups[rows.start]
