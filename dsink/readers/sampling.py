"""The sample of a table from which its columns and its rows are judged."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from dsink.arrays import BLOCK_ENTRIES, in_memory, row_blocks, rows_per_block
from dsink.outliers import EDGE_COLUMNS, Kind, Sample, Sign, find_outliers, series_of
from dsink.readers.columns import Columns
from dsink.readers.selection import Axis
from dsink.readers.table import Table

SAMPLE_ROWS = range(16, 2000)  # A larger table is judged by evenly spaced rows: the fewer, the wider it is.
ANNOTATION_RUN = 3  # A column of numbers that follows this many columns of text may be one more annotation.


@dataclass(frozen=True, eq=False)
class SampledAxis:
    """The columns of a table, or some of its rows, as the columns of a `Sample`.

    Attributes
    ----------
    places
        Where each of them is in the file.
    stride
        How far apart in the table the entries of each are.
    """

    axis: Axis
    places: Sequence[int]
    sample: Sample
    stride: int = 1

    @cached_property
    def names(self) -> list[str]:
        """The name of each, or "" where the file has none."""
        return [self.axis.name(place) for place in self.places]

    @cached_property
    def outliers(self) -> dict[int, Sign]:
        """Those that are unlike the others. What the user chose is not judged, and nor are costs or whole points."""
        is_judged = self.axis.hints.role == "histograms" or self.sample.kind == "coordinates"
        return find_outliers(self.sample) if is_judged and self.axis.wanted is None else {}


def sample_axes(table: Table, columns: Columns, rows: Axis, row_places: Sequence[int]) -> list[SampledAxis]:
    """The columns and the rows of a table, which is read once. `row_places` says where its rows are in the file."""
    height, width = table.shape
    stride = -(-height // int(np.clip(BLOCK_ENTRIES // 2 // width, SAMPLE_ROWS.start, SAMPLE_ROWS.stop)))
    outer = np.r_[:EDGE_COLUMNS, height - EDGE_COLUMNS : height].clip(0, height - 1)
    sampled = np.union1d(np.arange(0, height, stride), outer)
    values, sums = _read_rows(table, sampled)

    in_series, suspect = series_of(table.column_names, width)
    annotations = sum(at < columns.values[0] for at in columns.text)
    suspect[0] |= annotations >= ANNOTATION_RUN and not in_series[0]
    by_column = Sample(values[sampled % stride == 0], _kind(columns.axis), suspect, in_series)

    places = [row_places[at] for at in sampled]
    in_series, suspect = series_of(rows.names and [rows.name(place) for place in places], len(places))
    # In a table with ids and no header, a first row may be a header of numbers.
    suspect[0] |= rows.names is not None and table.column_names is None and not in_series[0]
    by_row = Sample(values.T, _kind(rows), suspect, in_series, rest=sums - values.sum(axis=0))
    return [SampledAxis(columns.axis, columns.values, by_column, stride), SampledAxis(rows, places, by_row)]


def _kind(axis: Axis) -> Kind:
    if (axis.noun == "row") != axis.hints.transpose:
        return "histograms"
    return "coordinates" if axis.hints.role == "points" else "bins"


def _read_rows(table: Table, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The wanted rows, and the sum of all. A value that is not finite counts as 0 here, and is refused later."""
    source = sparse.csr_array(table.source) if sparse.issparse(table.source) else table.source
    parts = []
    sums = np.zeros(table.shape[1])
    for start, block in row_blocks(source, rows_per_block(source)):
        part = block[wanted[(wanted >= start) & (wanted < start + block.shape[0])] - start]
        parts.append(in_memory(part))
        sums += block.sum(axis=0, dtype=np.float64)
    values = np.concatenate(parts, dtype=np.float64)
    return np.nan_to_num(values, posinf=0, neginf=0), np.nan_to_num(sums, posinf=0, neginf=0)
