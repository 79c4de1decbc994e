"""Excel workbooks. A sheet is laid out like a table of text, so the same rules read it."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from dsink.extras import optional
from dsink.readers.files import parsing, pick
from dsink.readers.hints import Hints
from dsink.readers.text.lines import TextLine, as_lines
from dsink.readers.text.notation import CellKind, count
from dsink.readers.text.table import TextTable

UNSAVED = "<a formula with no saved value>"


def open_workbook(path: Path, name: str | None, hints: Hints) -> TextTable:
    """The sheet `name`, or the only one that holds numbers. A list of pairs need hold none."""
    with parsing(path, "a workbook", KeyError, SyntaxError), _opened(path) as workbook:
        titles = [sheet.title for sheet in workbook.worksheets]
    filled = [
        title
        for title in titles
        if name in (None, title)
        and any(hints.role == "pairs" or count(CellKind.NUMBER, line.cells) for line in _lines(path, title))
    ]
    title = pick(path, name, filled if name is None or name in titles else titles, "sheet")
    return TextTable(path, partial(_lines, path, title), None, hints)


def _opened(path: Path, data_only: bool = False) -> Any:
    return closing(optional("openpyxl", "formats").load_workbook(path, read_only=True, data_only=data_only))


def _lines(path: Path, title: str) -> Iterator[TextLine]:
    """openpyxl gives either the formulas or their saved values, and only both together show a value to be missing."""
    with parsing(path, "a workbook", KeyError, SyntaxError), _opened(path) as formulas, _opened(path, True) as values:
        sheets = formulas[title], values[title]
        for sheet in sheets:
            sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the table short.
        rows = ([*map(_text, *row)] for row in zip(*sheets, strict=True))
        yield from as_lines(enumerate(rows, 1))


def _text(written: Any, saved: Any) -> str:
    if saved.value is not None:
        return str(saved.value)
    return UNSAVED if written.data_type == "f" and saved.data_type == "n" else ""
