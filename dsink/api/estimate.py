"""Learning what a job will take, and what each lam would give, from samples of its pairs."""

import math
import operator
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from dask.system import CPU_COUNT
from scipy import sparse

from dsink.api.forecast import Choice, Estimate
from dsink.api.inputs import build_problem
from dsink.api.options import Execution, MatrixRequest, as_keywords, takes
from dsink.api.pairwise import pairwise
from dsink.devices import cards_for
from dsink.errors import DsinkWarning, InputError
from dsink.problem.clusters import Local, Slurm
from dsink.problem.matrix import Problem
from dsink.problem.settings import DEFAULT_MAX_ITER, Settings, positive_number
from dsink.problem.spec import DistanceSpec
from dsink.runtime.clusters import connect as clusters
from dsink.runtime.clusters.gpus import device_for, local_layout
from dsink.runtime.estimation import Benchmark, Timing
from dsink.samples.histograms import Histograms
from dsink.storage.manifest import Manifest
from dsink.storage.store import disk_bytes, input_bytes

DEFAULT_LAMS = (5.0, 9.0, 20.0, 50.0)
SAMPLED_ROWS = 512
JOB_SECONDS, CHOICE_SECONDS, EXACT_SECONDS = 3.0, 1.0, 6.0  # spent on each kind of sample
QUERIES, CANDIDATES, LEAST_QUERIES = 24, 30, 4
LARGEST_EXACT = 2e7  # entries of a plan; beyond this one exact pair takes longer than the whole estimate

# What is not timed, as a local disk has it: a tile's reads, task and files, and the copying of the rows.
TILE_SECONDS, DISK_RATE, PASSES_TO_COPY = 0.02, 400e6, 3


@dataclass(frozen=True, kw_only=True)
class Comparing:
    """
    Parameters
    ----------
    lams
        The values of lam to compare with the job's own: 5, 9, 20 and 50 unless given. Empty, to compare none.
    """

    lams: Sequence[float] | None = None


@dataclass(frozen=True)
class EstimateRequest(Comparing, MatrixRequest):  # type: ignore[misc]
    pass


@takes(EstimateRequest)
def estimate(request: EstimateRequest) -> Estimate:
    """What `pairwise` would take with these arguments: pairs, disk, memory and time. Nothing is written to `out`.

    The solver is timed on random rows. For several values of lam, it also finds the time, the gap to the exact
    distance, and how well the nearest neighbours agree with the exact ones.
    """
    execution, lams = Execution.within(request), _checked_lams(request)
    device = device_for(Settings.within(request), execution.device)
    with clusters.connect(execution.cluster, execution.workers, device) as cluster:
        slots, threads, call, notes = _workers(cluster, device)
        problem, preparing = _timed(
            lambda: build_problem(
                request.x,
                request.y,
                cost=request.cost,
                ids=request.ids,
                y_ids=request.y_ids,
                settings=request,
                tile=request.tile,
            )
        )
        sources, reading = _timed(_sample, problem.x, problem)
        targets, more = (sources, 0.0) if problem.y is None else _timed(_sample, problem.y, problem)
        max_iter, spec, tiling = execution.max_iter or DEFAULT_MAX_ITER, problem.spec, problem.tiling
        slots = min(slots, tiling.tile_count)
        trial = Benchmark(sources, targets, tiling, device, max_iter, min(threads, slots))
        measures = _measures(spec, lams)
        paces = [call(trial.pace, each, JOB_SECONDS if each is spec else CHOICE_SECONDS) for each in measures]
        quality = _Quality(problem, trial, call)
        scores = quality.of(measures, max(pace.per_pair for pace in paces)) if lams else []
    fixed = preparing + PASSES_TO_COPY * (reading + more) + _smallest_job(problem, request, sources)
    seconds = [fixed + _solving(problem, pace, slots) for pace in paces]
    choices = (
        Choice(each.settings.lam or each.median / each.reg, each.reg, taken, *score)
        for each, taken, score in zip(measures, seconds, scores, strict=False)
    )
    if paces[0].flagged:
        quality.notes.append(f"{paces[0].flagged:.1%} of the sampled pairs were flagged.")
    return Estimate(
        shape=tiling.shape,
        bins=spec.cost.bins,
        pairs=tiling.pair_count,
        tiles=tiling.tile_count,
        disk_bytes=disk_bytes(Manifest.of(problem, max_iter)) + input_bytes(problem),
        memory_bytes=paces[0].peak_bytes,
        matrix_bytes=math.prod(tiling.shape) * np.dtype(spec.settings.dtype).itemsize,
        seconds=seconds[0],
        workers=slots,
        flagged=paces[0].flagged,
        reg=spec.settings.reg,
        choices=tuple(sorted(choices, key=lambda choice: choice.lam)),
        reference=quality.reference,
        notes=(*notes, *quality.notes),
    )


