"""Emulated cards, and the namespace that stands for `cupy` on them."""

import os
import shutil
import threading
import time
from contextlib import contextmanager
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from dsink.devices import CudaDevice, Gpu, gpu
from dsink.devices.gpu import Limits
from dsink.solvers.checks import CHECKS
from tests.emulation.arrays import DeviceArray, MixedError, compute, to_device
from tests.emulation.cublas import DATA_TYPES, Cublas
from tests.emulation.kernels import RawModule
from tests.emulation.signatures import check_call, check_name, checked
from tests.emulation.streams import Event, Stream

HAS_COMPILER, NO_COMPILER = shutil.which("g++") is not None, "running CUDA source on the CPU needs g++"
needs_compiler = pytest.mark.skipif(not HAS_COMPILER, reason=NO_COMPILER)
KIB = 1024

# The limits of real cards, from NVIDIA's table of compute capabilities, but with only two multiprocessors.
H100 = Limits(227 * KIB, 228 * KIB, KIB, 65_536, 2048, 2)
L4 = Limits(99 * KIB, 100 * KIB, KIB, 65_536, 1536, 2)
T4 = Limits(64 * KIB, 64 * KIB, 0, 65_536, 1024, 2)


class OutOfMemoryError(MemoryError):
    pass


class Memory:
    """One card's memory."""

    def __init__(self, index, size):
        self.index, self.size, self.used, self.peak, self.refusals = index, size, 0, 0, 0


class Allocation:
    def __init__(self, card, size):
        self.card, self.size = card, size
        card.used += size
        card.peak = max(card.peak, card.used)

    def __del__(self):
        self.card.used -= self.size


class Machine:
    """`edit` changes the CUDA source before it is compiled, and `backwards` reverses the order of threads."""

    def __init__(self, cards=1, memory=2**33, limits=H100, backwards=False, edit=lambda code: code, time_limit=False):
        self.cards = [Memory(index, memory) for index in range(cards)]
        self.limits, self.backwards, self.edit = limits, backwards, edit
        self.time_limit = time_limit
        self.capability = (7, 5) if limits is T4 else (9, 0)
        self.sticky_error = None  # Once this is set, the context is lost.
        self.launches, self.uploads, self.reads, self.pool_frees = [], [], 0, 0
        self.products = []  # For each call of cuBLAS, whether it was in TF32, and its multiply-adds.
        self.operations = 0  # Those on arrays for which CuPy would launch a kernel of its own.
        self.cublas = Cublas(self)
        self._thread = threading.local()
        self.cupy = Namespace(self, "", self._special())

    def device(self, kernels=CHECKS, index=0):
        """A card as a solver takes it, with no self-test."""
        return Gpu.on(CudaDevice(self.cupy, index), frozenset(kernels))

    @contextmanager
    def installed(self):
        """Make these the cards that this process finds."""
        gpu._find_cards.cache_clear()
        try:
            with mock.patch.object(gpu, "load_cupy", lambda: self.cupy):
                yield self
        finally:
            gpu._find_cards.cache_clear()

    @property
    def current(self):
        return self.cards[getattr(self._thread, "index", 0)]

    @property
    def stream(self):
        """The stream that this thread queues work on."""
        if not hasattr(self._thread, "stream"):
            self._thread.stream = Stream(self)
        return self._thread.stream

    @stream.setter
    def stream(self, stream):
        self._thread.stream = stream

    def _memory_info(self):
        self.allocate(0)
        if not self.current.size:
            raise RuntimeError("cudaErrorMemoryAllocation: out of memory")  # There is no room for a context.
        return self.current.size - self.current.used, self.current.size

    def allocate(self, size):
        if self.sticky_error:
            raise RuntimeError(self.sticky_error)
        card = self.current
        if card.used + size > card.size:
            card.refusals += 1
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        return Allocation(card, size)

    def data_of(self, array):
        if array._allocation.card is not self.current:
            raise MixedError("an array of one card was used on another")
        return array._data

    def read(self, array):
        if not isinstance(array, DeviceArray):
            raise MixedError("what was downloaded was already on the host")
        self.reads += 1
        self.stream.drain()
        return self.data_of(array).copy()

    def _upload(self, given, dtype=None, order=None):
        if isinstance(given, DeviceArray):
            return compute(self, np.asarray, given, dtype, order)
        data = np.array(given, dtype, order=order or "K")
        assert data.dtype.kind in "biuf"
        self.uploads.append(data.nbytes)
        return to_device(self, data)

    def _empty(self, shape, dtype=float):
        return to_device(self, np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 113, dtype))

    def _synchronised(self, function, array):
        self.reads += 1  # the size of the result must come back to the host
        return compute(self, function, array)

    @contextmanager
    def _on_card(self, index):
        before, self._thread.index = self.current.index, index
        try:
            yield
        finally:
            self._thread.index = before

    def _special(self):
        """All that is not NumPy's function of the same name."""
        names = (
            "MaxSharedMemoryPerBlockOptin MaxSharedMemoryPerMultiprocessor ReservedSharedMemoryPerBlock "
            "MaxRegistersPerMultiprocessor MaxThreadsPerMultiProcessor MultiProcessorCount"
        )
        attributes = dict(zip(names.split(), self.limits, strict=True)) | {"KernelExecTimeout": self.time_limit}
        pool = {
            "free_bytes": lambda: 0,
            "used_bytes": lambda: self.current.used,
            "get_limit": lambda: 0,
            "free_all_blocks": lambda: setattr(self, "pool_frees", self.pool_frees + 1),
        }
        methods = {
            name: partial(checked(f"cuda.MemoryPool.{name}")(lambda _, method=method: method()), None)
            for name, method in pool.items()
        }
        return {f"cuda.runtime.cudaDevAttr{name}": name for name in attributes} | {
            "__version__": "emulated",
            "ndarray": DeviceArray,
            "asarray": self._upload,
            "array": self._upload,
            "asnumpy": self.read,
            "empty": self._empty,
            "empty_like": lambda like: self._empty(like.shape, like.dtype),
            "nonzero": partial(self._synchronised, np.nonzero),
            "flatnonzero": partial(self._synchronised, np.flatnonzero),
            "RawModule": partial(RawModule, self),
            "get_default_memory_pool": lambda: SimpleNamespace(**methods),
            "get_default_pinned_memory_pool": lambda: SimpleNamespace(free_all_blocks=lambda: None),
            "cuda.alloc_pinned_memory": lambda size: bytearray(b"\xff") * size,
            "cuda.Stream": lambda non_blocking: Stream(self),
            "cuda.Event": lambda disable_timing: Event(),
            "cuda.get_current_stream": lambda: self.stream,
            "cuda.Device": self._on_card,
            "cuda.get_cublas_handle": lambda: self.current,
            **{f"cuda.runtime.{name}": number for name, number in DATA_TYPES.items()},
            "cuda.runtime.getDeviceCount": lambda: len(self.cards),
            "cuda.runtime.deviceGetAttribute": lambda name, index: attributes[name],
            "cuda.runtime.deviceSynchronize": lambda: None,
            "cuda.runtime.memGetInfo": self._memory_info,
            "cuda.runtime.runtimeGetVersion": lambda: 13000,
            "cuda.runtime.driverGetVersion": lambda: 13000,
            "cuda.runtime.getDeviceProperties": lambda index: {
                "name": b"emulated card",
                "major": self.capability[0],
                "minor": self.capability[1],
                "totalGlobalMem": self.cards[index].size,
            },
        }


