"""The tiles that a run has yet to hand out, and how many go into each task."""

from collections import Counter, deque

import numpy as np

from dsink.tiling import Tile

TASK_SECONDS, LONGEST_TASK_SECONDS = 2.0, 8.0
TASKS_A_SECOND = 50  # on a large cluster tasks grow longer, to keep the scheduler to about this many
MOST_TILES = 256  # in one task
ATTEMPTS = 3  # errors on one tile
DEATHS = 6  # of workers that were solving one tile, of which all but two had nothing else of this job


class TileQueue:
    def __init__(self, pending: np.ndarray) -> None:
        self._across = pending.shape[1]
        self._fresh = np.flatnonzero(pending)  # row by row, so that a task's tiles share their sources
        self._returned: deque[Tile] = deque()
        self.suspects: deque[Tile] = deque()  # raised an error, and are tried again one to a task
        # Outlived two workers. They wait for the end, so that a tile is not blamed for a spell of dying nodes.
        self.hazards: deque[Tile] = deque()
        self._attempts: Counter[Tile] = Counter()
        self._deaths: Counter[Tile] = Counter()
        self.abandoned: dict[Tile, str] = {}  # the tiles that kept failing, with the cause

    def __len__(self) -> int:
        return self.ordinary + len(self.suspects) + len(self.hazards)

    @property
    def ordinary(self) -> int:
        """The number of tiles under no suspicion."""
        return len(self._fresh) + len(self._returned)

    def take(self, rate: float, slots: int) -> list[Tile]:
        """Ordinary tiles for a thread that solves `rate` a second: seconds of work, and fewer near the end."""
        seconds = min(max(TASK_SECONDS, slots / TASKS_A_SECOND), LONGEST_TASK_SECONDS)
        count = max(1, min(int(rate * seconds), len(self) // (4 * slots), MOST_TILES))
        if self._returned:
            return [self._returned.popleft() for _ in range(min(count, len(self._returned)))]
        taken, self._fresh = self._fresh[:count], self._fresh[count:]
        return [Tile(*divmod(place, self._across)) for place in taken.tolist()]

    def give_back(self, tiles: list[Tile]) -> None:
        for tile in tiles:
            (self.hazards if self._deaths[tile] >= 2 else self._returned).append(tile)

    def note_failure(self, tiles: list[Tile], cause: str) -> None:
        self._attempts.update(tiles)
        for tile in tiles:
            if self._attempts[tile] < ATTEMPTS:
                self.suspects.append(tile)
            else:
                self.abandoned[tile] = cause

    def note_death(self, tiles: list[Tile]) -> None:
        self._deaths.update(tiles)
        for tile in tiles:
            if self._deaths[tile] < DEATHS:
                self.give_back([tile])
            else:
                self.abandoned[tile] = f"{DEATHS} workers died while solving it, perhaps for lack of memory"