def _checked_lams(request: EstimateRequest) -> list[Any]:
    has_reg = Settings.within(request).has_reg
    if request.lams is None:
        return [*DEFAULT_LAMS] if has_reg else []
    lams = [positive_number(lam, "each of lams") for lam in np.atleast_1d(request.lams).tolist()]
    if lams and not has_reg:
        raise InputError("this job has no reg, so there are no lams to compare; leave lams out")
    return lams


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def _sample(rows: Histograms, problem: Problem) -> sparse.csr_array:
    """Random rows in random order, enough for a tile."""
    count = min(len(rows), max(SAMPLED_ROWS, problem.tiling.size))
    chosen, parts, start = np.random.default_rng(0).choice(len(rows), count, replace=False), [], 0
    for block in rows.blocks():
        end = start + len(block.totals)
        parts.append(problem.spec.rows(block)[chosen[(chosen >= start) & (chosen < end)] - start])
        start = end
    return sparse.vstack(parts, "csr")[np.random.default_rng(1).permutation(count)]


class _Workers(NamedTuple):
    slots: int  # how many tiles the job would solve at once
    threads: int  # how many samples to solve at once
    call: Callable[..., Any]  # runs a function where the samples are solved
    notes: tuple[str, ...] = ()


def _workers(cluster: Any, device: str) -> _Workers:
    if not isinstance(cluster, Local | Slurm):
        if not (sizes := cluster.nthreads().values()):
            raise InputError("the cluster has no worker to time a sample on; start one, or estimate on this machine")
        return _Workers(sum(sizes), min(sizes), lambda *work: cluster.submit(*work, pure=False).result())
    if isinstance(cluster, Slurm):
        slots = cluster.max_jobs * ((cluster.processes or 1) if cluster.gpu else cluster.cores)
        note = "Timed on this machine, not on a Slurm node, and without the wait in the queue."
        return _Workers(slots, 1, operator.call, (note,))
    workers, turns = local_layout(cluster.workers, device)
    if turns > 1:  # the threads that share a card
        return _Workers(min(workers, len(cards_for(device))) * turns, turns, operator.call)
    slots = min(workers, CPU_COUNT)
    return _Workers(slots, slots, operator.call)


def _measures(own: DistanceSpec, lams: list[float]) -> list[DistanceSpec]:
    """The job's measure, and then one for each other lam."""
    others = (lam for lam in dict.fromkeys(lams) if not math.isclose(own.median / lam, own.reg))
    return [own, *(replace(own, settings=replace(own.settings, lam=lam, reg=own.median / lam)) for lam in others)]


def _smallest_job(problem: Problem, request: EstimateRequest, rows: sparse.csr_array) -> float:
    """The seconds for one pair from start to end: storing and loading the cost, and starting and stopping workers."""
    ground = replace(problem.ground, shape=(rows.shape[1],), names=None, kept=None)
    settings = as_keywords(Settings.within(request))
    with warnings.catch_warnings(action="ignore", category=DsinkWarning):
        one_bin = sparse.csr_array(([1.0], ([0], rows.indices[:1])), (1, rows.shape[1]))
        return _timed(lambda: pairwise(one_bin, cost=ground, **settings, workers=1, device="cpu", progress=False))[1]


