"""Timing ever larger samples of a job, with the job's own solver and writer, on as many threads as it would use."""

import math
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import psutil
from numba.core import event

from dsink.kinds.new_job import NewJob
from dsink.runtime.clusters.gpus import worker_device
from dsink.runtime.current import worker_memory
from dsink.runtime.estimation.sampling import sampled
from dsink.runtime.task import solve_and_write
from dsink.solvers.base import never_cancelled
from dsink.solvers.evaluator import Evaluator
from dsink.storage.files import files_at
from dsink.storage.records import TileStats
from dsink.tiling import Tile, tiles_in

FIRST_SIDE = 2
MAX_GROWTH = 4.0  # Each sample's side is at most this many times the last one's.
MIN_GROWTH = 1.25
MAX_RETIMINGS = 8  # How often a sample is run before it is accepted even though Numba compiled during it.
TASKS_PER_THREAD = 2
MEMORY_POLL_SECONDS = 0.02


class Timing(NamedTuple):
    """What one sample took."""

    pairs: int  # All that it has, whether or not they were solved.
    seconds: float  # Summed over the threads.
    reckoned_seconds: float  # What `NewJob.pair_seconds` says of one pair, by which larger rows are scaled.
    solved: int  # In a search, the pairs that no bound ruled out.
    stored: int  # The values that it keeps.
    longest: int  # The longest list of a search within a radius.
    flagged: int
    peak_bytes: float
    columns: int
    column_bytes: float  # The memory that each further row of y would take.


def time_samples(job: NewJob, device: str, threads: int, seconds: float) -> list[Timing]:
    """Run ever larger samples of a job that is in memory and has its `tile`, for about `seconds` in all."""
    problem = job.problem
    evaluator = Evaluator(problem.spec, worker_device(device)[0], job.max_iter, against_itself=problem.y is None)
    timings: list[Timing] = []
    side = FIRST_SIDE
    while True:
        sample = _tiled_for(sampled(job, side), threads)
        last = timings[-1] if timings else None
        if last and last.pairs == sample.tiling.pair_count and last.reckoned_seconds == sample.pair_seconds:
            return timings  # The last sample was the whole job.
        # Any sample may be the first to need some solver, which Numba then compiles. It is then timed again.
        for _ in range(MAX_RETIMINGS):
            began = time.perf_counter()
            with event.install_recorder("numba:compiler_lock") as compilations, tempfile.TemporaryDirectory() as folder:
                timing = time_job(sample, evaluator, threads, folder)
            if not compilations.buffer:
                break
        timings.append(timing)
        took = time.perf_counter() - began
        seconds -= took
        growth = min(math.sqrt(max(seconds, 0) / took), MAX_GROWTH)
        if growth < MIN_GROWTH:
            return timings
        side = math.ceil(side * growth)


def time_job(job: NewJob, evaluator: Evaluator, threads: int, folder: str) -> Timing:
    """Solve every tile of a job that is in memory, and write it to a `folder` that is thrown away."""
    arrays = {path: np.concatenate([*array.blocks()]) for path, array in job.inputs.arrays.items()}
    tiles = job.store_at(files_at(folder)).tiles
    solver = job.kind.tile_solver()(job.problem.held()._replace(arrays=arrays), evaluator, tiles, worker_memory())
    stats: list[TileStats] = []

    def run_task(some: list[Tile]) -> float:
        began = time.perf_counter()
        records = solve_and_write(solver, dict.fromkeys(some, False), tiles.write, never_cancelled, math.inf)
        stats.extend(record.stats for record in records.values())
        return time.perf_counter() - began

    every_tile = [*tiles_in(tiles.tiling.tiles_to_solve())]
    step = math.ceil(len(every_tile) / (TASKS_PER_THREAD * threads))
    process = psutil.Process()
    peak_bytes = process.memory_info().rss
    with ThreadPoolExecutor(threads, "dsink-estimate") as pool:
        tasks = [pool.submit(run_task, every_tile[at : at + step]) for at in range(0, len(every_tile), step)]
        try:
            while wait(tasks, MEMORY_POLL_SECONDS).not_done:
                peak_bytes = max(peak_bytes, process.memory_info().rss)
        finally:
            pool.shutdown(cancel_futures=True)
    pairs = tiles.tiling.pair_count
    return Timing(
        pairs=pairs,
        seconds=sum(task.result() for task in tasks),
        reckoned_seconds=job.pair_seconds,
        solved=sum(each.solved for each in stats) if job.kind.prunes else pairs,
        stored=sum(len(tiles.pairs(tile, flagged=False).rows) for tile in every_tile) if job.kind.prunes else pairs,
        longest=max(each.longest for each in stats),
        flagged=sum(sum(each.flagged.values()) for each in stats),
        peak_bytes=peak_bytes,
        columns=job.problem.shape[1],
        column_bytes=solver.row_bytes,
    )


def _tiled_for(sample: NewJob, threads: int) -> NewJob:
    """The sample in tiles as near to the job's own as leave one for each thread."""
    tile = min(sample.tiling.size, max(sample.tiling.shape))
    while tile > 1 and replace(sample.tiling, size=tile).tile_count < threads:
        tile = math.ceil(tile / 2)
    return replace(sample, tile=tile)
