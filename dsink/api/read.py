"""Reading a file as a table, with options."""

from typing import Any

from dsink import readers
from dsink.problem.settings import one_of
from dsink.readers import Hints
from dsink.readers.hints import Role, Selection


def read(
    path: Any,
    *,
    transpose: bool = False,
    header: int | str | None = None,
    id_column: int | str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    columns: Selection | None = None,
    drop_columns: Selection | None = None,
    rows: Selection | None = None,
    drop_rows: Selection | None = None,
    channel: str | None = None,
    role: Role = "histograms",
) -> readers.Table:
    """Read a file as a table, to give as a collection, as a cost or to `Points`.

    `pairwise` takes a path too. Use this function to see what is read, or to set the option that an error
    names: the flag `--drop-columns` is the argument `drop_columns`, and so on.

    Parameters
    ----------
    path
        A file or folder in any format that `pairwise` takes, or a DataFrame, AnnData or DataArray. `FILE:NAME` picks
        an array or a sheet in a file that holds several.
    transpose
        The file has one histogram a column. The other options describe the file as it is, before it is transposed.
    header
        The number, from 1, of the line that names the columns of a text table or a sheet, or "none".
    id_column
        The name or the number, from 1, of the column that holds the ids, or "none".
    separator
        What separates the cells of a text table: a character, "tab" or "space". Without it, it is detected.
    decimal
        The decimal mark, "." or ",", of a text table whose numbers can be read both ways, such as 1,234.
    encoding
        The encoding of a text file, if it is not UTF-8.
    columns
        The columns that hold the values, in order: names, numbers from 1, ranges that include both ends ("b:e",
        "2:5", "3:"), and patterns ("px*", or a compiled regular expression). Give a list, or one string with commas.
        Columns that are chosen are never in doubt.
    drop_columns
        The columns to leave out, given in the same way.
    rows, drop_rows
        The same for the rows of values.
    channel
        What is the mass in colour images: "brightness", "red", "green" or "blue".
    role
        "points" or "cost" if that is what the file holds. It decides which columns are in doubt.

    Returns
    -------
    Table
        Its `data` holds the values, and `row_names` and `column_names` their labels, or None. A large file stays on
        disk until `data` is used, and `shape` gives its size.

    Raises
    ------
    InputError
        If the file cannot be read, can be read in two ways, or has a column or a row that may not be data. The
        message names the option that settles it.

    Warns
    -----
    DsinkWarning
        If a row or a column of totals is left out, or a folder holds files that are not read.

    Examples
    --------
    >>> import dsink, pathlib
    >>> _ = pathlib.Path("birds.csv").write_text("site,year,robin,wren\\nwood,2024,3,1\\nfield,2025,0,2\\n")
    >>> table = dsink.read("birds.csv", drop_columns="year")
    >>> table.row_names, table.column_names
    (['wood', 'field'], ['robin', 'wren'])
    >>> table.data
    array([[3., 1.],
           [0., 2.]])
    """
    options = {name: option for name, option in locals().items() if name != "path"}
    one_of(role, "role", Role)
    return readers.read(path, Hints(**options))
