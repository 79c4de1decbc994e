"""The check that every table's values pass: a column or row that is unlike the others is never kept in silence.

What is certainly a total, an axis or a row number is left out. A first column that is probably ids is asked about.
Any other outlier is kept, with a warning that names the flag to drop it.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dsink.errors import InputError, warn
from dsink.labels import are_named_alike, is_positional, listed
from dsink.outliers import Sign, series_of
from dsink.readers.columns import ID_HEADING, Columns, is_label_heading
from dsink.readers.hints import NONE
from dsink.readers.sampling import ANNOTATION_RUN, SampledAxis, sample_axes
from dsink.readers.selection import Axis
from dsink.readers.table import Table, take

LONG_SERIES = 8  # Beside this many bins that are named in one series, a bin named otherwise is reported for that alone.
# A total is found by its values. Such a heading only makes it certain in a small table. Add nothing here.
TOTAL_HEADING = re.compile(r"(grand |row |column )?(totals?|totale|sum|summe|somme|suma|gesamt):?", re.IGNORECASE)


def review(
    table: Table,
    columns: Columns,
    *,
    first_cells: Callable[[], list[str]],
    first_line: int | None = None,
    is_file: bool = True,
) -> Table:
    """The table less the rows that the user drops and what is certainly not data, after a warning for each doubt.

    Parameters
    ----------
    first_cells
        Gives the file's first column as it is written, in case it turns out to hold the ids.
    first_line
        The line on which the values of a text table or a sheet begin. Only such a table is refused for a doubt.
    is_file
        Nothing is left out of a DataFrame, whose owner chose its columns and may pass other rows of it later.
    """
    hints = columns.axis.hints
    may_take_ids = is_file and _lacks_ids(table, columns) and hints.id_column is None and hints.columns is None
    if may_take_ids and _begins_with_bin_names(table, columns, first_cells):
        table, columns = with_first_column_as_ids(table, columns, first_cells())
    rows = Axis.of(table, columns.axis.origin, "row", hints)
    row_places: Sequence[int] = rows.chosen() or range(rows.count)
    table = take(table, rows=None if row_places == range(rows.count) else row_places)
    if 0 in table.shape or _is_cost(table):
        return table

    by_column, by_row = sample_axes(table, columns, rows, row_places)
    # One correction can uncover another, as row numbers hide a total.
    while is_file:
        column_totals, row_totals = _certain_totals(by_column, by_row)
        axes = _certain_axes(by_column)
        if not (column_totals or row_totals or axes):
            break
        if 0 in axes and may_take_ids and _lacks_ids(table, columns):
            _note_correction(by_column, {0}, "took {} for the ids, because it is evenly spaced")
            cells = first_cells()
            table, columns = with_first_column_as_ids(table, columns, [cells[place] for place in row_places])
            rows = replace(rows, names=cells)
        else:
            _note_correction(by_column, axes, "left out {}, because it is evenly spaced, like row numbers or an axis")
            _note_correction(by_column, column_totals, "left out a column of totals: {}")
            _note_correction(by_row, row_totals, "left out a row of totals: {}")
            kept_rows = _without(row_places, row_totals)
            kept_columns = _without(columns.values, column_totals | axes)
            table = take(table, kept_rows if row_totals else None, kept_columns)
            row_places = [row_places[at] for at in kept_rows]
            columns = columns._replace(values=[columns.values[at] for at in kept_columns])
        by_column, by_row = sample_axes(table, columns, rows, row_places)

    if hints.role != "cost":
        _report_columns(by_column, columns, _lacks_ids(table, columns), first_line, is_file)
    if hints.role == "histograms" or by_row.sample.kind == "coordinates":
        _report_rows(by_row, None if table.column_names else first_line, is_file)
    return table


def with_first_column_as_ids(table: Table, columns: Columns, ids: list[str]) -> tuple[Table, Columns]:
    """Move the first column from the values to the ids, which are `ids` as the file writes them."""
    table = replace(take(table, columns=range(1, table.shape[1])), row_names=ids)
    return table, columns._replace(ids=0, values=columns.values[1:])


def _lacks_ids(table: Table, columns: Columns) -> bool:
    """Whether the table has no ids, and the file's first column, which might hold them, is among its values."""
    return not table.row_names and columns.values[0] == 0 and len(columns.values) > 1


def _without(places: Sequence[int], unwanted: set[int]) -> list[int]:
    return [at for at, place in enumerate(places) if place not in unwanted]


