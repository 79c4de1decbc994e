"""The rows of a search with their bounds, made once for all the threads of a worker."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dsink.devices.shared_results import SharedResults
from dsink.samples.inputs import JobInputs
from dsink.samples.rows import Rows
from dsink.search.bounds import Bounds, RowGroup
from dsink.solvers.base import CheckCancelled
from dsink.solvers.row_cache import RowCache
from dsink.storage.manifest import Manifest

BLOCK_ROWS = 1024
KEPT_SHARE = 0.4  # The share of a worker's memory that holds the first groups. Each tile makes any later ones again.
GPU_GROUPS_KEPT = 2

RowsAndPlanes = tuple[Rows, np.ndarray | None]


class CandidateGroups:
    """The candidates come in *groups* of whole blocks. Their size depends only on the job, as a result's bits must."""

    def __init__(self, inputs: JobInputs, bounds: Bounds, manifest: Manifest, memory_bytes: int) -> None:
        evaluator = bounds.evaluator
        self._bounds = bounds
        self._shape = inputs.shape
        self._is_symmetric = inputs.against_itself and evaluator.spec.cost.symmetric
        self._is_extended = bool(manifest.extensions)
        # Histograms share their set-up. Clouds are slow to prepare, so threads share them out in small blocks.
        block_rows = 1 if evaluator.spec.is_between_clouds else min(BLOCK_ROWS, bounds.group_size // 4)
        self._block_rows = manifest.tile * max(block_rows // manifest.tile, 1)
        self._group_rows = self._block_rows * max(bounds.group_size // self._block_rows, 1)
        fitting = int(KEPT_SHARE * memory_bytes / (self._group_rows * bounds.row_bytes))
        self._groups_kept = max(fitting, 1) if evaluator.device.is_host else GPU_GROUPS_KEPT
        self._rows = RowCache(inputs, evaluator, self._block_rows, kept_bytes=1)  # The groups keep the rows.
        self._groups: dict[int, RowGroup] = {}
        self._steps: dict[int, SharedResults[Any]] = {}  # Of the groups that are being made.
        self._lock = threading.Lock()

    def numbers_from(self, column: int) -> range:
        """The numbers of the group that has this candidate, and of those after it."""
        return range(column // self._group_rows, math.ceil(self._shape[1] / self._group_rows))

    def queries(self, rows: slice, check_cancelled: CheckCancelled) -> RowGroup:
        """A band's rows."""
        if self._is_symmetric and rows.start // self._group_rows < self._groups_kept:
            whole = self.group(rows.start // self._group_rows, check_cancelled)
        else:
            start = rows.start - rows.start % self._block_rows
            block, planes = self._block("x", start, check_cancelled)
            whole = self._bounds.group(start, block, False, planes)
        return whole.part(slice(rows.start - whole.start, rows.stop - whole.start))

    def group(self, number: int, check_cancelled: CheckCancelled) -> RowGroup:
        with self._lock:
            if number in self._groups:
                return self._groups[number]
            is_kept = number < self._groups_kept
            shared = self._steps.setdefault(number, SharedResults()) if is_kept else SharedResults()

        first = number * self._group_rows
        starts = range(first, min(first + self._group_rows, self._shape[1]), self._block_rows)
        blocks = shared.get({start: partial(self._block, "y", start, check_cancelled) for start in starts})
        ((group, jobs),) = shared.get({"joined": partial(self._joined, first, blocks)})
        shared.get({("job", at): partial(_run_checked, job, check_cancelled) for at, job in enumerate(jobs)})
        if is_kept:
            with self._lock:
                self._groups[number] = group
                self._steps.pop(number, None)
        return group

    def _block(self, side: str, start: int, check_cancelled: CheckCancelled) -> RowsAndPlanes:
        stop = min(start + self._block_rows, self._shape[side == "y"])
        rows = self._rows.get(side, slice(start, stop), check_cancelled)
        return rows, self._bounds.planes(rows, side == "y" or self._is_symmetric)

    def _joined(self, first: int, blocks: list[RowsAndPlanes]) -> tuple[RowGroup, list[Callable[[], None]]]:
        """The group, and the work that is left to do on it."""
        planes = [planes for _, planes in blocks if planes is not None]
        rows = Rows.joined([rows for rows, _ in blocks])
        group = self._bounds.group(first, rows, True, np.concatenate(planes) if planes else None)
        # An extension has too few new pairs to repay the planes of every row.
        if self._is_symmetric and group.size == self._shape[1] and not self._is_extended:
            return self._bounds.among_themselves(group)
        return group, []


def _run_checked(job: Callable[[], None], check_cancelled: CheckCancelled) -> bool:
    check_cancelled()
    job()
    return True
