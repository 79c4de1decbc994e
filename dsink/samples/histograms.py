"""A collection of histograms: checked, normalised and handed on as sparse blocks of rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dsink.access import PUBLIC, Access
from dsink.arrays import RaggedError, real_array, row_blocks, rows_per_block
from dsink.errors import InputError, warn
from dsink.labels import as_text, listed, numbered
from dsink.samples.base import InputStats, checked_ids, stats_of_blocks
from dsink.samples.rows import Rows

NEGATIVE_ADVICE = (
    "masses cannot be negative. If that is noise about a baseline, give --negatives clip (negatives='clip') to take "
    "it as 0; if the data is centred, use the original values"
)
IGNORE_ADVICE = "To drop such mass, give --unknown-bins ignore (unknown_bins='ignore')"
CLOUDS_ADVICE = (
    "If each sample is a set of points, with one point a row, give dsink.Clouds(samples) or dsink.Clouds.from_table "
    "(--clouds or --by)"
)


class CellPlaces(NamedTuple):
    """Where a DataArray's coordinates put the cells of each of its images."""

    points: np.ndarray  # Cells x 2, in C order.
    names: list[str]
    metric: str


class Origin(NamedTuple):
    """What is known of the source of some histograms, besides their values and their names."""

    access: Access = PUBLIC
    are_bins_chosen: bool = False  # Whether the user chose the bins, so that none is in doubt.
    is_order_chosen: bool = False  # The same for their order, which a pattern does not state.
    are_images: bool = False  # Whether the rows were decoded from pictures.
    coordinates: Sequence[str] = ()  # The names of any that put the bins elsewhere than on a plain grid.
    cells: CellPlaces | None = None  # This is None too if those coordinates are not understood.


class Placement(NamedTuple):
    """Where a collection's bins are among those of a job."""

    places: np.ndarray  # The job's index for each bin of the collection, or -1 if the job lacks that bin.
    names: Sequence[str]  # The names of the job's bins.
    advice: str  # The end of the error for mass in a bin that the job lacks.


@dataclass
class _Dropped:
    """What one reading of a collection has left out for being in unknown bins."""

    bins: dict[str, None] = field(default_factory=dict)  # Their names, each once.
    rows: int = 0
    empty_rows: int = 0


