"""A matrix as the files that other tools read. Each is written a band of rows at a time."""

import io
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dsink.analysis.annotated import create_dense, h5ad_file, put, require_key
from dsink.analysis.formats import csv_writer, id_cells, open_text, separator_of, write_npy, write_parquet
from dsink.analysis.matrices import StoredMatrix, above_diagonal, bands
from dsink.analysis.outputs import checked_export, checked_path, staged
from dsink.errors import InputError
from dsink.extras import optional
from dsink.labels import as_text
from dsink.storage.inputs import Inputs
from dsink.version import __version__

# Each Parquet row group repeats the metadata of every column, so small bands are joined into groups of this size.
PARQUET_GROUP_ENTRIES = 2**22


@dataclass(frozen=True)
class Export:
    """A matrix and how to write it. `Result.export` describes the options."""

    matrix: StoredMatrix
    inputs: Inputs
    tile: int
    against_itself: bool
    form: str
    zero_diagonal: bool
    annotate: str | os.PathLike[str] | None
    key: str

    def write(self, file: str | os.PathLike[str], overwrite: bool) -> list[Path]:
        """Write the format that the file's ending names, and return every file written."""
        path, ending = checked_export(file, overwrite, FORMATS)
        writer, forms = FORMATS[ending]
        if self.form not in forms:
            raise InputError(f"the form of a {ending} file is {' or '.join(forms)}, not {self.form!r}")
        if self.annotate is not None and (ending != ".h5ad" or not self.against_itself):
            raise InputError("annotate adds a collection's matrix against itself to an .h5ad file; leave it out here")
        id_files = self._id_files(path) if ending == ".npy" else {}
        for name in id_files:
            checked_path(name, overwrite)
        written = {name: ids for name, ids in id_files.items() if ids is not None}
        # The old ids go before the matrix is replaced, and the new ones come after, so no kill leaves a wrong pair.
        with ExitStack() as stack:
            for name, ids in written.items():
                with open_text(stack.enter_context(staged(name))) as text:
                    text.write("id\n")
                    csv_writer(text).writerows([cell] for cell in id_cells(ids))
            writer(self, stack.enter_context(staged(path, self.annotate)))
            for name in id_files:
                name.unlink(missing_ok=True)
        return [path, *written]

    def bands(self) -> Iterator[tuple[slice, np.ndarray]]:
        return bands(self.matrix, self.tile, self.zero_diagonal)

    def _id_files(self, path: Path) -> dict[Path, np.ndarray | None]:
        """The files for the ids beside an .npy file, which has no room for them. None is for one that is not needed."""
        sides = {"ids": self.matrix.row_ids, "column_ids": None if self.against_itself else self.matrix.column_ids}
        return {
            path.with_suffix(f".{side}.csv"): ids if ids is not None and ids.dtype == object else None
            for side, ids in sides.items()
        }


def _write_npy(export: Export, path: Path) -> None:
    matrix = export.matrix
    if export.form == "condensed":
        write_npy(path, (math.comb(matrix.shape[0], 2),), matrix.dtype, above_diagonal(matrix, export.tile))
    else:
        write_npy(path, matrix.shape, matrix.dtype, (band for _, band in export.bands()))


def _quoted(cell: str) -> str:
    line = io.StringIO()
    csv_writer(line).writerow([cell])
    return line.getvalue().removesuffix("\n")


