"""The rows that a worker has read from the store lately."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from zict import LRU

from dsink.problem.spec import DistanceSpec
from dsink.samples.clouds import CloudRows, Rows
from dsink.storage.inputs import Inputs

MIN_PANELS_KEPT = 4  # However large they are.


class Panel(NamedTuple):
    """Consecutive rows of the collection `x` or `y` that are read together."""

    side: str
    start: int
    stop: int

    def within(self, rows: slice) -> slice:
        return slice(rows.start - self.start, rows.stop - self.start)


class PanelCache:
    """The panels that were used last, up to `kept_bytes`. With `reads_once`, no two threads each make a copy of one."""

    def __init__(self, inputs: Inputs, spec: DistanceSpec, kept_bytes: int, reads_once: bool) -> None:
        def weight(_: Panel, rows: Rows) -> float:
            size = rows.nbytes if isinstance(rows, CloudRows) else rows.data.nbytes + rows.indices.nbytes
            return min(size, kept_bytes / MIN_PANELS_KEPT)

        self._inputs = inputs
        self._spec = spec
        self._panels: LRU[Panel, Rows] = LRU(kept_bytes, {}, weight=weight)
        self._reading: AbstractContextManager[Any] = threading.Lock() if reads_once else nullcontext()

    def get(self, panel: Panel) -> Rows:
        with self._reading:
            rows = self._panels.get(panel)
            if rows is None:
                rows = self._spec.rows(self._inputs.rows(panel.side, slice(panel.start, panel.stop)))
                self._panels[panel] = rows
        return rows
