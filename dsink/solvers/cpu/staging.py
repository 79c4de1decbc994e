"""Cutting a batch into the groups and the calls that the slab solvers' compiled loops take."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dsink.solvers.base import CheckCancelled, PairBatch, PairGroup, Solution
from dsink.solvers.cpu.loops.arguments import Output, Pairs, Rows
from dsink.solvers.cpu.loops.simd import LANES, padded
from dsink.solvers.cpu.loops.slab_scratch import SlabScratch
from dsink.solvers.stopping import Precision, StoppingRule

GROUP_ENTRIES = 2**24  # Of a block of the cost. The more sources share a block, the fewer costs are computed twice.


class SlabGroup(NamedTuple):
    """Pairs that share a block of the cost, with that block."""

    pairs: PairGroup
    cost: np.ndarray  # Its last column is repeated until its width is a multiple of LANES.


def slab_groups(batch: PairBatch, dtype: Any) -> Iterator[SlabGroup]:
    for group in batch.compact_groups(GROUP_ENTRIES):
        columns = np.pad(group.target_bins, (0, -len(group.target_bins) % LANES), "edge")
        yield SlabGroup(group, batch.geometry.block_as(group.source_bins, columns, dtype))


def run_slab_loop(
    loop: Any,
    call_entries: int,
    dtype: Any,
    batch: PairBatch,
    stop: StoppingRule,
    check_cancelled: CheckCancelled,
    potentials: bool,
) -> Solution:
    """Give the pairs to a compiled `loop`. It cannot be interrupted, so a call gets plans of `call_entries` in all."""
    solution = Solution.unsolved(batch, potentials)
    output = Output.of(solution)
    for group, cost in slab_groups(batch, dtype):
        sources = Rows.on(batch.sources, group.source_bins)
        targets = Rows.on(batch.targets, group.target_bins)
        n, m = (padded(int(sizes.max())) for sizes in batch.take(group.which).support_sizes())
        scratch = SlabScratch.allocate(cost.shape[1], n, m, dtype)
        step = max(1, call_entries // (n * m))
        for start in range(0, len(group.which), step):
            check_cancelled()
            pairs = Pairs.of(batch, group.which[start : start + step])
            loop(cost, sources, targets, pairs, stop, Precision.of(dtype), scratch, output)
    return solution.flagged_where_nan()
