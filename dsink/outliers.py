"""Finding the columns of a table that do not look like the others, such as ids, an axis or a total.

Each test marks the columns that show one pattern in more entries than chance explains. A pattern that many columns
share is ordinary for that table, so only a few marked columns count as outliers. To judge rows, pass the transpose.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from itertools import product
from typing import Literal

import numpy as np
from scipy.special import gammaln

from dsink.labels import is_positional

Kind = Literal["bins", "histograms", "coordinates"]  # What the columns are taken to be.

EDGE_COLUMNS = 6  # Annotations come first or last, so most tests report only this many columns at either end.
MAX_CHANCE = 1e-4  # A pattern counts if an ordinary column would show it less often than this.
SUM_TOLERANCE = 0.02  # A total may miss its sum by this share, because both may have been rounded.
SCALE_FACTOR = 20


class Sign(Enum):
    """Why a column is an outlier, in the words of the warning."""

    STEADY = "rises or falls steadily"
    CYCLES = "counts up again and again"
    IDS = "holds distinct whole numbers, like ids"
    TOTAL = "is the sum of the others"
    MEAN = "is in proportion to the sum of the others"
    NO_SHARE = "is not among the shares that add up to 1 or 100"
    CONSTANT = "is constant"
    SCALE = "is on another scale"
    WHOLE = "holds whole numbers among fractions"
    FRACTIONS = "holds fractions among whole numbers"
    UNRELATED = "does not vary as the others do"


@dataclass(frozen=True, eq=False)
class Sample:
    """Some rows of a table, in order and evenly spaced, and what else is known of its columns.

    Attributes
    ----------
    kind
        A flat or rising histogram is ordinary, and so are most patterns in coordinates, so those need more evidence.
    suspect
        For each column, whether its heading or position already sets it apart. Such a column needs less evidence.
    in_series
        For each column, whether it is named like others, as px1 and px2 are.
    rest
        For each row, the sum of any columns that are not in `values`.
    """

    values: np.ndarray
    kind: Kind
    suspect: np.ndarray
    in_series: np.ndarray
    rest: np.ndarray | float = 0.0

    def __len__(self) -> int:
        return len(self.values)

    def take(self, columns: np.ndarray) -> "Sample":
        return Sample(self.values[:, columns], self.kind, self.suspect[columns], self.in_series[columns], self.rest)

    def is_long(self, rows: int) -> np.ndarray:
        """For each column, whether the sample has `rows` rows, or for a suspect column three."""
        return len(self) >= np.where(self.suspect, 3, rows)

    @cached_property
    def steps(self) -> np.ndarray:
        return np.diff(self.values, axis=0)

    @cached_property
    def is_rough(self) -> bool:
        """Whether the columns jump about from row to row. Among smooth ones, a steady or flat column is ordinary."""
        turns = np.sign(self.steps[1:]) * np.sign(self.steps[:-1])
        turns = turns[:, (turns < 0).any(axis=0)]
        return bool((turns < 0).sum() > max(len(self) / 8, 0.45 * (turns != 0).sum()))

    @cached_property
    def is_evenly_spaced(self) -> np.ndarray:
        return _are_equal(self.steps)

    @cached_property
    def sum_of_others(self) -> np.ndarray:
        return (self.values.sum(axis=1) + self.rest)[:, None] - self.values

    @cached_property
    def sum_errors(self) -> np.ndarray:
        """For each column, how far it is from the sum of the others."""
        return _relative_error(self.values, self.sum_of_others)

    @cached_property
    def is_whole(self) -> np.ndarray:
        return np.asarray((self.values == np.round(self.values)).all(axis=0))

    @cached_property
    def distinct_count(self) -> np.ndarray:
        changes = np.diff(np.sort(self.values, axis=0), axis=0)
        return 1 + np.asarray(np.count_nonzero(changes, axis=0))

    @cached_property
    def could_be_ids(self) -> np.ndarray:
        return self.is_whole & (self.distinct_count == len(self))

    @cached_property
    def largest_elsewhere(self) -> np.ndarray:
        """For each column, the largest magnitude in any other."""
        peaks = np.abs(self.values).max(axis=0)
        second, first = np.sort(peaks)[-2:]
        return np.asarray(np.where(peaks == first, second, first))


@np.errstate(all="ignore")
def find_outliers(sample: Sample) -> dict[int, Sign]:
    """The positions of the columns that do not look like the others, and why."""
    found: dict[int, Sign] = {}
    remaining = np.arange(sample.values.shape[1])
    # One outlier can hide another, as ids hide a total, so the tests start again without those found.
    while len(sample) > 1 and len(remaining) > 1 and len(found) < 2 * EDGE_COLUMNS:
        sign, marked = _first_outliers(sample.take(remaining))
        if sign is None:
            break
        found |= dict.fromkeys(remaining[marked].tolist(), sign)
        remaining = remaining[~marked]
    return dict(sorted(found.items()))


def _first_outliers(sample: Sample) -> tuple[Sign | None, np.ndarray]:
    """The first test that marks only a few columns. Marks far from the ends show that a pattern is ordinary."""
    width = sample.values.shape[1]
    for sign, test in COORDINATE_TESTS if sample.kind == "coordinates" else TESTS:
        marked = test(sample)
        is_few = 0 < marked.sum() <= min(EDGE_COLUMNS, width / 2)
        anywhere = test is _totals or (test is _evenly_spaced and sample.kind == "bins" and len(sample) >= 8)
        if is_few and (anywhere or not marked[EDGE_COLUMNS:-EDGE_COLUMNS].any()):
            return sign, marked
    return None, marked


def _are_equal(steps: np.ndarray) -> np.ndarray:
    """For each column, whether its steps are equal. Three or more may differ a little, from rounding."""
    tolerance = 0.05 if len(steps) > 2 else 1e-6
    return np.asarray(np.ptp(steps, axis=0) < tolerance * np.abs(steps).min(axis=0))


def _evenly_spaced(sample: Sample) -> np.ndarray:
    """Row numbers, or an axis. An axis before the histograms may also be a log scale, as sieve sizes are."""
    is_long = sample.is_long(5 if sample.is_rough else 6)
    if sample.kind == "bins":
        counts_rows = np.isin(sample.values[0], (0, 1)) & (sample.steps[0] == 1) & ~sample.in_series
        counts_rows[1:-1] = False
        is_long |= (sample.is_long(4) & sample.is_whole) | (sample.is_long(3) & counts_rows)
    marked = sample.is_evenly_spaced & is_long
    if len(sample) >= 6 and sample.kind == "histograms":
        is_geometric = _are_equal(np.diff(np.log(sample.values[:, :2]), axis=0))
        marked[0] |= is_geometric[0] and not is_geometric[1]
    return marked


def _cycles(sample: Sample) -> np.ndarray:
    """Columns that count up and start again, as the numbers of replicates do."""
    restarts = (sample.values[1:] == sample.values[0]) & (sample.steps < 0)
    marked = ((sample.steps == 1) | restarts).all(axis=0) & restarts.any(axis=0) & (sample.values[0] == 1)
    return marked & (len(sample) >= np.where(sample.suspect | (sample.distinct_count > 2), 6, 10)) & ~sample.in_series


def _sorted(sample: Sample) -> np.ndarray:
    """Columns in order, where the others jump about or are far smaller. Smooth data is often in order."""
    marked = (sample.steps.min(axis=0) >= 0) ^ (sample.steps.max(axis=0) <= 0)
    if not 0 < marked.sum() <= EDGE_COLUMNS:
        return marked
    for at in np.flatnonzero(marked):
        column = sample.values[:, at]
        # Of all the orders of these values, this share is sorted one way or the other.
        ties = np.unique(column, return_counts=True)[1]
        chance = 2 * np.exp(gammaln(ties + 1).sum() - gammaln(len(column) + 1))
        is_above = np.median(column) > 2 * sample.largest_elsewhere[at]
        is_where_ids_go = at == 0 and sample.kind == "bins" and sample.could_be_ids[0] and not sample.in_series[0]
        limit = 0.005 if is_where_ids_go else MAX_CHANCE
        marked[at] = chance < 0.02 if sample.suspect[at] else chance < limit and (sample.is_rough or is_above)
    return marked


def _shuffled_ids(sample: Sample) -> np.ndarray:
    """Whole numbers that fill their range too closely to be all different by chance."""
    # This is the birthday problem, with as many days as there are whole numbers in the column's range.
    choices = np.ptp(sample.values, axis=0) + 1
    chance = np.exp(gammaln(choices + 1) - gammaln(choices - len(sample) + 1) - len(sample) * np.log(choices))
    is_unlikely = chance < np.where(sample.suspect & (sample.kind != "histograms"), 0.1, 10 * MAX_CHANCE)
    return sample.could_be_ids & is_unlikely & (choices < len(sample) ** 2)


@np.errstate(all="ignore")
def _relative_error(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each column, how far `found` is from `expected`, as a share of its size. NaN for a column of zeros."""
    return np.abs(found - expected).sum(axis=0) / np.abs(found).sum(axis=0)


