"""Applying the rules of `dsink.doubts` to a table of histograms or of points."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from dsink import doubts
from dsink.arrays import in_memory, row_blocks, rows_per_block
from dsink.errors import warn
from dsink.headings import is_numbered_thing, is_summary
from dsink.labels import are_missing, key
from dsink.readers.columns import Columns
from dsink.readers.hints import NONE
from dsink.readers.selection import Axis
from dsink.readers.table import Table, take

MIN_SERIAL = 100  # Counts that are this large hardly ever differ by 1 from row to row.


class Side(NamedTuple):
    """The rows or the columns of a table: their names, where they are in the file, and the names that are bins."""

    axis: Axis
    places: Sequence[int]
    names: Sequence[str]
    bins: Collection[str]


def judged(table: Table, columns: Columns, rows: Side, values: Side) -> Table:
    """The table without the summaries that their names and their numbers both show. Any other doubt is refused."""
    if 0 in table.shape or _is_cost(table) or (rows.axis.wanted is not None and values.axis.wanted is not None):
        return table
    headed = [[at for at in doubts.outer(len(side.names)) if is_summary(side.names[at])] for side in (rows, values)]
    hints = columns.axis.hints
    in_rows, in_columns = doubts.sums_and_means(table.source, headed, hints.role == "points" and not hints.transpose)
    by_columns = _doubts(table, values) | _doubts_without_ids(table, columns)
    if hints.id_column == NONE:
        by_columns = {
            at: why
            for at, why in by_columns.items()
            if at and not is_numbered_thing(columns.axis.name(values.places[at]))
        }
    kept_columns = kept_places(values, by_columns, in_columns, columns)
    return take(table, kept_places(rows, _doubts(table, rows), in_rows), kept_columns)


def kept_places(
    side: Side, by_name: doubts.Doubts, by_arithmetic: doubts.Doubts, columns: Columns | None = None
) -> list[int] | None:
    """The positions to keep along one side, or None for all. What the user chose is not judged."""
    axis = side.axis
    if axis.wanted is not None:
        return None
    found = {
        at: why for at, why in (by_name | by_arithmetic).items() if key(axis.name(side.places[at])) not in side.bins
    }
    certain = {at for at in found if at in by_arithmetic and is_summary(axis.name(side.places[at]))}
    if doubted := {side.places[at]: why for at, why in found.items() if at not in certain}:
        raise axis.refusal(doubted, side.places, columns.advice_on_ids(min(doubted)) if columns else "")
    for at in sorted(certain):
        warn(f"{axis.origin}: left out {axis.describe(side.places[at])}, which {found[at]}")
    return [at for at in range(len(side.places)) if at not in certain] if certain else None


def _is_cost(table: Table) -> bool:
    """Whether a table is plainly a cost, whatever its role: square, with zeros on its diagonal and nowhere else."""
    values = table.source
    if not isinstance(values, np.ndarray) or values.shape[0] != values.shape[1] or len(values) < 2:
        return False
    return not values.diagonal().any() and np.count_nonzero(values) == values.size - len(values)


def _doubts(table: Table, side: Side) -> doubts.Doubts:
    hints = side.axis.hints
    is_column = side.axis.noun == "column"
    found = {} if is_column else doubts.named_as_summaries(side.names, only_outer=hints.role == "points")
    if hints.role == "points" and is_column != hints.transpose:
        points = in_memory(table.data)
        return doubts.doubtful_features(
            None if are_missing(side.names) else side.names, [points if is_column else points.T]
        )
    if hints.role == "histograms" and side.names and (is_column or hints.transpose):
        return doubts.outside_series(side.names) | doubts.headed_as_annotations(side.names) | found
    return found


def _doubts_without_ids(table: Table, columns: Columns) -> doubts.Doubts:
    hints = columns.axis.hints
    is_first_spare = columns.values[0] == columns.first and len(columns.values) > 1
    if columns.has_ids or not is_first_spare or (hints.role == "points" and not hints.transpose):
        return {}
    blocks = [in_memory(block[:, [0, 1]]) for _, block in row_blocks(table.source, rows_per_block(table.source))]
    first, second = np.concatenate(blocks, dtype=float).T
    is_long = len(first) >= doubts.UNLIKELY_RUN
    if doubts.is_evenly_spaced(first) or (doubts.counts_with_gaps(first) and (is_long or first[0] >= MIN_SERIAL)):
        return {0: "is evenly spaced, as row numbers or an axis are"}
    if hints.transpose and is_long and doubts.is_ordered(first) and not doubts.is_ordered(second, np.less_equal):
        return {0: "is in order, as an axis is"}
    return {}
