"""A worker's side of a list of pairs: it reads a tile's part of the list, and gathers the rows that those name."""

from collections.abc import Callable, Generator
from itertools import pairwise

import numpy as np

from dsink.devices import Device
from dsink.problem.pairs import KEPT_LIST_ENTRIES
from dsink.problem.solver_stats import SolverStats, total_stats
from dsink.runtime.worker.known import Known
from dsink.runtime.worker.matrix import SolvedTile
from dsink.runtime.worker.panels import Panel, PanelCache
from dsink.runtime.worker.self_terms import SelfTermCache
from dsink.samples.clouds import Rows, stack_rows
from dsink.solvers.scattered import solve_scattered
from dsink.solvers.values import Evaluator, PairValues
from dsink.storage.matrix import Contents
from dsink.storage.records import error_entries
from dsink.storage.store import Store
from dsink.tiling import Tile

KEPT_BYTES = 16 * KEPT_LIST_ENTRIES
PANEL_ENTRIES = 2**18
SELF_TERM_ROWS = 256  # Of histograms, which share their set-up. Each cloud's is solved alone.


class PairsContext:
    """What a worker keeps between the tiles of a list: the cost, recent rows, and their self terms."""

    def __init__(self, store: Store, device: Device) -> None:
        self.store = store
        self.evaluator = Evaluator(store.inputs.spec(), device, store.manifest.max_iter)
        self._panels = PanelCache(store.inputs, self.evaluator.spec, KEPT_BYTES, reads_once=True)
        self._panel_rows = max(int(PANEL_ENTRIES / max(store.inputs.entries_per_row(side) for side in "xy")), 1)
        self._self_terms = SelfTermCache(self.evaluator)

    def solve(self, tiles: dict[Tile, bool], check_cancelled: Callable[[], None]) -> Generator[SolvedTile, None, None]:
        """Each tile's contents, and the work that each solver did. A retry solves only what did not converge."""
        for tile, is_retry in tiles.items():
            known = Known.of(self.store.tiles, tile, is_retry)
            places = np.flatnonzero(known.unsolved)
            if not len(places):  # Another worker has finished the tile meanwhile.
                yield tile, known.contents, {}
                continue
            pairs = self.store.inputs.pairs(self.store.tiles.tiling.extent(tile)[0])[places]
            solved = self._solve(pairs, check_cancelled)
            distances, flags, errors, _ = known.contents
            distances[places, 0] = solved.values
            flags[places, 0] = solved.flags
            errors = np.concatenate([errors, error_entries(places, np.zeros_like(places), solved.marginal_errors)])
            yield tile, Contents(distances, flags, errors), solved.solvers

    def _solve(self, pairs: np.ndarray, check_cancelled: Callable[[], None]) -> PairValues:
        against_itself = self.store.manifest.against_itself
        if against_itself and self.evaluator.stop.fixed_iterations and self.evaluator.spec.cost.symmetric:
            pairs = np.sort(pairs, axis=1)  # The value then depends on the direction, and must be the matrix's.
        used_sources, source = np.unique(pairs[:, 0], return_inverse=True)
        used_targets, target = np.unique(pairs[:, 1], return_inverse=True)
        sources, source_terms = self._gather("x", used_sources, check_cancelled)
        targets, target_terms = self._gather("x" if against_itself else "y", used_targets, check_cancelled)
        self_terms = (source_terms, target_terms) if source_terms and target_terms else None
        solved = solve_scattered(self.evaluator, sources, targets, source, target, check_cancelled, self_terms)
        work: list[dict[str, SolverStats]] = [terms.solvers for terms in self_terms or ()]
        return solved._replace(solvers=total_stats([*work, solved.solvers]))

    def _gather(
        self, side: str, positions: np.ndarray, check_cancelled: Callable[[], None]
    ) -> tuple[Rows, PairValues | None]:
        """The rows at these sorted positions, and any self terms that they need."""
        parts = []
        self_terms = []
        for start, within in _by_band(positions, self._panel_rows):
            check_cancelled()
            panel = Panel(side, start, min(start + self._panel_rows, self.store.manifest.shape[side == "y"]))
            rows = self._panels.get(panel)
            parts.append(rows[within])
            if self.evaluator.needs_self_terms:
                self_terms.append(self._self_terms_of(panel, rows, within, check_cancelled))
        return stack_rows(parts), PairValues.joined(self_terms) if self_terms else None

    def _self_terms_of(
        self, panel: Panel, rows: Rows, positions: np.ndarray, check_cancelled: Callable[[], None]
    ) -> PairValues:
        """They are solved in fixed bands, so that their bits do not depend on which tile came first."""
        step = 1 if self.store.manifest.holds_clouds else SELF_TERM_ROWS
        bands = _by_band(positions, step)
        blocks = [((panel, start), rows[start : start + step]) for start, _ in bands]
        found = self._self_terms.get(blocks, check_cancelled)
        return PairValues.joined([terms.take(within) for terms, (_, within) in zip(found, bands, strict=True)])


def _by_band(positions: np.ndarray, height: int) -> list[tuple[int, np.ndarray]]:
    """For each band of `height` rows that has some of these sorted positions, its first row and their places in it."""
    bands = positions // height
    edges = [*np.flatnonzero(np.diff(bands, prepend=-1)), len(positions)]
    return [(int(bands[start]) * height, positions[start:stop] % height) for start, stop in pairwise(edges)]
