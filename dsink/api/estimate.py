"""Learning what a job will take, and what other values of lam would give, from samples of its pairs."""

import math
import tempfile
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from rich import filesize
from scipy import sparse

from dsink.api.clouds import Clouds
from dsink.api.inputs import build_paired_problem, build_problem
from dsink.api.options import DeviceName, Execution, Place, as_keywords
from dsink.api.pairwise import pairwise
from dsink.errors import DsinkWarning, InputError
from dsink.problem.matrix import Problem
from dsink.problem.settings import DEFAULT_MAX_ITER, Dtype, Negatives, Settings, UnknownBins, Value, positive_number
from dsink.problem.spec import DistanceSpec
from dsink.runtime.clusters.connect import connect
from dsink.runtime.clusters.gpus import device_for
from dsink.runtime.estimation.benchmark import Benchmark
from dsink.runtime.estimation.clouds import COMPARED_POINTS, forecast_clouds, subsampled
from dsink.runtime.estimation.pairs import on_listed_pairs
from dsink.runtime.estimation.quality import Quality, compare_with_exact
from dsink.runtime.estimation.sampling import sample_rows
from dsink.runtime.estimation.time_model import copying_seconds, forecast_histograms, workers_of
from dsink.samples.clouds import CloudRows, Rows
from dsink.storage.files import files_at
from dsink.storage.manifest import Manifest
from dsink.storage.store import disk_bytes, file_count, input_bytes

DEFAULT_LAMS = (5.0, 9.0, 20.0, 50.0)


@dataclass(frozen=True)
class Choice:
    """What the job would be with one value of lam. `Estimate.choices` holds these.

    Attributes
    ----------
    lam
        The cost's median divided by `reg`.
    reg
        The regularisation, in the cost's units.
    seconds
        How long the job would take.
    gap
        The median of `(value - exact) / exact` over sampled pairs, where `exact` is `value="emd"`. None if the exact
        distance could not be found.
    agreement
        Among sampled rows, the share of each one's nearest tenth that the estimate's `reference` also puts there.
        None if the rows are too few, or the pairs too slow, to sample it.
    """

    lam: float
    reg: float
    seconds: float
    gap: float | None
    agreement: float | None


