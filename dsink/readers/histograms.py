"""Reading a source as histograms, a cost or points."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from dsink.doubts import outer
from dsink.headings import is_axis, is_id_heading
from dsink.labels import BinNames, are_missing, key
from dsink.readers.columns import Columns
from dsink.readers.dispatch import access_of, open_source, origin_of
from dsink.readers.files import require_shape
from dsink.readers.hints import NONE, Hints
from dsink.readers.judging import Side, judged
from dsink.readers.raw import RawTable
from dsink.readers.selection import Axis, select
from dsink.readers.table import Table, take
from dsink.readers.text.notation import is_padded


def read(source: Any, hints: Hints = Hints()) -> Table:
    """An array, another library's object, or a path."""
    return Draft(source, hints).settled(hints.bin_names)


class Draft:
    """A source with every column that holds numbers.

    Histograms and their cost each show which names in the other's file are bins. So one is read as a draft, and is
    `settled` once the other is read.
    """

    def __init__(self, source: Any, hints: Hints) -> None:
        self._hints = hints
        self._access = access_of(source)
        self._columns: Columns | None = None
        opened = open_source(source, hints)
        if not isinstance(opened, RawTable):
            require_shape(getattr(opened.source, "shape", ()), origin_of(source))
        self._table = (
            self._numbers_of(opened) if isinstance(opened, RawTable) else select(opened, origin_of(source), hints)
        )

    @property
    def table(self) -> Table:
        hints = self._hints
        origin = self._table.origin
        wanted = hints.rows if hints.transpose else hints.columns
        if wanted is not None:
            is_pattern = "*" in str(wanted) or isinstance(wanted, re.Pattern)
            origin = origin._replace(are_bins_chosen=True, is_order_chosen=not is_pattern)
        table = self._table.relabeled(origin=origin._replace(access=self._access))
        return table.transposed() if hints.transpose else table

    def settled(self, bin_names: Sequence[str] | None) -> Table:
        """The table without its ids and its totals. Whatever is named in `bin_names` is data."""
        columns = self._columns
        if columns is None:
            return self.table
        hints = self._hints
        bins = {} if bin_names is None or are_missing(bin_names) else BinNames.of(bin_names).places
        are_columns_bins = (hints.role != "points") != hints.transpose
        row_bins, column_bins = ((), bins) if are_columns_bins else (bins, ())
        columns.refuse_others(column_bins)
        self._leave_out_ids(columns, row_bins, column_bins)
        rows = Axis.of(self._table, columns.axis.origin, "row", hints)
        chosen = rows.chosen()
        table = take(self._table, chosen)
        is_plain = bool(columns.axis.names) and are_missing(table.column_names) and are_missing(table.row_names)
        if not is_plain and hints.role != "cost" and table.shape[1] == len(columns.values):
            by_row = Side(rows, chosen or range(rows.count), table.row_names or (), row_bins)
            table = judged(
                table, columns, by_row, Side(columns.axis, columns.values, table.column_names or (), column_bins)
            )
        self._table = table
        self._columns = None
        return self.table

    def _numbers_of(self, raw: RawTable) -> Table:
        columns = Columns(raw, self._hints)
        self._columns = columns
        # These columns are read as text too, since they may yet turn out to hold ids.
        is_open = self._hints.columns is None and self._hints.id_column != NONE and len(columns.values) > 1
        ends = [columns.values[at] for at in outer(len(columns.values))] if is_open else []
        numbered = [at for at in ends if at == columns.first or (raw.headings and is_id_heading(raw.headings[at]))]
        values, self._labels, _ = raw.read(
            columns.values, numbered if columns.ids is None else [columns.ids, *numbered]
        )
        ids = raw.index if columns.ids is None else self._labels.pop(columns.ids).texts()
        holds_vectors = values.shape[1] != len(columns.values)
        names = None if holds_vectors or not raw.headings else [raw.headings[at] for at in columns.values]
        return Table(sparse.csr_array(values) if sparse.issparse(values) else values, ids, names)

    def _leave_out_ids(self, columns: Columns, row_bins: Collection[str], column_bins: Collection[str]) -> None:
        """Take out the columns of numbers that are plainly ids. One names the rows, if it is first or the only one."""
        found = []
        is_cost = self._hints.role == "cost"
        for at, labels in self._labels.items():
            cells = labels.texts()
            is_first = at == columns.first and self._hints.id_column is None and not columns.raw.index
            if key(columns.axis.name(at)) in column_bins or (is_cost and (not is_first or columns.has_ids)):
                continue
            if self._begins_with_ids(columns, cells, row_bins) if is_first else columns.numbers_rows(at, cells):
                found.append(at)
                if is_first or not columns.has_ids:
                    columns.ids = at
                    self._table = self._table.relabeled(row_names=cells)
        if 0 < len(found) < len(columns.values):
            kept = [at for at, place in enumerate(columns.values) if place not in found]
            self._table = take(self._table, columns=kept)
            columns.values = [columns.values[at] for at in kept]

    def _begins_with_ids(self, columns: Columns, cells: list[str], row_bins: Collection[str]) -> bool:
        height, width = self._table.shape
        if self._hints.role == "cost":
            # If the zeros of a cost's diagonal start in the first column, the extra column is the last.
            return width == height + 1 and (height < 2 or bool(np.asarray(self._table).diagonal().any()))
        if is_padded(cells) and not is_padded(columns.raw.first_cells(columns.values[1])):
            return True
        names_bins = (
            width > 2
            and len(row_bins) > 0
            and {*row_bins} <= {*cells}
            and not is_axis(columns.axis.name(columns.first))
        )
        return names_bins or columns.numbers_rows(columns.first, cells)
