"""How near each value of lam comes to the exact distance, from a few query rows to a few candidate rows."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from dsink.devices import CPU
from dsink.devices.blas import one_blas_thread
from dsink.errors import InputError
from dsink.kinds.new_job import NewJob
from dsink.problem.settings import Settings
from dsink.problem.spec import DistanceSpec
from dsink.runtime.clusters.gpus import worker_device
from dsink.runtime.estimation.workers import Workers
from dsink.samples.rows import Rows
from dsink.solvers.evaluator import Evaluator
from dsink.solvers.pair_sets import PairList

MAX_QUERIES = 24
MAX_CANDIDATES = 30
MIN_EXACT_QUERIES = 4  # With fewer queries solved exactly, neighbours are compared with those of the largest lam.
EXACT_SECONDS = 6.0  # The time allowed for the exact distances. Each lam is allowed half as much.
MAX_EXACT_PLAN_ENTRIES = 2e7  # Beyond this, one exact pair takes longer than the whole estimate.


class Score(NamedTuple):
    """The fields of the same names in a `Choice` of `dsink.Estimate`."""

    gap: float | None
    agreement: float | None


class Quality(NamedTuple):
    """A score for each distance compared, what agreement was measured against, and sentences for the report."""

    scores: Sequence[Score] = ()
    reference: Literal["emd", "largest lam"] | None = None
    notes: Sequence[str] = ()


def compare_with_exact(
    sample: NewJob, choices: Sequence[Settings], pool: Workers, device: str, pair_seconds: float
) -> Quality:
    """Score each of the `choices` on the rows of a sample. `pair_seconds` is the time of the slowest."""
    problem = sample.problem
    generator = np.random.default_rng(0)
    held = problem.held()
    orders = [generator.permutation(np.flatnonzero(rows.sizes)) for rows in (held.x, held.y or held.x)]
    if problem.y is None:  # The rows are split in two, so that none is its own candidate.
        orders = np.array_split(orders[0], 2)[::-1]
    candidates = min(len(orders[1]), MAX_CANDIDATES)
    queries = min(len(orders[0]), MAX_QUERIES, int(EXACT_SECONDS / 2 / pair_seconds / max(candidates, 1)))
    if not (queries and candidates):
        note = "The rows are too few, or the pairs too slow, to sample the gap and the neighbours."
        return Quality([Score(None, None)] * len(choices), None, [note])

    x = held.x.take(orders[0][:queries])
    y = (held.y or held.x).take(orders[1][:candidates])
    specs = [replace(problem.spec, settings=settings) for settings in choices]
    values_by_spec = [pool.call(_values, spec, x, y, device, sample.max_iter) for spec in specs]
    notes = []
    try:
        exact_spec = _exact_spec(problem.spec, x, y)
    except InputError as reason:
        notes.append(f"No gap: {reason}.")
        exact = np.full((queries, candidates), np.nan)
    else:
        exact = pool.call(_exact_values, exact_spec, x, y, pool.threads)

    compared = ~np.isnan(exact).any(axis=1)  # The queries whose every exact distance is known.
    use_exact = compared.sum() >= min(queries, MIN_EXACT_QUERIES)
    if use_exact:
        reference = exact
    else:
        reference = values_by_spec[int(np.argmin([spec.reg for spec in specs]))]
        compared = np.ones(queries, bool)

    note = (
        f"Neighbours: the nearest {_neighbor_count(candidates)} of {candidates} rows to each of {compared.sum()}, "
        f"against those of the {'exact distance' if use_exact else 'largest lam'}."
    )
    if gap_pairs := np.count_nonzero(exact > 0):
        note += f" Gap: the median of {gap_pairs:,} pairs."
    notes.append(note)
    scores = [
        Score(_gap(values, exact), _agreement(values[compared], reference[compared])) for values in values_by_spec
    ]
    return Quality(scores, "emd" if use_exact else "largest lam", notes)


def _values(spec: DistanceSpec, x: Rows, y: Rows, device: str, max_iter: int) -> np.ndarray:
    every_pair = PairList(*np.divmod(np.arange(len(x) * len(y)), len(y)))
    with one_blas_thread():
        return Evaluator(spec, worker_device(device)[0], max_iter).solve(x, y, every_pair).values.reshape(len(x), -1)


def _exact_values(spec: DistanceSpec, x: Rows, y: Rows, threads: int) -> np.ndarray:
    """They are solved pair by pair, and those that are not reached in `EXACT_SECONDS` are NaN."""
    evaluator = Evaluator(spec, CPU)
    deadline = np.inf

    def solve(pair: tuple[int, int]) -> float:
        nonlocal deadline
        if time.perf_counter() > deadline:
            return np.nan
        value = evaluator.solve(x, y, PairList(np.array(pair[:1]), np.array(pair[1:]))).values.item()
        deadline = min(deadline, time.perf_counter() + EXACT_SECONDS)  # The first pair may have to load the solver.
        return value

    with one_blas_thread(), ThreadPoolExecutor(threads, "dsink-estimate") as pool:
        return np.reshape([*pool.map(solve, product(range(len(x)), range(len(y))))], (len(x), -1))


def _exact_spec(spec: DistanceSpec, x: Rows, y: Rows) -> DistanceSpec:
    """The exact distance under the job's cost. Raises `InputError`, with the reason, if it cannot be sampled."""
    exact = replace(spec, settings=Settings(value="emd", dtype=spec.settings.dtype))
    if spec.formulation.keeps_totals:
        raise InputError("unbalanced transport has no exact counterpart here")
    if x.sizes.mean() * y.sizes.mean() > MAX_EXACT_PLAN_ENTRIES and exact.line is None:
        raise InputError("the rows have too many filled bins for the exact distance")
    return exact


def _neighbor_count(candidates: int) -> int:
    return max(1, candidates // 10)


def _gap(values: np.ndarray, exact: np.ndarray) -> float | None:
    known = (exact > 0) & np.isfinite(values)
    return float(np.median(values[known] / exact[known] - 1)) if known.any() else None


def _agreement(values: np.ndarray, reference: np.ndarray) -> float:
    """The share of the neighbours by `values` that are also neighbours by `reference`, or that tie with one."""
    count = _neighbor_count(values.shape[1])
    chosen = np.take_along_axis(reference, np.argsort(values, axis=1)[:, :count], axis=1)
    farthest_neighbor = np.sort(reference, axis=1)[:, count - 1 : count]
    return float(np.mean(chosen <= farthest_neighbor + 1e-9 * np.abs(farthest_neighbor)))