class Namespace:
    def __init__(self, machine, prefix, special):
        self._machine, self._prefix, self._special = machine, prefix, special

    def __getattr__(self, name):
        path = self._prefix + name
        if name.startswith("_") and path not in self._special:
            raise AttributeError(name)
        if path == "cuda.cublas":  # The real one cannot be imported without NVIDIA's library.
            return self._machine.cublas
        check_name(path)
        if path in ("cuda", "cuda.runtime", "linalg"):
            found = Namespace(self._machine, f"{path}.", self._special)
        else:
            found = self._special[path] if path in self._special else reduce(getattr, path.split("."), np)
            if callable(found) and not isinstance(found, type):
                found = self._function(path, found)
        setattr(self, name, found)
        return found

    def _function(self, path, function):
        def call(*args, **kwargs):
            check_call(path, len(args), tuple(kwargs))
            if path in self._special:
                return function(*args, **kwargs)
            return compute(self._machine, function, *args, **kwargs)

        return call


def environment(cards):
    """For a subprocess that is to find this many emulated cards, or these, such as "sound,full,faulty"."""
    here = Path(__file__).parent
    path = [str(here / "site"), str(here.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(path), "DSINK_TEST_CARDS": str(cards)}
    return {name: value for name, value in variables.items() if name != "CUDA_VISIBLE_DEVICES"}


def machine_of(states):
    """A machine with a card for each of `states`: "sound", "full", or one of these.

    A "faulty" card gives zeros for all that is read from it. A "filling" one is full once it has passed its first
    check, and a "slow" one takes some seconds over that.
    """
    machine = Machine(len(states))
    for card, state in zip(machine.cards, states, strict=True):
        card.size *= state != "full"

    def read(array):
        state = states[machine.current.index]
        if state == "slow" and not machine.reads:
            time.sleep(3)
        machine.current.size *= state != "filling"
        return np.zeros(array.shape, array.dtype) if state == "faulty" else machine.read(array)

    if set(states) - {"sound", "full"}:
        machine.cupy.asnumpy = read
    return machine
