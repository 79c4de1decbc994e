"""A card on which the `pair` kernel takes no time and gives made-up values, so that only the host's work is left."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from dsink.solvers.cuda.pair.variants import Variant
from dsink.solvers.selftest import TestedKernels
from tests.emulation.arrays import to_device
from tests.emulation.machine import H100, Machine
from tests.emulation.streams import Stream

RESULT_BYTES = 2**27
SELF_TERMS = 4096


class FreeMachine(Machine):
    """An H100. Copies from it cost nothing, as a copy engine's do. Copies to it cost what CuPy's staging does."""

    def __init__(self):
        # As float32 or as float64, these are numbers from 2 to 8. The first are smaller, as self terms are.
        self.results = np.random.default_rng(0).random(RESULT_BYTES // 4, np.float32) / 2 + 2
        self.results[: 2 * SELF_TERMS] -= 0.6
        self.downloaded = 0
        super().__init__(memory=80 * 2**30, limits=H100._replace(processors=132))

    @contextmanager
    def installed(self):
        kernel = type("Kernel", (SimpleNamespace,), {"num_regs": 152, "__call__": self._launch})()
        with (
            super().installed(),
            mock.patch.object(Variant, "compiled_on", lambda *_: kernel),
            mock.patch.object(TestedKernels, "__contains__", lambda *_: True),
            mock.patch.object(Stream, "copy_later", self._copy),
        ):
            yield self

    def _launch(self, grid, block, arguments, shared_mem):
        self.launches.append(("solve_pairs", *grid, *block, shared_mem))
        self.stream.is_busy = True

    def _copy(self, out, data):
        self.downloaded += out.nbytes

    def _empty(self, shape, dtype=float):
        return to_device(self, np.empty(shape, dtype))

    def _special(self):
        """There is no compiler, so a job that needs any other kernel fails at once."""
        return super()._special() | {"cuda.alloc_pinned_memory": lambda size: self.results, "RawModule": None}
