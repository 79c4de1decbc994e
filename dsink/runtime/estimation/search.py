"""The time of a search. Some queries are searched among ever more candidates, and the growth is carried on."""

import math
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dsink.problem.neighborhood import Neighborhood
from dsink.problem.problem import Problem
from dsink.problem.sizing import row_sizes, tile_for
from dsink.problem.spec import DistanceSpec
from dsink.runtime.estimation.benchmark import Benchmark, Timing
from dsink.runtime.estimation.pairs import on_listed_pairs
from dsink.runtime.estimation.time_model import JOB_SECONDS, Workers, solving_seconds
from dsink.search.bounds import Bounds, RowGroup
from dsink.search.knn import BandSearch
from dsink.solvers.base import never_cancelled
from dsink.tiling import Tiling

SEARCH_SECONDS = 6.0  # No larger sample is begun after about this long.
ROUND_SECONDS = 1.0
GROWTH = 4
MIN_QUERIES = 4
MUTUAL_SHARE = 0.5  # Even where a query solves few pairs, about this share of its work serves the other row too.


class SearchSample(NamedTuple):
    """What one thread spends on each query among this many candidates, and what it finds."""

    candidates: int
    seconds: float
    bound_seconds: float  # The part of `seconds` that is in proportion to the candidates.
    solved: float
    found: float
    per_row: float  # To prepare a candidate.
    row_bytes: float
    peak_bytes: int


class SearchForecast(NamedTuple):
    """What the samples say of a whole search."""

    pairs: int  # Those that are solved.
    neighbors: int  # In all the lists.
    seconds: float
    peak_bytes: int


def as_matrix(problem: Problem) -> Problem:
    """The job that solves every pair of a search."""
    size = tile_for(problem.spec, row_sizes(problem.x), row_sizes(problem.y or problem.x))
    tiling = Tiling(problem.shape, size, mirrored=problem.tiling.halves)
    return replace(problem, tiling=tiling, wanted=None, candidates=None)


def forecast_search(problem: Problem, benchmark: Benchmark, pool: Workers, matrix_seconds: float) -> SearchForecast:
    """`matrix_seconds` is the time of all the pairs. Clouds are searched in subsamples, which give only the share."""
    wanted = problem.wanted
    assert wanted is not None
    if problem.candidates is not None:
        return _forecast_ranking(problem, benchmark, pool, matrix_seconds)
    queries, candidates = problem.shape
    is_symmetric = problem.tiling.halves
    arguments = problem.spec, wanted, problem.y is None, problem.pair_seconds, problem.tiling.size
    samples = pool.call(sample_search, benchmark, *arguments)
    earlier = samples[max(len(samples) - 2, 0)]
    last = samples[-1]
    factor = candidates / last.candidates

    def carried_on(before: float, after: float) -> float:
        """By the power of the number of candidates that leads from one to the other. It lies between 0 and 1."""
        if wanted.k is None or earlier is last or min(before, after) <= 0:
            return after * factor
        power = math.log(after / before) / math.log(last.candidates / earlier.candidates)
        return after * factor ** min(max(power, 0), 1)

    solved = carried_on(earlier.solved, last.solved)
    per_query = carried_on(earlier.seconds - earlier.bound_seconds, last.seconds - last.bound_seconds)
    if is_symmetric:
        share = solved / candidates
        solved *= 1 - share / 2  # Where few are solved, the looser limits of a first half cost what mirrors save.
        per_query *= 1 - (MUTUAL_SHARE + (1 - MUTUAL_SHARE) * share) / 2
    per_query += last.bound_seconds * factor

    all_pairs = as_matrix(problem).tiling.pair_count
    pairs = min(round(queries * solved), all_pairs)
    seconds = matrix_seconds * pairs / all_pairs
    if not problem.spec.is_between_clouds:
        timing = Timing(0, per_query / candidates, last.per_row, 0, 0)
        seconds = min(solving_seconds(problem, timing, _concurrent_tiles(problem, pool)), matrix_seconds)
    found = min(last.found * factor, wanted.k or candidates)
    peak_bytes = last.peak_bytes + (candidates - last.candidates) * last.row_bytes
    return SearchForecast(pairs, round(queries * found), seconds, round(peak_bytes))


