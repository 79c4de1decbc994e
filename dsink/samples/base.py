"""What a job needs of a collection, whether its samples are histograms or clouds of points."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from dsink.access import Access
from dsink.errors import InputError, warn
from dsink.labels import as_text, listed
from dsink.samples.annotations import Annotation
from dsink.samples.rows import Rows


class InputStats(NamedTuple):
    """A collection's hash, its number of non-zero entries, the most that any one row has, and if some have none."""

    digest: str
    entries: int
    largest_support: int
    has_empty_rows: bool


class Collection(Protocol):
    """The samples along one side of a job, which are its *rows*. `Histograms` and `CloudCollection` are both one."""

    @property
    def name(self) -> str:
        """What messages call the collection, such as "x"."""

    @property
    def ids(self) -> Sequence[str] | None: ...

    @property
    def access(self) -> Access:
        """Who may read the files that the rows came from."""

    @property
    def stats(self) -> InputStats:
        """Found by reading every row once, which also refuses any row that cannot be used."""

    @property
    def place_shape(self) -> tuple[int, ...]:
        """The shape of one of a block's `places`: () for a bin, and the number of features for a point."""

    @property
    def annotations(self) -> Sequence[Annotation] | None:
        """What is known about each sample besides its masses."""

    def __len__(self) -> int: ...

    def describe_row(self, row: int) -> str: ...

    def blocks(self) -> Iterator[Rows]:
        """Every row, in order."""


def stats_of_blocks(blocks: Iterator[Rows]) -> InputStats:
    """The statistics of a whole collection, from its blocks in order."""
    # Each array has its own hash, so that the digest does not depend on where the blocks end.
    hashes = [hashlib.sha256() for _ in range(4)]
    entries = 0
    largest = 0
    has_empty_rows = False
    for block in blocks:
        weights = block.weights
        supports = block.sizes
        parts = supports.astype("<i8"), block.places, weights.data, block.totals
        for digest, part in zip(hashes, parts, strict=True):
            digest.update(np.ascontiguousarray(part).data)
        entries += weights.nnz
        largest = max(largest, int(supports.max()))
        has_empty_rows |= not supports.all()
    whole = hashlib.sha256(b"".join(part.digest() for part in hashes))
    return InputStats(whole.hexdigest(), entries, largest, has_empty_rows)


def checked_ids(ids: Sequence[Any], rows: int, name: str) -> list[str]:
    if isinstance(ids, str) or not hasattr(ids, "__iter__"):
        raise InputError(f"the ids of {name} must be a sequence with one label a row, not {ids!r}")
    labels = as_text(ids)
    if len(labels) != rows:
        raise InputError(f"{name} has {rows:,} rows but {len(labels):,} ids; give one id a row")
    # Barcodes recur across batches, and classes serve as ids. No value depends on an id, so they are kept.
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        warn(f"some ids name several rows of {name}: {listed(repeated)}")
    return labels