def _solving(problem: Problem, pace: Timing, slots: int) -> float:
    tiling = problem.tiling
    storing = TILE_SECONDS + tiling.size**2 * np.dtype(problem.spec.settings.dtype).itemsize * 2 / DISK_RATE
    rows = len(problem.x) + (0 if problem.y is None else len(problem.y))
    work = tiling.tile_count * (pace.per_tile + storing) + tiling.pair_count * pace.per_pair + rows * pace.per_row
    # At the end the workers wait for the last tile, for half of it on average.
    return work / slots + work / tiling.tile_count * (1 - 1 / slots) / 2


class _Quality:
    """Compares measures with the exact distance, from a few rows to a few others."""

    def __init__(self, problem: Problem, trial: Benchmark, call: Callable[..., Any]) -> None:
        self.problem, self.trial, self.call = problem, trial, call
        self.reference: Any = None
        self.notes: list[str] = []

    def of(self, measures: list[DistanceSpec], per_pair: float) -> list[tuple[float | None, float | None]]:
        """The gap and the agreement of each."""
        rows, columns = self.trial.sources.shape[0], self.trial.targets.shape[0]
        if self.problem.y is None:  # no row may be its own candidate
            rows, columns = rows // 2, rows - rows // 2
        candidates = min(columns, CANDIDATES)
        queries = min(rows, QUERIES, int(EXACT_SECONDS / 2 / per_pair / candidates))
        if not queries:
            self.notes.append("The rows are too few, or the pairs too slow, to sample the gap and the neighbours.")
            return [(None, None)] * len(measures)
        found = [self.call(self.trial.values, spec, queries, candidates) for spec in measures]
        exact = self._exact(queries, candidates)
        whole = ~np.isnan(exact).any(axis=1)
        if whole.sum() >= min(queries, LEAST_QUERIES):
            self.reference, truth = "emd", exact
        else:
            self.reference, truth = "largest lam", found[int(np.argmin([spec.reg for spec in measures]))]
            whole[:] = True
        self.notes.append(
            f"Neighbours: the nearest {_nearest(candidates)} of {candidates} rows to each of {whole.sum()}, against "
            f"those of the {'exact distance' if self.reference == 'emd' else self.reference}."
            + (f" Gap: the median of {known:,} pairs." if (known := np.count_nonzero(exact > 0)) else "")
        )
        return [(_gap(values, exact), _agreement(values[whole], truth[whole])) for values in found]

    def _exact(self, queries: int, candidates: int) -> np.ndarray:
        own = self.problem.spec
        exact = replace(own, settings=Settings(value="emd", dtype=own.settings.dtype))
        sizes = (np.diff(rows.indptr).mean() for rows in (self.trial.sources, self.trial.targets))
        try:
            exact.require_packages()
            if own.settings.unbalanced is not None:
                raise InputError("unbalanced transport has no exact counterpart here")
            if math.prod(sizes) > LARGEST_EXACT and exact.line is None:
                raise InputError("the rows have too many filled bins for the exact distance")
        except InputError as reason:
            self.notes.append(f"No gap: {reason}.")
            return np.full((queries, candidates), np.nan)
        return self.call(self.trial.values, exact, queries, candidates, EXACT_SECONDS)


def _nearest(candidates: int) -> int:
    return max(1, candidates // 10)


def _gap(values: np.ndarray, exact: np.ndarray) -> float | None:
    known = (exact > 0) & np.isfinite(values)
    return float(np.median(values[known] / exact[known] - 1)) if known.any() else None


def _agreement(values: np.ndarray, truth: np.ndarray) -> float:
    """A neighbour that ties with a true one counts as true."""
    count = _nearest(values.shape[1])
    chosen = np.take_along_axis(truth, np.argsort(values, axis=1)[:, :count], axis=1)
    limit = np.sort(truth, axis=1)[:, count - 1 : count]
    return float(np.mean(chosen <= limit + 1e-9 * np.abs(limit)))
