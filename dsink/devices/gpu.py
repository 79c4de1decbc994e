"""An NVIDIA card through CuPy: its limits, its memory and its compiled kernels."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from dsink.devices import cublas
from dsink.devices.base import Array, Device, T
from dsink.errors import InputError

THREADS_PER_GPU = 2  # One thread prepares its tile while the other's kernels run.
MAX_BATCH_BYTES = 16 * 2**30  # A larger batch saves no more launches.
USUAL_BATCH_BYTES = 256 * 2**20  # This is tried even if less seems free, since another allocator's pool looks used.
MIN_BATCH_BYTES = 2**16
BATCH_GROWTH = 1.1  # After memory has run out, the limit on a batch grows by this factor with each success.
MIN_CUDA13_CAPABILITY = 7.5
ALLOCATION_FAILURES = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "STATUS_ALLOC_FAILED")


class NoGpuError(Exception):
    """Why this process has no card, and what to do about it."""


class Limits(NamedTuple):
    """What a card offers a block of threads, and a multiprocessor. Shared memory is in bytes."""

    block_shared: int
    processor_shared: int
    reserved_shared: int  # The driver takes this much for each block.
    processor_registers: int
    processor_threads: int
    processors: int


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(text in str(error) for text in ALLOCATION_FAILURES)


def extra_for(card: "CudaDevice | None" = None) -> str:
    """Which extra to install, for a message. nvidia-smi may show CUDA 13 beside a card that CUDA 13 has dropped."""
    if card and float(card.capability) < MIN_CUDA13_CAPABILITY:
        return (
            f"dsink's cuda12 extra (compute capability {card.capability} is too old for CUDA 13, "
            "so first uninstall any cupy-cuda13x)"
        )
    return (
        "dsink's cuda12 or cuda13 extra (cuda13 only if nvidia-smi shows CUDA 13 and the card has compute capability "
        f"{MIN_CUDA13_CAPABILITY} or later, which a V100 has not)"
    )


def load_cupy() -> Any:
    try:
        ctypes.CDLL("libcuda.so.1")  # This comes first, since importing CuPy takes far longer.
    except OSError:
        raise NoGpuError(f"this machine has no NVIDIA driver; install one, and then {extra_for()}") from None
    try:
        import cupy
    except ImportError as error:
        raise NoGpuError(f"CuPy does not import ({error}); install {extra_for()}") from None
    return cupy


def visible_cards() -> tuple["CudaDevice", ...]:
    """This process's cards, of which there is at least one. None is given a CUDA context yet."""
    cards, found_by = _find_cards()
    if found_by != os.getpid():
        raise NoGpuError('CUDA cannot be used after a fork; start this process by "spawn", or before the first job')
    return cards


@cache
def _find_cards() -> tuple[tuple["CudaDevice", ...], int]:
    """The cards, and the process that started CUDA."""
    cupy = load_cupy()
    try:
        cards = tuple(CudaDevice(cupy, index) for index in range(cupy.cuda.runtime.getDeviceCount()))
    except RuntimeError as error:
        cause = str(error)
    else:
        if cards:
            return cards, os.getpid()
        cause = "the count is 0"
    raise NoGpuError(f"CUDA sees no card ({cause}); check CUDA_VISIBLE_DEVICES, and install {extra_for()}")


def cards_for(wanted: str) -> tuple["CudaDevice", ...]:
    """The cards that `auto`, `cpu` or `gpu` may use in this process."""
    try:
        return () if wanted == "cpu" else visible_cards()
    except NoGpuError as error:
        if wanted == "gpu":
            raise InputError(f"device is 'gpu', but {error}. Or use device 'cpu'") from None
        return ()


class _ThreadState(threading.local):
    is_admitted = False
    batch_bytes = USUAL_BATCH_BYTES  # No other thread changes it, so what a solver has accepted still fits.


