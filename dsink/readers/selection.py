"""The columns or rows that a user chooses by name, number, range or pattern."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import chain, groupby
from typing import Any, Literal

from dsink.doubts import OUTER, Doubts
from dsink.errors import InputError
from dsink.labels import as_text, key, listed, shortened
from dsink.readers.hints import Hints, Selection, SharedDrops
from dsink.readers.table import Table, take
from dsink.readers.text.notation import number

LONG_RUN = 6
MOST_ADVISED = 30  # A message advises dropping at most this many at a time.


@dataclass(frozen=True)
class Axis:
    """The columns or the rows of a file, as its user sees them and messages name them. Numbers start at 1."""

    origin: object  # The file, or what else messages call the table.
    noun: Literal["column", "row"]
    names: Sequence[str] | None
    count: int
    hints: Hints
    aliases: Sequence[str] | None = None  # A second name for each, by which it can be chosen too.

    @classmethod
    def of(cls, table: Table, origin: object, noun: Literal["column", "row"], hints: Hints) -> "Axis":
        names = table.row_names if noun == "row" else table.column_names
        count = table.shape[0 if noun == "row" else 1]
        return cls(origin, noun, None if names is None else as_text(names), count, hints)

    @property
    def wanted(self) -> Selection | None:
        return self.hints.rows if self.noun == "row" else self.hints.columns

    @property
    def unwanted(self) -> Selection | None:
        return self.hints.drop_rows if self.noun == "row" else self.hints.drop_columns

    def name(self, at: int) -> str:
        return self.names[at] if self.names else ""

    def describe(self, at: int) -> str:
        """Such as `column 3 ("Length")`."""
        name = f' ("{shortened(self.name(at))}")' if self.name(at) else ""
        return f"{self.noun} {at + 1}{name}"

    def term(self, at: int) -> str:
        """What a user would type to choose this column or row."""
        name = self.name(at)
        if name and name == shortened(name) and "," not in name and len(self._places[key(name)]) == 1:
            return name
        return self._position(at)

    def terms(self, places: Sequence[int]) -> list[str]:
        """What a user would type to choose these, with a range for each long run."""
        runs = [[at for _, at in run] for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0])]
        terms = ([self._span(run[0], run[-1])] if len(run) > LONG_RUN else map(self.term, run) for run in runs)
        return [*chain.from_iterable(terms)]

    def _span(self, first: int, last: int) -> str:
        """What a user would type to choose every column or row from `first` to `last`."""
        ends = [self.term(first), self.term(last)]
        if ends != [self.name(first), self.name(last)] or ":" in "".join(ends):
            ends = [self._position(first), self._position(last)]
        return ":".join(ends)

    def _position(self, at: int) -> str:
        return f"#{at + 1}" if str(at + 1) in self._places or self._scale else str(at + 1)

    def dropped(self) -> set[int]:
        """The positions that the user drops."""
        return set() if self.unwanted is None else set(self.find(self.unwanted, self.hints.shared_drops))

    def chosen(self) -> list[int] | None:
        """The positions that the user's options leave, in the order given, or None if no option is given."""
        if self.wanted is None and self.unwanted is None:
            return None
        dropped = self.dropped()
        wanted = range(self.count) if self.wanted is None else dict.fromkeys(self.find(self.wanted))
        chosen = [at for at in wanted if at not in dropped]
        if not chosen:
            raise InputError(f"no {self.noun} of {self.origin} is left; choose at least one")
        return chosen

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for at, name in enumerate(self.names or ()):
            places[key(name)].append(at)
        return dict(places)

    def find(self, selection: Any, shared: SharedDrops | None = None) -> Iterator[int]:
        """The positions that a selection names. A term that names none is refused, or is noted in `shared`."""
        is_single = isinstance(selection, str) or not hasattr(selection, "__iter__")
        for item in [selection] if is_single else selection:
            is_list = isinstance(item, str) and key(item) not in self._places
            for term in item.split(",") if is_list else [item]:
                found = self._matching(term)
                if self.aliases:
                    found = sorted({*found, *replace(self, names=self.aliases)._matching(term)})
                if not found and not shared:
                    raise self._lacks(term)
                if shared and found:
                    shared.found.add((self.noun, term))
                elif shared:
                    shared.missing[self.noun, term] = self._lacks(term)
                yield from found

    def _lacks(self, term: Any) -> InputError:
        names = f"a name such as {listed(self.names)}, " if self.names else ""
        return InputError(
            f'{self.origin} has no {self.noun} "{shortened(str(term))}"; give {names}a number from 1 to '
            f"{self.count:,}, a range such as 2:5, or a pattern such as 'px*'"
        )

    def named(self, name: str) -> int:
        """The position of the one column that `by` or `weights` names."""
        found = self._places.get(key(name), [])
        if len(found) > 1:
            raise InputError(f'{self.origin} has {len(found)} columns named "{shortened(name)}"; rename all but one')
        if not found:
            alike_first = sorted(self.names or (), key=lambda heading: key(name).casefold() not in heading.casefold())
            choices = f"give one of {listed(alike_first, 8)}" if self.names else "its columns have no names"
            raise InputError(f'{self.origin} has no column "{shortened(name)}"; {choices}')
        return found[0]

    def refusal(self, doubts: Doubts, kept: Sequence[int], other_fix: str = "") -> InputError:
        """The error for columns or rows that may not be data. `kept` has all that would be read, the doubted too."""
        flag = self.hints.flag
        places = sorted(doubts)
        findings = [f"{self.describe(at)} {doubts[at]}" for at in places[:OUTER]]
        findings += [f"and {len(places) - OUTER:,} more are in doubt"] * (len(places) > OUTER)
        them = "them" if len(places) > 1 else "it"
        dropped = ",".join(self.terms(places[:MOST_ADVISED]))
        everything = ":" if self.noun == "row" else ",".join(self.terms(kept))
        fix = f"To leave {them} out, give {flag(f'drop-{self.noun}s', dropped)}{other_fix}"
        if self.noun == "column" and self.hints.role in ("points", "clouds"):
            fix += f", or columns={self.terms([at for at in kept if at not in doubts])!r}"
        if {*places} <= {*kept}:
            fix += f"; to keep {them}, give {flag(f'{self.noun}s', everything)}"
        reader = "dsink.Clouds" if self.hints.role == "clouds" else "dsink.read"
        return InputError(f"{self.origin}: {'; '.join(findings)}. {fix}. In Python, these are arguments of {reader}")

    def _matching(self, term: Any) -> Sequence[int]:
        """A term is tried as a name, a number, a range and a pattern, in that order."""
        names = self.names or ()
        if isinstance(term, re.Pattern):
            return [at for at, name in enumerate(names) if term.search(name)]
        text = key(str(term))
        if text in self._places:
            return self._places[text]
        if numbered := (text and self._between(text, text)) or self._numbered(text):
            return numbered
        first, mark, last = text.partition(":" if ":" in text else "-")
        if mark == ":" or (first and last):
            # Both ends are of one kind. Mixing them would mistake a wavelength for a position.
            ends = (first.strip(), last.strip())
            found = self._range(self._places.get, *ends) or self._between(*ends) or self._range(self._numbered, *ends)
            if found:
                return found
        return [at for at, name in enumerate(names) if fnmatchcase(key(name), text)]

    def _range(self, find: Callable[[str], list[int] | None], first: str, last: str) -> Sequence[int]:
        starts = find(first) if first else [0]
        stops = find(last) if last else [self.count - 1]
        return range(starts[0], stops[-1] + 1) if starts and stops else ()

    @cached_property
    def _scale(self) -> dict[int, float]:
        """The number that names each place, if the names are mostly numbers in order, other than 0, 1, 2, ..."""
        values = {at: number(name, "," if "," in name else ".") for at, name in enumerate(self.names or ())}
        scale = {at: value for at, value in values.items() if value is not None}
        ticks = [*scale.values()]
        is_axis = ticks in (sorted(ticks), sorted(ticks, reverse=True)) and ticks != [*range(len(ticks))]
        return scale if is_axis and 2 * len(scale) > self.count else {}

    def _between(self, first: str, last: str) -> list[int]:
        """The places on the scale from one number to another, neither of which need be a name."""
        low = number(first or "-inf", ".")
        high = number(last or "inf", ".")
        if low is None or high is None:
            return []
        return [at for at, value in self._scale.items() if min(low, high) <= value <= max(low, high)]

    def _numbered(self, text: str) -> list[int]:
        """`#3` is the third, even where another is named 3."""
        digits = text.removeprefix("#")
        return [int(digits) - 1] if digits.isdecimal() and 1 <= int(digits) <= self.count else []


def select(table: Table, origin: object, hints: Hints) -> Table:
    """The rows and columns that the user chose, of an array whose every column holds values."""
    if hints.chooses_nothing:
        return table
    if len(table.shape) != 2:
        raise InputError(f"{origin} has shape {table.shape}; rows and columns can be chosen only from a table")
    return take(table, Axis.of(table, origin, "row", hints).chosen(), Axis.of(table, origin, "column", hints).chosen())