def _write_text(export: Export, path: Path) -> None:
    """Only the ids go through the csv module. One `%` format for a whole row of numbers is much faster."""
    separator = separator_of(path)
    rows = [_quoted(cell) for cell in id_cells(export.matrix.row_ids)]
    columns = [_quoted(cell) for cell in id_cells(export.matrix.column_ids)]
    header = ("row", "column", "distance") if export.form == "long" else ("id", *columns)
    number_format = "%.9g" if export.matrix.dtype == np.float32 else "%.17g"  # Enough to read the same bits back.
    row_format = separator.join([number_format] * len(columns))
    with open_text(path) as file:
        file.write(separator.join(header) + "\n")
        for band_rows, band in export.bands():
            for row, values in zip(rows[band_rows], band, strict=True):
                numbers = (row_format % tuple(values.tolist())).replace("nan", "NaN")
                if export.form == "long":
                    pairs = zip(columns, numbers.split(separator), strict=True)
                    file.writelines(f"{row}{separator}{column}{separator}{value}\n" for column, value in pairs)
                else:
                    file.write(f"{row}{separator}{numbers}\n")


def _write_parquet(export: Export, path: Path) -> None:
    if export.form == "long":
        write_parquet(path, _long_tables(export), use_dictionary=["row", "column"])
    else:
        write_parquet(path, _wide_tables(export), use_dictionary=False)


def _long_tables(export: Export) -> Iterator[Any]:
    """The row groups of a table with a line for each pair."""
    arrow = optional("pyarrow", "formats")
    rows = arrow.array(export.matrix.row_ids)
    columns = arrow.array(export.matrix.column_ids)
    for band_rows, band in export.bands():
        for start in range(0, band.size, PARQUET_GROUP_ENTRIES):
            i, j = np.divmod(np.arange(start, min(start + PARQUET_GROUP_ENTRIES, band.size)), band.shape[1])
            yield arrow.table(
                {"row": rows.take(i + band_rows.start), "column": columns.take(j), "distance": band[i, j]}
            )


def _wide_tables(export: Export) -> Iterator[Any]:
    """The row groups of a table with a column for each of the matrix's columns."""
    arrow = optional("pyarrow", "formats")
    pandas = optional("pandas", "formats")
    rows = export.matrix.row_ids
    columns = as_text(export.matrix.column_ids)
    if len(set(columns)) < len(columns):
        raise InputError("some ids are repeated, and Parquet's columns need distinct names; use --form long")
    held: list[np.ndarray] = []
    for band_rows, band in export.bands():
        held.append(band)
        if len(held) * band.size >= PARQUET_GROUP_ENTRIES or band_rows.stop == len(rows):
            values = np.concatenate(held)
            held = []
            index = pandas.Index(
                rows[band_rows.stop - len(values) : band_rows.stop], name=None if "id" in columns else "id"
            )
            yield arrow.Table.from_pandas(pandas.DataFrame(values, index, columns), preserve_index=True, nthreads=1)


def _write_h5ad(export: Export, path: Path) -> None:
    matrix = export.matrix
    require_key(export.key)
    # Scanpy's tools start from X, and a new file of clouds has nothing else to put there.
    is_also_x = export.against_itself and export.inputs.manifest.holds_clouds and export.annotate is None
    has_columns = is_also_x or not export.against_itself
    with h5ad_file(path, export.inputs, has_columns, export.annotate) as (file, raise_if_failed):
        array = create_dense(file, f"obsp/{export.key}" if export.against_itself else "X", matrix.shape, matrix.dtype)
        if is_also_x:
            file["X"] = array  # A link, which takes no space.
        settings: dict[str, Any] = {"value": matrix.value, "dsink": __version__}
        if matrix.reg is not None:
            settings["reg"] = matrix.reg
        put(file, f"uns/{export.key}", settings)
        for band_rows, band in export.bands():
            array[band_rows] = band
            raise_if_failed()


# For each ending of a file's name, its writer and the forms that it can hold.
FORMATS: dict[str, tuple[Callable[[Export, Path], None], tuple[str, ...]]] = {
    ".npy": (_write_npy, ("matrix", "condensed")),
    **dict.fromkeys((".csv", ".tsv", ".csv.gz", ".tsv.gz"), (_write_text, ("matrix", "long"))),
    ".parquet": (_write_parquet, ("matrix", "long")),
    ".h5ad": (_write_h5ad, ("matrix",)),
}
