"""A worker's side of a matrix job: the rows of some tiles, and the pairs in them that are left to solve."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from dsink.devices import Device
from dsink.problem.solver_stats import SolverStats, total_stats
from dsink.runtime.worker.known import Known
from dsink.runtime.worker.panels import Panel, PanelCache
from dsink.runtime.worker.self_terms import SelfTermCache
from dsink.runtime.worker.strips import Strip, shares_of, strips_of
from dsink.solvers.rectangle import Rectangle
from dsink.solvers.rectangle_values import RectangleValues, StartedRectangle
from dsink.solvers.values import Evaluator
from dsink.storage.matrix import Contents
from dsink.storage.records import error_entries
from dsink.storage.store import Store
from dsink.tiling import Tile

KEPT_BYTES = 2**27  # Of the panels that were used last.
GPU_PANEL_ROWS = 4096
GPU_PANEL_ENTRIES = 2**21

SolvedTile = tuple[Tile, Contents, dict[str, SolverStats]]


class StartedStrip(NamedTuple):
    strip: Strip
    rectangle: StartedRectangle
    known: Known | None
    self_term_work: list[dict[str, SolverStats]]


class MatrixContext:
    """What a worker keeps between the tiles of a matrix: the cost, recent rows, and each row's self term.

    On a CPU a panel is one side of a tile. A GPU keeps its copy of a panel for as long as this does.
    """

    def __init__(self, store: Store, device: Device) -> None:
        self.store = store
        self.tiling = store.manifest.tiling
        self.device = device
        self.evaluator = Evaluator(store.inputs.spec(), device, store.manifest.max_iter)
        self._tiles_per_panel = 1  # On a CPU, a value's bits must depend only on its tile.
        if not device.is_host:
            entries_per_row = max(store.inputs.entries_per_row(side) for side in "xy")
            rows = min(GPU_PANEL_ROWS, int(GPU_PANEL_ENTRIES / entries_per_row))
            self._tiles_per_panel = max(rows // self.tiling.size, 1)
        # A GPU's threads would otherwise each make a copy of a panel, there too.
        self._panels = PanelCache(store.inputs, self.evaluator.spec, KEPT_BYTES, reads_once=not device.is_host)
        self._self_terms = SelfTermCache(self.evaluator)

    def solve(self, tiles: dict[Tile, bool], check_cancelled: Callable[[], None]) -> Generator[SolvedTile, None, None]:
        """Each tile's contents, and the work that each solver did. `tiles` says of each whether it is a retry.

        A GPU is given its next strip before the last is read back, so that it does not wait for the host.
        """
        are_fresh = ((tile, self.store.tiles.record(tile, whole=False) is None) for tile in tiles)
        started: deque[StartedStrip] = deque()
        try:
            for strip in strips_of(are_fresh, self._tiles_per_panel):
                started.append(self._start(strip, tiles[strip.tiles[0]], check_cancelled))
                if self.device.is_host or len(started) > 1:
                    yield from self._finish(started.popleft())
            while started:
                yield from self._finish(started.popleft())
        finally:
            for unfinished in started:
                unfinished.rectangle.abandon()

    def _start(self, strip: Strip, retry: bool, check_cancelled: Callable[[], None]) -> StartedStrip:
        """A `retry` solves only what did not converge."""
        rows, columns = strip.extent(self.tiling)
        sources = self._panel_with("x", rows)
        targets = self._panel_with("x" if self.store.manifest.against_itself else "y", columns)
        known = None if strip.is_fresh else Known.of(self.store.tiles, strip.tiles[0], retry)

        work = []
        self_terms = None
        if self.evaluator.needs_self_terms:
            blocks = [(panel, self._panels.get(panel)) for panel in (sources, targets)]
            source_terms, target_terms = self._self_terms.get(blocks, check_cancelled)
            self_terms = source_terms, target_terms
            work = [terms.solvers for terms in self_terms]

        rectangle = Rectangle(
            sources=self._panels.get(sources),
            targets=self._panels.get(targets),
            rows=sources.within(rows),
            columns=targets.within(columns),
            is_triangle=self.tiling.is_triangle(strip.tiles[0]),
            only=known.unsolved if known else None,
            is_mirrored=self.tiling.mirrored,
        )
        started = StartedRectangle(self.evaluator, rectangle, self_terms, check_cancelled)
        return StartedStrip(strip, started, known, work)

    def _finish(self, started: StartedStrip) -> Iterator[SolvedTile]:
        tiles = started.strip.tiles
        found = started.rectangle.finish()
        contents = self._split(started.strip, found)
        if started.known:
            contents = [started.known.merged_with(contents[0])]
        work = total_stats([*started.self_term_work, found.solvers])
        return zip(tiles, contents, shares_of(work, [self.tiling.pairs_in(tile) for tile in tiles]), strict=True)

    def _split(self, strip: Strip, found: RectangleValues) -> list[Contents]:
        errors = error_entries(*found.flagged, found.marginal_errors)
        contents = []
        for left in range(0, len(strip.tiles) * self.tiling.size, self.tiling.size):
            right = left + self.tiling.size
            own_errors = errors[(left <= errors["column"]) & (errors["column"] < right)]
            own_errors["column"] -= left
            mirror = None if found.mirror is None else found.mirror[left:right]
            contents.append(Contents(found.values[:, left:right], found.flags[:, left:right], own_errors, mirror))
        return contents

    def _panel_with(self, side: str, rows: slice) -> Panel:
        length = self._tiles_per_panel * self.tiling.size
        start = rows.start // length * length
        return Panel(side, start, min(start + length, self.tiling.shape[side == "y"]))
