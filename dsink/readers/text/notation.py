"""The text in one cell of a table: a number in some country's notation, a gap, or a label."""

import re
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import lru_cache

MINUS = "\N{MINUS SIGN}"
SIGN = f"[-+{MINUS}]?"
SPACES = "' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"


def _notation(mark: str, group: str) -> re.Pattern[str]:
    """The numbers that have `mark` before their fraction, and may have `group` between their thousands."""
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group}{SPACES}]\d{{3}})+"
    return re.compile(rf"{SIGN}(?:(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e{SIGN}\d+)?|inf(?:inity)?|nan)", re.I)


NOTATIONS = {".": _notation(".", ","), ",": _notation(",", ".")}  # The keys are the decimal marks.
TO_PYTHON = {".": str.maketrans(MINUS, "-", "," + SPACES), ",": str.maketrans("," + MINUS, ".-", "." + SPACES)}

MISSING = re.compile(r"|n/?a|nan|<na>|null|#n/a", re.I)
GAP = re.compile(rf"{MISSING.pattern}|none|[-?.]|#(nv|name\?|[a-z/0]+!)|n\.?d\.?|bdl|<\s*[a-z].*", re.I)
AMOUNT = re.compile(r"[-+$€£<>~]+ ?\d[\d.,]*|\d[\d.,]* ?[-%€]|\(\d[\d.,]*\)")
MEASURE = re.compile(r"(?i:true|false)|-?\d[\d.,]* [a-zµμ°][a-zA-Z/²³]{0,5}|-?\d[\d.,]*(\*+| ?± ?[\d.,]+)")
PADDED = re.compile(r"0\d+")


class CellKind(Enum):
    NUMBER = "number"
    GAP = "gap"  # It stands where a number should, but cannot be used as one.
    TEXT = "text"


@lru_cache(4096)
def kind_of(cell: str) -> CellKind:
    cell = cell.strip()
    if any(notation.fullmatch(cell) for notation in NOTATIONS.values()):
        return CellKind.NUMBER
    return CellKind.GAP if GAP.fullmatch(cell) or AMOUNT.fullmatch(cell) else CellKind.TEXT


def is_amount(cell: str) -> bool:
    """Whether a cell that is no number stands for one, as ND, 12%, 5 mg and True do."""
    return kind_of(cell) is CellKind.GAP or bool(MEASURE.fullmatch(cell.strip()))


def count(kind: CellKind, cells: Iterable[str]) -> int:
    return sum(kind_of(cell) is kind for cell in cells)


def is_text(cells: Sequence[str]) -> bool:
    """Whether more of the cells hold text than numbers."""
    return count(CellKind.TEXT, cells) > count(CellKind.NUMBER, cells)


def marks_of(cell: str) -> list[str]:
    """The decimal marks under which `cell` is a number."""
    return [mark for mark, notation in NOTATIONS.items() if notation.fullmatch(cell.strip())]


def number(cell: str, mark: str) -> float | None:
    """The value of `cell` with this decimal mark, or None if it is no number."""
    cell = cell.strip()
    return float(cell.translate(TO_PYTHON[mark])) if NOTATIONS[mark].fullmatch(cell) else None


def is_padded(cells: Iterable[str]) -> bool:
    """Whether any is written like 007."""
    return any(PADDED.fullmatch(cell.strip()) for cell in cells)
