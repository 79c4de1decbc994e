"""Solving samples of a job's pairs, on as many threads as the job would use, to learn what they cost."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil
from numba.core import event

from dsink.devices import CPU
from dsink.devices.blas import one_blas_thread
from dsink.problem.spec import DistanceSpec
from dsink.runtime.clusters.gpus import worker_device
from dsink.samples.clouds import Rows
from dsink.solvers.base import never_cancelled
from dsink.solvers.rows import renumbered
from dsink.solvers.scattered import solve_scattered
from dsink.solvers.values import Evaluator
from dsink.tiling import Tile, Tiling

MAX_ROUNDS = 8  # In a round, each thread solves one strip.
MAX_RETIMINGS = 8  # How often a round is run before it is accepted even though Numba compiled during it.
MEMORY_POLL_SECONDS = 0.02


class Timing(NamedTuple):
    """The seconds that one thread spends while the others work too, and what else the samples showed."""

    per_tile: float  # For the set-up that a tile's pairs share.
    per_pair: float
    per_row: float  # For a divergence's self terms.
    flagged: float  # The share of the sampled pairs that got no value.
    peak_bytes: int


class CloudTiming(NamedTuple):
    """The seconds that one thread spends on clouds of one size, and the mean sizes of the plans that it solved."""

    pair_entries: float
    per_pair: float
    row_entries: float
    per_row: float  # For a divergence's self term and, in a mirrored matrix, for the pair on the diagonal.
    flagged: float
    peak_bytes: int


class TimedStrip(NamedTuple):
    """The measurements of one strip: a block of random pairs that is as wide as a tile, and at most as tall."""

    height: int
    pair_seconds: float
    self_term_seconds: float
    flagged_pairs: int


@dataclass
class Benchmark:
    """Times a job's solver. `sources` and `targets` are rows drawn at random from the job, as solvers take them."""

    sources: Rows
    targets: Rows
    tiling: Tiling
    device: str
    max_iter: int
    threads: int
    listed: tuple[np.ndarray, np.ndarray] | None = None  # The source and the target of each pair, for a job's list.
    peak_bytes: int = field(default=0, init=False)

    def measure(self, spec: DistanceSpec, seconds: float) -> Timing:
        """Time ever taller strips, up to whole tiles, for about `seconds`."""
        if self.listed:
            return self._measure_listed(spec, seconds, *self.listed)
        evaluator = self.evaluator(spec)
        tile_height, width = self.tiling.tile_shape(Tile(0, 0))
        # An untimed strip first builds what the evaluator keeps from one tile to the next.
        self._on_threads(partial(self._solve_strip, evaluator, 1, min(width, 2)), [0])

        strips: list[TimedStrip] = []
        height = min(max(1, tile_height // 16), 16)
        seconds_left = seconds
        for round_number in range(MAX_ROUNDS):
            seeds = range(round_number * self.threads, (round_number + 1) * self.threads)
            new_strips, took = self.time_round(partial(self._solve_strip, evaluator, height, width), seeds)
            strips += new_strips
            seconds_left -= took
            # It takes two heights to tell a tile's set-up from its pairs, so a second, taller round runs even when
            # time is short, unless the first was very slow.
            is_first = round_number == 0
            out_of_time = took > 2 * seconds if is_first else seconds_left < took / 2
            pairs_solved = width * sum(strip.height for strip in strips)
            if out_of_time or pairs_solved >= self.tiling.pair_count:
                break
            growth = int(np.clip(seconds_left / took / 2, 2 if is_first else 1, 16))
            height = min(tile_height, height * growth)
        return _fit_timing(strips, width, self.peak_bytes)

    def _measure_listed(self, spec: DistanceSpec, seconds: float, source: np.ndarray, target: np.ndarray) -> Timing:
        """Time ever more of these pairs, up to all of them, for about `seconds`. Those of a source stay together."""
        evaluator = self.evaluator(spec)
        order = np.lexsort((target, source))

        def solve(count: int, _: int) -> tuple[float, float, float]:
            used_sources, some_source = renumbered(source[order[:count]])
            used_targets, some_target = renumbered(target[order[:count]])
            rows = self.sources[used_sources], self.targets[used_targets]
            began = time.perf_counter()
            self_terms = None
            if evaluator.needs_self_terms:
                self_terms = evaluator.self_terms(rows[0]), evaluator.self_terms(rows[1])
            pairs_began = time.perf_counter()
            flags = solve_scattered(evaluator, *rows, some_source, some_target, never_cancelled, self_terms).flags
            per_row = (pairs_began - began) / (len(used_sources) + len(used_targets))
            return (time.perf_counter() - pairs_began) / count, per_row, float(np.mean(flags > 0))

        self._on_threads(partial(solve, 1), [0])  # This builds what the evaluator keeps from one tile to the next.
        count = 1
        while True:
            measured, took = self.time_round(partial(solve, count), range(self.threads))
            if count == len(order) or took > seconds / 4:
                per_pair, per_row, flagged = np.mean(measured, axis=0).tolist()
                return Timing(0.0, per_pair, per_row, flagged, self.peak_bytes)
            count = min(count * int(np.clip(seconds / 2 / took, 2, 32)), len(order))

    def measure_clouds(self, spec: DistanceSpec) -> CloudTiming:
        """Time every source against every target, and each source against itself."""
        evaluator = self.evaluator(spec)
        n, m = (np.diff(rows.indptr) for rows in (self.sources, self.targets))
        each = np.arange(len(n))

        def solve(_: int) -> tuple[float, float, float]:
            target_terms = evaluator.self_terms(self.targets) if evaluator.needs_self_terms else None
            began = time.perf_counter()
            source_terms = evaluator.self_terms(self.sources) if evaluator.needs_self_terms else None
            if self.tiling.mirrored:
                own_terms = source_terms and (source_terms, source_terms)
                evaluator.solve(self.sources, self.sources, each, each, self_terms=own_terms)
            pairs_began = time.perf_counter()
            self_terms = (source_terms, target_terms) if source_terms and target_terms else None
            solved = evaluator.solve(self.sources, self.targets, *_every_pair(len(n), len(m)), self_terms=self_terms)
            per_pair = (time.perf_counter() - pairs_began) / len(solved.flags)
            return per_pair, (pairs_began - began) / len(n), float(np.mean(solved.flags > 0))

        per_pair, per_row, flagged = np.mean(self.time_round(solve, range(self.threads))[0], axis=0).tolist()
        return CloudTiming(n.mean() * m.mean(), per_pair, np.square(n).mean(), per_row, flagged, self.peak_bytes)

    def values(self, spec: DistanceSpec, queries: int, candidates: int) -> np.ndarray:
        """The values from the first `queries` sources to the last `candidates` targets."""
        evaluator = self.evaluator(spec)
        with one_blas_thread():
            solved = evaluator.solve(
                self.sources[:queries], self.targets[-candidates:], *_every_pair(queries, candidates)
            )
        return solved.values.reshape(queries, candidates)

    def values_within(self, seconds: float, spec: DistanceSpec, queries: int, candidates: int) -> np.ndarray:
        """What `values` gives, solved pair by pair, with NaN for the pairs that are not reached in `seconds`."""
        evaluator = self.evaluator(spec)
        targets = self.targets[-candidates:]
        deadline = np.inf

        def solve(pair: int) -> float:
            nonlocal deadline
            if time.perf_counter() > deadline:
                return np.nan
            i, j = divmod(pair, candidates)
            solved = evaluator.solve(self.sources[i : i + 1], targets[j : j + 1], *_every_pair(1, 1))
            # The clock starts after the first pair, because that one also imports POT.
            deadline = min(deadline, time.perf_counter() + seconds)
            return float(solved.values[0])

        return np.reshape(self._on_threads(solve, range(queries * candidates)), (queries, candidates))

    def evaluator(self, spec: DistanceSpec) -> Evaluator:
        device = worker_device(self.device)[0] if spec.formulation.runs_on_gpu else CPU
        return Evaluator(spec, device, self.max_iter)

    def time_round(self, work: Callable[[int], Any], seeds: range) -> tuple[list[Any], float]:
        """What `work` gives for each seed, and the seconds that they took together.

        Any call may be the first to need some solver, which Numba then compiles. Such a round is timed again.
        """
        for _ in range(MAX_RETIMINGS):
            began = time.perf_counter()
            with event.install_recorder("numba:compiler_lock") as compilations:
                results = self._on_threads(work, seeds)
            if not compilations.buffer:
                break
        return results, time.perf_counter() - began

    def _solve_strip(self, evaluator: Evaluator, height: int, width: int, seed: int) -> TimedStrip:
        rng = np.random.default_rng(seed)
        sources = self.sources[np.sort(rng.choice(self.sources.shape[0], height, replace=False))]
        targets = self.targets[np.sort(rng.choice(self.targets.shape[0], width, replace=False))]
        began = time.perf_counter()
        self_terms = None
        if evaluator.needs_self_terms:
            self_terms = (evaluator.self_terms(sources), evaluator.self_terms(targets))
        pairs_began = time.perf_counter()
        flags = evaluator.solve(sources, targets, *_every_pair(height, width), self_terms=self_terms).flags
        return TimedStrip(height, time.perf_counter() - pairs_began, pairs_began - began, int(np.count_nonzero(flags)))

    def _on_threads(self, function: Callable[[int], Any], arguments: Iterable[int]) -> list[Any]:
        """Call `function` with each argument on the threads, and meanwhile record the process's peak memory."""
        process = psutil.Process()
        with one_blas_thread(), ThreadPoolExecutor(self.threads, "dsink-estimate") as pool:
            futures = [pool.submit(function, argument) for argument in arguments]
            try:
                while True:
                    self.peak_bytes = max(self.peak_bytes, process.memory_info().rss)
                    if not wait(futures, MEMORY_POLL_SECONDS).not_done:
                        return [future.result() for future in futures]
            finally:
                pool.shutdown(cancel_futures=True)


def _fit_timing(strips: Sequence[TimedStrip], width: int, peak_bytes: int) -> Timing:
    """Fit a line to the strips' seconds against their heights. Its intercept is the set-up of a tile."""
    heights, pair_seconds, self_term_seconds, flagged_pairs = np.array(strips).T
    pairs = heights.sum() * width
    per_tile = 0.0
    if heights.min() < heights.max():
        intercept = np.polyfit(heights, pair_seconds, 1)[1]
        # Noise can put the intercept anywhere, so the pairs always keep at least a tenth of the time.
        shortest_strip_seconds = pair_seconds[heights == heights.min()].mean()
        per_tile = float(np.clip(intercept, 0, 0.9 * shortest_strip_seconds))
    per_pair = max(pair_seconds.sum() - per_tile * len(strips), 0.1 * pair_seconds.sum()) / pairs
    per_row = self_term_seconds.sum() / (heights + width).sum()
    return Timing(per_tile, float(per_pair), float(per_row), float(flagged_pairs.sum() / pairs), peak_bytes)


def _every_pair(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The source and the target of each pair in a block, row by row."""
    return np.divmod(np.arange(height * width), width)
