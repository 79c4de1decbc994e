"""The real CuPy with no driver. Its dispatch, its memory pools and its compiler all run, and launches do nothing.

A card's memory is the host's, and begins as zeros. CuPy's modules call the driver through tables of function pointers,
which they copy when they are imported. So `install` must come before any import of CuPy, and cannot be undone.
"""

import ctypes
from itertools import count
from unittest.mock import Mock

from tests.emulation.machine import H100

MEMORY = 16 * 2**30
COMPUTE_CAPABILITY_MAJOR = 75  # The number of that attribute.
C_TYPES = {"PyObject *": ctypes.py_object, "int": ctypes.c_int, "unsigned int": ctypes.c_uint}

_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.c_void_p
_callbacks = []  # CuPy keeps only their addresses.


def install():
    from cupy_backends.cuda.api import driver, runtime

    handles = count(1)

    def new_handle(*_):
        return next(handles)

    def allocate(size, *_):
        return _libc.calloc(ctypes.c_size_t(size), ctypes.c_size_t(1))

    def free(address, *_):
        _libc.free(ctypes.c_void_p(address))

    def copy(target, source, size, *_):
        ctypes.memmove(target, source, size)

    def fill(target, byte, size, *_):
        ctypes.memset(target, byte, size)

    attributes = {
        runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin: H100.block_shared,
        runtime.cudaDevAttrMaxSharedMemoryPerMultiprocessor: H100.processor_shared,
        runtime.cudaDevAttrReservedSharedMemoryPerBlock: H100.reserved_shared,
        runtime.cudaDevAttrMaxRegistersPerMultiprocessor: H100.processor_registers,
        runtime.cudaDevAttrMaxThreadsPerMultiProcessor: H100.processor_threads,
        runtime.cudaDevAttrMultiProcessorCount: 132,
        COMPUTE_CAPABILITY_MAJOR: 9,
    }
    properties = {"name": b"no card", "major": 9, "minor": 0, "totalGlobalMem": MEMORY}
    answers = {
        **dict.fromkeys(("malloc", "hostAlloc"), allocate),
        **dict.fromkeys(("free", "freeHost"), free),
        **dict.fromkeys(("memcpy", "memcpyAsync"), copy),
        **dict.fromkeys(("memset", "memsetAsync"), fill),
        **dict.fromkeys(("streamCreateWithFlags", "streamCreateWithPriority", "eventCreateWithFlags"), new_handle),
        **dict.fromkeys(("streamCreate", "moduleLoadData", "moduleGetFunction", "ctxGetCurrent"), new_handle),
        **dict.fromkeys(("runtimeGetVersion", "driverGetVersion"), lambda *_: 13000),
        "_getCUDAMajorVersion": lambda *_: 13,
        "getDeviceCount": lambda *_: 1,
        "getDeviceProperties": lambda *_: properties,
        "deviceGetAttribute": lambda attribute, *_: attributes.get(attribute, 0),
        "memGetInfo": lambda *_: (MEMORY, MEMORY),
        "funcGetAttribute": lambda *_: 128,
    }
    for module in runtime, driver:
        for name, capsule in module.__pyx_capi__.items():
            if name not in ("check_status", "get_build_version"):
                _replace(module, name, capsule, answers.get(name, lambda *_: 0))

    import cupy

    def allocate_zeros(size):
        # No launch writes its results, so a block that the pool hands out again would pass its old bytes off as them.
        memory = cupy.get_default_memory_pool().malloc(size)
        fill(memory.ptr, 0, size)
        return memory

    cupy.cuda.set_allocator(allocate_zeros)
    cupy.cuda.get_cublas_handle = new_handle
    cupy.cuda.cublas = Mock()  # Its library is not installed with the compiler.


def _replace(module, name, capsule, answer):
    """Answer a function's calls from Python and from C. Constants, and functions of C structures, stay."""
    signature_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    result, is_function, parameters = signature_of(capsule).decode().partition("(")
    if not is_function or result.startswith(("cuda", "struct")):
        return
    kinds = [kind.removesuffix("__pyx_skip_dispatch") for kind in (result, *parameters[:-1].split(","))]
    types = [C_TYPES.get(kind.strip(), ctypes.c_ssize_t) for kind in kinds if kind != "void"]
    _callbacks.append(ctypes.PYFUNCTYPE(*types)(answer))
    ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(capsule), _callbacks[-1])
    setattr(module, name, answer)
