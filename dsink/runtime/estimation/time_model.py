"""From the timing of a sample, and the workers that a job would have, to the time of the whole job."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.system import CPU_COUNT

from dsink.errors import InputError
from dsink.problem.cluster_tables import Local, Slurm
from dsink.problem.problem import Problem
from dsink.problem.spec import DistanceSpec
from dsink.runtime.clusters.connect import ClusterChoice
from dsink.runtime.clusters.gpus import local_layout
from dsink.runtime.estimation.benchmark import Benchmark, Timing
from dsink.runtime.estimation.sampling import Sample

JOB_SECONDS = 3.0  # How long the job's own settings are timed for.
CHOICE_SECONDS = 1.0  # How long each other lam is timed for.

# Storage is not timed. These figures are assumed, and are those of a local disk.
TILE_OVERHEAD_SECONDS = 0.02  # For a tile's task, its reads and its files.
DISK_BYTES_PER_SECOND = 400e6
READS_PER_COPY = 3  # Copying the inputs into the store takes about as long as reading them this many times.


class Workers(NamedTuple):
    """The workers that a job would have, and how to time a sample like one of them."""

    concurrent_tiles: int  # How many tiles the job would solve at once.
    threads: int  # How many threads share one process or one GPU, and so must be timed together.
    call: Callable[..., Any]  # Calls a function, with its arguments, on the machine that is timed.
    notes: tuple[str, ...] = ()


class Forecast(NamedTuple):
    """What the timings say of a job. Its times are those of solving and storing every tile."""

    seconds: Sequence[float]  # For each of the distances that were timed.
    slowest_pair_seconds: float  # Among those distances, on the benchmark's rows.
    flagged: float
    peak_bytes: int
    by_max_points: Mapping[int, float] = {}
    notes: Sequence[str] = ()


def workers_of(cluster: ClusterChoice, device: str) -> Workers:
    """Count the workers of a running cluster, or those that dsink would start."""
    if isinstance(cluster, Local):
        workers, threads = local_layout(cluster.workers, device)
        if threads > 1:  # Only a worker with a GPU has several threads.
            return Workers(workers * threads, threads, operator.call)
        cores = min(workers, CPU_COUNT)
        return Workers(cores, cores, operator.call)

    if isinstance(cluster, Slurm):
        tiles_per_job = (cluster.processes or 1) if cluster.gpu else cluster.cores
        note = "Timed on this machine, not on a Slurm node, and without the wait in the queue."
        return Workers(cluster.max_jobs * tiles_per_job, 1, operator.call, (note,))

    def call_on_a_worker(function: Callable[..., Any], *arguments: Any) -> Any:
        return cluster.submit(function, *arguments, pure=False).result()

    thread_counts = cluster.nthreads().values()
    if not thread_counts:
        raise InputError("the cluster has no worker to time a sample on; start one, or estimate on this machine")
    return Workers(sum(thread_counts), min(thread_counts), call_on_a_worker)


def forecast_histograms(
    problem: Problem, specs: Sequence[DistanceSpec], benchmark: Benchmark, pool: Workers
) -> Forecast:
    """Time each of `specs`, of which the first is the job's own."""
    timings = [pool.call(benchmark.measure, specs[0], JOB_SECONDS)]
    timings += [pool.call(benchmark.measure, spec, CHOICE_SECONDS) for spec in specs[1:]]
    concurrent_tiles = min(pool.concurrent_tiles, problem.tiling.tile_count)
    seconds = [solving_seconds(problem, timing, concurrent_tiles) for timing in timings]
    return Forecast(seconds, max(timing.per_pair for timing in timings), timings[0].flagged, timings[0].peak_bytes)


def copying_seconds(sample: Sample) -> float:
    """The time to copy the job's rows into its store."""
    return READS_PER_COPY * sample.reading_seconds


def solving_seconds(problem: Problem, timing: Timing, concurrent_tiles: int) -> float:
    """The time to solve and store every tile, `concurrent_tiles` at a time."""
    tiling = problem.tiling
    tile_bytes = tiling.size * min(tiling.size, tiling.shape[1]) * np.dtype(problem.spec.settings.dtype).itemsize
    storing = TILE_OVERHEAD_SECONDS + 2 * tile_bytes / DISK_BYTES_PER_SECOND  # A tile and its mirror image.
    rows = len(problem.x) + (0 if problem.y is None else len(problem.y))
    work = tiling.tile_count * (timing.per_tile + storing) + tiling.pair_count * timing.per_pair + rows * timing.per_row
    # At the end the other workers wait for the last tile, for half of its time on average.
    waiting = work / tiling.tile_count * (1 - 1 / concurrent_tiles) / 2
    return work / concurrent_tiles + waiting