def _begins_with_bin_names(table: Table, columns: Columns, first_cells: Callable[[], list[str]]) -> bool:
    """Whether a first column of numbers is shown to be ids, by a cost's shape or by the histograms' bins."""
    axis = columns.axis
    height, width = table.shape
    if axis.hints.role == "cost":
        # If the zeros of a cost's diagonal start in the first column, the extra column is the last.
        return width == height + 1 and (height < 2 or bool(np.asarray(table).diagonal().any()))
    bin_names = axis.hints.bin_names
    if width < 3 or not bin_names or is_positional(bin_names) or not {*bin_names} <= {*first_cells()}:
        return False
    in_series, _ = series_of(table.column_names, width)
    if in_series[0]:
        return False
    warn(
        f"{axis.origin}: took {axis.describe(0)} for the ids, because it holds the names of the bins. "
        f"If it is a coordinate, give {axis.hints.flag('id-column', NONE)}"
    )
    return True


def _is_cost(table: Table) -> bool:
    """Whether a table is plainly a cost, whatever its role: square, with zeros on its diagonal and nowhere else."""
    values = table.source
    if not isinstance(values, np.ndarray) or values.shape[0] != values.shape[1] or len(values) < 2:
        return False
    return not values.diagonal().any() and np.count_nonzero(values) == values.size - len(values)


def _certain_totals(*sides: SampledAxis) -> list[set[int]]:
    """For the columns and the rows, the places of the totals that are certain."""
    certain = []
    exact = []
    for side in sides:
        sample = side.sample
        errors = sample.sum_errors
        found = {at for at, sign in side.outliers.items() if sign is Sign.TOTAL}
        exact.append({at for at in found if errors[at] < 1e-3})
        headed = [at for at, name in enumerate(side.names) if TOTAL_HEADING.fullmatch(name)]
        can_drop = len(errors) > 2 and side.axis.wanted is None
        certain.append({at for at in headed if can_drop and (errors[at] <= 0.011 or at in found)})
        # A histogram may pool the others on purpose, but no bin holds exactly half of every histogram.
        if sample.kind == "bins" and len(errors) > 3:
            certain[-1] |= {at for at in exact[-1] if sample.distinct_count[at] > 2 and not sample.in_series[at]}
    if any(certain):  # Totals on one side of a table make an exact sum on the other side certain too.
        for side, totals, candidates in zip(sides, certain, exact, strict=True):
            totals.update(candidates if len(side.sample) > 3 else ())
    return [{side.places[at] for at in totals} for side, totals in zip(sides, certain, strict=True)]


def _certain_axes(side: SampledAxis) -> set[int]:
    """The places of the columns that are evenly spaced, and too long, too large or too plainly headed to be data."""
    sample = side.sample
    certain = set()
    for at, sign in side.outliers.items():
        is_kept = sample.in_series[at] or (side.places[at] == 0 and side.axis.hints.id_column == NONE)
        if sign is not Sign.STEADY or not sample.is_evenly_spaced[at] or is_kept or len(side.places) < 3:
            continue
        is_above = len(sample) >= 8 and sample.values[:, at].min() > 2 * sample.largest_elsewhere[at]
        is_plain = ID_HEADING.fullmatch(side.names[at]) or (len(sample) >= 12 and sample.is_rough and side.names[at])
        if is_above or (is_plain and _counts_rows(side, at)):
            certain.add(side.places[at])
    return certain


def _counts_rows(side: SampledAxis, at: int) -> bool:
    return len(side.sample) > 2 and bool((side.sample.steps[:, at] == side.stride).all())


def _keep_all(side: SampledAxis) -> str:
    """The flag that chooses all the present rows or columns, so that they are not judged."""
    span = ":" if side.axis.noun == "row" else side.axis.span(side.places[0], side.places[-1])
    return side.axis.hints.flag(f"{side.axis.noun}s", span)


def _note_correction(side: SampledAxis, places: set[int], correction: str) -> None:
    for place in sorted(places):
        warn(f"{side.axis.origin}: {correction.format(side.axis.describe(place))}. To keep it, give {_keep_all(side)}")


def _reasons(side: SampledAxis, has_annotations: bool = False) -> dict[int, str]:
    """Why each column or row stands out, by its values or else by its heading alone."""
    sample = side.sample
    reasons = {}
    if side.axis.wanted is None and len(side.names) > 2:
        is_named_apart = sample.kind == "coordinates" or has_annotations
        is_named_apart |= sample.kind == "bins" and sample.in_series.sum() >= LONG_SERIES
        for at, name in enumerate(side.names):
            is_outer = at in (0, len(side.names) - 1) or sample.suspect[at]
            if is_outer and TOTAL_HEADING.fullmatch(name):
                reasons[at] = "is headed as a total, but is not the sum of the others"
            elif (
                is_outer and side.axis.noun == "column" and side.axis.hints.id_column != NONE and is_label_heading(name)
            ):
                reasons[at] = "is headed like labels"
            elif side.axis.noun == "column" and side.axis.names and not name:
                reasons[at] = "has no heading"
            elif is_named_apart and sample.suspect[at] and sample.in_series.any() and not re.search(r"\d", name):
                reasons[at] = "is not named like the others"
    return dict(sorted((reasons | {at: sign.value for at, sign in side.outliers.items()}).items()))


