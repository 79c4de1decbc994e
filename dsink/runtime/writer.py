"""Writing a task's tiles on a second thread, so that the solver does not wait for the disk."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from dsink.storage.records import Record, Solved
from dsink.tiling import Tile

GATHER_SECONDS = 0.1  # A solved tile waits this long for others, because syncing them together costs half as much.
GROUP_BYTES = 2**24
MAX_GROUP_TILES = 64


class TileWriter:
    """Writes tiles in groups. It holds the group that it is writing, and at most one more.

    Leaving its block waits until every tile that was added is written, and raises any error of the writes.
    """

    def __init__(self, write: Callable[[list[Solved]], dict[Tile, Record]], tile_bytes: int) -> None:
        self._write = write
        self._group_size = min(max(GROUP_BYTES // tile_bytes, 1), MAX_GROUP_TILES)
        self._waiting: list[Solved] = []
        self._changed = threading.Condition()
        self._closed = False  # No more tiles will be added, or the writes have failed.
        self._thread = ThreadPoolExecutor(1, "dsink-writer")
        self.finished: dict[Tile, Record] = {}

    def __enter__(self) -> "TileWriter":
        self._writing = self._thread.submit(self._write_groups)
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
        self._thread.shutdown()
        self._writing.result()

    def add(self, solved: Solved) -> None:
        """Queue a tile. If that fills a group, wait until its turn has come."""
        with self._changed:
            self._waiting.append(solved)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or not self._is_full())
            has_failed = self._closed
        if has_failed:
            self._writing.result()

    def _is_full(self) -> bool:
        return len(self._waiting) >= self._group_size

    def _close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _write_groups(self) -> None:
        try:
            while group := self._next_group():
                self.finished |= self._write(group)
                group.clear()  # The tiles are freed now, and not when the next group comes.
        finally:
            self._close()

    def _next_group(self) -> list[Solved]:
        """The tiles to write next, or none once all are written."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._waiting)
            self._changed.wait_for(lambda: self._closed or self._is_full(), GATHER_SECONDS)
            group = self._waiting
            self._waiting = []
            self._changed.notify_all()
        return group
