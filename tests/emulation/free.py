"""A card on which the kernels take no time and give made-up values, so that only the host's work is left."""

import mmap
from contextlib import contextmanager
from unittest import mock

import numpy as np

from dsink.devices import CudaDevice
from dsink.solvers import race
from dsink.solvers.cuda.dense.launch import PAUSED
from dsink.solvers.cuda.launch import round_up
from dsink.solvers.selftest import TestedKernels
from tests.emulation.arrays import to_device
from tests.emulation.machine import H100, Machine
from tests.emulation.streams import Stream

POOL_BYTES = 2**34
MAP_NORESERVE = 0x4000
RESULT_BYTES = 2**27
SMALL_BYTES = 2**17  # A smaller copy may be of counts, and so has memory of its own.
UNREAD = (  # The host reads nothing from these that would change what it does.
    "solve_pairs finish_rows find_overlaps find_resistances build_kernel place_targets place_sources place_probes "
    "find_gains fit_targets sum_costs gather_rows iterate_coarse find_costs_coarse settle_pairs copy_potentials"
)
LISTING = ("start_pairs", "advance_pairs", "list_pairs")
ITERATIONS, COUNTS, CAPACITY = 12, 13, 17  # These are their places among the PART_PARAMETERS of progress.cuh.


class FreeMachine(Machine):
    """An H100. Copies from it cost nothing, as a copy engine's do. Copies to it cost what CuPy's staging does.

    It leaves no pair unsolved and no divergence in doubt, as is so of digits. A third of the listed pairs go on from
    each iteration, which makes about as many launches as digits do. Any race is run, and won by the solver `fastest`.
    """

    def __init__(self, fastest="cuda.block_per_pair/float32"):
        self.fastest = fastest
        # As float32 or as float64, these are numbers from 2 to 8.
        self.results = (np.random.default_rng(0).random(RESULT_BYTES // 4, np.float32) / 2 + 2).view(np.uint8)
        self._pool = mmap.mmap(-1, POOL_BYTES, mmap.MAP_PRIVATE | MAP_NORESERVE)
        self.used = 0
        self.downloaded = 0
        super().__init__(memory=80 * 2**30, limits=H100._replace(processors=132))
        self._multiply = self.cublas.gemmStridedBatchedEx
        self.cublas.gemmStridedBatchedEx = self._multiply_if_tested

    @contextmanager
    def installed(self):
        seconds = race._seconds
        with (
            mock.patch.object(
                race, "_seconds", lambda solver, *given: seconds(solver, *given) * (solver.name != self.fastest)
            ),
            super().installed(),
            mock.patch.object(CudaDevice, "kernel", self._kernel),
            mock.patch.object(TestedKernels, "__contains__", lambda *_: True),
            mock.patch.object(Stream, "copy_later", self._copy),
        ):
            yield self

    def _kernel(self, source, options, name):
        assert name in (*UNREAD.split(), *LISTING), f"what {name} would leave for the host to do is unknown"

        def launch(grid, block, arguments, shared_mem=0):
            self.launches.append((name, *grid, *block, shared_mem))
            self.stream.is_busy = True
            if name in LISTING:
                is_paused = name == "list_pairs" and arguments[-1] == PAUSED
                going_on = (
                    self.data_of(arguments[CAPACITY + 1]) // 3 if name == "advance_pairs" else arguments[CAPACITY]
                )
                self.data_of(arguments[COUNTS])[...] = 0 if is_paused else going_on
                self.data_of(arguments[ITERATIONS])[: SMALL_BYTES // 4] = 6

        launch.num_regs = 152
        return launch

    def _multiply_if_tested(self, handle, transpose_a, transpose_b, m, n, k, *arguments):
        """Only the product of the card's own check is computed."""
        if m == n == k == 256:
            self._multiply(handle, transpose_a, transpose_b, m, n, k, *arguments)
        else:
            self.products.append((True, 0))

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
        """A card's pool hands out memory at no cost. So all large arrays lie in the same untouched pages."""
        is_large = np.prod(shape) * np.dtype(dtype).itemsize > SMALL_BYTES
        return to_device(self, np.ndarray(shape, dtype, self._pool) if is_large else np.zeros(shape, dtype))

    def _special(self):
        return super()._special() | {"cuda.alloc_pinned_memory": self._pinned}
