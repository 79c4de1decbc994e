"""Which column of a raw table holds its ids, which hold its values, and which hold other labels."""

from collections.abc import Collection
from dataclasses import replace

from dsink.errors import InputError
from dsink.headings import UNNAMED, is_id_heading, is_numbered_thing
from dsink.labels import key, listed, shortened
from dsink.readers.hints import NONE, Hints
from dsink.readers.raw import ColumnKind, RawTable
from dsink.readers.selection import Axis
from dsink.readers.text.notation import CellKind, count, is_amount, is_padded

MIN_SHUFFLED_IDS = 12  # Fewer counts than this often differ from each other by chance.


class Columns:
    """The parts that the columns play, by position. `first` is the first that is not empty."""

    def __init__(self, raw: RawTable, hints: Hints) -> None:
        if raw.index and hints.id_column not in (*(raw.headings or ()), NONE):
            hints = replace(hints, id_column=None)  # It means the index, which is a column once the frame is text.
        self.raw = raw
        self.axis = Axis(raw.origin, "column", raw.headings, len(raw.kinds), hints)
        self.first = next((at for at, kind in enumerate(raw.kinds) if kind is not ColumnKind.BLANK), 0)
        chosen = self.axis.chosen() or range(self.axis.count)
        self.ids = self._found_ids(chosen) if hints.id_column is None else self._given_ids(hints.id_column)
        self.values = [at for at in chosen if at != self.ids and raw.is_read_as_numbers(at, hints)]
        self.others = sorted({*chosen} - {*self.values, self.ids})
        if not self.values:
            self.refuse_others(())
            raise InputError(f"{raw.origin} has no column of numbers")

    @property
    def has_ids(self) -> bool:
        return self.ids is not None or bool(self.raw.index)

    def _given_ids(self, given: int | str) -> int | None:
        axis = self.axis
        if given == NONE:
            return None
        if axis.names and str(given) in axis.names and not isinstance(given, int):
            return axis.names.index(str(given))
        if str(given).isdecimal() and 1 <= int(given) <= axis.count:
            return int(given) - 1
        names = f", or one of {listed(axis.names)}" if axis.names else ""
        raise InputError(
            f"{axis.origin} has no column {shortened(repr(given))}; give {axis.hints.flag('id-column')} a number from "
            f"1 to {axis.count}, none{names}"
        )

    def _found_ids(self, chosen: Collection[int]) -> int | None:
        """The best of the columns that hold labels: one that never repeats, is headed like ids, and comes early."""

        def rank(at: int) -> tuple[bool, bool, int]:
            cells = self.raw.first_cells(at)
            return len({*cells}) < len(cells), not self._is_headed_as_ids(at), at

        is_explicit = self.axis.wanted is not None and not self.axis.hints.keeps_every_column
        passed_over = self.axis.dropped() | ({*chosen} - {self.first} if is_explicit else set())
        places = () if self.raw.index else range(self.axis.count)
        labels = [at for at in places if at not in passed_over and self._holds_labels(at, chosen)]
        return min(labels, key=rank, default=None)

    def _is_headed_as_ids(self, at: int) -> bool:
        return bool(self.axis.names) and (is_id_heading(self.axis.name(at)) or is_numbered_thing(self.axis.name(at)))

    def _holds_labels(self, at: int, chosen: Collection[int]) -> bool:
        kind = self.raw.kinds[at]
        if kind in (ColumnKind.TEXT, ColumnKind.BLANK):
            return kind is ColumnKind.TEXT
        if at == self.first and self.axis.names and UNNAMED.fullmatch(self.axis.name(at)):
            return True
        if kind is ColumnKind.NUMBERS:  # Unless columns are chosen, this is left until the cost's names are known.
            may_be_ids = at not in chosen or is_id_heading(self.axis.name(at))
            is_decided = at == self.first and self.axis.wanted is not None
            return is_decided and may_be_ids and self.numbers_rows(at, self.raw.first_cells(at))
        cells = self.raw.first_cells(at)
        words = len(cells) - count(CellKind.NUMBER, cells) - sum(map(is_amount, cells))
        if self._is_headed_as_ids(at) or (at == self.first and 2 * words > len(cells)):
            return True
        return is_padded(cells) and at in (self.first, self.axis.count - 1)

    def numbers_rows(self, at: int, cells: list[str]) -> bool:
        """Whether the heading of a column of numbers says that they are ids, and its cells agree."""
        heading = self.axis.name(at)
        if not self._is_headed_as_ids(at) or len({*cells}) < len(cells):
            return False
        if is_id_heading(heading) and heading.casefold() not in ("id", "ids", "index"):
            return True
        # A heading such as "index" or "plot" could be a word that is counted.
        are_whole = all(cell.strip().isdecimal() for cell in cells)
        return are_whole and (len(cells) >= MIN_SHUFFLED_IDS or sorted(cells, key=float) == cells)

    def refuse_others(self, bins: Collection[str]) -> None:
        """Refuse a column that holds neither numbers nor labels. One that is named among the `bins` is no label."""
        faults = {}
        for at in self.others:
            is_bin = key(self.axis.name(at)) in bins
            if fault := self.raw.fault(at, self.axis.hints.role == "points", may_be_labels=not is_bin):
                faults[at] = fault
        if faults:
            raise self.axis.refusal(faults, self.values, self.advice_on_ids(min(faults)))

    def advice_on_ids(self, at: int) -> str:
        """The advice to take a column for the ids, where that could be right."""
        if self.has_ids and not self._is_headed_as_ids(at):
            return ""
        return f", or {self.axis.hints.flag('id-column', self.axis.term(at).lstrip('#'))} if it holds the ids"
