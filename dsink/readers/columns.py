"""Which column of a raw table holds its ids, which hold its values, and which hold other labels."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from dsink.doubts import counts_with_gaps, is_ordered
from dsink.errors import InputError
from dsink.headings import UNNAMED, is_id_heading, is_numbered_thing, lookalikes, words_in
from dsink.labels import key, listed, shortened
from dsink.readers.hints import NONE, Hints
from dsink.readers.raw import ColumnKind, RawTable
from dsink.readers.selection import Axis
from dsink.readers.text.notation import is_padded

MIN_SHUFFLED_IDS = 12  # Fewer counts than this often differ from each other by chance.


class Columns:
    """The parts that the columns play, by position. `first` is the first that is not empty."""

    def __init__(self, raw: RawTable, hints: Hints) -> None:
        if raw.index and hints.id_column not in (*(raw.headings or ()), NONE):
            hints = replace(hints, id_column=None)  # It means the index, which is a column once the frame is text.
        self.raw = raw
        self.axis = Axis(raw.origin, "column", raw.headings, len(raw.kinds), hints)
        self.first = raw.first_filled
        chosen = self.axis.chosen() or range(self.axis.count)
        if hints.id_column is None and self._is_counter(self.first):
            chosen = [at for at in chosen if at != self.first]
            self.first += 1
        self.ids = self._found_ids(chosen) if hints.id_column is None else self._given_ids(hints.id_column)
        self.values = [at for at in chosen if at != self.ids and raw.is_read_as_numbers(at, hints)]
        self.others = sorted({*chosen} - {*self.values, self.ids})
        if not self.values:
            self.refuse_others(())
            raise InputError(f"{raw.origin} has no column of numbers")

    @property
    def has_ids(self) -> bool:
        return self.ids is not None or bool(self.raw.index)

    def _is_counter(self, at: int) -> bool:
        """Whether a column is the row numbers that pandas or R wrote before the real ids."""
        is_unnamed = bool(self.axis.names and UNNAMED.fullmatch(self.axis.name(at)))
        return is_unnamed and self.raw.names_rows(at + 1) and self.raw.kinds[at] is ColumnKind.NUMBERS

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
        places: Sequence[int] = () if self.raw.index else range(self.first, self.axis.count)
        if is_explicit or self.first in passed_over:
            # A column such as a name or a date of birth must not come back as the ids, once it is left out.
            places = [at for at in places if at == self.first or self._is_headed_as_ids(at, other_than="name")]
        labels = [at for at in places if at not in passed_over and self._holds_labels(at, chosen)]
        return min(labels, key=rank, default=None)

    def _is_headed_as_ids(self, at: int, other_than: str = "") -> bool:
        heading = self.axis.name(at)
        if not self.axis.names or other_than in words_in(heading) or heading in self._lookalikes:
            return False
        return is_id_heading(heading) or is_numbered_thing(heading)

    @cached_property
    def _lookalikes(self) -> set[str]:
        kinds = self.raw.kinds
        return lookalikes(
            [name for name, kind in zip(self.axis.names or (), kinds, strict=False) if kind is not ColumnKind.TEXT]
        )

    def _holds_labels(self, at: int, chosen: Collection[int]) -> bool:
        kind = self.raw.kinds[at]
        if kind in (ColumnKind.TEXT, ColumnKind.BLANK):
            return kind is ColumnKind.TEXT
        if at == self.first and self.axis.names and UNNAMED.fullmatch(self.axis.name(at)):
            return True
        if kind is ColumnKind.NUMBERS:  # Unless columns are chosen, this is left until the cost's names are known.
            if at != self.first or self.axis.wanted is None:
                return False
            cells = self.raw.first_cells(at)
            if at not in chosen:
                return self._is_headed_as_ids(at) and len({*cells}) == len(cells)
            return is_id_heading(self.axis.name(at)) and self.numbers_rows(at, cells)
        cells = self.raw.first_cells(at)
        words = self.raw.share_of_words(at)
        if self._is_headed_as_ids(at):
            is_plain = at == self.first or kind is ColumnKind.PADDED or is_id_heading(self.axis.name(at))
            return is_plain or words >= 1 / 2
        if at == self.first and words > 1 / 2:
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
        if not are_whole or len(cells) >= MIN_SHUFFLED_IDS:
            return are_whole
        numbers = np.array(cells, float)
        return len(cells) == 1 or counts_with_gaps(numbers) or (is_id_heading(heading) and is_ordered(numbers))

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
