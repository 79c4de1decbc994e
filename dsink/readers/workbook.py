"""Excel workbooks. A sheet is laid out like a table of text, so the same rules read it."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from dsink.extras import optional
from dsink.readers.files import parsing, pick
from dsink.readers.hints import Hints
from dsink.readers.table import Table
from dsink.readers.text.lines import Line, as_lines
from dsink.readers.text.notation import CellKind, count
from dsink.readers.text.table import TextTable


def read_workbook(path: Path, name: str | None, hints: Hints) -> Table:
    with sheet_lines(path, name) as lines:
        return TextTable(path, lines, None, hints).read()


@contextmanager
def sheet_lines(path: Path, name: str | None) -> Iterator[Callable[[], Iterator[Line]]]:
    """What reads the sheet `name`, or the only one that holds numbers. A formula gives its last saved value."""
    openpyxl = optional("openpyxl", "formats")
    with (
        parsing(path, "a workbook", KeyError, SyntaxError),
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook,
    ):
        filled = [sheet.title for sheet in workbook.worksheets if _holds_numbers(sheet)]
        sheet = workbook[pick(path, name, filled, "sheet")]
        yield partial(_lines, sheet)


def _holds_numbers(sheet: Any) -> bool:
    return any(count(CellKind.NUMBER, line.cells) for line in _lines(sheet))


def _lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the table short.
    rows = (["" if value is None else str(value) for value in row] for row in sheet.iter_rows(values_only=True))
    return as_lines(enumerate(rows, 1))