def _has_real_sums(values: np.ndarray) -> bool:
    """Whether enough rows add two numbers or more. Otherwise a total matches by accident."""
    return int(np.sum(np.count_nonzero(values, axis=1) > 2)) >= (3 if values.shape[1] == 3 else 2)


def _totals(sample: Sample) -> np.ndarray:
    """The column that is the sum of all the others, if there is one."""
    errors = np.nan_to_num(sample.sum_errors, nan=np.inf)
    # Two large columns that are nearly equal are each nearly the sum of the others, so a total must fit far better.
    tolerance = min(SUM_TOLERANCE if len(sample) > 2 else 1e-9, np.sort(errors)[1] / 10)
    return (errors < tolerance) & _has_real_sums(sample.values)


def _inner_runs(sample: Sample) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each way to set aside up to three columns at each end: the others, their sums, and the places set aside."""
    width = sample.values.shape[1]
    for start, stop in product(range(4), range(width, width - 4, -1)):
        if len(sample) > 2 and 2 <= stop - start < width:
            run = sample.values[:, start:stop]
            yield run, run.sum(axis=1) + sample.rest, np.r_[:start, stop:width]


def _totals_beside_annotations(sample: Sample) -> np.ndarray:
    """Outer columns that are the sum of a run of others."""
    marked = np.zeros_like(sample.is_whole)
    for run, sums, outside in _inner_runs(sample):
        are_sums = _relative_error(sample.values[:, outside], sums[:, None]) < 1e-3
        if are_sums.any() and (len(sample) > 3 or run.shape[1] > 3) and _has_real_sums(np.c_[run, sums]):
            # A copy of one large column is nearly the sum of any run that holds that column.
            marked[outside] |= are_sums & (run.sum(axis=0).max() < 0.99 * sums.sum())
    return marked


def _misses_of_proportion(values: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """For each column, how far it is from being a multiple of `sums`."""
    return _relative_error(values, np.outer(sums / sums.sum(), values.sum(axis=0)))


def _means(sample: Sample) -> np.ndarray:
    """Means, or shares of the grand total: outer columns that follow a run's sum far more closely than its parts do."""
    marked = np.zeros_like(sample.is_whole)
    for run, sums, outside in _inner_runs(sample):
        errors = _misses_of_proportion(sample.values[:, outside], sums)
        # With several columns set aside there are more runs to match by accident.
        if (errors < SUM_TOLERANCE).any() and (len(outside) == 1 or len(sample) > 4):
            closest_part = np.nanmin(_misses_of_proportion(run, sums), initial=np.inf)
            marked[outside] |= errors < min(SUM_TOLERANCE, closest_part / (10 if len(outside) == 1 else 30))
    return marked & (sample.distinct_count >= np.where(sample.suspect, 3, 4)) & ~sample.in_series


