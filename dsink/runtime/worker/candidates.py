"""The rows of a search, read and prepared once for all the threads of a worker."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dsink.devices import Device
from dsink.problem.solver_stats import SolverStats
from dsink.runtime.current import worker_memory
from dsink.runtime.worker.self_terms import SelfTermCache
from dsink.runtime.worker.shared import SharedResults
from dsink.samples.clouds import Rows, stack_rows
from dsink.search.bounds import Bounds, RowGroup
from dsink.solvers.values import Evaluator, PairValues
from dsink.storage.store import Store

BLOCK_ROWS = 1024
KEPT_SHARE = 0.4  # Of a worker's memory, for the first groups. Each tile prepares any later ones again.
GPU_GROUPS_KEPT = 2

Work = list[dict[str, SolverStats]]


class CandidateBlock(NamedTuple):
    """Some whole tiles' rows, which one thread prepares."""

    rows: Rows
    self_terms: PairValues | None
    planes: np.ndarray | None


class Candidates:
    """The candidates come in *groups*, whose size depends only on the job, as a result's bits must."""

    def __init__(self, store: Store, device: Device) -> None:
        manifest = store.manifest
        self._store = store
        evaluator = Evaluator(store.inputs.spec(), device, manifest.max_iter)
        self.bounds = Bounds(evaluator, store.inputs.entries_per_row("y"), is_wanted=not manifest.has_candidates)
        self._is_symmetric = manifest.against_itself and evaluator.spec.cost.symmetric
        # Histograms share their set-up. The self terms of clouds are slow, so threads share them out in small parts.
        block_rows = 1 if manifest.holds_clouds else min(BLOCK_ROWS, self.bounds.group_size // 4)
        self._block_size = manifest.tile * max(block_rows // manifest.tile, 1)
        self.group_size = self._block_size * max(self.bounds.group_size // self._block_size, 1)
        fitting = int(KEPT_SHARE * worker_memory() / (self.group_size * self.bounds.row_bytes))
        self._groups_kept = max(fitting, 1) if device.is_host else GPU_GROUPS_KEPT
        self._self_terms = SelfTermCache(evaluator)
        self._groups: dict[int, RowGroup] = {}
        self._steps: dict[int, SharedResults[Any]] = {}  # Of the groups that are being prepared.
        self._lock = threading.Lock()

    def queries(self, rows: slice, work: Work, check_cancelled: Callable[[], None]) -> RowGroup:
        """A tile's rows. The work on any self terms is added to `work`."""
        if self._is_symmetric and rows.start // self.group_size < self._groups_kept:
            whole = self.group(rows.start // self.group_size, work, check_cancelled)
        else:
            start = rows.start - rows.start % self._block_size
            block = self._block("x", start, work, check_cancelled)
            whole = self.bounds.group(start, block.rows, False, check_cancelled, block.self_terms, block.planes)
        return whole.part(slice(rows.start - whole.start, rows.stop - whole.start))

    def group(self, number: int, work: Work, check_cancelled: Callable[[], None]) -> RowGroup:
        with self._lock:
            if number in self._groups:
                return self._groups[number]
            is_kept = number < self._groups_kept
            shared = self._steps.setdefault(number, SharedResults()) if is_kept else SharedResults()

        stop = min((number + 1) * self.group_size, self._store.manifest.shape[1])
        starts = range(number * self.group_size, stop, self._block_size)
        blocks = shared.get([(start, partial(self._block, "y", start, work, check_cancelled)) for start in starts])
        joining = partial(self._joined, number, [block for block, _ in blocks], check_cancelled)
        group, jobs = shared.get([("joined", joining)])[0][0]
        shared.get([(("job", at), partial(_checked, job, check_cancelled)) for at, job in enumerate(jobs)])
        if is_kept:
            with self._lock:
                self._groups[number] = group
                self._steps.pop(number, None)
        return group

    def _block(self, side: str, start: int, work: Work, check_cancelled: Callable[[], None]) -> CandidateBlock:
        manifest = self._store.manifest
        evaluator = self.bounds.evaluator
        stop = min(start + self._block_size, manifest.shape[side == "y"])
        rows = evaluator.spec.rows(self._store.inputs.rows(side, slice(start, stop)))
        self_terms = None
        if evaluator.needs_self_terms:
            key = "x" if manifest.against_itself else side, start
            (self_terms,) = self._self_terms.get([(key, rows)], check_cancelled)
            work.append(self_terms.solvers)
        return CandidateBlock(rows, self_terms, self.bounds.planes(rows, side == "y" or self._is_symmetric))

    def _joined(
        self, number: int, blocks: list[CandidateBlock], check_cancelled: Callable[[], None]
    ) -> tuple[RowGroup, list[Callable[[], None]]]:
        """The group, and the work that is left to do on it."""
        rows = stack_rows([block.rows for block in blocks])
        terms = [block.self_terms for block in blocks if block.self_terms]
        self_terms = PairValues.joined(terms) if terms else None
        parts = [block.planes for block in blocks if block.planes is not None]
        planes = np.concatenate(parts) if parts else None
        group = self.bounds.group(number * self.group_size, rows, True, check_cancelled, self_terms, planes)
        manifest = self._store.manifest
        # An extension has too few new pairs to repay the planes of every row.
        if self._is_symmetric and group.size == manifest.shape[1] and not manifest.extensions:
            return self.bounds.among_themselves(group)
        return group, []


def _checked(job: Callable[[], None], check_cancelled: Callable[[], None]) -> None:
    check_cancelled()
    job()
