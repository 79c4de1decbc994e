"""Which tiles are finished. The summary file is only a cache of what the completion records say."""

import re
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import msgspec
import numpy as np

from dsink.problem.flags import Flag
from dsink.storage.lease import live_holder
from dsink.storage.records import RECORDS, Tiles, TileStats
from dsink.tiling import Tile

SUMMARY = "work/summary"

State = Literal["running", "complete", "incomplete", "failed", "cancelled"]


@dataclass(frozen=True)
class Status:
    """How far a job is. A mirrored pair counts once, and a job with flagged pairs is still `complete`."""

    state: State
    tiles_done: int
    tiles_total: int
    pairs_done: int
    pairs_total: int
    pairs_failed: int
    failures: dict[str, int] = field(default_factory=dict)  # flagged pairs, by reason
    pairs_negative: int = 0
    rate: float | None = None  # pairs a second in the latest run
    seconds_left: float | None = None
    workers: int = 0
    error: str | None = None
    workers_refused: int = 0  # present but given no work, for the reason in `error`


class Activity(msgspec.Struct):
    """What the latest run last said of itself."""

    state: State = "incomplete"
    rate: float | None = None
    workers: int = 0
    error: str | None = None
    workers_refused: int = 0


class Summary(msgspec.Struct):
    job_id: str
    shape: tuple[int, int]
    done: bytes  # one bit for each place in the grid of tiles
    findings: list[tuple[Tile, TileStats]]
    activity: Activity


class TileProgress:
    def __init__(self, tiles: Tiles) -> None:
        self.tiles, self.tiling = tiles, tiles.tiling
        self.done = np.zeros(self.tiling.grid, bool)
        self.findings: dict[Tile, TileStats] = {}  # only of the tiles that have any
        self.activity = Activity()

    @classmethod
    def cached(cls, tiles: Tiles) -> "TileProgress":
        """As the summary has it, which may be a moment behind. Empty if the summary is unusable."""
        ledger = cls(tiles)
        try:
            summary = msgspec.json.decode(zlib.decompress(tiles.files.read(SUMMARY) or b""), type=Summary)
        except (zlib.error, msgspec.DecodeError):
            return ledger
        if (summary.job_id, summary.shape) == (tiles.manifest.job_id, tiles.manifest.shape):
            bits = np.unpackbits(np.frombuffer(summary.done, np.uint8), count=ledger.done.size)
            ledger.done = bits.reshape(ledger.done.shape).astype(bool)
            ledger.findings, ledger.activity = dict(summary.findings), summary.activity
        return ledger

    def reconcile(self) -> "TileProgress":
        """Agree with the records, reading only those that the summary lacks or that a retry may have changed."""
        listed, (down, across) = np.zeros_like(self.done), self.tiling.grid
        for name in self.tiles.files.names(RECORDS):
            if (match := re.fullmatch(r"(\d+)\.(\d+)", name)) and int(match[1]) < down and int(match[2]) < across:
                listed[int(match[1]), int(match[2])] = True
        doubtful = {Tile(*place) for place in np.argwhere((listed & self.tiling.solved_tiles()) != self.done).tolist()}
        for tile in doubtful | {tile for tile, findings in self.findings.items() if findings.max_iter}:
            record = self.tiles.record(tile)
            self.enter(tile, record.findings if record else None)
        return self

    def enter(self, tile: Tile, findings: TileStats | None) -> None:
        """Note that `tile` is finished, or with None that it is not."""
        self.done[tile] = findings is not None
        if findings is None or findings == TileStats():
            self.findings.pop(tile, None)
        else:
            self.findings[tile] = findings

    def pending(self, max_iter: int) -> np.ndarray:
        """A mask of the tiles that are unfinished, or have pairs that this `max_iter` may now solve."""
        pending = self.tiling.solved_tiles() & ~self.done
        for tile, findings in self.findings.items():
            pending[tile] = findings.worth_retrying(max_iter)
        return pending

    def save(self) -> None:
        manifest, bits = self.tiles.manifest, np.packbits(self.done).tobytes()
        summary = Summary(manifest.job_id, manifest.shape, bits, [*self.findings.items()], self.activity)
        self.tiles.files.write(SUMMARY, zlib.compress(msgspec.json.encode(summary), 1))

    def status(self, running: bool) -> Status:
        tiles_done, pairs_done = int(self.done.sum()), self.tiling.count_pairs(self.done)
        # A run that has not yet spoken is not described by the one before it.
        activity = Activity() if running and self.activity.state in ("failed", "cancelled") else self.activity
        failures: Counter[str] = Counter()
        for findings in self.findings.values():
            failures.update({Flag(code).reason: count for code, count in findings.flagged.items()})
        state: State = activity.state if activity.state in ("failed", "cancelled") else "incomplete"
        if running or tiles_done == self.tiling.tile_count:
            state = "running" if running else "complete"
        return Status(
            state=state,
            tiles_done=tiles_done,
            tiles_total=self.tiling.tile_count,
            pairs_done=pairs_done,
            pairs_total=self.tiling.pair_count,
            pairs_failed=failures.total(),
            failures=dict(failures),
            pairs_negative=sum(findings.negative for findings in self.findings.values()),
            rate=activity.rate,
            seconds_left=(self.tiling.pair_count - pairs_done) / activity.rate if running and activity.rate else None,
            workers=activity.workers if running else 0,
            error=None if state == "complete" else activity.error,
            workers_refused=activity.workers_refused if running else 0,
        )


def current_status(tiles: Tiles) -> Status:
    running = live_holder(tiles.files) is not None
    ledger = TileProgress.cached(tiles)
    state = ledger.activity.state
    # Listing the records takes a request for each thousand on S3, so there a run's last word is taken too.
    trusted = running if state == "running" else tiles.files.is_remote and state != "incomplete"
    return (ledger if trusted else ledger.reconcile()).status(running)