@dataclass(frozen=True)
class Estimate:
    """What a job will take, from `estimate`. Print it for a report.

    Attributes
    ----------
    shape
        The rows and the columns of the matrix.
    bins
        The number of bins of the cost, or of features if the samples are clouds.
    pairs
        The pairs to solve. In a symmetric matrix, a pair and its mirror image count once.
    tiles
        The tiles that those pairs are solved in.
    disk_bytes
        The most that the store takes.
    memory_bytes
        The most that this process, or on a cluster one worker, held while it solved the samples.
    matrix_bytes
        What `Result.to_numpy` needs, or `Pairs.values`.
    seconds
        The time from the call to the finished store.
    workers
        How many tiles the job would solve at once, which `seconds` assumes.
    flagged
        The share of the sampled pairs that got no value.
    reg
        The job's regularisation, in the cost's units, or None if it has none.
    choices
        What each compared lam would give, from the smallest lam to the largest.
    reference
        What agreement is measured against: the exact distance, or the largest lam where that is out of reach.
    notes
        Sentences on how the samples were taken, and on what could not be sampled.
    files
        About how many files the store has, if no pair is flagged.
    free_bytes
        The free space at `out`, or without one in the folder for temporary files. None on S3.
    seconds_by_max_points
        For `Clouds`, what `seconds` would be with each of some values of `max_points` below the largest sample's size.

    Examples
    --------
    >>> import dsink
    >>> found = dsink.estimate([[1, 0, 0], [0, 0, 1], [1, 0, 1]], cost=dsink.Grid(3), lams=[])
    >>> print(found)  # doctest: +ELLIPSIS
    pairs   6 in 1 tiles, for a 3 x 3 matrix
    disk    ...
    memory  ... to solve, 36 bytes to load the matrix
    time    ... on 1 worker
    """

    shape: tuple[int, int]
    bins: int
    pairs: int
    tiles: int
    disk_bytes: int
    memory_bytes: int
    matrix_bytes: int
    seconds: float
    workers: int
    flagged: float
    reg: float | None
    choices: tuple[Choice, ...] = ()
    reference: Literal["emd", "largest lam"] | None = None
    notes: tuple[str, ...] = ()
    files: int = 0
    free_bytes: int | None = None
    seconds_by_max_points: dict[int, float] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        workers = "1 worker" if self.workers == 1 else f"{self.workers:,} workers"
        free = "" if self.free_bytes is None else f"; {filesize.decimal(self.free_bytes)} is free"
        lines = [
            f"pairs   {self.pairs:,} in {self.tiles:,} tiles, for a {self.shape[0]:,} x {self.shape[1]:,} matrix",
            f"disk    {filesize.decimal(self.disk_bytes)} in about {self.files:,} files{free}",
            f"memory  {filesize.decimal(self.memory_bytes)} to solve, "
            f"{filesize.decimal(self.matrix_bytes)} to load the matrix",
            f"time    {_duration(self.seconds)} on {workers}",
        ]
        if self.choices:
            lines += ["", f"{'lam':>7} {'reg':>10} {'time':>10} {'gap to exact':>13} {'same neighbours':>16}"]
        for choice in self.choices:
            gap = "-" if choice.gap is None else f"{choice.gap:+.1%}"
            agreement = "-" if choice.agreement is None else f"{choice.agreement:.0%}"
            line = f"{choice.lam:7.4g} {choice.reg:10.4g} {_duration(choice.seconds):>10} {gap:>13} {agreement:>16}"
            if choice.reg == self.reg:
                line += "  <- this job"
            lines.append(line)
        if self.seconds_by_max_points:
            lines += ["", f"{'max_points':>10} {'time':>10}"]
        lines += [f"{limit:10,} {_duration(seconds):>10}" for limit, seconds in self.seconds_by_max_points.items()]
        if self.notes:
            lines += ["", *self.notes]
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """Make IPython and notebooks show the report."""
        printer.text(str(self))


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
    value: Value = "sinkhorn",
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
    paired: bool = False,
) -> Estimate:
    """What `pairwise` would take with these arguments: pairs, disk, memory and time.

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
    pairs
        A list of pairs. The estimate is then that of `dsink.paired`.
    paired
        Estimate `dsink.paired` without a list, in which row i of x meets row i of y.

    Returns
    -------
    Estimate
        The counts, which are exact, and the sizes and times, which are estimates.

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
    settings = Settings(
        value=value, reg=reg, lam=lam, alpha=alpha, unbalanced=unbalanced, tol=tol, iterations=iterations, dtype=dtype
    )
    settings = Settings.within(settings)
    execution = Execution(max_iter=max_iter, cluster=cluster, workers=workers, device=device).checked()
    lams = _checked_lams(lams, settings)
    max_iter = execution.max_iter or DEFAULT_MAX_ITER
    room = files_at(tempfile.gettempdir() if out is None else out).room(replacing=False)
    solving_device = device_for(settings, execution.device)

    with connect(execution.cluster, execution.workers, solving_device) as connected:
        began = time.perf_counter()
        if paired or pairs is not None:
            problem = build_paired_problem(x, y, pairs, cost, ids, y_ids, negatives, unknown_bins, settings, tile)
        else:
            leniency: dict[str, Any] = {"negatives": negatives, "unknown_bins": unknown_bins}
            problem = build_problem(x, y, cost=cost, ids=ids, y_ids=y_ids, settings=settings, tile=tile, **leniency)
        checking_seconds = time.perf_counter() - began
        sample = sample_rows(problem)
        tiling = problem.tiling
        solving_device = device_for(settings, solving_device, problem.pair_seconds * tiling.pair_count)
        pool = workers_of(connected, solving_device)
        concurrent_tiles = min(pool.concurrent_tiles, tiling.tile_count)
        benchmark = Benchmark(
            sample.sources, sample.targets, tiling, solving_device, max_iter, min(pool.threads, concurrent_tiles)
        )
        specs = [problem.spec, *_specs_for_other_lams(problem.spec, lams)]
        if problem.spec.is_between_clouds:
            forecast = forecast_clouds(problem, specs, benchmark, pool)
            benchmark = subsampled(benchmark, COMPARED_POINTS)
        elif problem.pairs:
            forecast = forecast_histograms(problem, specs, on_listed_pairs(benchmark, problem), pool)
        else:
            forecast = forecast_histograms(problem, specs, benchmark, pool)
        quality = Quality()
        if lams:
            quality = compare_with_exact(problem, specs, benchmark, pool.call, forecast.slowest_pair_seconds)

    starting_seconds = checking_seconds + copying_seconds(sample) + _time_one_pair(problem, settings, sample.sources)
    seconds = [starting_seconds + solving for solving in forecast.seconds]
    choices = [
        Choice(spec.settings.lam or spec.median / spec.reg, spec.reg, job_seconds, score.gap, score.agreement)
        for spec, job_seconds, score in zip(specs, seconds, quality.scores, strict=False)
    ]
    notes = [*pool.notes, *forecast.notes, *quality.notes]
    if forecast.flagged:
        notes.append(f"{forecast.flagged:.1%} of the sampled pairs were flagged.")
    needed = disk_bytes(Manifest.of(problem, max_iter)) + input_bytes(problem)
    if needed > room:
        notes.append("A new store of this size does not fit in the free space; make room, or use another disk.")
    return Estimate(
        shape=problem.shape,
        bins=problem.bins,
        pairs=tiling.pair_count,
        tiles=tiling.tile_count,
        disk_bytes=needed,
        memory_bytes=forecast.peak_bytes,
        matrix_bytes=math.prod(tiling.shape) * np.dtype(settings.dtype).itemsize,
        seconds=seconds[0],
        workers=concurrent_tiles,
        flagged=forecast.flagged,
        reg=problem.spec.settings.reg,
        choices=tuple(sorted(choices, key=lambda choice: choice.lam)),
        reference=quality.reference,
        notes=tuple(notes),
        files=file_count(problem),
        free_bytes=int(room) if math.isfinite(room) else None,
        seconds_by_max_points={limit: starting_seconds + solving for limit, solving in forecast.by_max_points.items()},
    )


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
    else:
        smallest_row = sparse.csr_array(([1.0], ([0], rows.indices[:1])), (1, problem.bins))
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=DsinkWarning):
        pairwise(smallest_row, cost=cost, **as_keywords(settings), workers=1, device="cpu", progress=False)
    return time.perf_counter() - began


def _duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:.1f} s"
