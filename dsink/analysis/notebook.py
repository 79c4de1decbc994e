"""What a notebook shows of a matrix. It reads one corner, so it is quick at any size."""

from html import escape

import numpy as np

from dsink.analysis.matrices import StoredMatrix
from dsink.errors import printable
from dsink.labels import shortened

CORNER = 6  # How many rows and columns are shown.


def summary_html(matrix: StoredMatrix, facts: dict[str, str], corner: np.ndarray | None) -> str:
    """A list of `facts`, and a table of the matrix's top left `corner` if it could be read."""
    rows, columns = matrix.shape
    title = f"<p><b>dsink.Result</b>: {rows:,} &times; {columns:,} {escape(matrix.value)}</p>"
    items = "".join(f"<li>{escape(name)}: {escape(printable(fact))}</li>" for name, fact in facts.items())
    table = "" if corner is None else _table_html(matrix, corner)
    return f"<div>{title}<ul>{items}</ul>{table}</div>"


def _table_html(matrix: StoredMatrix, corner: np.ndarray) -> str:
    rows, columns = matrix.shape
    more_columns = "<td>&hellip;</td>" if columns > CORNER else ""
    headings = "".join(f"<th>{escape(shortened(str(label)))}</th>" for label in matrix.column_ids[:CORNER])
    lines = [f"<tr><th></th>{headings}{more_columns}</tr>"]
    for label, values in zip(matrix.row_ids, corner, strict=False):
        cells = "".join(f"<td>{value:.4g}</td>" for value in values)
        lines.append(f"<tr><th>{escape(shortened(str(label)))}</th>{cells}{more_columns}</tr>")
    if rows > CORNER:
        lines.append("<tr><th>&vellip;</th></tr>")
    return f"<table>{''.join(lines)}</table>"
