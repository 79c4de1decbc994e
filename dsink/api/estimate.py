"""Learning what a job will take, and what other values of lam would give, from samples of its pairs."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from dsink.api.clouds import Clouds
from dsink.api.inputs import build_paired_problem, build_problem, require_list
from dsink.api.options import DeviceName, Execution, Place, as_keywords
from dsink.api.pairwise import pairwise
from dsink.api.results.estimate import Choice, Estimate
from dsink.errors import InputError, without_warnings
from dsink.problem.problem import Problem
from dsink.problem.settings import (
    DEFAULT_MAX_ITER,
    Dtype,
    Negatives,
    PairsAre,
    Settings,
    UnknownBins,
    Value,
    positive_number,
    value_for,
)
from dsink.problem.spec import DistanceSpec
from dsink.runtime.clusters.connect import connect
from dsink.runtime.clusters.gpus import device_for
from dsink.runtime.estimation.benchmark import Benchmark
from dsink.runtime.estimation.clouds import COMPARED_POINTS, forecast_clouds, subsampled
from dsink.runtime.estimation.pairs import on_listed_pairs
from dsink.runtime.estimation.quality import Quality, compare_with_exact
from dsink.runtime.estimation.sampling import middle_tile, sample_rows
from dsink.runtime.estimation.search import as_matrix, forecast_search
from dsink.runtime.estimation.time_model import Workers, copying_seconds, forecast_histograms, workers_of
from dsink.samples.clouds import CloudRows, Rows
from dsink.storage.files import files_at
from dsink.storage.manifest import Manifest
from dsink.storage.space import disk_bytes, file_count, input_bytes

DEFAULT_LAMS = (5.0, 9.0, 20.0, 50.0)


def estimate(
    x: Any,
    y: Any = None,
    *,
    cost: Any = None,
    ids: Sequence[Any] | None = None,
    y_ids: Sequence[Any] | None = None,
    negatives: Negatives = "error",
    unknown_bins: UnknownBins = "error",
    out: Place | None = None,
    value: Value | None = None,
    reg: float | None = None,
    lam: float | None = None,
    alpha: float | None = None,
    unbalanced: float | None = None,
    tol: float | None = None,
    iterations: int | None = None,
    dtype: Dtype = "float32",
    overwrite: bool = False,
    tile: int | None = None,
    max_iter: int | None = None,
    cluster: Any = None,
    workers: int | None = None,
    device: DeviceName = "auto",
    progress: bool | None = None,
    lams: Sequence[float] | None = None,
    pairs: Any = None,
    pairs_are: PairsAre | None = None,
    pairs_header: int | str | None = None,
    paired: bool = False,
    k: int | None = None,
    radius: float | None = None,
    candidates: Any = None,
) -> Estimate:
    """What `pairwise`, `paired` or `neighbors` would take with these arguments: pairs, disk, memory and time.

    The solver is timed for a few seconds on random rows. For each of several values of lam, this also finds the
    time, the gap to the exact distance, and how well the nearest neighbours agree with the exact ones. Large
    `Clouds` are timed on subsamples, and the report adds what `max_points` would save.

    Parameters
    ----------
    x, y, cost, ids, y_ids, negatives, unknown_bins
        The inputs, as for `pairwise`.
    out
        Where the store would be, for the free space there. Nothing is written to it.
    overwrite, progress
        Accepted so that a call of `pairwise` can be estimated as it is.
    value, reg, lam, alpha, unbalanced, tol, iterations, dtype
        What is computed, as for `pairwise`.
    tile, max_iter, cluster, workers, device
        How the job would run, as for `pairwise`. On a running cluster, the samples are solved on one worker.
    lams
        The values of lam to compare with the job's own: 5, 9, 20 and 50 unless given. Empty, to compare none.
    pairs, pairs_are, pairs_header
        A list of pairs, and how to read it. The estimate is then that of `dsink.paired`.
    paired
        Estimate `dsink.paired` without a list, in which x meets y row by row.
    k, radius, candidates
        With any of these, the estimate is that of `dsink.neighbors`, and `value` is `"divergence"` unless given.

    Returns
    -------
    Estimate
        The sizes and times are estimates, and so are the pairs of an exact search. The other counts are exact.

    Raises
    ------
    InputError
        An input or an argument cannot be used, or the cluster has no worker.

    Examples
    --------
    >>> import dsink
    >>> found = dsink.estimate([[1, 0, 0], [0, 0, 1], [1, 0, 1]], cost=dsink.Grid(3), lams=[50])
    >>> found.pairs
    6
    >>> [choice.lam for choice in found.choices]
    [9.0, 50.0]
    """
    search: dict[str, Any] = {"k": k, "radius": radius, "candidates": candidates}
    is_search = any(argument is not None for argument in search.values())
    is_list = paired or pairs is not None
    listing: dict[str, Any] = {"pairs": pairs, "pairs_are": pairs_are, "pairs_header": pairs_header}
    require_list(**listing)
    if is_search and is_list:
        raise InputError("k, radius and candidates describe a search, and pairs or paired a list; give only one kind")
    value = "divergence" if value is None and is_search else value_for(value, unbalanced)
    settings = Settings(
        value=value, reg=reg, lam=lam, alpha=alpha, unbalanced=unbalanced, tol=tol, iterations=iterations, dtype=dtype
    )
    settings = Settings.within(settings)
    execution = Execution(max_iter=max_iter, cluster=cluster, workers=workers, device=device).checked()
    lams = _checked_lams(lams, settings)
    room = files_at(tempfile.gettempdir() if out is None else out).room(replacing=False)
    solving_device = device_for(settings, execution.device)

    with connect(execution.cluster, execution.workers, solving_device) as connected:
        began = time.perf_counter()
        reading: dict[str, Any] = {"ids": ids, "y_ids": y_ids, "negatives": negatives, "unknown_bins": unknown_bins}
        if is_list:
            problem = build_paired_problem(x, y, cost=cost, settings=settings, tile=tile, **reading, **listing)
        else:
            problem = build_problem(x, y, cost=cost, settings=settings, tile=tile, **reading, **search)
        checking_seconds = time.perf_counter() - began
        solving_device = device_for(settings, solving_device, problem.pair_seconds * problem.tiling.pair_count)
        pool = workers_of(connected, solving_device)
        found, rows = _sampled(problem, lams, pool, solving_device, execution.max_iter or DEFAULT_MAX_ITER)

    notes = found.notes
    if found.disk_bytes > room:
        notes += ("A new store of this size does not fit in the free space; make room, or use another disk.",)
    found = replace(found, notes=notes, free_bytes=int(room) if math.isfinite(room) else None)
    return found._later_by(checking_seconds + _time_one_pair(problem, settings, rows))


def _sampled(problem: Problem, lams: list[float], pool: Workers, device: str, max_iter: int) -> tuple[Estimate, Rows]:
    """What copying the inputs, solving and storing would take, and the rows that were drawn to learn it."""
    unpruned = as_matrix(problem) if problem.wanted else problem
    sample = sample_rows(problem, unpruned.tiling.size)
    threads = min(pool.threads, pool.concurrent_tiles, unpruned.tiling.tile_count)
    benchmark = Benchmark(sample.sources, sample.targets, unpruned.tiling, device, max_iter, threads)
    specs = [problem.spec, *_specs_for_other_lams(problem.spec, lams)]
    if problem.spec.is_between_clouds:
        forecast = forecast_clouds(unpruned, specs, benchmark, pool)
        benchmark = subsampled(benchmark, COMPARED_POINTS)
    elif problem.pairs:
        forecast = forecast_histograms(problem, specs, on_listed_pairs(benchmark, problem, middle_tile(problem)), pool)
    else:
        forecast = forecast_histograms(unpruned, specs, benchmark, pool)
    search = forecast_search(problem, benchmark, pool, forecast.seconds[0]) if problem.wanted else None
    quality = Quality()
    if lams:
        quality = compare_with_exact(problem, specs, benchmark, pool.call, forecast.slowest_pair_seconds)

    share = search.seconds / forecast.seconds[0] if search else 1  # Other settings are taken to prune as well.
    choices = [
        Choice(spec.settings.lam or spec.median / spec.reg, spec.reg, share * seconds, score.gap, score.agreement)
        for spec, seconds, score in zip(specs, forecast.seconds, quality.scores, strict=False)
    ]
    notes = [*pool.notes, *forecast.notes, *quality.notes]
    if forecast.flagged:
        notes.append(f"{forecast.flagged:.1%} of the sampled pairs were flagged.")
    tiling = problem.tiling
    manifest = Manifest.of(problem, max_iter)
    value_bytes = np.dtype(problem.spec.settings.dtype).itemsize
    list_length = math.ceil(search.neighbors / tiling.shape[0]) if search else 0
    found = Estimate(
        shape=problem.shape,
        bins=problem.bins,
        pairs=search.pairs if search else tiling.pair_count,
        tiles=tiling.tile_count,
        disk_bytes=disk_bytes(manifest, list_length) + input_bytes(problem),
        memory_bytes=max(forecast.peak_bytes, search.peak_bytes if search else 0),
        matrix_bytes=search.neighbors * (value_bytes + 8) if search else math.prod(tiling.shape) * value_bytes,
        seconds=share * forecast.seconds[0],
        workers=min(pool.concurrent_tiles, tiling.grid[0] if search else tiling.tile_count),
        flagged=forecast.flagged,
        reg=problem.spec.settings.reg,
        choices=tuple(sorted(choices, key=lambda choice: choice.lam)),
        reference=quality.reference,
        notes=tuple(notes),
        files=file_count(problem),
        seconds_by_max_points={limit: share * seconds for limit, seconds in forecast.by_max_points.items()},
        matrix_seconds=forecast.seconds[0] if search else None,
    )
    return found._later_by(copying_seconds(sample)), sample.sources


def _checked_lams(given: Sequence[float] | None, settings: Settings) -> list[Any]:
    if given is None:
        return list(DEFAULT_LAMS) if settings.has_reg else []
    lams = [positive_number(lam, "each of lams") for lam in np.atleast_1d(given).tolist()]
    if lams and not settings.has_reg:
        raise InputError("this job has no reg, so there are no lams to compare; leave lams out")
    return lams


def _specs_for_other_lams(spec: DistanceSpec, lams: Sequence[float]) -> list[DistanceSpec]:
    """The job's distance at each distinct lam that is not the job's own."""
    others = []
    for lam in dict.fromkeys(lams):
        reg = spec.median / lam
        if not math.isclose(reg, spec.reg):
            others.append(replace(spec, settings=replace(spec.settings, lam=lam, reg=reg)))
    return others


def _time_one_pair(problem: Problem, settings: Settings, rows: Rows) -> float:
    """The seconds that a job of one pair takes, to store and load the cost and to start and stop its workers."""
    cost = replace(problem.labeled_cost, shape=(problem.bins,), names=None, kept=None)
    if isinstance(rows, CloudRows):
        smallest_row = Clouds([rows.clouds[0].points[:1]])
        cost = replace(cost, annotations=())  # type: ignore[call-arg]
    else:
        smallest_row = sparse.csr_array(([1.0], ([0], rows.indices[:1])), (1, problem.bins))
    began = time.perf_counter()
    with without_warnings():
        pairwise(smallest_row, cost=cost, **as_keywords(settings), workers=1, device="cpu", progress=False)
    return time.perf_counter() - began
