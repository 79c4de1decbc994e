"""From the timings of samples to the time of the whole job."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from dsink.kinds.new_job import NewJob
from dsink.problem.settings import Settings
from dsink.runtime.estimation.sampling import sampled, subsampled, with_settings
from dsink.runtime.estimation.timing import Timing, time_samples
from dsink.runtime.estimation.workers import Workers
from dsink.tiling import MAX_TILE

JOB_SECONDS = 3.0  # How long the job's own settings are timed for.
CHOICE_SECONDS = 1.0  # How long each alternative is timed for.
MIN_SAMPLED_ROWS = 512
SAMPLED_ENTRIES = 2**21  # A sample has at least about this many numbers, since a search gains from many rows.
LEAST_POWER = 0.5  # A search takes at least as long for each row, however many there are.
TILE_SECONDS = 0.005  # This is assumed for handing out a tile and reading its rows, which are not timed.

# Clouds are timed with at most each of these numbers of points in turn. The kernel of two samples of the last size is
# too large to keep, so a larger pair is slower only in proportion.
TIMED_SIZES = (500, 1000, 2000, 5000, 8500)
OFFERED_SIZES = (500, 1000, 2000, 5000, 20_000)
MAX_WHOLE_PLAN_SECONDS = 1.0  # Where a pair needs its whole plan, no size is timed after one that took this long.


class Forecast(NamedTuple):
    """What a job would take, and would find."""

    seconds: float  # To solve and store every tile.
    pair_seconds: float  # Of one thread, for a pair of the timed rows.
    solved: float
    stored: float
    longest: int
    flagged: float  # The share of the solved pairs.
    peak_bytes: float


class Forecaster:
    """Draws one sample of a job, and times it under the job's settings and under others."""

    def __init__(self, job: NewJob, pool: Workers, device: str) -> None:
        self._job = job
        self._pool = pool
        self._device = device
        self.workers = min(pool.concurrent_tiles, job.tiling.tile_count)
        self._threads = min(pool.threads, self.workers)
        problem = job.problem
        entries = max(rows.stats.entries * math.prod(rows.place_shape) / len(rows) for rows in problem.collections)
        filling_threads = min(job.tiling.size, MAX_TILE) * math.ceil(math.sqrt(2 * self._threads))
        side = max(MIN_SAMPLED_ROWS, int(SAMPLED_ENTRIES / max(entries, 1)), filling_threads)
        self.sample = replace(sampled(job, side), tile=job.tiling.size)
        self.largest = max(rows.stats.largest_support for rows in problem.collections)

    @property
    def compared_size(self) -> int:
        """The most points that a cloud has where other settings are timed."""
        return min(self._timings)

    def notes(self, compares: bool) -> list[str]:
        """What the report must say of clouds that were not timed whole."""
        notes = []
        if (size := max(self._timings)) < self.largest:
            notes.append(f"Time: measured on subsamples of up to {size:,} points, and scaled to the samples' sizes.")
        if compares and self.compared_size < self.largest:
            notes.append(f"The values of lam are compared on subsamples of {self.compared_size:,} points.")
        return notes

    def forecast(self, max_points: int | None = None) -> Forecast:
        """Of the job as it is, or if no cloud had more than `max_points`."""
        size = max(size for size in self._timings if size <= (max_points or self.largest))
        sample = self.sample if max_points is None else subsampled(self.sample, max_points)
        return self._carried_on(
            self._timings[size], self._job.kind.pair_seconds(sample.problem), max_points or self.largest
        )

    def by_max_points(self) -> dict[int, float]:
        sizes = OFFERED_SIZES if self._job.problem.spec.is_between_clouds else ()
        return {size: self.forecast(size).seconds for size in sizes if min(self._timings) <= size < self.largest}

    def under(self, settings: Settings) -> Forecast:
        """Of the job with other settings. Large clouds are taken to be slowed as much as the smallest timed size is."""
        size = self.compared_size
        sample = with_settings(subsampled(self.sample, size), settings)
        other = self._carried_on(self._time(sample, CHOICE_SECONDS), self._job.kind.pair_seconds(sample.problem), size)
        return other._replace(seconds=other.seconds * self.forecast().seconds / self.forecast(size).seconds)

    @cached_property
    def _timings(self) -> dict[int, list[Timing]]:
        """The timings of the job's own settings, by the most points that a sample had."""
        spec = self._job.problem.spec
        timings = {}
        for size in TIMED_SIZES if spec.is_between_clouds else [self.largest]:
            is_whole = size >= self.largest
            seconds = JOB_SECONDS * (1 + self._job.kind.prunes) if is_whole else CHOICE_SECONDS
            found = timings[min(size, self.largest)] = self._time(subsampled(self.sample, size), seconds)
            if is_whole or (spec.needs_whole_plan and found[-1].seconds > MAX_WHOLE_PLAN_SECONDS * found[-1].pairs):
                break
        return timings

    def _time(self, sample: NewJob, seconds: float) -> list[Timing]:
        return self._pool.call(time_samples, sample, self._device, self._threads, seconds)

    def _carried_on(self, timings: list[Timing], reckoned_seconds: float, size: int) -> Forecast:
        """Of the whole job, if a typical pair is reckoned to take so long and the largest row has this size."""
        job = self._job
        tiling = job.tiling
        last = timings[-1]
        earlier = next((timing for timing in reversed(timings) if 3 * timing.pairs <= last.pairs), None)

        def total(amount: Callable[[Timing], float]) -> float:
            """A search's growth between two samples goes on, as a power of the number of pairs. Others are linear."""
            power = 1.0
            if job.kind.prunes and earlier and amount(earlier) and amount(last):
                power = math.log(amount(last) / amount(earlier)) / math.log(last.pairs / earlier.pairs)
            return amount(last) * (tiling.pair_count / last.pairs) ** min(max(power, LEAST_POWER), 1)

        work = total(lambda timing: timing.seconds / timing.reckoned_seconds) * reckoned_seconds
        work += TILE_SECONDS * tiling.tile_count
        # At the end the other workers wait for the last tile, for half of its time on average.
        seconds = work / self.workers + work / tiling.tile_count * (1 - 1 / self.workers) / 2
        if job.problem.spec.is_between_clouds and size >= TIMED_SIZES[-1] and not job.problem.spec.needs_whole_plan:
            seconds = work / max(self.workers, self._pool.threads)  # Such a pair also uses the cores that have no tile.
        return Forecast(
            seconds=seconds,
            pair_seconds=last.seconds / max(last.solved, 1),
            solved=total(lambda timing: timing.solved),
            stored=total(lambda timing: timing.stored),
            longest=math.ceil(last.longest * job.problem.shape[1] / last.columns),
            flagged=min(last.flagged / max(last.solved, 1), 1),  # A search may list one failure under both rows.
            peak_bytes=last.peak_bytes + (job.problem.shape[1] - last.columns) * last.column_bytes,
        )
