"""Writing NumPy's, text and Parquet files a part at a time, whatever they hold."""

import csv
import gzip
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from dsink.extras import optional
from dsink.labels import as_text, to_cell


def write_npy(path: Path, shape: tuple[int, ...], dtype: np.dtype, parts: Iterable[np.ndarray]) -> None:
    """Write an array whose entries come a part at a time, in C order."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        for part in parts:
            file.write(part.data)


def open_text(path: Path) -> IO[str]:
    """Open a file for UTF-8 text, with the byte-order mark without which Excel garbles ids that are not ASCII."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "wt", encoding="utf-8-sig", newline="")


def csv_writer(file: IO[str], separator: str = ",") -> Any:
    """A writer that quotes all text, so that an id such as 007 is marked as text."""
    return csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def id_cells(ids: Iterable[Any]) -> list[str]:
    """The ids as text that no spreadsheet evaluates."""
    return [to_cell(label) for label in as_text(ids)]


def separator_of(path: Path) -> str:
    return "\t" if path.name.lower().removesuffix(".gz").endswith(".tsv") else ","


def write_parquet(path: Path, tables: Iterator[Any], **options: Any) -> None:
    """Write Arrow's tables, of which there is at least one, as the row groups of one file."""
    parquet = optional("pyarrow.parquet", "formats")
    first = next(tables)
    # Arrow itself opens only a path that is UTF-8.
    with path.open("wb") as file, parquet.ParquetWriter(file, first.schema, **options) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