def _report_columns(
    side: SampledAxis, columns: Columns, lacks_ids: bool, first_line: int | None, is_file: bool
) -> None:
    hints = side.axis.hints
    reasons = _reasons(side, has_annotations=len(columns.text) >= ANNOTATION_RUN)
    if hints.id_column == NONE and side.places[0] == 0:
        reasons.pop(0, None)
    elif lacks_ids and hints.columns is None and _probably_ids(side):
        if first_line is not None:
            cells = [f"{value:.12g}" for value in side.sample.values[:3, 0]]
            raise InputError(
                f"{side.axis.describe(0)} of {side.axis.origin} holds {listed(cells)}..., which could be ids or "
                f"values; give {hints.flag('id-column', 1)} or {hints.flag('id-column', NONE)}"
            )
        reasons = {0: "could be ids"} | reasons
    if reasons:
        first = next(iter(reasons))
        as_ids = hints.flag("id-column", side.names[first] or side.places[first] + 1)
        _warn_of_outliers(side, reasons, as_ids if lacks_ids else None, is_file)


def _report_rows(side: SampledAxis, unheaded_line: int | None, is_file: bool) -> None:
    """`unheaded_line` is the number of the first line, if the table has no header."""
    hints = side.axis.hints
    reasons = _reasons(side)
    if unheaded_line is not None and side.axis.wanted is None and _begins_with_ordered_row(side):
        reasons = {0: Sign.STEADY.value} | reasons
    if hints.header == NONE:
        reasons.pop(0, None)
    if reasons:
        could_be_header = unheaded_line is not None and 0 in reasons and side.places[0] == 0
        _warn_of_outliers(side, reasons, hints.flag("header", unheaded_line) if could_be_header else None, is_file)


def _begins_with_ordered_row(side: SampledAxis) -> bool:
    """Whether only the first row is in order, and in round numbers, as a header of sizes or doses would be."""
    sample = side.sample
    if len(sample) < 5 or len(side.places) < 4 or side.places[0] != 0 or side.axis.names or sample.kind != "histograms":
        return False
    is_ordered = (sample.steps.min(axis=0) > 0) | (sample.steps.max(axis=0) < 0)
    is_round = all(float(f"{value:.3g}") == value for value in sample.values[:, 0])
    return bool(is_ordered[0] and is_ordered.mean() <= 0.25 and is_round and sample.is_rough)


def _probably_ids(side: SampledAxis) -> bool:
    """Whether the first column is so like ids that keeping it would probably be wrong."""
    sample = side.sample
    is_named = side.axis.names is not None
    if len(sample) < 2 or (is_named and are_named_alike(*side.names[:2])):
        return False
    first_rises, second_rises = sample.steps[:, :2].min(axis=0) > 0
    is_outlier = 0 in side.outliers
    if side.axis.hints.role == "points":
        return is_named and _counts_rows(side, 0)
    if not is_named:
        return not second_rises and (_counts_rows(side, 0) or (first_rises and is_outlier and len(sample) >= 8))
    if not sample.could_be_ids[0]:
        return first_rises and is_outlier and len(sample) > 3
    is_above = sample.values[:, 0].min() > 2 * sample.largest_elsewhere[0]
    is_among_fractions = len(sample) > 2 and not sample.is_whole[1:].any()
    is_in_order = first_rises and not second_rises and (len(sample) > 4 or _counts_rows(side, 0))
    return is_above or is_among_fractions or is_in_order or (is_outlier and (first_rises or len(sample) >= 8))


def _warn_of_outliers(side: SampledAxis, reasons: dict[int, str], other_fix: str | None, is_file: bool) -> None:
    axis = side.axis
    findings = [f"{axis.describe(side.places[at])} {reason}" for at, reason in reasons.items()]
    if len(findings) > 4:
        findings[4:] = [f"and {len(findings) - 4} more stand out"]
    fix = axis.hints.flag(f"drop-{axis.noun}s", ",".join(axis.term(side.places[at]) for at in reasons))
    if other_fix:
        fix = f"{other_fix} or {fix}"
    subject = "It is" if len(findings) == 1 else "They are"
    message = (
        f"{axis.origin}: {', '.join(findings)}. {subject} kept as data. If that is wrong, give {fix}; "
        f"if it is right, {_keep_all(side)} silences this"
    )
    warn(message if is_file else f"{message}. dsink.read(frame, ...) takes these flags as arguments")
