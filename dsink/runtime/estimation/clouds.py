"""The time of a job on clouds. One pair may take minutes, so subsamples of growing size are timed in its place."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dsink.problem.problem import Problem
from dsink.problem.sizing import row_sizes, tile_for
from dsink.problem.spec import DistanceSpec
from dsink.runtime.estimation.benchmark import Benchmark, CloudTiming, Timing
from dsink.runtime.estimation.sampling import middle_tile
from dsink.runtime.estimation.time_model import Forecast, Workers, solving_seconds
from dsink.samples.clouds import CloudRows

# The kernel of two samples of the last size is too large to keep, so a larger pair is slower only in proportion.
TIMED_SIZES = (8, 32, 128, 512, 1024, 2048, 4096, 8500)
TIMED_POINTS = 4096  # Small samples are timed so many at a time that each side has about this many points.
MAX_TIMED_SAMPLES = 64
MAX_WHOLE_PLAN_SECONDS = 1.0  # Where a pair needs its whole plan, no size is timed after one that took this long.
COMPARED_POINTS = 512  # The values of lam are compared on subsamples of this size.
OFFERED_MAX_POINTS = (500, 1000, 2000, 5000, 20_000)
SIZE_CLASSES = 256
SIZED_PAIRS = 4096  # So many pairs of a list show the sizes of them all.


def subsampled(benchmark: Benchmark, max_points: int) -> Benchmark:
    """The benchmark with at most this many points of each sample."""
    sources, targets = (
        CloudRows([cloud.subsample(max_points, 0) for cloud in rows.clouds])
        for rows in (benchmark.sources, benchmark.targets)
    )
    return replace(benchmark, sources=sources, targets=targets)


def forecast_clouds(problem: Problem, specs: Sequence[DistanceSpec], benchmark: Benchmark, pool: Workers) -> Forecast:
    """Time the job's own distance, which is the first of `specs`, at every size, and the others at one."""

    def time_at(size: int, spec: DistanceSpec) -> CloudTiming:
        return pool.call(_of_largest(benchmark, problem, size).measure_clouds, spec)

    largest = max(rows.stats.largest_support for rows in (problem.x, problem.y) if rows is not None)
    timings: dict[int, CloudTiming] = {}
    for size in TIMED_SIZES:
        timings[size] = time_at(size, problem.spec)
        if size >= largest or (problem.spec.needs_whole_plan and timings[size].per_pair > MAX_WHOLE_PLAN_SECONDS):
            break
    compared = min(size, COMPARED_POINTS)
    pair_seconds = [timings[compared].per_pair, *(time_at(compared, spec).per_pair for spec in specs[1:])]

    listed = middle_tile(problem, SIZED_PAIRS) if problem.pairs else None

    def seconds(max_points: int, slowdown: float = 1) -> float:
        return _job_seconds(problem, listed, [*timings.values()], pool, max_points, slowdown)

    notes = []
    if size < largest:
        notes.append(f"Time: measured on subsamples of up to {size:,} points, and scaled to the samples' sizes.")
    if len(specs) > 1 and compared < largest:
        notes.append(f"The values of lam are compared on subsamples of {compared:,} points.")
    return Forecast(
        seconds=[seconds(largest, per_pair / pair_seconds[0]) for per_pair in pair_seconds],
        slowest_pair_seconds=max(pair_seconds),
        flagged=timings[size].flagged,
        peak_bytes=max(timing.peak_bytes for timing in timings.values()),
        by_max_points={limit: seconds(limit) for limit in OFFERED_MAX_POINTS if limit < largest},
        notes=notes,
    )


def _of_largest(benchmark: Benchmark, problem: Problem, size: int) -> Benchmark:
    """The benchmark on some of its largest samples, cut down to `size`. No source is a target, if that can be."""
    sources, targets = (rows[np.argsort(-np.diff(rows.indptr))] for rows in (benchmark.sources, benchmark.targets))
    if problem.y is None and sources.shape[0] > 1:
        sources = sources[::2]
        targets = targets[1::2]
    count = int(np.clip(TIMED_POINTS / size / max(problem.spec.relative_time, 1) ** 0.5, 1, MAX_TIMED_SAMPLES))
    return subsampled(replace(benchmark, sources=sources[:count], targets=targets[:count]), size)


def _job_seconds(
    problem: Problem,
    listed: np.ndarray | None,
    timings: Sequence[CloudTiming],
    pool: Workers,
    max_points: int,
    slowdown: float,
) -> float:
    """The time to solve and store every tile, if no sample had more than `max_points`. `listed` is a list's sample."""
    x_sizes = np.minimum(row_sizes(problem.x), max_points)
    y_sizes = x_sizes if problem.y is None else np.minimum(row_sizes(problem.y), max_points)
    n, x_counts = _size_classes(x_sizes)
    m, y_counts = _size_classes(y_sizes)
    per_pair = [(timing.pair_entries, timing.per_pair) for timing in timings]
    per_row = [(timing.row_entries, timing.per_row) for timing in timings]
    work = x_counts @ _interpolated(np.outer(n, m), per_pair) @ y_counts
    if problem.y is None:
        work = (work - x_counts @ _interpolated(n * n, per_pair)) / 2
    else:
        work += y_counts @ _interpolated(m * m, per_row)
    work += x_counts @ _interpolated(n * n, per_row)

    tiling = problem.tiling
    if listed is not None:
        sizes = x_sizes[listed[:, 0]], y_sizes[listed[:, 1]]
        used_rows = min(len(x_sizes) + len(problem.y or ()), 2 * tiling.pair_count)
        work = tiling.pair_count * _interpolated(np.multiply(*sizes), per_pair).mean()
        work += used_rows * _interpolated(np.square(sizes), per_row).mean()
    elif tiling.size == tile_for(problem.spec, row_sizes(problem.x), row_sizes(problem.y or problem.x)):
        tiling = replace(tiling, size=tile_for(problem.spec, x_sizes, y_sizes))
    timing = Timing(0, slowdown * work / tiling.pair_count, 0, 0, 0)
    concurrent_tiles = min(pool.concurrent_tiles, tiling.tile_count)
    seconds = solving_seconds(replace(problem, tiling=tiling), timing, concurrent_tiles)
    if n.max() * m.max() >= TIMED_SIZES[-1] ** 2 and not problem.spec.needs_whole_plan:
        # Such a pair also uses the cores of its process that have no tile.
        seconds = min(seconds, slowdown * work / max(concurrent_tiles, pool.threads))
    return float(seconds)


def _size_classes(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean size and the count of each of some groups of samples that are alike in size."""
    groups = np.array_split(np.sort(sizes), min(len(sizes), SIZE_CLASSES))
    return np.array([group.mean() for group in groups]), np.array([len(group) for group in groups])


def _interpolated(entries: np.ndarray, measured: Sequence[tuple[float, float]]) -> np.ndarray:
    """The seconds for plans of so many entries. Beyond the largest that was measured, they grow in proportion."""
    known_entries, known_seconds = np.array(sorted(measured)).T
    return np.interp(entries, known_entries, known_seconds) * np.maximum(entries / known_entries[-1], 1)
