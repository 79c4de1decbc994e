"""Solving the tiles of a matrix."""

from collections import deque
from collections.abc import Generator, Iterator

import numpy as np

from dsink.kinds.base import SolvedTile, TileSolver
from dsink.kinds.matrix.strips import Strip, shares_of, strips_of
from dsink.kinds.matrix.tiles import MatrixTiles
from dsink.outcomes import PairValues
from dsink.solvers.base import CheckCancelled
from dsink.solvers.pair_sets import PairRectangle
from dsink.solvers.rectangle import Started
from dsink.solvers.row_cache import RowCache
from dsink.tiling import Tile

GPU_BLOCK_ROWS = 4096
GPU_BLOCK_ENTRIES = 2**21


class MatrixSolver(TileSolver):
    """Gives each tile to the evaluator as a rectangle. A GPU gets several at once, as a strip.

    On a CPU, a block of rows is one side of a tile, since a value's bits must depend only on its tile.
    """

    tiles: MatrixTiles

    def set_up(self) -> None:
        size = self.tiles.tiling.size
        self._tiles_per_block = 1
        if not self.evaluator.device.is_host:
            entries_per_row = max(self.inputs.entries_per_row(side) for side in "xy")
            self._tiles_per_block = max(min(GPU_BLOCK_ROWS, int(GPU_BLOCK_ENTRIES / entries_per_row)) // size, 1)
        self._block_rows = self._tiles_per_block * size
        self._rows = RowCache(self.inputs, self.evaluator, self._block_rows)

    def solve(self, tiles: dict[Tile, bool], check_cancelled: CheckCancelled) -> Generator[SolvedTile, None, None]:
        """A GPU is given its next strip before the last is read back, so that it does not wait for the host."""
        are_fresh = ((tile, self.tiles.record(tile, whole=False) is None) for tile in tiles)
        started: deque[tuple[Strip, Started[PairValues]]] = deque()
        try:
            for strip in strips_of(are_fresh, self._tiles_per_block):
                started.append((strip, self._start(strip, tiles[strip.tiles[0]], check_cancelled)))
                if self.evaluator.device.is_host or len(started) > 1:
                    yield from self._finish(*started.popleft(), check_cancelled)
            while started:
                yield from self._finish(*started.popleft(), check_cancelled)
        finally:
            for _, unfinished in started:
                unfinished.abandon()

    def _start(self, strip: Strip, is_retry: bool, check_cancelled: CheckCancelled) -> Started[PairValues]:
        tiling = self.tiles.tiling
        rows, columns = strip.extent(tiling)
        x, y = self._rows.blocks_with(rows.start, columns.start, check_cancelled)
        is_triangle = tiling.is_triangle(strip.tiles[0])
        pairs = PairRectangle(self._in_block(rows), self._in_block(columns), is_triangle, is_mirrored=tiling.mirrored)
        if strip.is_fresh:
            return self.evaluator.start(x, y, pairs, check_cancelled)
        known, unsolved = self.tiles.known(strip.tiles[0], is_retry)
        rest = self.evaluator.start(x, y, pairs._replace(only=unsolved), check_cancelled)
        return Started(lambda check: known.enter(unsolved, rest.finish(check).take(unsolved)), rest.abandon)

    def _finish(
        self, strip: Strip, started: Started[PairValues], check_cancelled: CheckCancelled
    ) -> Iterator[SolvedTile]:
        tiling = self.tiles.tiling
        found = started.finish(check_cancelled)
        shares = shares_of(found.solvers, [tiling.pairs_in(tile) for tile in strip.tiles])
        for number, (tile, work) in enumerate(zip(strip.tiles, shares, strict=True)):
            columns = slice(number * tiling.size, (number + 1) * tiling.size)
            mirror = None if found.mirror is None else found.mirror[columns]
            yield tile, found.take(np.s_[:, columns])._replace(mirror=mirror), work

    def _in_block(self, rows: slice) -> slice:
        start = rows.start % self._block_rows
        return slice(start, start + rows.stop - rows.start)
