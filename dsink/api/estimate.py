"""Learning what a job will take, and what other values of lam would give, from samples of its pairs."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dsink.api.new_jobs import KindReader, list_kind, matrix_kind, permutation_kind, read_job, require_list, search_kind
from dsink.api.options import DeviceName, Place
from dsink.api.results.estimate import Choice, Estimate
from dsink.api.run import running
from dsink.errors import InputError, without_warnings
from dsink.kinds.matrix.kind import WholeMatrix
from dsink.kinds.neighbors.kind import NeighborSearch
from dsink.kinds.new_job import NewJob
from dsink.kinds.pairs.kind import ListOfPairs
from dsink.kinds.permutations.kind import Permutations
from dsink.kinds.permutations.tiles import STATISTICS
from dsink.problem.cluster_tables import Local
from dsink.problem.pairs import ListedPairs
from dsink.problem.settings import Dtype, Negatives, PairsAre, Settings, UnknownBins, Value, positive_number
from dsink.runtime.clusters.gpus import device_for
from dsink.runtime.estimation.forecast import Forecaster
from dsink.runtime.estimation.noise import MAX_POINTS, Noise, advice_on, measure_noise
from dsink.runtime.estimation.quality import Quality, compare_with_exact
from dsink.runtime.estimation.sampling import sampled, subsampled
from dsink.runtime.estimation.workers import Workers, workers_of
from dsink.storage.claiming import claim
from dsink.storage.files import Files, files_at
from dsink.storage.space import file_count, input_bytes

READS_PER_COPY = 3  # Copying the inputs into the store takes about as long as reading them this many times.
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
    extra_mass: float | None = None,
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
    permutations: int | None = None,
) -> Estimate:
    """What a job would take with these arguments: pairs, disk, memory and time. They are those of `pairwise`.

    Small jobs on random rows are run for a few seconds. For each of several values of lam, this also finds the
    time, the gap to the exact distance, and how well the nearest neighbours agree with the exact ones. Large
    `Clouds` are timed on subsamples, and the report adds what `max_points` would save. It also shows how much of
    the value between two clouds is the noise of finite samples.

    Parameters
    ----------
    x, y, cost, ids, y_ids, negatives, unknown_bins
        The inputs, as for `pairwise`.
    out
        Where the store would be, for the free space there. Nothing is written to it.
    overwrite, progress
        Accepted so that a call of `pairwise` can be estimated as it is.
    value, reg, lam, alpha, unbalanced, extra_mass, tol, iterations, dtype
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
    permutations
        With this, it is that of `dsink.permutation_test`, and `value` is `"energy"` unless given.

    Returns
    -------
    Estimate
        The sizes and times are estimates, and so are the pairs of a search. The other counts are exact.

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
    arguments = {**locals()}
    is_search = any(argument is not None for argument in (k, radius, candidates))
    is_list = paired or pairs is not None
    require_list(arguments)
    kinds: list[tuple[bool, KindReader, Value | None]]
    kinds = [
        (is_search, search_kind, "divergence"),
        (is_list, list_kind, None),
        (permutations is not None, permutation_kind, "energy"),
    ]
    (read_kind, default_value), *others = [kind[1:] for kind in kinds if kind[0]] or [(matrix_kind, None)]
    if others:
        raise InputError(
            "k, radius and candidates describe a search, pairs or paired a list, and permutations a test; give only "
            "one kind"
        )
    arguments["value"] = default_value if value is None else value
    settings = Settings.among(arguments)
    lams = _checked_lams(lams, settings)
    files = files_at(tempfile.gettempdir() if out is None else out)

    with running(arguments) as runner:
        began = time.perf_counter()
        job = read_job(read_kind, arguments)
        checking_seconds = time.perf_counter() - began
        chosen = device_for(settings, runner.execution.device, job.pair_seconds * job.tiling.pair_count)
        return _estimate_of(job, lams, workers_of(runner.cluster, chosen), chosen, files)._later_by(checking_seconds)