def _beside_shares(sample: Sample) -> np.ndarray:
    """The columns outside a run of proportions or percentages, which already holds all of each histogram."""
    marked = np.zeros_like(sample.is_whole)
    for run, sums, outside in _inner_runs(sample):
        are_shares = any(np.allclose(sums, whole, rtol=SUM_TOLERANCE / 2) for whole in (1, 100))
        if sample.kind == "bins" and are_shares and _has_real_sums(run):
            marked[outside] |= np.abs(sample.values[:, outside]).mean(axis=0) > 2 * SUM_TOLERANCE * sums[0]
    return marked


def _constants(sample: Sample) -> np.ndarray:
    """Constant columns, unless the value is zero or a background that fills another column too."""
    marked = (sample.distinct_count == 1) & (sample.values[0] != 0)
    if marked.sum() > EDGE_COLUMNS:
        return marked
    for at in np.flatnonzero(marked):
        value = sample.values[0, at]
        shares = np.delete(np.isclose(sample.values, value, rtol=0.02, atol=0).mean(axis=0), at)
        is_background = shares.max() >= 0.8 and not sample.suspect[at]
        # A flat histogram is ordinary among short or smooth ones, unless it is far above them.
        is_among_noise = sample.is_rough and len(sample) >= 8
        stands_out = sample.suspect[at] or is_among_noise or value >= 2 * sample.largest_elsewhere[at]
        can_be_flat = sample.kind == "histograms" and not stands_out
        marked[at] = not (is_background or can_be_flat or sample.in_series[at])
    marked[0] &= not _starts_curves(sample.values)
    return marked & sample.is_long(4 if sample.kind == "bins" else 5)


