"""Which tiles are finished, and what they took.

The completion records are the truth. The summary file caches them, so that `status` and `resume` need not read
them all, and adds what only the driver knows: the state of its run and the time that has passed.
"""

import zlib
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import msgspec
import numpy as np

from dsink.outcomes import SolverStats, total_stats
from dsink.problem.flags import Flag
from dsink.storage.lease import live_holder
from dsink.storage.losses import Losses
from dsink.storage.records import Record, TileStats
from dsink.storage.tiles import Tiles
from dsink.tiling import Tile, tiles_in

SUMMARY = "work/summary"
LOGS = "work/logs"  # Not in the root group, where Zarr would warn of a file that it does not know.

State = Literal["running", "complete", "incomplete", "failed", "cancelled"]


@dataclass(frozen=True)
class Status:
    """How far a job is, and where its time went. `dsink.status` returns one.

    The fields hold only plain values, and are the keys of `dsink status --json`. A job is cut into tiles, which are
    blocks of pairs that are solved and stored together. In a symmetric matrix, a pair and its mirror count once.

    Attributes
    ----------
    state : str
        `running`, `complete`, `failed`, `cancelled`, or `incomplete` if it stopped in any other way. A job with
        flagged pairs is still `complete`, unless a retry of them stopped early. A store that has lost files is not.
    tiles_done, tiles_total : int
        The finished tiles, and all of them.
    pairs_done, pairs_total : int
        The pairs in the finished tiles, and all of them.
    pairs_failed : int
        The finished pairs that have a flag and no value.
    failures : dict of str to int
        The number of flagged pairs for each reason.
    pairs_negative : int
        The pairs whose value is negative, which a divergence can be. An energy distance often is, and is not counted.
    rate : float or None
        Pairs a second in the latest run.
    seconds_left : float or None
        The time that a running job still needs at that rate.
    workers : int
        The workers that are solving.
    error : str or None
        The latest trouble, even if the job went on. None once the job is complete.
    workers_refused : int
        The workers that are present but get no work, for the reason in `error`.
    solvers : dict of str to dict
        The work in the finished tiles, by the solver's name: the `pairs` that it finished, their `iterations`, the
        `fallbacks` among them that a faster solver had given up, and its `seconds` summed over all threads. A retried
        pair counts once for each try. Solving each row against itself, for a divergence, adds only to `seconds`.
    settings : dict
        The arguments that decide the values, with the absolute `reg`, and `cost`, `k`, `tile` and `max_iter`.
        A search within a `radius` has that too.
    elapsed_seconds : float or None
        The wall-clock time spent solving, summed over the job's runs. None if no run recorded it.
    marginal_error_range : tuple of two floats, or None
        The smallest and the largest L1 marginal error among the pairs that did not converge.
    log : str or None
        The path or URL of the latest run's log, if that run was in the background.
    waiting_for : str or None
        Why a running job is solving nothing, in words: `workers`, or a job in Slurm's queue, for example.

    Examples
    --------
    >>> import dsink
    >>> status = dsink.pairwise([[1, 0], [1, 1]], cost=[[0, 1], [1, 0]], reg=0.5, workers=1).status()
    >>> status.state, status.pairs_done, status.settings["reg"]
    ('complete', 3, 0.5)
    >>> sum(work["pairs"] for work in status.solvers.values())
    3
    """

    state: State
    tiles_done: int
    tiles_total: int
    pairs_done: int
    pairs_total: int
    pairs_failed: int
    failures: dict[str, int] = field(default_factory=dict)
    pairs_negative: int = 0
    rate: float | None = None
    seconds_left: float | None = None
    workers: int = 0
    error: str | None = None
    workers_refused: int = 0
    solvers: dict[str, dict[str, float]] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    elapsed_seconds: float | None = None
    marginal_error_range: tuple[float, float] | None = None
    log: str | None = None
    waiting_for: str | None = None


class Activity(msgspec.Struct):
    """What the driver of the latest run last reported."""

    state: State = "incomplete"
    rate: float | None = None
    workers: int = 0
    error: str | None = None
    workers_refused: int = 0
    log: str | None = None  # The key of its log, if it is detached.
    waiting_for: str | None = None


