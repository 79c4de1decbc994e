"""Word vectors in the text format of word2vec, fastText and GloVe.

Each line holds a word and then its coordinates. There is no header and no comment, and a word may be a number or
contain spaces. word2vec and fastText begin with a line that gives the number of words and of coordinates.
"""

import re
from array import array
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dsink.doubts import is_ordered
from dsink.errors import InputError
from dsink.readers.files import format_suffix
from dsink.readers.hints import Hints
from dsink.readers.table import Table
from dsink.readers.text.lines import reading, split_at_spaces
from dsink.readers.text.notation import MINUS, is_text

COORDINATE = re.compile(rf"[-+{MINUS}]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
TOKEN = re.compile(r"\S+", re.ASCII)  # A word may hold a quote or a no-break space.


class VectorSizes(NamedTuple):
    words: int | None  # None if the file does not begin with its sizes.
    dimensions: int


def vector_format(path: Path, opening: list[str], hints: Hints) -> VectorSizes | None:
    """The sizes of the word vectors that the opening lines show, or None if the file is a table."""
    if len(opening) < 2 or any(option is not None for option in (hints.header, hints.id_column, hints.separator)):
        return None
    first, second = (split_at_spaces(line) for line in opening[:2])
    is_vec = format_suffix(path) == ".vec"
    if len(first) == 2 and all(cell.isdecimal() for cell in first):
        sizes = VectorSizes(int(first[0]), int(first[1]))
        # With one coordinate, the sizes look like any other row of a table with two columns.
        is_clear = sizes.dimensions > 1 or (sizes.dimensions == 1 and not COORDINATE.fullmatch(second[0]))
        return sizes if is_clear and _ends_in_vector(second, sizes.dimensions) else None
    dimensions = len(first) - 1
    words = [line.split()[0] for line in opening]
    is_numbered = is_vec and len(set(words)) == len(words) > 2 and all(map(str.isdecimal, words))
    has_words = not COORDINATE.fullmatch(first[0]) or (len(first) == len(second) and is_text(words))
    if dimensions < 2 or not (has_words or is_numbered) or not _ends_in_vector(first, dimensions):
        return None
    if not _ends_in_vector(second, dimensions) or not any("." in cell for cell in first[1:]):
        return None
    # Without sizes, the first line must not be a header of numbers, which would be in order, or a row of masses.
    coordinates = np.array(_coordinates(first[1:]))
    is_in_order = dimensions > 2 and is_ordered(coordinates)
    is_signed = coordinates.min() < 0 and "\t" not in opening[0]
    return VectorSizes(None, dimensions) if (is_vec or is_signed) and not is_in_order else None


def _ends_in_vector(cells: list[str], dimensions: int) -> bool:
    return len(cells) > dimensions and all(COORDINATE.fullmatch(cell) for cell in cells[-dimensions:])


def _coordinates(cells: list[str]) -> list[float]:
    return [float(cell.replace(MINUS, "-")) for cell in cells]


def read_vectors(path: Path, sizes: VectorSizes, hints: Hints) -> Table:
    """The vectors, with their words as the names of the rows."""
    words: list[str] = []
    values = array("d")
    with reading(path, hints) as file:
        lines = ((number, text) for number, text in enumerate(file, 1) if text.strip())
        if sizes.words is not None:
            next(lines)
        for number, text in lines:
            if not words:  # R quotes every word. Otherwise a quote is part of its word.
                is_quoted = text.startswith('"')
            cells = split_at_spaces(text) if is_quoted else TOKEN.findall(text)
            word = cells[: -sizes.dimensions]
            try:
                # A word that ends in a fraction is a line with too many coordinates.
                if not word or (len(word) > 1 and "." in word[-1] and COORDINATE.fullmatch(word[-1])):
                    raise ValueError
                values.extend(_coordinates(cells[-sizes.dimensions :]))
            except ValueError:
                raise InputError(
                    f"line {number} of {path} is not a word and {sizes.dimensions} numbers; correct it, or give "
                    f"{hints.flag('separator', 'space')} if the file is a table and not word vectors"
                ) from None
            words.append(" ".join(word))
    if sizes.words not in (None, len(words)):
        raise InputError(
            f"{path} begins by announcing {sizes.words:,} words, but holds {len(words):,}; fetch it again if it was "
            "cut short by accident, or else correct its first line"
        )
    return Table(np.frombuffer(values).reshape(-1, sizes.dimensions), words)
