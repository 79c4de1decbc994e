"""A worker's side of a matrix job: the rows of a tile, and the pairs in it that are left to solve."""

import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.devices import Device
from dsink.errors import DamagedStoreError
from dsink.problem.flags import Flag
from dsink.problem.solver_stats import SolverStats, total_stats
from dsink.solvers.values import Evaluator, PairValues
from dsink.storage.matrix import Contents
from dsink.storage.records import ERROR_ENTRY, error_entries
from dsink.storage.store import Store
from dsink.tiling import Tile

ROW_BLOCKS_KEPT = 4


class RowRange(NamedTuple):
    """The rows of the collection `x` or `y` that lie along one side of a tile."""

    side: str
    start: int
    stop: int


class MatrixContext:
    """What a worker keeps between the tiles of a matrix: the cost, recent rows, and each row's self term.

    A *self term* is a row's objective against itself, which a divergence subtracts.
    """

    def __init__(self, store: Store, device: Device) -> None:
        self.store = store
        self.tiling = store.manifest.tiling
        self.evaluator = Evaluator(store.inputs.spec(), device, store.manifest.max_iter)
        # The cache refers to this object weakly, so that a GPU's memory is freed as soon as the run ends.
        self._rows = lru_cache(ROW_BLOCKS_KEPT)(partial(type(self)._read_rows, weakref.proxy(self)))
        self._self_terms: dict[RowRange, PairValues] = {}

    def solve(
        self, tiles: dict[Tile, bool], check_cancelled: Callable[[], None]
    ) -> Generator[tuple[Tile, Contents, dict[str, SolverStats]], None, None]:
        """Each tile's contents, and the work that each solver did. `tiles` says of each whether it is a retry."""
        for tile, retry in tiles.items():
            yield tile, *self._solve_tile(tile, retry, check_cancelled)

    def _solve_tile(
        self, tile: Tile, retry: bool, check_cancelled: Callable[[], None]
    ) -> tuple[Contents, dict[str, SolverStats]]:
        """A `retry` solves only what did not converge."""
        rows, columns = self.tiling.extent(tile)
        sources = RowRange("x", rows.start, rows.stop)
        targets = RowRange("x" if self.store.manifest.against_itself else "y", columns.start, columns.stop)
        contents, unsolved = self._starting_point(tile, retry)

        work = []
        self_terms = None
        if self.evaluator.needs_self_terms:
            work = [self._solve_self_terms(block, check_cancelled) for block in (sources, targets)]
            self_terms = (self._self_terms[sources], self._self_terms[targets])

        source, target = np.nonzero(unsolved)
        solved = self.evaluator.solve(
            self._rows(sources), self._rows(targets), source, target, check_cancelled, self_terms
        )
        contents.distances[source, target] = solved.values
        contents.flags[source, target] = solved.flags
        errors = np.concatenate([contents.errors, error_entries(source, target, solved.marginal_errors)])
        return contents._replace(errors=errors), total_stats([*work, solved.solvers])

    def _read_rows(self, block: RowRange) -> sparse.csr_array:
        return self.evaluator.spec.rows(self.store.inputs.rows(block.side, slice(block.start, block.stop)))

    def _solve_self_terms(self, block: RowRange, check_cancelled: Callable[[], None]) -> dict[str, SolverStats]:
        """Find a block's self terms unless they are known, and return the work that it took."""
        if block in self._self_terms:
            return {}
        solved = self.evaluator.self_terms(self._rows(block), check_cancelled)
        self._self_terms[block] = solved
        return solved.solvers

    def _starting_point(self, tile: Tile, retry: bool) -> tuple[Contents, np.ndarray]:
        """What is known of a tile, from a first try or from before an extension, and a mask of the pairs to solve."""
        tiles = self.store.tiles
        unsolved = self.tiling.pairs(tile)
        distances = np.full(unsolved.shape, np.nan, tiles.layouts["distances"].dtype)
        flags = np.zeros(unsolved.shape, np.uint8)
        errors = np.empty(0, ERROR_ENTRY)
        if tiles.record(tile, whole=False):
            with suppress(DamagedStoreError):  # The whole tile is then solved again.
                old_distances = tiles.read("distances", tile, whole=False)
                old_flags = tiles.read("flags", tile, whole=False)
                old_errors = tiles.read_errors(tile)
                known = np.s_[: old_flags.shape[0], : old_flags.shape[1]]
                distances[known] = old_distances
                flags[known] = old_flags
                unsolved[known] &= retry & (old_flags == Flag.NOT_CONVERGED)
                errors = old_errors[~unsolved[old_errors["row"], old_errors["column"]]]
        return Contents(distances, flags, errors), unsolved