@dataclass(frozen=True, eq=False)
class Histograms:
    """One histogram for each index of `data`'s first axis. Rows are only ever read a block at a time."""

    data: Any
    name: str = "x"
    ids: Sequence[str] | None = None
    bin_names: Sequence[str] | None = None  # In the order of `data`, before any placement.
    if_negative: str | None = None  # The end of the error for a negative mass.
    clips_negatives: bool = False  # Whether a negative mass is taken as 0, and not refused.
    ignores_unknown: bool = False  # Whether mass in a bin that the job lacks is dropped, and not refused.
    origin: Origin = Origin()
    placement: Placement | None = field(default=None, repr=False)
    kept: np.ndarray | None = field(default=None, repr=False)  # The bins that have a cost, or None if all have.
    _warnings: set[str] = field(default_factory=set, init=False, repr=False)  # Those that have been given.

    place_shape = ()
    annotations = None

    @classmethod
    def of(
        cls,
        data: Any,
        name: str,
        ids: Sequence[Any] | None = None,
        bin_names: Sequence[Any] | None = None,
        if_negative: str | None = None,
        clips_negatives: bool = False,
        ignores_unknown: bool = False,
        origin: Origin = Origin(),
    ) -> "Histograms":
        """Check all that can be checked without reading the rows."""
        try:
            data = real_array(data, name)
        except RaggedError as error:
            raise InputError(f"{error}. {CLOUDS_ADVICE}") from None
        if len(data.shape) < 2:
            raise InputError(
                f"{name} has shape {data.shape}, but needs one histogram a row; for a single pair use dsink.distance"
            )
        if any(math.isnan(length) for length in data.shape):
            raise InputError(f"{name} has chunks of unknown size; call .compute_chunk_sizes() on it first")
        if 0 in data.shape:
            raise InputError(f"{name} is empty: its shape is {data.shape}")
        if sparse.issparse(data):
            if data.ndim > 2:
                raise InputError(f"{name} is sparse with {data.ndim} axes; reshape it to one histogram a row")
            data = sparse.csr_array(data.astype(np.float64) if data.format != "csr" else data)
        names = None if bin_names is None else as_text(bin_names)
        ids = None if ids is None else checked_ids(ids, data.shape[0], name)
        return cls(data, name, ids, names, if_negative, clips_negatives, ignores_unknown, origin)

    def __len__(self) -> int:
        return int(self.data.shape[0])

    @property
    def access(self) -> Access:
        return self.origin.access

    @property
    def bin_shape(self) -> tuple[int, ...]:
        return (len(self.placement.names),) if self.placement else tuple(map(int, self.data.shape[1:]))

    @property
    def bins(self) -> int:
        """The number of bins, counting any that are left out for having no cost."""
        return math.prod(self.bin_shape)

    def describe_row(self, row: int) -> str:
        return f"{numbered('row', row, self.ids)} of {self.name}"

    def describe_bin(self, index: int) -> str:
        """A bin of `data`, for a message."""
        return numbered("bin", index, self.bin_names)

    def raw_blocks(self, step: int | None = None) -> Iterator[tuple[int, sparse.csr_array]]:
        """Yield the first row's index and the checked masses of each `step` rows, unscaled and on their own bins."""
        width = math.prod(self.data.shape[1:])
        for start, part in row_blocks(self.data, step or rows_per_block(self.data)):
            if sparse.issparse(part):
                block = sparse.csr_array(part).astype(np.float64)
                block.sum_duplicates()
            else:
                block = _compressed(np.asarray(part).reshape(-1, width))
            if self.clips_negatives:
                block.data[np.isfinite(block.data) & (block.data < 0)] = 0
            if self.kept is not None and self.placement is None:  # A bin with no cost, such as land, may be NaN.
                gaps = np.flatnonzero(np.isnan(block.data))
                block.data[gaps[~np.isin(block.indices[gaps], self.kept)]] = 0
            block.eliminate_zeros()
            self._check(block, start)
            yield start, block

    def blocks(self) -> Iterator[Rows]:
        """The normalised rows, on the job's bins. Dense and sparse forms of the same data give the same bits."""
        dropped = _Dropped()
        for start, raw in self.raw_blocks():
            block = self._placed(raw, start, dropped)
            sizes = np.diff(block.indptr)
            totals = np.zeros(len(sizes))
            with np.errstate(over="ignore"):
                totals[sizes > 0] = np.add.reduceat(block.data, block.indptr[:-1][sizes > 0])
            if np.isinf(totals).any():
                row = self.describe_row(start + int(np.isinf(totals).argmax()))
                raise InputError(f"{row} sums to more than float64 can hold; scale it down")
            block.data /= np.repeat(totals, sizes)
            block.eliminate_zeros()
            dropped.empty_rows += int(np.count_nonzero(sizes == 0))
            yield Rows(block, totals)
        if dropped.rows or dropped.empty_rows:
            self._warn_once(dropped)

    @cached_property
    def stats(self) -> InputStats:
        """Found by reading every row once, which also refuses any row that is not a histogram."""
        return stats_of_blocks(self.blocks())

    def filled_somewhere(self) -> np.ndarray:
        """A mask of the bins that are not NaN in every row."""
        is_filled = np.full(self.bins, self.data.dtype.kind != "f")
        for _, part in row_blocks(self.data, rows_per_block(self.data)):
            if is_filled.all():
                break
            is_filled |= ~np.isnan(np.asarray(part)).all(axis=0).ravel()
        return is_filled

    def _check(self, block: sparse.csr_array, start: int) -> None:
        self._refuse_entry(block, start, ~np.isfinite(block.data), "replace it with a finite mass")
        self._refuse_entry(block, start, block.data < 0, f"{self.if_negative or NEGATIVE_ADVICE}. {CLOUDS_ADVICE}")
        empty = np.flatnonzero(np.diff(block.indptr) == 0)
        if len(empty) and not self.ignores_unknown:
            raise InputError(f"{self.describe_row(start + empty[0])} sums to zero; drop it or add counts")

    def _placed(self, block: sparse.csr_array, start: int, dropped: _Dropped) -> sparse.csr_array:
        """The block on the bins that have a cost. Mass in any other is refused, or else is noted in `dropped`."""
        if self.placement is None and self.kept is None:
            return block
        places = block.indices
        if self.placement:
            places = self.placement.places[places]
            if not self.ignores_unknown:
                self._refuse_entry(block, start, places < 0, f"{self.placement.advice}. {IGNORE_ADVICE}")
        if self.kept is not None:
            places = np.where(np.isin(places, self.kept), np.searchsorted(self.kept, places), -1)
            if not self.ignores_unknown:
                fault = "that bin has no cost, because it is empty or NaN in all the rows that the cost was made from"
                self._refuse_entry(block, start, places < 0, f"{fault}; give another cost. {IGNORE_ADVICE}")
        is_known = places >= 0
        row_ends = np.cumsum(np.concatenate([[0], is_known]))[block.indptr]
        dropped.rows += int(np.count_nonzero(np.diff(row_ends) < np.diff(block.indptr)))
        for index in np.unique(block.indices[~is_known]).tolist():
            dropped.bins[str(index) if self.bin_names is None else self.bin_names[index]] = None
        shape = block.shape[0], self.bins if self.kept is None else len(self.kept)
        placed = sparse.csr_array((block.data[is_known], places[is_known], row_ends), shape)
        placed.sort_indices()
        return placed

    def _warn_once(self, dropped: _Dropped) -> None:
        """A job reads its rows several times, and only the first reading warns."""
        of_rows = f"of {len(self):,} rows of {self.name}"
        notes = []
        if dropped.rows:
            bins = listed([*dropped.bins])
            notes.append(f"{dropped.rows:,} {of_rows} have mass in bins that the cost lacks, which is ignored: {bins}")
        if dropped.empty_rows:
            notes.append(f"{dropped.empty_rows:,} {of_rows} are left empty, and get no values")
        message = "; ".join(notes)
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)

    def _refuse_entry(self, block: sparse.csr_array, start: int, bad: np.ndarray, fix: str) -> None:
        """Raise an error that names the first entry marked in `bad`."""
        if bad.any():
            entry = int(bad.argmax())
            row = start + int(np.searchsorted(block.indptr, entry, side="right")) - 1
            place = self.describe_bin(block.indices[entry])
            raise InputError(f"{self.describe_row(row)} has {block.data[entry]:g} in {place}; {fix}")


def _compressed(dense: np.ndarray) -> sparse.csr_array:
    """Dense rows as sparse float64 ones. SciPy takes five times as long, because it goes through coordinates."""
    height, width = dense.shape
    filled = np.flatnonzero(dense != 0)
    index_type = np.int32 if dense.size < 2**31 else np.int64
    row_ends = np.searchsorted(filled, np.arange(height + 1) * width).astype(index_type)
    bins = filled.astype(index_type) % width
    return sparse.csr_array((dense.ravel()[filled].astype(np.float64, copy=False), bins, row_ends), dense.shape)
