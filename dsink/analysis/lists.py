"""A table with a line for each pair, as text or as Parquet. It is written a part at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np

from dsink.analysis.annotated import Samples
from dsink.analysis.formats import csv_writer, id_cells, open_text, separator_of, write_parquet
from dsink.extras import optional

LIST_ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")

Part = dict[str, np.ndarray]  # Some lines, by the columns' headings. "row" and "column" hold positions in x and in y.


def write_list(path: Path, parts: Iterable[Part], samples: Samples) -> None:
    """Write the format that the ending names, with ids in place of the positions. There must be at least one part."""
    if path.name.lower().endswith(".parquet"):
        arrow = optional("pyarrow", "formats")
        ids = {"row": samples.ids("x"), "column": samples.ids("y")}
        write_parquet(path, (arrow.table(_labelled(part, ids)) for part in parts))
    else:
        with open_text(path) as file:
            print_list(file, parts, samples, separator_of(path))


def print_list(file: IO[str], parts: Iterable[Part], samples: Samples, separator: str) -> None:
    """As `write_list`, to an open text file."""
    ids = {heading: np.array(id_cells(samples.ids(side)), object) for heading, side in (("row", "x"), ("column", "y"))}
    for number, part in enumerate(parts):
        if number == 0:
            print(*part, sep=separator, file=file)
        csv_writer(file, separator).writerows(zip(*_labelled(part, ids).values(), strict=True))


def _labelled(part: Part, ids: Part) -> Part:
    return {heading: ids[heading][column] if heading in ids else column for heading, column in part.items()}
