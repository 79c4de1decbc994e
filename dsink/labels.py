"""Ids and bin names: as text, as keys to match, and as cells of a spreadsheet."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from dsink.errors import escaped, printable, without_secrets

# A spreadsheet evaluates a cell that begins like this, unless an apostrophe comes first.
FORMULA = re.compile(r"'*\s*[=+\-@]")
NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")
SURROGATE = re.compile("[\ud800-\udfff]")  # UTF-8 has none.


def as_text(labels: Iterable[Any]) -> list[str]:
    """Labels of any type as strings that can be stored. A byte that is not UTF-8, as in a file's name, is escaped."""
    texts = (label.decode(errors="surrogateescape") if isinstance(label, bytes) else str(label) for label in labels)
    return [text if text.isascii() else SURROGATE.sub(lambda match: escaped(match[0]), text) for text in texts]


def row_labels(values: Any) -> list[str] | None:
    """The names of the rows of a pandas or xarray object, or of a table that dsink read."""
    if hasattr(values, "iloc"):
        return as_text(values.index)
    if hasattr(values, "dims") and hasattr(values, "indexes"):
        return coordinate_labels(values, 0)
    labels = getattr(values, "row_names", None)
    return None if labels is None else as_text(labels)


def coordinate_labels(array: Any, axis: int) -> list[str] | None:
    """The coordinates along an axis of a DataArray, unless it has none or they only count."""
    if axis >= array.ndim or array.dims[axis] not in array.indexes:
        return None
    labels = as_text(array.indexes[array.dims[axis]])
    return None if is_positional(labels) else labels


def key(name: str) -> str:
    """The form in which names are compared. It is normalised because systems differ in how they store accents."""
    return unicodedata.normalize("NFC", name.strip())


def loosely(name: str) -> str:
    """A name without its case, its spaces, a last full stop or ".0", and any characters that cannot be seen."""
    visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name).casefold()))
    return re.sub(r"(?<!\d)[ _]+|[ _]+(?!\d)|\.0?$", "", visible.strip())


class BinNames(list[str]):
    """Names that keep their lookup table, so that matching a few words does not read a whole vocabulary again."""

    @classmethod
    def of(cls, names: Sequence[str]) -> "BinNames":
        return names if isinstance(names, cls) else cls(names)

    @cached_property
    def keys(self) -> list[str]:
        return [key(name) for name in self]

    @cached_property
    def places(self) -> dict[str, int]:
        """The position of each key."""
        return {name: place for place, name in enumerate(self.keys)}

    @cached_property
    def repeated(self) -> list[str]:
        """The keys that occur more than once."""
        if len(self.places) == len(self):
            return []
        return [name for name, count in Counter(self.keys).items() if count > 1]


def is_positional(names: Iterable[str]) -> bool:
    """Whether the names are 0, 1, 2, ..., which is how pandas labels an axis that has no names."""
    return all(name == str(place) for place, name in enumerate(names))


def are_missing(names: Iterable[str] | None) -> bool:
    """Whether an axis has no names, or only its positions."""
    return names is None or is_positional(names)


def are_named_alike(first: str, second: str) -> bool:
    """Whether two names begin alike or differ only at the end, as bin1 and bin2, geneA and geneB, or x and y do."""
    first, second = (re.sub(r"[\d.,]+", "", name.strip().casefold()) for name in (first, second))
    return first[:3] == second[:3] or first[:-1] == second[:-1]


def natural_order(name: str) -> tuple[list[Any], str]:
    """A key that sorts the runs of digits in a name by their value."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))], name


def shortened(text: str, most: int = 60) -> str:
    """Text from a file as one printable line of at most `most` characters, for a message or a picture."""
    text = printable(re.sub(r"\s*[\r\n]\s*", " ", without_secrets(text)[: 2 * most]))
    return text if len(text) <= most else f"{text[: most - 3]}..."


def numbered(noun: str, position: int, names: Sequence[Any] | None) -> str:
    """Such as `row 3`, or `row 3 ("d")` if there are names."""
    return f"{noun} {position}" + ("" if names is None else f' ("{shortened(str(names[position]))}")')


def counted(count: int, noun: str) -> str:
    """Such as `1 bin` or `1,024 bins`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Sequence[Any], most: int = 3) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f'"{shortened(str(name))}"' for name in names[:most]) + more


def to_cell(label: str) -> str:
    """`label` as text that no spreadsheet evaluates."""
    return f"'{label}" if FORMULA.match(label) and not NEGATIVE_NUMBER.fullmatch(label) else label


def from_cell(cell: str) -> str:
    """The label in a cell, without any apostrophe that `to_cell` added."""
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
