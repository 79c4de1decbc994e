"""Exact medians of costs that are too large to sort."""

from collections.abc import Callable, Iterable

import numpy as np

# Values, and how many entries of the cost each stands for.
Parts = Iterable[tuple[np.ndarray, np.ndarray | int]]


def streamed_median(parts: Callable[[], Parts], sample: np.ndarray) -> float:
    """The median of the finite values in `parts()`, or of the positive ones if that is 0.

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
            median = _median_within(parts(), floor, low, high)
            if median is not None:
                break
            margin *= 8
        if median > 0:
            return median
    return 0.0


def _median_within(parts: Parts, floor: float, low: float, high: float) -> float | None:
    """The median of the finite values above `floor`, if it lies from `low` to `high`."""
    total = 0
    below = 0
    kept = []
    kept_counts = []
    for values, counts in parts:
        counted = (values > floor) & (values < np.inf)
        total += _count(counted, counts)
        below += _count(counted & (values < low), counts)
        inside = (values >= low) & (values <= high)
        # Ties are merged, or a cost with few distinct values would be kept whole.
        distinct, which = np.unique(values[inside], return_inverse=True)
        kept.append(distinct)
        kept_counts.append(np.bincount(which, np.broadcast_to(counts, values.shape)[inside], len(distinct)))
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