def _starts_curves(values: np.ndarray) -> bool:
    """Whether every row falls smoothly from its first column, as decays that are scaled to start at 1 do."""
    steps = np.diff(values[:, :5], axis=1)
    return steps.shape[1] == 4 and bool((steps < 0).all() and (steps[:, 0] > 5 * steps[:, 1]).all())


def _larger_scale(sample: Sample) -> np.ndarray:
    """The few largest columns, if a wide gap parts them from the rest. A steady decay has no such gap."""
    magnitudes = np.abs(sample.values)
    typical = np.median(magnitudes, axis=0)
    means = magnitudes.mean(axis=0)
    order = np.argsort(-means)
    marked = np.zeros(len(order), bool)
    for count in range(1, min(EDGE_COLUMNS, len(order) - 2) + 1):
        large = order[:count]
        gap = typical[large].min() / means[order[count]]
        next_gap = means[order[count]] / means[order[count + 1]]
        factor = 3 if sample.suspect[large].all() else SCALE_FACTOR
        is_above_all = typical[large].min() > magnitudes[:, order[count]].max() or sample.suspect[large].all()
        if np.isfinite(gap) and gap > max(factor, next_gap**2) and is_above_all:
            marked[large] = True
    # The first of a series may well be the largest bin, but ids too are sometimes headed V1 or col1.
    return marked & sample.is_long(3) & (~sample.in_series | (sample.could_be_ids & sample.is_long(8)))


def _smaller_scale(sample: Sample) -> np.ndarray:
    """The few smallest columns, among rough ones. The tails of smooth curves are small too."""
    return _larger_scale(replace(sample, values=1 / sample.values)) & sample.is_rough & sample.is_long(5)


def _apart_from_like_bins(sample: Sample) -> np.ndarray:
    """An outer column, such as an age or a class, beside bins that are all of one size. A smaller gap shows then."""
    marked = np.zeros_like(sample.is_whole)
    if sample.kind != "bins" or len(marked) < 5 or len(sample) < 4:
        return marked
    means = sample.values.mean(axis=0)
    for at in (0, -1):
        others = np.delete(means, at)
        gap = max(means[at] / others.max(), others.min() / means[at])
        low, high = np.quantile(np.delete(sample.values, at, axis=1), (0.05, 0.95))
        is_outside = not low <= np.median(sample.values[:, at]) <= high
        marked[at] = others.max() < 2 * others.min() and 3 < gap < np.inf and is_outside
    return marked & ~sample.in_series


def _narrow_and_large(sample: Sample) -> np.ndarray:
    """Values such as years or serial numbers, which hardly vary and lie above all the others."""
    least = sample.values.min(axis=0)
    is_narrow = np.ptp(sample.values, axis=0) < least / 20
    return is_narrow & (least > 2 * sample.largest_elsewhere) & (least > 100) & ~sample.in_series


def _whole_among_fractions(sample: Sample) -> np.ndarray:
    """Columns such as classes or ages, beside measurements that are hardly ever whole."""
    others = sample.values[:, ~sample.is_whole]
    are_fractions = np.count_nonzero(others != np.round(others)) > 0.8 * np.count_nonzero(others)
    least_distinct = 2 if len(sample) >= 8 and sample.kind != "histograms" else 3
    varies = (sample.distinct_count >= least_distinct) & (np.count_nonzero(sample.values, axis=0) > 1)
    return sample.is_whole & varies & are_fractions & sample.is_long(4)


