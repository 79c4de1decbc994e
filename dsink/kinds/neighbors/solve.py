"""Solving the tiles of a search: a band of queries against every candidate, a group at a time."""

from collections.abc import Generator
from contextlib import suppress

from dsink.errors import DamagedStoreError
from dsink.kinds.base import SolvedTile, TileSolver
from dsink.kinds.neighbors.candidates import CANDIDATES, candidates_of
from dsink.kinds.neighbors.groups import CandidateGroups
from dsink.kinds.neighbors.tiles import Found, NeighborTiles
from dsink.search.bounds import Bounds
from dsink.search.knn import BandSearch
from dsink.solvers.base import CheckCancelled
from dsink.tiling import Tile


class SearchSolver(TileSolver):
    tiles: NeighborTiles

    def set_up(self) -> None:
        manifest = self.tiles.manifest
        self._has_candidates = CANDIDATES in manifest.hashes
        self._bounds = Bounds(self.evaluator, self.inputs.entries_per_row("y"), is_wanted=not self._has_candidates)
        self._groups = CandidateGroups(self.inputs, self._bounds, manifest, self.memory_bytes)
        self.row_bytes = self._bounds.row_bytes

    def solve(self, tiles: dict[Tile, bool], check_cancelled: CheckCancelled) -> Generator[SolvedTile, None, None]:
        """A pair that converges on a retry may rule out others, so a tile is then searched afresh."""
        for tile, is_retry in tiles.items():
            rows = self.tiles.tiling.extent(tile)[0]
            band = BandSearch(
                self._bounds, self._groups.queries(rows, check_cancelled), self.tiles.wanted, check_cancelled
            )
            if self._has_candidates:
                band.restrict(*candidates_of(self.inputs, rows))
            if not is_retry:
                with suppress(DamagedStoreError):  # The pairs are then solved again.
                    self._take_earlier(band, tile)
            for number in self._groups.numbers_from(band.first_new_column):
                band.search(self._groups.group(number, check_cancelled))
            nearest = band.nearest
            yield tile, Found(nearest.lists, nearest.failures, nearest.pairs_solved), nearest.solvers

    def _take_earlier(self, band: BandSearch, tile: Tile) -> None:
        """Begin with the band's lists from before an extension, or with what an earlier release left of it."""
        record = self.tiles.record(tile, whole=False)
        if record is None:
            band.take_over(self.tiles.first_half(tile))
        elif record.shape != self.tiles.tiling.tile_shape(tile):
            if record.stats.worth_retrying(self.tiles.manifest.max_iter):
                return
            band.take_over(self.tiles.earlier_pairs(tile, record))
            band.earlier = record.shape
            band.nearest.pairs_solved = record.stats.solved
