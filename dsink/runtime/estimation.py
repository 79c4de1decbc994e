"""Solving samples of a job's pairs, on as many threads as the job would use, to learn what they cost."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil
from numba.core import event
from scipy import sparse

from dsink.devices import CPU
from dsink.problem.spec import DistanceSpec
from dsink.runtime.clusters.gpus import worker_device
from dsink.runtime.worker.context import one_blas_thread
from dsink.solvers.values import Evaluator
from dsink.tiling import Tile, Tiling

MOST_ROUNDS = 8


class Timing(NamedTuple):
    """The seconds that one thread spends while the others work too."""

    per_tile: float  # the setting-up that a tile's pairs share
    per_pair: float
    per_row: float  # a divergence's self terms
    flagged: float  # the share of the sampled pairs that got no value
    peak_bytes: int


@dataclass
class Benchmark:
    """`sources` and `targets` are rows drawn at random from a job, as solvers take them."""

    sources: sparse.csr_array
    targets: sparse.csr_array
    tiling: Tiling
    device: str
    max_iter: int
    threads: int
    _peak: int = field(default=0, init=False)

    def pace(self, spec: DistanceSpec, seconds: float) -> Timing:
        """Time strips as wide as a tile and ever taller, up to whole tiles, for about `seconds`."""
        solver = Evaluator(spec, worker_device(self.device)[0], self.max_iter)
        full, width = self.tiling.tile_shape(Tile(0, 0))
        self._together(lambda _: self._strip(solver, 0, 1, min(width, 2)), range(1))  # builds what the solver keeps
        timings: dict[int, list[tuple[float, float, float]]] = {}
        height, solved, left = max(1, full // 16), 0, seconds
        for turn in range(MOST_ROUNDS):
            places = range(turn * self.threads, (turn + 1) * self.threads)
            strips, took = self._round(partial(self._strip, solver, height=height, width=width), places)
            timings.setdefault(height, []).extend(strips)
            left -= took
            solved += height * width * self.threads
            if (left < took / 2 and (turn or took > 2 * seconds)) or solved >= self.tiling.pair_count:
                break
            # The second size is needed even if it is late, to tell the setting-up from the pairs.
            height = min(full, height * int(np.clip(left / took / 2, 1 if turn else 2, 16)))
        return self._fitted(timings, width)

    def _round(self, work: Callable[[int], Any], places: range) -> tuple[list[Any], float]:
        """The results and the seconds taken. Any strip may be the first to need a solver, which then compiles."""
        for _ in range(MOST_ROUNDS):
            began = time.perf_counter()
            with event.install_recorder("numba:compiler_lock") as compiling:
                results = self._together(work, places)
            if not compiling.buffer:
                break
        return results, time.perf_counter() - began

    def _fitted(self, timings: dict[int, list[tuple[float, float, float]]], width: int) -> Timing:
        heights = np.array([height for height, strips in timings.items() for _ in strips])
        solving, own, flagged = np.concatenate([*timings.values()]).T
        least = solving[heights == heights.min()].mean()
        shared = 0.0 if len(timings) == 1 else float(np.clip(np.polyfit(heights, solving, 1)[1], 0, 0.9 * least))
        per_pair = max(solving.sum() - shared * len(solving), 0.1 * solving.sum()) / (heights.sum() * width)
        per_row = own.sum() / (heights + width).sum()
        return Timing(shared, float(per_pair), float(per_row), float(flagged.sum() / heights.sum() / width), self._peak)

    def _strip(self, solver: Evaluator, place: int, height: int, width: int) -> tuple[float, float, float]:
        """The seconds for a strip's pairs and for its self terms, and how many pairs were flagged."""
        draw = np.random.default_rng(place)
        sources, targets = (
            rows[np.sort(draw.choice(rows.shape[0], count, replace=False))]
            for rows, count in ((self.sources, height), (self.targets, width))
        )
        began = time.perf_counter()
        own = (solver.self_terms(sources), solver.self_terms(targets)) if solver.needs_self_terms else None
        middle = time.perf_counter()
        flags = solver.solve(sources, targets, *_every_pair(height, width), self_terms=own).flags
        return time.perf_counter() - middle, middle - began, int(np.count_nonzero(flags))

    def values(self, spec: DistanceSpec, queries: int, candidates: int, seconds: float = np.inf) -> np.ndarray:
        """From the first sources to the last targets. With a time limit, NaN for the pairs not reached."""
        device = CPU if spec.settings.value == "emd" else worker_device(self.device)[0]
        solver, deadline = Evaluator(spec, device, self.max_iter), np.inf
        sources, targets = self.sources[:queries], self.targets[-candidates:]
        if seconds == np.inf:
            with one_blas_thread():
                return solver.solve(sources, targets, *_every_pair(queries, candidates)).values.reshape(queries, -1)

        def solve(place: int) -> float:
            nonlocal deadline
            if time.perf_counter() > deadline:
                return np.nan
            i, j = divmod(place, candidates)
            solved = solver.solve(sources[i : i + 1], targets[j : j + 1], *_every_pair(1, 1))
            deadline = min(deadline, time.perf_counter() + seconds)  # from the first pair on, which imports POT
            return float(solved.values[0])

        return np.reshape(self._together(solve, range(queries * candidates)), (queries, candidates))

    def _together(self, work: Callable[[int], Any], places: Iterable[int]) -> list[Any]:
        """Do each piece of work on the threads, and watch the process's memory meanwhile."""
        with one_blas_thread(), ThreadPoolExecutor(self.threads, "dsink-trial") as pool:
            futures, process = [pool.submit(work, place) for place in places], psutil.Process()
            try:
                while True:
                    self._peak = max(self._peak, process.memory_info().rss)
                    if not wait(futures, 0.02).not_done:
                        return [future.result() for future in futures]
            finally:
                pool.shutdown(cancel_futures=True)


def _every_pair(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The source and the target of each pair in a block, row by row."""
    return np.divmod(np.arange(height * width), width)
