"""What in a table of points may not be what its owner meant: labels among the features, totals, and misspelt ids."""

import string
import unicodedata
from collections.abc import Sequence

import numpy as np

from dsink.errors import warn
from dsink.labels import listed, shortened
from dsink.outliers import Sample, Sign, find_outliers, series_of
from dsink.readers.clouds.table import PointTable
from dsink.readers.columns import is_label_heading

MIN_REPEATS = 20  # A column is taken to describe samples once this many points have repeated their sample's value.
MIN_TOTALLED_POINTS = 8
JUDGED_POINTS = 2000  # This many points show whether a column holds labels.
LABEL_SIGNS = (Sign.STEADY, Sign.CYCLES, Sign.IDS, Sign.WHOLE)
CHOOSE_FEATURES = "choose the features with columns= (--columns)"


def warn_of_near_misses(ids: Sequence[str], origin: object) -> None:
    """Warn of a sample that a slip in typing its name may have split in two."""
    first_spelling: dict[str, str] = {}
    for label in ids:
        loose = unicodedata.normalize("NFKC", label).casefold().strip(string.whitespace + ".\0")
        if first_spelling.setdefault(loose, label) != label:
            warn(
                f"{origin}: {listed([first_spelling[loose], label])} are taken for two samples, though their names "
                "are nearly the same; if they are one, write its name in one way"
            )
            return


def without_ids(table: PointTable, reports: bool = True) -> PointTable:
    """The table less the columns of whole numbers that are headed like labels, or that only number the rows."""
    if not table.may_hold_labels or not table.names:
        return table
    places = [
        at
        for at, name in enumerate(table.names)
        if (is_label_heading(name) or (at == 0 and not name)) and not (table.points[:, at] % 1 > 0).any()
    ]
    if len(places) == len(table.names):
        return table
    headed = [table.names[at] for at in places if table.names[at] not in ("", "Unnamed: 0")]
    if headed and reports:
        warn(f"{table.origin}: left out {listed(headed)}, headed like labels. To keep any, {CHOOSE_FEATURES}")
    return table.without(places)


def describing_samples(origin: object, constant: Sequence[str], names: Sequence[str], repeats: int) -> Sequence[str]:
    """Which of the features that are `constant` within every sample are facts about it, such as an age."""
    if not constant or len(constant) == len(names):
        return ()
    if repeats < MIN_REPEATS:
        warn(
            f"{origin}: {listed(constant)} is constant within every sample, but is kept as a feature, since the points "
            f"are too few to tell. To leave it out, or to silence this, {CHOOSE_FEATURES}"
        )
        return ()
    warn(
        f"{origin}: left out {listed(constant)}, constant within every sample, from the features. "
        f"To keep any, or to silence this, {CHOOSE_FEATURES}"
    )
    return constant


def warn_of_totals(table: PointTable) -> None:
    """Warn of a spreadsheet's row of totals. Among a few points, the last can be the sum of the rest by chance."""
    points = table.points
    if table.lines is None or len(points) < MIN_TOTALLED_POINTS or not points[-1].any():
        return
    if np.allclose(points[:-1].sum(axis=0), points[-1], rtol=1e-3):
        warn(f"{table.describe_row(len(points) - 1)} is the sum of those above, but is taken for a point; delete it")


def warn_of_labels(table: PointTable, skipped: Sequence[str]) -> None:
    """Warn of features that look like a time, a row's number or a cluster's."""
    assert table.names is not None
    places = [at for at, name in enumerate(table.names) if name not in skipped]
    names = [table.names[at] for at in places]
    points = table.points[:JUDGED_POINTS, places].astype(np.float64)
    if len(points) < MIN_REPEATS or not np.isfinite(points).all():
        return
    in_series, suspect = series_of(names, len(names))
    for at, sign in find_outliers(Sample(points, "coordinates", suspect, in_series)).items():
        if sign in LABEL_SIGNS and not in_series[at]:
            warn(
                f'{table.origin}: column "{shortened(names[at])}" {sign.value}, but is used as a feature. '
                f"To leave it out, or to silence this, {CHOOSE_FEATURES}"
            )
