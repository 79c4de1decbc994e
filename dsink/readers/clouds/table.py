"""Reading a source as a table with one point a row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from dsink import doubts
from dsink.arrays import BLOCK_ENTRIES, in_memory, real_array
from dsink.devices import require_memory
from dsink.errors import InputError
from dsink.headings import UNNAMED, is_axis, is_summary
from dsink.labels import are_missing, as_text
from dsink.readers.hints import Hints
from dsink.readers.judging import Side, kept_places
from dsink.readers.raw import Column, ColumnKind, RawTable
from dsink.readers.selection import Axis, select
from dsink.readers.table import Table


@dataclass(frozen=True, eq=False)
class PointTable:
    """The columns of numbers that may be features, and the other columns that are of use.

    Attributes
    ----------
    axis, places
        The columns of the file, and where among them those of `points` are.
    keys
        The columns that group and weigh the points, by the names that the user gave.
    labels
        The other columns that may describe samples, by name.
    carried
        Those of them that may be carried along.
    faults
        The columns that hold neither numbers nor labels, which are refused unless they describe whole samples.
    judged_by
        What may show that a column of `points` is no feature. Nothing does in a plain array, or once they are chosen.
    compensated
        For an FCS file that has a spillover matrix, whether it was applied.
    """

    axis: Axis
    places: Sequence[int]
    points: np.ndarray
    keys: dict[str, Column] = field(default_factory=dict)
    labels: dict[str, Column] = field(default_factory=dict)
    carried: Sequence[str] = ()
    faults: doubts.Doubts = field(default_factory=dict)
    judged_by: Literal["nothing", "headings", "values"] = "nothing"
    lines: np.ndarray | None = None  # The line of each row in a text file.
    compensated: bool | None = None

    @cached_property
    def names(self) -> list[str] | None:
        names = [self.axis.name(at) for at in self.places]
        return None if not self.axis.names or are_missing(names) or len(names) != self.points.shape[1] else names

    def describe_row(self, row: int) -> str:
        place = f"row {row}" if self.lines is None else f"line {self.lines[row]}"
        return f"{place} of {self.axis.origin}"

    def take(self, rows: Sequence[int] | np.ndarray | None) -> "PointTable":
        if rows is None:
            return self

        def cut(columns: dict[str, Column]) -> dict[str, Column]:
            return {name: column._replace(codes=column.codes[rows]) for name, column in columns.items()}

        lines = None if self.lines is None else self.lines[rows]
        return replace(self, points=self.points[rows], keys=cut(self.keys), labels=cut(self.labels), lines=lines)


def from_array(table: Table, origin: object, hints: Hints) -> PointTable:
    """An array whose every column holds numbers."""
    table = select(table, origin, hints)
    points = _in_memory(table, origin)
    names = None if table.column_names is None else as_text(table.column_names)
    axis = Axis(origin, "column", names, points.shape[-1], hints)
    is_judged = not are_missing(names) and hints.columns is None and not table.origin.are_bins_chosen
    return PointTable(axis, range(axis.count), points, judged_by="headings" if is_judged else "nothing")


def _in_memory(table: Table, origin: object) -> np.ndarray:
    shape = getattr(table.source, "shape", ())
    if math.prod(shape) > BLOCK_ENTRIES:
        size = f"{' x '.join(f'{length:,}' for length in shape)} coordinates"
        require_memory(16 * math.prod(shape), f"{origin}, with {size},", "give rep= or columns= (--columns)")
    points = in_memory(real_array(table.data, str(origin)))
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2:
        raise InputError(f"{origin} has shape {points.shape}; give it one point a row, and one feature a column")
    return points


def carried_places(axis: Axis, taken: Sequence[int]) -> list[int]:
    """The columns that may describe samples. One that the user's options leave out never does, unless it is named."""
    hints = axis.hints
    left_out = {*taken, *axis.dropped()}
    if hints.annotations is not None:
        return [*dict.fromkeys(axis.find(hints.annotations, hints.shared_drops))]
    return [at for at in range(axis.count) if hints.columns is None and at not in left_out and axis.name(at)]


