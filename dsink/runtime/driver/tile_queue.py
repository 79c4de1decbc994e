"""The tiles that a run has yet to hand out, and how many go into each task."""

import math
from collections import Counter, deque
from collections.abc import Iterable
from itertools import islice

import numpy as np

from dsink.tiling import Tile

TASK_SECONDS = 2.0
MIN_TASK_SECONDS = 0.25  # A task costs some milliseconds, and a GPU idles between two.
MAX_TASK_SECONDS = 8.0
TASKS_PER_SECOND = 50  # On a large cluster tasks grow longer, to keep the scheduler to about this many.
MAX_TASK_TILES = 256
FIRST_TASK_TILES = 32  # For a worker whose speed is unknown. A slow one soon hands most of them back.
MAX_TILE_ERRORS = 3  # Then the tile is abandoned.
MAX_WORKER_DEATHS = 6  # Then the tile is abandoned. After two it runs alone, to show that it is the cause.
QUARANTINE_DEATHS = 2


class TileQueue:
    """The waiting tiles, in three lines: the ordinary ones, the `retries` and the `quarantined`."""

    def __init__(self, pending: np.ndarray, work: np.ndarray | None = None) -> None:
        """`pending` is a mask over the grid of tiles. `work` is over the grid too, if the tiles differ in it."""
        self._across = pending.shape[1]
        self._fresh = np.flatnonzero(pending)  # Row by row, so that a task's tiles share their sources.
        self._work = np.broadcast_to(1.0, pending.shape)  # In units of a mean tile.
        if work is not None and pending.any():
            self._work = work / work[pending].mean()
            # The rows with the heaviest tiles go first, or the job could end with every worker waiting for one.
            heaviest = work.max(axis=1, where=pending, initial=0)
            self._fresh = self._fresh[np.argsort(-heaviest[self._fresh // self._across], kind="stable")]
        self._ordinary_work = float(self._work.flat[self._fresh].sum())
        self._returned: deque[Tile] = deque()
        self._errors: Counter[Tile] = Counter()
        self._deaths: Counter[Tile] = Counter()
        self.retries: deque[Tile] = deque()  # These raised an error, and are tried again one to a task.
        # Workers died while solving these. They wait for the end, so that they are not blamed for a spell of
        # dying nodes, and then each runs alone on a worker.
        self.quarantined: deque[Tile] = deque()
        self.abandoned: dict[Tile, str] = {}  # The tiles that kept failing, with the cause.

    def __len__(self) -> int:
        return self.ordinary + len(self.retries) + len(self.quarantined)

    @property
    def ordinary(self) -> int:
        """The number of tiles that are neither retries nor quarantined."""
        return len(self._fresh) + len(self._returned)

    def work_in(self, tiles: Iterable[Tile]) -> float:
        """How many mean tiles these amount to."""
        return float(sum(self._work[tile] for tile in tiles))

    def take(self, rate: float, threads: int) -> list[Tile]:
        """Ordinary tiles for one of a cluster's `threads` that solves `rate` mean tiles a second, or 0 if unknown.

        They amount to some seconds of work, and to less near the end so that all the threads finish together.
        """
        seconds = min(max(TASK_SECONDS, threads / TASKS_PER_SECOND), MAX_TASK_SECONDS)
        wanted = rate * seconds if rate else FIRST_TASK_TILES
        left = self._ordinary_work
        share = max(left / (4 * threads), min(rate * MIN_TASK_SECONDS, math.ceil(left / threads)))
        waiting = [*islice(self._returned, MAX_TASK_TILES)]
        if not waiting:
            waiting = [Tile(*divmod(place, self._across)) for place in self._fresh[:MAX_TASK_TILES].tolist()]
        totals = np.cumsum([self._work[tile] for tile in waiting])
        taken = waiting[: max(1, int(np.searchsorted(totals, min(wanted, share), side="right")))]
        if self._returned:
            for _ in taken:
                self._returned.popleft()
        else:
            self._fresh = self._fresh[len(taken) :]
        self._ordinary_work -= self.work_in(taken)
        return taken

    def give_back(self, tiles: list[Tile]) -> None:
        """Queue tiles again that were handed out and not finished."""
        for tile in tiles:
            if self._deaths[tile] >= QUARANTINE_DEATHS:
                self.quarantined.append(tile)
            else:
                self._returned.append(tile)
                self._ordinary_work += self._work[tile]

    def note_failure(self, tiles: list[Tile], cause: str) -> None:
        """Queue or abandon the tiles of a task that raised an error."""
        self._errors.update(tiles)
        for tile in tiles:
            if self._errors[tile] == 1:
                self.retries.append(tile)
            elif self._errors[tile] < MAX_TILE_ERRORS:
                self.retries.appendleft(tile)  # It goes first, so that a fault in every tile stops the job soon.
            else:
                self.abandoned[tile] = cause

    def note_death(self, tiles: list[Tile]) -> None:
        """Queue or abandon the tiles of a task whose worker died."""
        self._deaths.update(tiles)
        for tile in tiles:
            if self._deaths[tile] < MAX_WORKER_DEATHS:
                self.give_back([tile])
            else:
                self.abandoned[tile] = f"{MAX_WORKER_DEATHS} workers died while solving it, perhaps for lack of memory"
