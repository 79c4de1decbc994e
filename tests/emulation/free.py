"""A card on which the kernels take no time and give made-up values, so that only the host's work is left."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from dsink.devices import CudaDevice
from dsink.solvers.cuda.launch import round_up
from dsink.solvers.selftest import TestedKernels
from tests.emulation.arrays import to_device
from tests.emulation.machine import H100, Machine
from tests.emulation.streams import Stream

RESULT_BYTES = 2**27
SMALL_BYTES = 2**17  # A smaller copy may be of counts, and so has memory of its own.
KERNELS = ("solve_pairs", "finish_rows")


class FreeMachine(Machine):
    """An H100. Copies from it cost nothing, as a copy engine's do. Copies to it cost what CuPy's staging does.

    It leaves no pair unsolved and no divergence in doubt, as is so of digits.
    """

    def __init__(self):
        # As float32 or as float64, these are numbers from 2 to 8.
        self.results = (np.random.default_rng(0).random(RESULT_BYTES // 4, np.float32) / 2 + 2).view(np.uint8)
        self.used = 0
        self.downloaded = 0
        super().__init__(memory=80 * 2**30, limits=H100._replace(processors=132))

    @contextmanager
    def installed(self):
        with (
            super().installed(),
            mock.patch.object(CudaDevice, "kernel", self._kernel),
            mock.patch.object(TestedKernels, "__contains__", lambda *_: True),
            mock.patch.object(Stream, "copy_later", self._copy),
        ):
            yield self

    def _kernel(self, source, options, name):
        assert name in KERNELS, f"what {name} would leave for the host to do is unknown"

        def launch(grid, block, arguments, shared_mem):
            self.launches.append((name, *grid, *block, shared_mem))
            self.stream.is_busy = True

        launch.num_regs = 152
        return launch

    def _pinned(self, size):
        """Each copy lands in memory that the host has not read lately, so the cache gives no undue help."""
        if size < SMALL_BYTES:
            return bytearray(self.results[:size])
        start = self.used if self.used + size <= RESULT_BYTES else 0
        self.used = start + round_up(size, 4096)
        return self.results[start : start + size]

    def _copy(self, out, data):
        self.downloaded += out.nbytes
        if out.dtype == np.int64:  # These are the counts of `finish_rows`.
            out[...] = 0

    def _empty(self, shape, dtype=float):
        return to_device(self, np.empty(shape, dtype))

    def _special(self):
        return super()._special() | {"cuda.alloc_pinned_memory": self._pinned}