def _estimate_of(job: NewJob, lams: list[float], pool: Workers, device: str, files: Files) -> Estimate:
    """What copying the inputs, solving and storing would take."""
    problem = job.problem
    began = time.perf_counter()
    forecaster = Forecaster(_as_timed(job), pool, device)
    copying_seconds = READS_PER_COPY * (time.perf_counter() - began)
    forecast = forecaster.forecast()
    choices, quality = _compare_lams(forecaster, lams, pool, device) if lams else ([], Quality())

    tiles = job.store_at(files).tiles
    value_bytes = np.dtype(problem.spec.settings.dtype).itemsize
    result_bytes = math.prod(job.tiling.shape) * value_bytes
    disk_bytes = tiles.disk_bytes()
    matrix_seconds = None
    if isinstance(job.kind, NeighborSearch):
        rows, columns = problem.shape
        list_length = min(forecast.stored / rows, job.kind.wanted.k or columns)
        result_bytes = round(rows * list_length) * (value_bytes + 8)  # Each neighbour also has an int64 index.
        given = job.kind.candidates
        longest = forecast.longest if given is None else int(np.diff(given.indptr).max())
        disk_bytes = job.kind.tiles(files, job.manifest).disk_bytes(min(longest, job.kind.wanted.k or columns))
        matrix_seconds = Forecaster(replace(job, kind=WholeMatrix(), tile=None), pool, device).forecast().seconds
    elif isinstance(job.kind, Permutations):
        result_bytes += 8 * len(STATISTICS) * len(problem.x)  # The statistics are float64.
    disk_bytes += input_bytes(job.inputs)
    room = files.room(replacing=False)

    noise = Noise()
    if problem.spec.is_between_clouds:
        noise = pool.call(measure_noise, subsampled(forecaster.sample, MAX_POINTS), device)

    notes = [*pool.notes, *forecaster.notes(compares=len(choices) > 1), *quality.notes]
    if noise.between_halves is not None and forecaster.largest > MAX_POINTS:
        notes.append(f"Noise: measured on subsamples of {MAX_POINTS:,} points.")
    if not isinstance(job.kind, Permutations):
        notes += advice_on(noise, problem.spec.settings.value)
    if forecast.flagged:
        notes.append(f"{forecast.flagged:.1%} of the sampled pairs were flagged.")
    if disk_bytes > room:
        notes.append("A new store of this size does not fit in the free space; make room, or use another disk.")
    found = Estimate(
        shape=problem.shape,
        bins=problem.bins,
        pairs=round(forecast.solved),
        tiles=job.tiling.tile_count,
        disk_bytes=disk_bytes,
        memory_bytes=round(forecast.peak_bytes),
        matrix_bytes=result_bytes,
        seconds=forecast.seconds,
        workers=forecaster.workers,
        flagged=forecast.flagged,
        reg=problem.spec.settings.reg,
        choices=tuple(sorted(choices, key=lambda choice: choice.lam)),
        reference=quality.reference,
        notes=tuple(notes),
        files=file_count(tiles, job.inputs),
        free_bytes=int(room) if math.isfinite(room) else None,
        seconds_by_max_points=forecaster.by_max_points(),
        matrix_seconds=matrix_seconds,
        kind=job.kind.name,
        **noise._asdict(),
    )
    return found._later_by(copying_seconds + _time_one_pair(forecaster.sample))


def _as_timed(job: NewJob) -> NewJob:
    """A search among given candidates solves each of them, so it is timed as a list of those pairs."""
    if not isinstance(job.kind, NeighborSearch) or job.kind.candidates is None:
        return job
    pairs = np.column_stack(job.kind.candidates.nonzero())
    return replace(job, kind=ListOfPairs(ListedPairs.held(pairs)), tile=math.ceil(len(pairs) / job.tiling.tile_count))


def _compare_lams(
    forecaster: Forecaster, lams: list[float], pool: Workers, device: str
) -> tuple[list[Choice], Quality]:
    """The job's own lam, and then each distinct other one."""
    spec = forecaster.sample.problem.spec
    regs = {lam: spec.median / lam for lam in lams if not math.isclose(spec.median / lam, spec.reg)}
    compared = [spec.settings, *(replace(spec.settings, lam=lam, reg=reg) for lam, reg in regs.items())]
    forecasts = [forecaster.forecast(), *map(forecaster.under, compared[1:])]
    slowest = max(forecast.pair_seconds for forecast in [forecaster.forecast(forecaster.compared_size), *forecasts[1:]])
    quality = compare_with_exact(
        subsampled(forecaster.sample, forecaster.compared_size), compared, pool, device, slowest
    )
    regs = {spec.settings.lam or spec.median / spec.reg: spec.reg} | regs
    rows = zip(regs.items(), forecasts, quality.scores, strict=True)
    return [Choice(lam, reg, forecast.seconds, *score) for (lam, reg), forecast, score in rows], quality


def _checked_lams(given: Sequence[float] | None, settings: Settings) -> list[Any]:
    if given is None:
        return list(DEFAULT_LAMS) if settings.has_reg else []
    lams = [positive_number(lam, "each of lams") for lam in np.atleast_1d(given).tolist()]
    if lams and not settings.has_reg:
        raise InputError("this job has no reg, so there are no lams to compare; leave lams out")
    return lams


def _time_one_pair(sample: NewJob) -> float:
    """The seconds that a job of one small pair takes, to store and load the cost and to start and stop its workers."""
    job = replace(subsampled(sampled(sample, 1), 1), kind=WholeMatrix(), tile=None)
    execution = {"cluster": Local(workers=1), "workers": None, "device": "cpu", "max_iter": None, "progress": False}
    began = time.perf_counter()
    with (
        without_warnings(),
        tempfile.TemporaryDirectory() as folder,
        running(execution) as runner,
        claim(job.store_at(files_at(folder)), job.inputs, overwrite=False) as (store, token),
    ):
        runner.finish(store, token)
    return time.perf_counter() - began
