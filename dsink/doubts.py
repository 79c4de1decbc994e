"""The rules by which a column or a row of a table may not be data. `docs/reference/files.md` states them.

Each rule gives the positions that it doubts, with the reason in the words of the refusal.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from dsink.arrays import in_memory, row_blocks, rows_per_block
from dsink.headings import EMBEDDING, SERIES_ENDS, UNNAMED, is_annotation, is_axis, is_summary, lookalikes, words_in

OUTER = 6  # Annotations come first or last, so only this many columns at either end are doubted.
SUM_TOLERANCE = 0.011  # A total may miss its sum by this share, because both may have been rounded.
MEAN_TOLERANCE = 0.02  # A mean may miss by this share of the spread of what it averages.
VARIANCE_RATIO = 100
UNLIKELY_RUN = 6  # This many numbers are hardly ever in order by chance.

Doubts = dict[int, str]
IS_SUMMARY = "is named like a summary"
IS_SUM = "is the sum of the others"
IS_MEAN = "is the mean of the others"
COUNTS_ROWS = "counts the rows"


def outer(count: int) -> list[int]:
    return sorted({*range(min(OUTER, count)), *range(max(count - OUTER, 0), count)})


def headed_as_annotations(names: Sequence[str], among_features: bool = False) -> Doubts:
    """Rule 1 for columns. It covers every feature of points, and the outer bins of histograms."""
    places = range(len(names)) if among_features else outer(len(names))
    data = lookalikes(names)
    doubts = {
        at: "has no heading" if UNNAMED.fullmatch(names[at]) else "is named like an annotation"
        for at in places
        if is_annotation(names[at], among_features) and names[at] not in data
    }
    if len(doubts) == len(places) and set.intersection(*({*words_in(names[at])} for at in places)):
        return {}  # Headings such as "north total" and "south total" are all of one kind.
    embedded = [at for at in places if among_features and EMBEDDING.search(names[at])]
    if len({*embedded, *doubts}) < len(names):
        doubts |= dict.fromkeys(embedded, "is an embedding beside other features")
    return doubts


def named_as_summaries(names: Sequence[str], only_outer: bool = False) -> Doubts:
    """Rule 1 for rows. Inside a table, a name in lower case is a word that is counted."""
    edges = outer(len(names))
    inner = () if only_outer else range(OUTER, len(names) - OUTER)
    capitalised = [at for at in inner if names[at][:1].isupper() and names[at][-1].isalpha()]
    data = lookalikes(names)
    doubts = {at: IS_SUMMARY for at in [*edges, *capitalised] if is_summary(names[at]) and names[at] not in data}
    marked = [at for at in [*edges, *inner] if names[at].startswith(("#", "__"))]
    if not all(name.startswith("#") for name in names):
        doubts |= dict.fromkeys(marked, "is marked as a comment or a summary")
    return doubts


def outside_series(names: Sequence[str], among_features: bool = False) -> Doubts:
    """Rule 2. Names form a series if they are numbered, as px1 and px2 are, or end alike, as a.bam and b.bam do.

    Markers such as IL2, IL6 and IL10 are no series, so a short one must count, and so must any among features.
    """
    if len(names) > 2 * OUTER and _stem(names[OUTER]) is None:
        return {}
    stems = [*map(_stem, names)]
    sizes = Counter(stems)
    members = [at for at, stem in enumerate(stems) if stem is not None and sizes[stem] > 1]
    if len(members) < 3:
        return {}
    apart = [at for at in sorted({*range(len(names))} - {*members}) if SERIES_ENDS.isdisjoint(words_in(names[at]))]
    if not 0 < len(apart) <= min(OUTER, len(members)) or any(members[0] < at < members[-1] for at in apart):
        return {}
    numbers = [int(match[0]) if (match := re.search(r"\d{1,9}$", names[at])) else -1 for at in members]
    counts = numbers[0] in (0, 1) and numbers == [*range(numbers[0], numbers[0] + len(members))]
    if among_features:
        is_series = counts and len(members) > 4
        apart = [at for at in apart if not is_axis(names[at])]
    else:
        is_series = counts or len(members) > 3 or max(numbers) < 0
    return dict.fromkeys(apart, "is not named like the others") if is_series else {}


def _stem(name: str) -> str | None:
    if extension := re.search(r"\.[a-z]{2,5}$", name):
        return extension[0]
    if re.match(r"CD\d", name):  # However many such markers there are, others stand beside them.
        return None
    if digit := re.search(r"\d", name):  # Three letters make ENSGR0000169093 one of the ENSG genes.
        return "".join(filter(str.isalpha, name[: digit.start()]))[:3] + "0"
    return None


class _Margin(NamedTuple):
    """The columns of a table, or its rows: a few in full, and cell by cell the sums of all and of their squares."""

    size: int
    held: dict[int, np.ndarray]
    sums: np.ndarray
    squares: np.ndarray

    def relation(self, at: int, aside: Collection[int], is_headed: bool) -> str | None:
        """Whether the one at `at` is the sum or the mean of all but itself and those `aside`."""
        left_out = np.array([self.held[place] for place in {at, *aside}])
        count = self.size - len(left_out)
        sums = self.sums - left_out.sum(axis=0)
        squares = self.squares - np.square(left_out).sum(axis=0)
        found = self.held[at]
        # Without a heading, enough cells must add up unlike numbers, or small tables would match by accident.
        needed = 0 if is_headed else 2 + (count == 2)
        if count < 2:
            return None
        is_real_sum = np.abs(sums**2 - squares) > 1e-6 * squares
        if is_real_sum.sum() >= needed and np.allclose(found, sums, SUM_TOLERANCE, 1e-9 * np.abs(sums).max()):
            return IS_SUM
        means = sums / count
        spread = np.sqrt(np.maximum(squares / count - means**2, 0))
        tolerance = MEAN_TOLERANCE * spread + (SUM_TOLERANCE if is_headed else 1e-9) * np.abs(means)
        if (spread > 1e-4 * np.abs(means)).sum() >= needed and (np.abs(found - means) <= tolerance).all():
            return IS_MEAN
        return None

    def summaries(self, headed: Collection[int]) -> Doubts:
        found = {at: self.relation(at, headed, at in headed) for at in self.held}
        last = self.size - 1
        if last - 1 in found and not found[last - 1] and last - 1 not in headed and self.size > 4:
            found[last - 1] = self.relation(last - 1, {*headed, last}, False)
        return {at: reason for at, reason in found.items() if reason}


@np.errstate(all="ignore")
def sums_and_means(values: Any, headed: Sequence[Collection[int]], are_points: bool = False) -> list[Doubts]:
    """Rule 3, for the rows and then the columns. `headed` has those of each that are named like summaries.

    The table is read once, a block at a time.
    """
    height, width = values.shape
    rows, columns = (
        sorted({0, max(size - 2, 0), size - 1, *named}) for size, named in zip(values.shape, headed, strict=True)
    )
    by_row = _Margin(height, {}, np.zeros(width), np.zeros(width))
    by_column = _Margin(width, {at: np.zeros(height) for at in columns}, np.zeros(height), np.zeros(height))
    for start, stored in row_blocks(values, rows_per_block(values)):
        block = stored.astype(np.float64, copy=False)
        squares = block * block
        band = slice(start, start + block.shape[0])
        by_row.held.update({at: in_memory(block[[at - start]])[0] for at in rows if band.start <= at < band.stop})
        by_row.sums[:] += block.sum(axis=0)
        by_row.squares[:] += squares.sum(axis=0)
        for at, cells in zip(columns, in_memory(block[:, columns]).T, strict=True):
            by_column.held[at][band] = cells
        by_column.sums[band] = block.sum(axis=1)
        by_column.squares[band] = squares.sum(axis=1)
    found = [margin.summaries(named) for margin, named in zip((by_row, by_column), headed, strict=True)]
    if are_points and found[0].get(0) == IS_MEAN and 0 not in headed[0]:
        del found[0][0]  # Many a shape begins with its centre.
    return found


@np.errstate(all="ignore")
def is_evenly_spaced(cells: np.ndarray) -> bool:
    """Rule 4. Three steps or more may differ a little, from rounding."""
    steps = np.diff(cells)
    return len(steps) > 1 and bool(np.ptp(steps) < (0.05 if len(steps) > 2 else 1e-6) * np.abs(steps).min())


def counts_with_gaps(cells: np.ndarray) -> bool:
    """Whether numbers rise, mostly by 1, as those of samples do once some are lost."""
    steps = np.diff(cells)
    return len(steps) > 0 and bool((steps >= 1).all() and 2 * (steps == 1).sum() >= len(steps))


def is_ordered(numbers: Any, precedes: np.ufunc = np.less) -> bool:
    """Whether the numbers rise or fall."""
    return bool(precedes(numbers[:-1], numbers[1:]).all() or precedes(numbers[1:], numbers[:-1]).all())


def counts_rows(cells: np.ndarray) -> bool:
    return len(cells) > 2 and float(cells[0]).is_integer() and bool((np.diff(cells) == 1).all())


@np.errstate(all="ignore")
def doubtful_features(
    names: Sequence[str] | None, samples: Sequence[np.ndarray], counting: Collection[int] | None = None
) -> Doubts:
    """The features of some samples' points that may not be coordinates.

    `counting` has those that count the rows, which is otherwise seen from the first sample.
    """
    points = samples[0]
    width = points.shape[1]
    if width < 2:
        return {}
    total = sum(map(len, samples))
    means = sum(sample.sum(axis=0, dtype=np.float64) for sample in samples) / total
    variances = np.asarray(sum(np.square(sample - means).sum(axis=0) for sample in samples))
    others = variances.sum() - variances
    if counting is None:
        counting = [int(at) for at in np.flatnonzero(points[-1] - points[0] == total - 1) if counts_rows(points[:, at])]
    doubts = {at: COUNTS_ROWS for at in counting if others[at] > 0}
    widest = int(variances.argmax())
    is_far_wider = 0 < VARIANCE_RATIO * others[widest] <= variances[widest]
    if is_far_wider and not any((sample[:, widest] % 1).any() for sample in samples):
        doubts.setdefault(widest, "holds whole numbers that vary far more than all the other features")
    if not names:
        return doubts
    doubts = {at: reason for at, reason in doubts.items() if not is_axis(names[at], names)}
    return outside_series(names, among_features=True) | doubts | headed_as_annotations(names, among_features=True)
