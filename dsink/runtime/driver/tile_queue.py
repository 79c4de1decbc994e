"""The tiles that a run has yet to hand out, and how many go into each task."""

from collections import Counter, deque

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

    def __init__(self, pending: np.ndarray) -> None:
        """`pending` is a mask over the grid of tiles."""
        self._across = pending.shape[1]
        self._fresh = np.flatnonzero(pending)  # Row by row, so that a task's tiles share their sources.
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

    def take(self, rate: float, threads: int) -> list[Tile]:
        """Ordinary tiles for one of a cluster's `threads` that solves `rate` of them a second, or 0 if that is unknown.

        They amount to some seconds of work, and to less near the end so that all the threads finish together.
        """
        seconds = min(max(TASK_SECONDS, threads / TASKS_PER_SECOND), MAX_TASK_SECONDS)
        wanted = int(rate * seconds) if rate else FIRST_TASK_TILES
        share = max(len(self) // (4 * threads), min(int(rate * MIN_TASK_SECONDS), len(self) // threads + 1))
        count = max(1, min(wanted, share, MAX_TASK_TILES))
        if self._returned:
            return [self._returned.popleft() for _ in range(min(count, len(self._returned)))]
        taken = self._fresh[:count]
        self._fresh = self._fresh[count:]
        return [Tile(*divmod(place, self._across)) for place in taken.tolist()]

    def give_back(self, tiles: list[Tile]) -> None:
        """Queue tiles again that were handed out and not finished."""
        for tile in tiles:
            if self._deaths[tile] >= QUARANTINE_DEATHS:
                self.quarantined.append(tile)
            else:
                self._returned.append(tile)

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
