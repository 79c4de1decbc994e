"""The time for one pair against the number of bins, on one worker. Each time is of a whole `pairwise` call."""

import time
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import dsink
from jobs.common import Folder, table
from jobs.paper.data import synthetic

METHODS: dict[str, dict[str, Any]] = {
    "EMD": {"value": "emd"},
    "Sinkhorn, lambda 1": {"lam": 1},
    "Sinkhorn, lambda 9": {"lam": 9},
}

Times = dict[str, dict[int, float]]  # The seconds for a pair, by the method and the number of bins.


def run(folder: Folder, sizes: Sequence[int], device: str) -> Times:
    times: Times = {method: {} for method in METHODS}
    for bins in sizes:
        for method, settings in METHODS.items():
            name = f"speed/{device}-{bins}-{settings.get('lam', 'emd')}"
            times[method][bins] = folder.result(name, partial(_seconds, method, bins, device))
    return times


def _seconds(method: str, bins: int, device: str) -> float:
    # As many pairs as take a few seconds, so that starting a job is a small part of the time.
    count = max(2, min(16_384 // bins, 256)) if method == "EMD" else round(512 * min(64 / bins, 1) ** 0.75)
    sources, targets, cost = synthetic(bins, count)
    _warm_up(method, device)
    began = time.perf_counter()
    _solve(method, device, sources, targets, cost)
    return (time.perf_counter() - began) / count**2


@cache
def _warm_up(method: str, device: str) -> None:
    """Solve a tiny job first, so that imports and compilation are not timed."""
    _solve(method, device, *synthetic(64, 2))


def _solve(method: str, device: Any, sources: Any, targets: Any, cost: Any) -> None:
    dsink.pairwise(sources, targets, cost=cost, workers=1, device=device, progress=False, **METHODS[method])


def report(times: Times) -> str:
    exact = times["EMD"]
    default = times["Sinkhorn, lambda 9"]
    rows = (
        [f"{bins:,}", *(_milliseconds(found[bins]) for found in times.values()), f"{exact[bins] / default[bins]:,.1f}"]
        for bins in exact
    )
    return table(["Bins", *(f"{method}, ms" for method in times), "EMD over lambda 9"], rows)


def _milliseconds(seconds: float) -> str:
    two_digits = float(f"{1000 * seconds:.2g}")
    return f"{two_digits:,g}"


def draw(times: Times, axes: Any) -> None:
    for (method, found), marker in zip(times.items(), "os^", strict=True):
        axes.loglog([*found], [*found.values()], marker=marker, label=method)
    axes.set_xticks([*times["EMD"]], [f"{bins:,}" for bins in times["EMD"]])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="Bins", ylabel="Seconds a pair")
    axes.legend()