def _fractions_among_whole(sample: Sample) -> np.ndarray:
    """Columns such as weights or averages, beside counts. Columns of only 0 and 1 may be fractions too."""
    if sample.is_whole.sum() < 2 or (sample.distinct_count[sample.is_whole] > 2).mean() < 0.5:
        return np.zeros_like(sample.is_whole)
    return ~sample.is_whole & sample.is_long(4 if sample.kind == "bins" else 8)


def _unrelated(sample: Sample) -> np.ndarray:
    """A first column, such as the genes' lengths, that lacks the zeros or the rises and falls that all others share."""
    marked = np.zeros_like(sample.is_whole)
    could_be_lengths = sample.is_whole[0] and sample.distinct_count[0] > 20 and not sample.in_series[0]
    if len(sample) < 100 or len(marked) < 3 or not could_be_lengths or sample.values.min() < 0:
        return marked
    zeros = np.mean(sample.values == 0, axis=0)
    logs = np.log1p(sample.values[:, :20])
    correlations = np.corrcoef(logs.T, logs[:, 1:].mean(axis=1))[-1, :-1]
    marked[0] = zeros[0] == 0 and (zeros[1:].min() > 0.1 or correlations[1:].min() > max(0.9, correlations[0] + 0.4))
    return marked


def _ids_among_coordinates(sample: Sample) -> np.ndarray:
    """Coordinates may be in order too, so a column counts only if the points differ without it."""
    is_even = sample.is_evenly_spaced & (len(sample) > 2)
    stands_out = is_even | _sorted(sample) | _shuffled_ids(sample) | (~sample.is_whole).any() | sample.suspect
    is_only_whole = sample.is_whole.sum() == 1 and len(sample.is_whole) > 2
    marked = sample.could_be_ids & stands_out & (~sample.in_series | is_only_whole)
    return marked & (len(np.unique(sample.values[:, ~marked], axis=0)) > max(1, len(sample) / 2))


Test = tuple[Sign, Callable[[Sample], np.ndarray]]
TESTS: tuple[Test, ...] = (
    (Sign.TOTAL, _totals),
    (Sign.STEADY, _evenly_spaced),
    (Sign.TOTAL, _totals_beside_annotations),
    (Sign.STEADY, _sorted),
    (Sign.CYCLES, _cycles),
    (Sign.IDS, _shuffled_ids),
    (Sign.CONSTANT, _constants),
    (Sign.MEAN, _means),
    (Sign.NO_SHARE, _beside_shares),
    (Sign.SCALE, _larger_scale),
    (Sign.SCALE, _smaller_scale),
    (Sign.SCALE, _narrow_and_large),
    (Sign.WHOLE, _whole_among_fractions),
    (Sign.FRACTIONS, _fractions_among_whole),
    (Sign.SCALE, _apart_from_like_bins),
    (Sign.UNRELATED, _unrelated),
)
COORDINATE_TESTS: tuple[Test, ...] = (
    (Sign.IDS, _ids_among_coordinates),
    (Sign.SCALE, _larger_scale),
    (Sign.WHOLE, lambda sample: _whole_among_fractions(sample) & ~sample.in_series),
)


def series_of(names: Sequence[str] | None, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Which of `count` names belong to a series, and which few stand outside one that all the others belong to.

    Names are of a series if they share their start and are numbered (px1, px2), share a file's extension, or are
    successive letters (x, y).
    """
    if names is None or is_positional(names):
        return np.zeros(count, bool), np.zeros(count, bool)
    letters = {ord(name) for name in names if len(name) == 1 and name.isalpha()}
    stems = [_stem(name, letters) for name in names]
    sizes = Counter(stems)
    members = np.array([stem is not None and sizes[stem] > 1 for stem in stems], bool)
    if members.sum() < 2 or count - members.sum() > min(EDGE_COLUMNS, members.sum()):
        return members, np.zeros(count, bool)
    return members, ~members


def _stem(name: str, letters: set[int]) -> str | None:
    if extension := re.search(r"\.[a-z]{2,5}$", name):
        return extension[0]
    if digit := re.search(r"\d", name):
        return name[: digit.start()] + "0"
    if len(name) == 1 and {ord(name) - 1, ord(name) + 1} & letters:
        return "a"
    return None
