"""A worker's side of a neighbour search: a tile's queries against every candidate, a group at a time.

Within one collection under a symmetric cost, a band of queries is searched in two *halves*, so that no pair is solved
twice. In the first, it looks at itself and at the bands that it *owns*, and stores what it solved. When every band has
done so, it takes over what the other bands solved, and looks at those for the rest.
"""

import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dsink.devices import Device
from dsink.errors import DamagedStoreError
from dsink.problem.flags import Flag
from dsink.problem.neighborhood import SolvedPairs
from dsink.problem.solver_stats import SolverStats, total_stats
from dsink.runtime.worker.candidates import Candidates, Work
from dsink.search.knn import BandSearch
from dsink.storage.neighbors import Found, Half, NeighborTiles
from dsink.storage.store import Store
from dsink.tiling import FIRST_HALF, Tile


class FirstHalves(NamedTuple):
    """What every band's first half left for the others."""

    pairs: SolvedPairs  # They are sorted by row.
    is_stale: np.ndarray  # For each pair, whether it did not converge under a lower `max_iter` than the job's.
    covered: np.ndarray  # Bands x bands: whether the first need not look at the second.

    @classmethod
    def read(cls, tiles: NeighborTiles) -> "FirstHalves":
        size = tiles.tiling.size
        bands = tiles.tiling.grid[0]
        covered = np.zeros((bands, bands), bool)
        earlier = np.zeros(bands, int)
        parts = []
        stale = []
        for band in range(bands):
            half = tiles.half(band)
            pairs = half.pairs
            parts.append(pairs.take(pairs.rows // size != band))
            stale.append(_are_stale(parts[-1], half.max_iter, tiles.manifest.max_iter))
            earlier[band] = half.earlier
            for start, stop in half.covered:
                covered[start // size : -(-stop // size), band] = True
        # A band that has lost its lists from before an extension needs the old pairs, which the others passed over.
        has_lost = (earlier == 0) & (np.arange(bands) * size < earlier.max())
        covered[has_lost] &= earlier == 0
        pairs = SolvedPairs.joined(parts)
        order = np.argsort(pairs.rows, kind="stable")
        return cls(pairs.take(order), np.concatenate(stale)[order], covered)


class NeighborsContext:
    """What a worker keeps between the tiles of a search: the candidates, and what the first halves found."""

    def __init__(self, store: Store, device: Device) -> None:
        assert isinstance(store.tiles, NeighborTiles)
        self.store = store
        self._tiles = store.tiles
        self._tiling = store.manifest.tiling
        self._candidates = Candidates(store, device)
        self._first_halves: FirstHalves | None = None
        self._lock = threading.Lock()

    def solve(
        self, tiles: dict[Tile, bool], check_cancelled: Callable[[], None]
    ) -> Generator[tuple[Tile, Found | Half, dict[str, SolverStats]], None, None]:
        """A pair that converges on a retry may rule out others, so a tile is then searched afresh."""
        for tile, is_retry in tiles.items():
            work: Work = []
            band = self._begin(tile, work, check_cancelled)
            wanted = np.ones(self._tiling.grid[0], bool) if self._tiling.halves else None
            if tile.column == FIRST_HALF:
                self._take_earlier(band, tile.row)
                wanted = self._tiling.owned_bands(tile.row)
            elif not is_retry and self._tiling.halves:
                wanted = self._take_first_halves(band, tile.row)
            elif not is_retry:
                self._take_earlier(band, tile.row)
            for number, runs in self._runs(band, wanted, self._tiling.tile_shape(tile)[0]).items():
                band.search(self._candidates.group(number, work, check_cancelled), runs)
            yield tile, self._contents(band, tile), total_stats([*work, band.nearest.solvers])

    def _begin(self, tile: Tile, work: Work, check_cancelled: Callable[[], None]) -> BandSearch:
        manifest = self.store.manifest
        rows = self._tiling.extent(tile)[0]
        queries = self._candidates.queries(rows, work, check_cancelled)
        shares = tile.column == FIRST_HALF
        bounds = self._candidates.bounds
        band = BandSearch(bounds, queries, manifest.neighborhood, check_cancelled, manifest.against_itself, shares)
        if manifest.has_candidates:
            band.restrict(*self.store.inputs.candidates[rows].nonzero())
        return band

    def _take_earlier(self, band: BandSearch, number: int) -> None:
        """Begin with the band's lists from before an extension, if it has any that are sound."""
        tile = Tile(number, 0)
        record = self._tiles.record(tile, whole=False)
        if record is None or record.shape == self._tiling.tile_shape(tile):
            return
        if not record.stats.worth_retrying(self.store.manifest.max_iter):
            with suppress(DamagedStoreError):
                band.take_over(self._tiles.earlier_pairs(tile, record))
                band.earlier = record.shape
                band.nearest.pairs_solved = record.stats.solved

    def _take_first_halves(self, band: BandSearch, number: int) -> np.ndarray | None:
        """Begin with what all the first halves found. Returns the bands that are left to look at, or None for all."""
        with self._lock:
            shared = self._first_halves = self._first_halves or FirstHalves.read(self._tiles)
        rows = self._tiling.extent(Tile(number, 0))[0]
        given = slice(*np.searchsorted(shared.pairs.rows, [rows.start, rows.stop]))
        half = self._tiles.half(number)
        own = half.pairs
        own = own.take(own.rows // self._tiling.size == number)
        band.nearest.pairs_solved = half.solved
        if shared.is_stale[given].any() or _are_stale(own, half.max_iter, self.store.manifest.max_iter).any():
            return None
        band.take_over(own)
        band.earlier = max(half.earlier - rows.start, 0), half.earlier
        band.take_over(shared.pairs.take(given))
        return ~self._tiling.owned_bands(number) & ~shared.covered[number]

    def _runs(self, band: BandSearch, wanted: np.ndarray | None, height: int) -> dict[int, list[slice]]:
        """The runs of `wanted` bands of candidates, as columns in each group, by its number. The widest comes first."""
        size = self._tiling.size
        count = self._tiling.shape[1]
        group_size = self._candidates.group_size
        starts = np.arange(0, count, size)
        if wanted is not None:
            starts = starts[wanted]
        if band.earlier[0] >= height:
            starts = starts[starts + size > band.earlier[1]]
        runs: list[range] = []
        for start in starts.tolist():
            stop = min(start + size, count)
            if runs and runs[-1].stop == start and start % group_size:
                start = runs.pop().start
            runs.append(range(start, stop))
        by_group: dict[int, list[slice]] = {}
        for run in sorted(runs, key=len, reverse=True):
            number, first = divmod(run.start, group_size)
            by_group.setdefault(number, []).append(slice(first, first + len(run)))
        return by_group

    def _contents(self, band: BandSearch, tile: Tile) -> Found | Half:
        nearest = band.nearest
        if tile.column != FIRST_HALF:
            return Found(nearest.lists, nearest.failures, nearest.pairs_solved, nearest.marginal_errors)
        first_row = tile.row * self._tiling.size
        failures = SolvedPairs.of_failures(nearest.failures, nearest.marginal_errors, first_row)
        entries = Half.encode(SolvedPairs.joined([SolvedPairs.of(nearest.lists, first_row), failures, *band.shared]))
        return Half(entries, band.covered, band.earlier[1], nearest.pairs_solved, self.store.manifest.max_iter)


def _are_stale(pairs: SolvedPairs, solved_under: int, max_iter: int) -> np.ndarray:
    return (pairs.flags == Flag.NOT_CONVERGED) & (solved_under < max_iter)