class SavedProgress(msgspec.Struct):
    """`TileProgress` on disk. The fields are keys there."""

    job_id: str
    shape: tuple[int, int]
    done: bytes  # One bit for each place in the grid of tiles.
    stats: list[tuple[Tile, TileStats]] = msgspec.field(name="findings")
    activity: Activity
    elapsed_seconds: float | None = None
    solvers: dict[str, SolverStats] = {}
    retryable: list[tuple[Tile, dict[str, SolverStats]]] = []
    tile: int | None = None


class TileProgress:
    """Which of a job's tiles are finished, and their totals. A tile with no flagged or negative pair takes a byte."""

    def __init__(self, tiles: Tiles) -> None:
        self.tiles = tiles
        self.tiling = tiles.tiling
        self.activity = Activity()
        self.elapsed_seconds: float | None = None
        self.clear()

    def clear(self) -> None:
        """Forget every tile, so that the records can be entered afresh."""
        self.done = np.zeros(self.tiling.grid, bool)
        self.stats: dict[Tile, TileStats] = {}  # Only of the tiles whose stats are not all defaults.
        # A retry replaces a tile's record with one that includes the earlier work. So a tile that may be retried
        # keeps its own counts, which can be replaced too, and only the other tiles are added up.
        self._retryable: dict[Tile, dict[str, SolverStats]] = {}
        self._final: dict[str, SolverStats] = {}

    @classmethod
    def cached(cls, tiles: Tiles) -> "TileProgress":
        """The progress as the summary has it, which may be a moment behind. Empty if the summary is unusable."""
        progress = cls(tiles)
        try:
            summary = msgspec.json.decode(zlib.decompress(tiles.files.read(SUMMARY) or b""), type=SavedProgress)
        except (zlib.error, msgspec.DecodeError):
            return progress
        if summary.job_id != tiles.manifest.job_id:
            return progress
        progress.elapsed_seconds = summary.elapsed_seconds
        # After an extension, the summary's grid is the wrong one. The records then say all.
        if summary.shape == tiles.manifest.shape and summary.tile in (None, tiles.manifest.tile):
            bits = np.unpackbits(np.frombuffer(summary.done, np.uint8), count=progress.done.size)
            progress.done = bits.reshape(progress.done.shape).astype(bool)
            progress.stats = dict(summary.stats)
            progress.activity = summary.activity
            progress._retryable = dict(summary.retryable)
            progress._final = summary.solvers
        return progress

    def reconcile(self) -> "TileProgress":
        """Agree with the records, reading only those that the summary lacks or that a retry may have changed."""
        recorded = self.tiles.listed()
        if self._final and any(not self._is_retryable(tile) for tile in tiles_in(self.done & ~recorded)):
            self.clear()  # A record was lost, and nothing says what its tile had added to the totals.
        retryable = {tile for tile in self.stats if self._is_retryable(tile)}
        for tile in retryable.union(tiles_in(recorded != self.done)):
            self.enter(tile, self.tiles.record(tile))
        return self

    @property
    def is_finished(self) -> bool:
        return bool(self.done.sum() == self.tiling.tile_count)

    def _is_retryable(self, tile: Tile) -> bool:
        return tile in self.stats and self.stats[tile].max_iter > 0

    def enter(self, tile: Tile, record: Record | None) -> None:
        """Note that `tile` is finished with this record, or with None that it is not finished."""
        is_added = self.done[tile] and not self._is_retryable(tile)
        has_stats = record is not None and record.stats != TileStats()
        is_retryable = record is not None and record.stats.max_iter > 0
        final = self._final
        if record and not is_retryable and not is_added:
            final = total_stats([final, record.solvers])
        # Ctrl-C can arrive at any call, and the summary is then saved. So nothing is called between these changes.
        self._final = final
        self.done[tile] = record is not None
        if record is not None and has_stats:
            self.stats[tile] = record.stats
        elif tile in self.stats:
            del self.stats[tile]
        if record is not None and is_retryable:
            self._retryable[tile] = record.solvers
        elif tile in self._retryable:
            del self._retryable[tile]

    def pending(self, max_iter: int) -> np.ndarray:
        """A mask of the tiles that are unfinished, or have pairs that this `max_iter` may now solve."""
        pending = self.tiling.tiles_to_solve() & ~self.done
        for tile, stats in self.stats.items():
            pending[tile] = stats.worth_retrying(max_iter)
        return pending

    def save(self) -> None:
        """Write the summary. Needs the lease."""
        summary = SavedProgress(
            job_id=self.tiles.manifest.job_id,
            shape=self.tiles.manifest.shape,
            done=np.packbits(self.done.ravel()).tobytes(),
            stats=[*self.stats.items()],
            activity=self.activity,
            elapsed_seconds=self.elapsed_seconds,
            solvers=self._final,
            retryable=[*self._retryable.items()],
            tile=self.tiles.manifest.tile,
        )
        self.tiles.files.write(SUMMARY, zlib.compress(msgspec.json.encode(summary), 1))

    def status(self, running: bool) -> Status:
        """The job's status, given whether a run holds the store."""
        activity = self.activity
        if running and activity.state in ("failed", "cancelled"):
            # Either that run has yet to let go, or a new one has written no summary and has not failed.
            activity = Activity(log=activity.log)
        tiles_done = int(self.done.sum())
        pairs_done = self.tiling.count_pairs(self.done)

        # A retry begins with every tile finished, so only the word of its run shows that it has stopped early.
        max_iter = self.tiles.manifest.max_iter
        is_retry_due = any(stats.worth_retrying(max_iter) for stats in self.stats.values())
        state: State = "incomplete"
        if running:
            state = "running"
        elif tiles_done == self.tiling.tile_count and (activity.state == "complete" or not is_retry_due):
            state = "complete"
        elif activity.state in ("failed", "cancelled"):
            state = activity.state

        failures: Counter[str] = Counter()
        for stats in self.stats.values():
            failures.update({Flag(code).reason: count for code, count in stats.flagged.items()})
        negative = sum(stats.negative for stats in self.stats.values())
        errors = [error for stats in self.stats.values() for error in stats.marginal_error_range or ()]
        solvers = total_stats([self._final, *self._retryable.values()])
        manifest = self.tiles.manifest
        options = {
            "cost": dict(manifest.cost),
            **self.tiles.options,
            "tile": manifest.tile,
            "max_iter": manifest.max_iter,
        }
        return Status(
            state=state,
            tiles_done=tiles_done,
            tiles_total=self.tiling.tile_count,
            pairs_done=pairs_done,
            pairs_total=self.tiling.pair_count,
            pairs_failed=failures.total(),
            failures=dict(failures),
            pairs_negative=0 if manifest.settings.value == "energy" else negative,
            rate=activity.rate,
            seconds_left=(self.tiling.pair_count - pairs_done) / activity.rate if running and activity.rate else None,
            workers=activity.workers if running else 0,
            error=None if state == "complete" else activity.error,
            workers_refused=activity.workers_refused if running else 0,
            solvers={name: msgspec.structs.asdict(solvers[name]) for name in sorted(solvers)},
            settings=asdict(manifest.settings) | options,
            elapsed_seconds=self.elapsed_seconds,
            marginal_error_range=(min(errors), max(errors)) if errors else None,
            log=f"{self.tiles.files.url}/{activity.log}" if activity.log else None,
            waiting_for=activity.waiting_for if running else None,
        )


def current_status(tiles: Tiles) -> Status:
    """The job's status: from the summary while a driver keeps that fresh, and otherwise from the store's files."""
    holder = live_holder(tiles.files)
    running = holder is not None
    progress = TileProgress.cached(tiles)
    if not (running and progress.activity.state == "running"):
        progress.reconcile()
    if holder and holder.is_suspended:
        progress.activity.waiting_for = f"process {holder.pid}, which is suspended"
    if running:
        return progress.status(running)
    losses = Losses.of(tiles, progress.done, progress.stats)
    for tile in tiles_in(losses.tiles):
        progress.enter(tile, None)
    status = progress.status(running)
    if error := losses.describe():
        return replace(status, state="incomplete" if status.state == "complete" else status.state, error=error)
    return status
