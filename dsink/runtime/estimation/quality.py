"""How near each value of lam comes to the exact distance, from a few query rows to a few candidate rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from dsink.errors import InputError
from dsink.problem.problem import Problem
from dsink.problem.settings import Settings
from dsink.problem.spec import DistanceSpec
from dsink.runtime.estimation.benchmark import Benchmark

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
    problem: Problem,
    specs: Sequence[DistanceSpec],
    benchmark: Benchmark,
    call: Callable[..., Any],
    pair_seconds: float,
) -> Quality:
    """Score each of `specs`. `call` runs the benchmark's methods, and `pair_seconds` is the slowest spec's time."""
    sources = benchmark.sources.shape[0]
    targets = benchmark.targets.shape[0]
    if problem.y is None:  # The rows are split in two, so that none is its own candidate.
        sources //= 2
        targets -= sources
    candidates = min(targets, MAX_CANDIDATES)
    queries = min(sources, MAX_QUERIES, int(EXACT_SECONDS / 2 / pair_seconds / candidates))
    if not queries:
        note = "The rows are too few, or the pairs too slow, to sample the gap and the neighbours."
        return Quality([Score(None, None)] * len(specs), None, [note])

    values_by_spec = [call(benchmark.values, spec, queries, candidates) for spec in specs]
    notes = []
    try:
        exact_spec = _exact_spec(problem.spec, benchmark)
    except InputError as reason:
        notes.append(f"No gap: {reason}.")
        exact = np.full((queries, candidates), np.nan)
    else:
        exact = call(benchmark.values_within, EXACT_SECONDS, exact_spec, queries, candidates)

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


def _exact_spec(spec: DistanceSpec, benchmark: Benchmark) -> DistanceSpec:
    """The exact distance under the job's cost. Raises `InputError`, with the reason, if it cannot be sampled."""
    exact = replace(spec, settings=Settings(value="emd", dtype=spec.settings.dtype))
    exact.require_packages()
    if spec.formulation.keeps_totals:
        raise InputError("unbalanced transport has no exact counterpart here")
    plan_entries = math.prod(np.diff(rows.indptr).mean() for rows in (benchmark.sources, benchmark.targets))
    if plan_entries > MAX_EXACT_PLAN_ENTRIES and exact.line is None:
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
