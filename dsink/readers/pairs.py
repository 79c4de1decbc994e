"""A list of pairs as the user has it: two columns of positions or of ids, in memory or in a file."""

import csv
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsink.arrays import row_blocks
from dsink.errors import InputError
from dsink.labels import as_text, from_cell, listed
from dsink.problem.pairs import BLOCK_PAIRS
from dsink.readers.dispatch import ARRAY_READERS, TEXT_SUFFIXES, is_path, split_name
from dsink.readers.files import format_suffix, parsing, refuse_name
from dsink.readers.hints import Hints
from dsink.readers.parquet import dataset_at
from dsink.readers.text.lines import SEPARATORS, opening_lines, read_lines

HEADINGS = ("row", "column")  # Among more than two columns, these hold the pairs. dsink's own lists have them.
INDEX_HEADINGS = ("", "Unnamed: 0", "__index_level_0__")  # What pandas calls an index that has no name.

Columns = tuple[np.ndarray, np.ndarray]


class GivenPairs(NamedTuple):
    """The two columns, a block at a time. In a text file every cell is text, and the first line may be a header."""

    origin: str
    blocks: Callable[[], Iterator[Columns]]
    is_text_file: bool = False


def read_pairs(source: Any, encoding: str | None = None) -> GivenPairs:
    """The list in an array, a sequence of pairs, a DataFrame or a file."""
    if isinstance(source, GivenPairs):
        return source
    if not is_path(source):
        return _from_object(source, "pairs")
    path, name = split_name(os.fspath(source))
    suffix = format_suffix(path)
    if suffix in (".npy", ".npz", ".zarr"):
        return _from_object(ARRAY_READERS[suffix](path, name).data, str(path))
    refuse_name(path, name)
    if suffix in (".parquet", ".pq"):
        return _from_parquet(path)
    if suffix in TEXT_SUFFIXES:
        return _from_text(path, Hints(encoding=encoding))
    raise InputError(f"dsink does not read pairs from {path.name}; give a .csv, .tsv, .txt, .parquet or .npy file")


def _from_object(source: Any, origin: str) -> GivenPairs:
    names = source.columns if hasattr(source, "iloc") else getattr(getattr(source, "dtype", None), "names", None)
    if names is not None:
        places = _chosen_columns(as_text(names), origin)
        first, second = (
            np.asarray(source.iloc[:, at] if hasattr(source, "iloc") else source[names[at]]) for at in places
        )
        bands = [slice(start, start + BLOCK_PAIRS) for start in range(0, len(first), BLOCK_PAIRS)]
        return GivenPairs(origin, lambda: ((first[band], second[band]) for band in bands))
    if not isinstance(getattr(source, "dtype", None), np.dtype):
        # As objects, the positions of one collection stay numbers beside the ids of another.
        source = np.array([*source] if hasattr(source, "__iter__") else source, object)
    if 0 in source.shape:
        return GivenPairs(origin, lambda: iter(()))
    if len(source.shape) != 2 or source.shape[1] != 2:
        hint = "; numpy.column_stack makes that of two lists" if source.shape[:1] == (2,) else ""
        raise InputError(f"{origin} has shape {source.shape}, but must be M x 2, with one pair a row{hint}")

    def blocks() -> Iterator[Columns]:
        for _, block in row_blocks(source, BLOCK_PAIRS):
            first, second = np.asarray(block).T
            yield first, second

    return GivenPairs(origin, blocks)


def _from_parquet(path: Path) -> GivenPairs:
    with parsing(path, "Parquet"):
        table = dataset_at(path)
    names = [table.schema.names[at] for at in _chosen_columns(table.schema.names, str(path))]

    def blocks() -> Iterator[Columns]:
        with parsing(path, "Parquet"):
            options = {"columns": names, "batch_size": BLOCK_PAIRS, "use_threads": False}
            for batch in (batch for file in table.fragments for batch in file.to_batches(table.schema, **options)):
                if len(batch):
                    first, second = (column.to_numpy(zero_copy_only=False) for column in batch.columns)
                    yield first, second

    return GivenPairs(str(path), blocks)


def _from_text(path: Path, hints: Hints) -> GivenPairs:
    with parsing(path, "a list of pairs", csv.Error):
        opening = [line for line in opening_lines(path, hints) if not line.startswith(("#", "sep="))]
    separator = next((each for each in SEPARATORS if all(each in line.strip() for line in opening[-2:])), ",")

    def lines() -> Iterator[tuple[str, str]]:
        with parsing(path, "a list of pairs", csv.Error):
            found = (line for line in read_lines(path, separator, hints) if not line.is_comment)
            top = next(found, None)
            if top is None:
                return
            headings = [cell.strip() for cell in top.cells]
            i, j = _chosen_columns(headings, str(path))
            is_header = len(headings) > 2 or {*headings} == {*HEADINGS}
            for line in found if is_header else chain([top], found):
                if not max(i, j) < len(line.cells) <= len(headings):
                    raise InputError(
                        f"line {line.number:,} of {path} has {len(line.cells)} cells, and the first has "
                        f"{len(headings)}; give one pair a line"
                    )
                yield from_cell(line.cells[i]), from_cell(line.cells[j])

    def blocks() -> Iterator[Columns]:
        remaining = lines()
        while block := [*islice(remaining, BLOCK_PAIRS)]:
            first, second = np.array(block, object).T
            yield first, second

    return GivenPairs(str(path), blocks, is_text_file=True)


def _chosen_columns(headings: Sequence[str], origin: str) -> list[int]:
    """Where the two columns of the pairs are."""
    if all(heading in headings for heading in HEADINGS):
        return [headings.index(heading) for heading in HEADINGS]
    places = [at for at, heading in enumerate(headings) if len(headings) == 2 or heading not in INDEX_HEADINGS]
    if len(places) != 2:
        raise InputError(
            f"{origin} must have two columns, and has {len(headings):,} ({listed(headings)}); keep only those of the "
            'pairs, or head them "row" and "column"'
        )
    return places
