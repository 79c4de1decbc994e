"""Solving the tiles of a list: each reads its part of the list, and gathers the rows that those name."""

from collections.abc import Generator

from dsink.kinds.base import SolvedTile, TileSolver
from dsink.kinds.pairs.kind import KEPT_ENTRIES
from dsink.kinds.pairs.tiles import PAIRS, PairTiles
from dsink.solvers.base import CheckCancelled
from dsink.solvers.row_cache import RowCache
from dsink.tiling import Tile

BLOCK_ENTRIES = 2**18
PREPARED_ROWS = 256  # Rows that are prepared together share their set-up, even if the list names only one of them.
PREPARED_CLOUD_ENTRIES = 2**13  # Fewer clouds go together if they are large.


class ListSolver(TileSolver):
    tiles: PairTiles

    def set_up(self) -> None:
        entries_per_row = max(self.inputs.entries_per_row(side) for side in "xy")
        block_rows = max(int(BLOCK_ENTRIES / entries_per_row), 1)
        prepared_rows = PREPARED_ROWS
        if self.evaluator.spec.is_between_clouds:
            prepared_rows = min(max(int(PREPARED_CLOUD_ENTRIES / entries_per_row), 1), PREPARED_ROWS)
        self._rows = RowCache(self.inputs, self.evaluator, block_rows, prepared_rows, kept_bytes=16 * KEPT_ENTRIES)

    def solve(self, tiles: dict[Tile, bool], check_cancelled: CheckCancelled) -> Generator[SolvedTile, None, None]:
        for tile, is_retry in tiles.items():
            found, unsolved = self.tiles.known(tile, is_retry)
            if unsolved.any():  # Another worker may have finished the tile meanwhile.
                pairs = self.inputs.integers(PAIRS, self.tiles.tiling.extent(tile)[0])
                found = found.enter(unsolved, self._rows.solve(pairs[unsolved[:, 0]], check_cancelled))
            yield tile, found, dict(found.solvers)
