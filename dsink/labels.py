"""Ids and bin names: as text, as keys to match, and as cells of a spreadsheet."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

# A spreadsheet evaluates a cell that begins like this, unless an apostrophe comes first.
FORMULA = re.compile(r"'*\s*[=+\-@]")
NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def as_text(labels: Iterable[Any]) -> list[str]:
    """Labels of any type as strings."""
    return [label.decode() if isinstance(label, bytes) else str(label) for label in labels]


def row_labels(values: Any) -> list[str] | None:
    """The names of the rows of a pandas object, or of a table that dsink read."""
    labels = values.index if hasattr(values, "iloc") else getattr(values, "row_names", None)
    return None if labels is None else as_text(labels)


def key(name: str) -> str:
    """The form in which names are compared. It is normalised because systems differ in how they store accents."""
    return unicodedata.normalize("NFC", name.strip())


def is_positional(names: Sequence[str]) -> bool:
    """Whether the names are 0, 1, 2, ..., which is how pandas labels an axis that has no names."""
    return all(name == str(place) for place, name in enumerate(names))


def listed(names: Sequence[Any], most: int = 3) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f'"{name}"' for name in names[:most]) + more


def to_cell(label: str) -> str:
    """`label` as text that no spreadsheet evaluates."""
    return f"'{label}" if FORMULA.match(label) and not NEGATIVE_NUMBER.fullmatch(label) else label


def from_cell(cell: str) -> str:
    """The label in a cell, without any apostrophe that `to_cell` added."""
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
