"""A *stage*: a kernel and some rows, which are on the card together. The rows are dense, on the kernel's bins."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.devices import Array
from dsink.solvers.base import PairGroup
from dsink.solvers.cuda.dense.kernels import widths_of
from dsink.solvers.cuda.dense.launch import STATE_FIELDS, Launcher
from dsink.solvers.kernels import Kernel
from dsink.solvers.rule import Rule

ROW_SHARE = 1 / 8  # The rows may take this share of a batch's memory, and their terms as much again.
ARRAYS_PER_PAIR = STATE_FIELDS + 8  # The memory of a pair, products included, in arrays of one histogram's length.
MAX_PART_ENTRIES = 2**26  # Of a part's u. A larger part would make no product faster.


class Pairs(NamedTuple):
    """Pairs of a stage's rows, sorted by source."""

    source: np.ndarray
    target: np.ndarray
    offset: np.ndarray

    @property
    def source_range(self) -> slice:
        return slice(int(self.source[0]), int(self.source[-1]) + 1)


class Setting(NamedTuple):
    """All of a stage but its rows."""

    kernel: Kernel
    uses_coarse_products: bool
    rule: Rule
    launch: Launcher


class Stage(NamedTuple):
    """Each row is scaled to sum 1, and its total is what it summed to before."""

    sources: sparse.csr_array  # These stay on the host.
    a: Array
    b: Array
    source_totals: Array
    target_numbers: Array  # A `TargetNumbers` of progress.cuh for each target.
    kernel: Kernel
    uses_coarse_products: bool
    rule: Rule
    launch: Launcher

    @classmethod
    def of(cls, sources: sparse.csr_array, targets: sparse.csr_array, group: PairGroup, setting: Setting) -> "Stage":
        kernel, _, rule, launch = setting
        n, m = widths_of(kernel)
        sources, source_totals = _on_bins(sources, group.source_bins, n)
        targets, target_totals = _on_bins(targets, group.target_bins, m)

        def highest(of_columns: np.ndarray, limit: float) -> np.ndarray:
            return np.minimum(np.maximum.reduceat(of_columns[targets.indices], targets.indptr[:-1]), limit)

        numbers = [
            target_totals,
            targets @ kernel.shifts,
            highest(kernel.cost_ranges, rule.stop.max_cost_range),
            highest(kernel.shifts + kernel.cost_ranges, rule.max_cost),
        ]
        if rule.is_unbalanced:  # What a bin receives then depends on its t, so b takes what was taken out of K.
            targets.data *= np.exp(-kernel.shifts / (rule.penalty.rho_over_reg + 1))[targets.indices]
        upload = launch.device.upload
        a, b = (upload(rows.astype(launch.dtype).toarray()) for rows in (sources, targets))
        return cls(sources, a, b, upload(source_totals), upload(np.column_stack(numbers)), *setting)

    def kernel_with(self, coarse: bool) -> Kernel:
        return self.kernel._replace(multiply=partial(self.kernel.multiply, coarse=coarse))

    def parts(self, pairs: Pairs) -> Iterator[tuple[slice, Pairs]]:
        """Equal parts that fit in memory, each with its place among the pairs."""
        room = (1 - 2 * ROW_SHARE) * self.launch.device.batch_bytes
        max_entries = min(int(room) // (ARRAYS_PER_PAIR * self.launch.dtype.itemsize), MAX_PART_ENTRIES)
        count = len(pairs.source)
        n_parts = -(-count // max(max_entries // max(widths_of(self.kernel)), 1))
        for start, end in pairwise(count * np.arange(n_parts + 1) // n_parts):
            yield slice(start, end), Pairs._make(array[start:end] for array in pairs)


def _on_bins(rows: sparse.csr_array, bins: np.ndarray, width: int) -> tuple[sparse.csr_array, np.ndarray]:
    """The rows with a column for each of `bins` and then padding, scaled to sum 1, and their totals."""
    place_of = np.zeros(rows.shape[1], np.int32)
    place_of[bins] = np.arange(len(bins))
    totals = np.add.reduceat(rows.data, rows.indptr[:-1])
    masses = rows.data / np.repeat(totals, np.diff(rows.indptr))
    return sparse.csr_array((masses, place_of[rows.indices], rows.indptr), (rows.shape[0], width)), totals