def sample_search(
    benchmark: Benchmark,
    spec: DistanceSpec,
    wanted: Neighborhood,
    against_itself: bool,
    pair_seconds: float,
    max_queries: int,
) -> list[SearchSample]:
    """Search among ever more of the benchmark's targets, until they or the time run out."""
    available = benchmark.targets.shape[0]
    fewest = max(ROUND_SECONDS / pair_seconds / 64, GROWTH * (wanted.k or 1), 2 * MIN_QUERIES)
    steps = int(math.log(max(available / fewest, 1), GROWTH))
    samples: list[SearchSample] = []
    deadline = time.perf_counter() + SEARCH_SECONDS
    for count in (available // GROWTH**step for step in range(steps, -1, -1)):
        per_query = samples[-1].seconds * 2 if samples else count * pair_seconds
        if samples and time.perf_counter() + count * samples[-1].per_row + MIN_QUERIES * per_query > deadline:
            break
        height = int(min(max(ROUND_SECONDS / per_query, MIN_QUERIES), max_queries))
        samples.append(_search_among(benchmark, spec, wanted, against_itself, count, height))
    return samples


def _search_among(
    benchmark: Benchmark, spec: DistanceSpec, wanted: Neighborhood, against_itself: bool, count: int, height: int
) -> SearchSample:
    """Each thread searches a band of `height` queries among the first `count` targets."""
    rows = benchmark.targets[:count]
    bounds = Bounds(benchmark.evaluator(spec), max(rows.indptr[-1] / count, 1))
    is_symmetric = against_itself and spec.cost.symmetric
    height = min(height, count if against_itself else benchmark.sources.shape[0])

    def prepare(_: int) -> RowGroup:
        group = bounds.group(0, rows, True, never_cancelled)
        group, steps = bounds.among_themselves(group) if is_symmetric else (group, [])
        for step in steps:
            step()
        return group

    (group,), preparing_seconds = benchmark.time_round(prepare, range(1))

    def search(thread: int) -> tuple[float, ...]:
        start = thread % ((count if against_itself else benchmark.sources.shape[0]) // height) * height
        band = slice(start, start + height)
        if is_symmetric:
            queries = group.part(band)
        else:
            queries = bounds.group(start, benchmark.sources[band], False, never_cancelled)
        began = time.perf_counter()
        bounds.first(queries, group, slice(0, count), np.full(height, -1), never_cancelled)
        search_began = time.perf_counter()
        band_search = BandSearch(bounds, queries, wanted, never_cancelled, against_itself)
        band_search.search(group)
        seconds = time.perf_counter() - search_began
        return seconds, search_began - began, band_search.nearest.pairs_solved, band_search.nearest.lists.counts.sum()

    per_query = np.mean(benchmark.time_round(search, range(benchmark.threads))[0], axis=0) / height
    seconds, bound_seconds, solved, found = per_query.tolist()
    per_row = preparing_seconds / count
    return SearchSample(count, seconds, bound_seconds, solved, found, per_row, bounds.row_bytes, benchmark.peak_bytes)


def _forecast_ranking(problem: Problem, benchmark: Benchmark, pool: Workers, matrix_seconds: float) -> SearchForecast:
    """Every pair of given candidates is solved, so they are timed as a list is."""
    given = problem.candidates
    assert given is not None and problem.wanted is not None
    pairs = (given + given.T).nnz // 2 if problem.tiling.halves else given.nnz
    neighbors = int(np.minimum(np.diff(given.indptr), problem.wanted.k or given.shape[1]).sum())
    if problem.spec.is_between_clouds:
        return SearchForecast(pairs, neighbors, matrix_seconds * pairs / as_matrix(problem).tiling.pair_count, 0)
    first = int(np.flatnonzero(np.diff(given.indptr))[0])
    band = np.column_stack(given[first : first + problem.tiling.size].nonzero()) + np.array([first, 0])
    timing = pool.call(on_listed_pairs(benchmark, problem, band).measure, problem.spec, JOB_SECONDS)
    timing = timing._replace(per_pair=timing.per_pair * pairs / problem.tiling.pair_count)
    seconds = solving_seconds(problem, timing, _concurrent_tiles(problem, pool))
    return SearchForecast(pairs, neighbors, seconds, timing.peak_bytes)


def _concurrent_tiles(problem: Problem, pool: Workers) -> int:
    return min(pool.concurrent_tiles, problem.tiling.grid[0])
