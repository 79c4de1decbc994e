"""Exact medians of costs that are too large to sort."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from dsink.devices.blas import map_on_blas_threads

# Values, and how many entries of the cost each stands for.
Parts = Iterable[tuple[np.ndarray, np.ndarray | int]]


class _Tally(NamedTuple):
    """What one reading keeps of some values, given a bracket for their median."""

    total: int
    below: int
    inside: np.ndarray
    inside_counts: np.ndarray


def median_of(values: np.ndarray) -> float:
    """The median of finite values that fit in memory, or of the positive ones if that is 0."""
    positive = values > 0
    return float(np.median(values) or (np.median(values[positive]) if positive.any() else 0.0))


def streamed_median(readers: Sequence[Callable[[], Parts]], sample: np.ndarray) -> float:
    """The median of the finite values that the `readers` give between them, or of the positive ones if that is 0.

    Several readers may run at once.

    A random `sample` of the values brackets the median, so that one reading of them need keep only the few
    values inside the bracket. The sample affects the time and memory taken, never the answer.
    """
    for floor in (-np.inf, 0.0):
        known = np.sort(sample[(sample > floor) & np.isfinite(sample)])
        margin = 3 * int(np.sqrt(len(known))) + 1
        while True:
            first = len(known) // 2 - margin
            last = len(known) // 2 + margin
            low = known[first] if first >= 0 else np.nextafter(floor, np.inf)
            high = known[last] if last < len(known) else np.finfo(np.float64).max
            median = _median_within(map_on_blas_threads(partial(_tally, floor, low, high), readers))
            if median is not None:
                break
            margin *= 8
        if median > 0:
            return median
    return 0.0


def _tally(floor: float, low: float, high: float, reader: Callable[[], Parts]) -> list[_Tally]:
    """For each part, a tally of the finite values above `floor`, in the bracket from `low` to `high`."""
    tallies = []
    for values, counts in reader():
        counted = (values > floor) & (values < np.inf)
        inside = (values >= low) & (values <= high)
        # Ties are merged, or a cost with few distinct values would be kept whole.
        distinct, which = np.unique(values[inside], return_inverse=True)
        inside_counts = np.bincount(which, np.broadcast_to(counts, values.shape)[inside], len(distinct))
        tallies.append(
            _Tally(_count(counted, counts), _count(counted & (values < low), counts), distinct, inside_counts)
        )
    return tallies


def _median_within(tallies: Iterable[list[_Tally]]) -> float | None:
    """The median, if it lies in the bracket."""
    totals, belows, kept, kept_counts = zip(*chain(*tallies), strict=True)
    total = sum(totals)
    below = sum(belows)
    if total == 0:
        return 0.0
    candidates = np.concatenate(kept)
    order = np.argsort(candidates)
    ends = below + np.cumsum(np.concatenate(kept_counts)[order])
    ranks = (total - 1) // 2, total // 2
    if not len(ends) or ranks[0] < below or ranks[1] >= ends[-1]:
        return None
    return float(candidates[order[np.searchsorted(ends, ranks, side="right")]].mean())


def _count(mask: np.ndarray, counts: np.ndarray | int) -> int:
    return counts * int(np.count_nonzero(mask)) if isinstance(counts, int) else int(counts[mask].sum())