class CudaDevice:
    """All that the threads of a process share about one GPU."""

    def __init__(self, cupy: Any, index: int) -> None:
        runtime = cupy.cuda.runtime
        properties = runtime.getDeviceProperties(index)
        self.cupy = cupy
        self.index = index
        self.number = index  # By this the user knows it. It differs in a process that was shown only this card.
        self.model = properties["name"].decode()
        self.capability = f"{properties['major']}.{properties['minor']}"
        self.has_tf32 = properties["major"] >= 8  # Whether its tensor cores take float32's range.
        # The driver of a card that drives a display may kill a kernel after 2 s, and the CUDA context with it.
        self.has_time_limit = bool(runtime.deviceGetAttribute(runtime.cudaDevAttrKernelExecTimeout, index))
        self.memory = properties["totalGlobalMem"]
        attributes = (
            runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin,
            runtime.cudaDevAttrMaxSharedMemoryPerMultiprocessor,
            runtime.cudaDevAttrReservedSharedMemoryPerBlock,
            runtime.cudaDevAttrMaxRegistersPerMultiprocessor,
            runtime.cudaDevAttrMaxThreadsPerMultiProcessor,
            runtime.cudaDevAttrMultiProcessorCount,
        )
        self.limits = Limits(*(runtime.deviceGetAttribute(attribute, index) for attribute in attributes))
        self.thread = _ThreadState()
        self._batch_limit = MAX_BATCH_BYTES
        self._admission = threading.Semaphore(THREADS_PER_GPU)
        self._streams_lock = threading.Lock()
        self._spare_streams: list[Any] = []  # Those that no thread is queueing work on.
        self._cached: dict[int, dict[Hashable, Any]] = {}
        self._kernels: dict[Hashable, Any] = {}

    def versions(self) -> dict[str, str]:
        runtime = self.cupy.cuda.runtime
        numbers = {"CUDA runtime": runtime.runtimeGetVersion(), "CUDA driver": runtime.driverGetVersion()}
        return {"cupy": self.cupy.__version__} | {name: f"{n // 1000}.{n % 1000 // 10}" for name, n in numbers.items()}

    def lost_context(self) -> str | None:
        """Why CUDA refuses every call on this card, as it does after a bad memory access or a fork, or None."""
        try:
            with self.cupy.cuda.Device(self.index):
                self.cupy.cuda.runtime.memGetInfo()
        except RuntimeError as error:
            return None if is_out_of_memory(error) else str(error)
        return None

    def run(self, work: Callable[[], T], wait: bool = True) -> T:
        """Do `work` on this card, with at most THREADS_PER_GPU threads at once. Calls may be nested."""
        if self.thread.is_admitted:
            return work()
        with self._admission:
            self.thread.is_admitted = True
            try:
                return self._run_within_memory(work, wait)
            finally:
                self.thread.is_admitted = False

    @contextmanager
    def _idle_stream(self) -> Iterator[Any]:
        """A stream whose work overlaps all other. Streams are reused, since CuPy keeps a pool of memory for each."""
        with self._streams_lock:
            stream = next((stream for stream in self._spare_streams if stream.done), None)
            if stream is not None:
                self._spare_streams.remove(stream)
        if stream is None:
            stream = self.cupy.cuda.Stream(non_blocking=True)
        try:
            with stream:
                yield stream
        finally:
            with self._streams_lock:
                self._spare_streams.insert(0, stream)

    def _run_within_memory(self, work: Callable[[], T], wait: bool) -> T:
        """Each time that memory runs out, free all that can be freed and try again with half the batch."""
        while True:
            tried = min(self._batch_limit, USUAL_BATCH_BYTES)
            try:
                # On a full card even these first steps can fail, since the CUDA context takes memory.
                with self.cupy.cuda.Device(self.index), self._idle_stream() as stream:
                    tried = max(tried, min(self._batch_limit, self._free_bytes() // (2 * THREADS_PER_GPU)))
                    self.thread.batch_bytes = tried
                    made = work()
                    if wait:
                        stream.synchronize()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                cause = str(error)
            else:
                self._batch_limit = min(MAX_BATCH_BYTES, int(self._batch_limit * BATCH_GROWTH))
                return made
            # Only here, past the handler, has the traceback let go of the attempt's arrays.
            for arrays in [*self._cached.values()]:
                arrays.clear()
            self._free_pools()
            self._batch_limit = tried // 2
            if self._batch_limit < MIN_BATCH_BYTES:
                self._batch_limit = MAX_BATCH_BYTES  # Whatever holds the memory may be gone by the next task.
                raise MemoryError(f"GPU {self.number} has no room for even the smallest batch: {cause}")

    def _free_bytes(self) -> int:
        pool = self.cupy.get_default_memory_pool()
        free = self.cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return int(min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free)

    def cached(self, owner: object, key: Hashable, make: Callable[[], T]) -> T:
        fresh: dict[Hashable, Any] = {}
        arrays = self._cached.setdefault(id(owner), fresh)
        if arrays is fresh:
            weakref.finalize(owner, self._release, id(owner)).atexit = False
        with arrays.setdefault(("lock", key), threading.Lock()):  # The card's other thread may want it too.
            found = arrays.get(key)
            if found is None:
                found = make()
                self.cupy.cuda.get_current_stream().synchronize()  # Other streams will read it.
                arrays[key] = found
        return found

    def _release(self, owner: int) -> None:
        """When the last job ends, give the pool back: the process may be a notebook with other uses for the card."""
        del self._cached[owner]
        if not self._cached:
            self._free_pools()

    def _free_pools(self) -> None:
        with suppress(RuntimeError), self.cupy.cuda.Device(self.index):  # A card with no context has nothing to free.
            self.cupy.get_default_memory_pool().free_all_blocks()
            self.cupy.get_default_pinned_memory_pool().free_all_blocks()

    def overwrite_now(self, array: Array, number: int) -> None:
        """Fill an array that a running kernel watches. A copy needs no multiprocessor, so it waits for none."""
        with self.cupy.cuda.Device(self.index):
            stream = self.cupy.cuda.Stream(non_blocking=True)
            array.set(np.full(array.shape, number, array.dtype), stream=stream)
            stream.synchronize()

    def kernel(self, source: str, options: tuple[str, ...], name: str) -> Any:
        """A compiled kernel that may use all the shared memory that a block can have."""
        if (source, options, name) not in self._kernels:
            kernel = self.cupy.RawModule(code=source, options=options).get_function(name)
            kernel.max_dynamic_shared_size_bytes = self.limits.block_shared - kernel.shared_size_bytes
            self._kernels[source, options, name] = kernel
        return self._kernels[source, options, name]


@dataclass(frozen=True, kw_only=True)
class Gpu(Device):
    """A card as the solvers use it, with the CUDA kernels that may be used there."""

    card: CudaDevice
    iterations_per_read: int = 4

    @classmethod
    def on(cls, card: CudaDevice, kernels: Container[str] = frozenset()) -> "Gpu":
        return cls(name=f"gpu {card.number}: {card.model}", card=card, kernels=kernels)

    @property
    def xp(self) -> Any:
        return self.card.cupy

    @property
    def batch_bytes(self) -> int:
        return self.card.thread.batch_bytes

    def upload(self, array: np.ndarray) -> Array:
        return self.xp.asarray(array, order="C")  # A raw kernel knows nothing of strides.

    def download(self, array: Array) -> np.ndarray:
        return self.xp.asnumpy(array)

    def multiply(self, left: Array, right: Array, add_to: Array | None = None, coarse: bool = False) -> Array:
        return cublas.multiply(self.xp, left, right, add_to, coarse)

    def run(self, work: Callable[[], T], wait: bool = True) -> T:
        return self.card.run(work, wait)

    def cached(self, owner: object, key: Hashable, make: Callable[[], T]) -> T:
        return self.card.cached(owner, key, make)