def from_raw(raw: RawTable, hints: Hints) -> PointTable:
    """Text, a sheet, Parquet or a DataFrame."""
    axis = Axis(raw.origin, "column", raw.headings, len(raw.kinds), hints)
    keys = {name: axis.named(name) for name in hints.keys}
    carried = carried_places(axis, [*keys.values()])
    first = raw.first_filled
    index = [first] if raw.headings and axis.count > 1 and UNNAMED.fullmatch(raw.headings[first]) else []
    reserved = {*keys.values(), *index, *(carried if hints.annotations is not None and hints.columns is None else ())}
    chosen = [at for at in axis.chosen() or range(axis.count) if at not in reserved]
    places = [at for at in chosen if raw.is_read_as_numbers(at, hints)]
    others = [at for at in chosen if at not in places]
    if not places:
        raise InputError(f"{raw.origin} has no column of numbers to take as a feature")

    # Whether a column of amounts such as ND describes whole samples is known only once they are all read.
    described = [at for at in dict.fromkeys([*carried, *others]) if at not in places or hints.annotations is not None]
    wordy = [at for at, kind in enumerate(raw.kinds) if kind in (ColumnKind.TEXT, ColumnKind.MIXED)]
    naming = [at for at in [*index, *wordy] if at not in keys.values()][:1]
    values, labels, lines = raw.read(places, [*dict.fromkeys([*keys.values(), *described, *naming])])
    is_plain = values.shape[1] != len(places) or (raw.headings is not None and are_missing(raw.headings))
    table = PointTable(
        axis,
        places,
        _in_memory(Table(values), raw.origin),
        {name: raw.typed(labels[at], as_written=name in hints.by) for name, at in keys.items()},
        {axis.name(at): raw.typed(labels[at]) for at in described if at in carried or raw.fault(at, True)},
        [axis.name(at) for at in carried],
        {at: fault for at in others if (fault := raw.fault(at, among_features=True))},
        "nothing" if is_plain or hints.columns is not None else "values",
        lines,
    )
    own_names = labels[naming[0]].texts() if naming else raw.index
    names = [*filter(None, [labels[keys[hints.by[0]]].texts() if hints.by else None, own_names])]
    return _without_summaries(table, names, is_plain and not names)


def _without_summaries(table: PointTable, names: Sequence[list[str]], is_plain: bool) -> PointTable:
    """The rows that the user's options leave, less a row of totals. Any other that may be a summary is refused.

    `names` has the rows' samples, their own labels, or both in that order.
    """
    height = len(table.points)
    shown = [*names[0]] if names else None
    aliases = names[1] if len(names) > 1 else None
    if shown and aliases:
        shown[-doubts.OUTER :] = [
            label if is_summary(label) else sample
            for sample, label in zip(shown[-doubts.OUTER :], aliases[-doubts.OUTER :], strict=True)
        ]
    axis = Axis(table.axis.origin, "row", shown, height, table.axis.hints, aliases)
    chosen = axis.chosen()
    table = table.take(chosen)
    if is_plain or not height:
        return table
    places = chosen or range(height)
    shown = [axis.name(at) for at in chosen] if chosen else shown or []
    # A name that several rows have, such as All, is that of a sample or of a kind of cell.
    headed = [at for at in doubts.outer(len(shown)) if is_summary(shown[at]) and shown.count(shown[at]) == 1]
    in_rows, in_columns = doubts.sums_and_means(table.points, (headed, ()), are_points=True)
    if table.judged_by == "values":
        totals = {
            table.places[at]: why for at, why in in_columns.items() if not is_axis(table.axis.name(table.places[at]))
        }
        table = replace(table, faults=table.faults | totals)
    return table.take(kept_places(Side(axis, places, shown, ()), dict.fromkeys(headed, doubts.IS_SUMMARY), in_rows))
