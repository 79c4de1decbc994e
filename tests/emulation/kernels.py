"""CuPy's RawModule, with the CPU for a device."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np

from tests.emulation.arrays import DeviceArray, MixedError
from tests.emulation.signatures import check_call, check_name, checked

SHIM = Path(__file__).with_name("shim.h")
BUILT = Path(__file__).with_name("__pycache__")
FLAGS = (
    "-O2",
    "-shared",
    "-Wl,-Bsymbolic",
    "-fPIC",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
    "-fcf-protection=none",
)
UNASKED_SHARED = 48 * 1024

_one_block = threading.Lock()  # the shim's threadIdx and shared memory are globals


class CompileError(Exception):
    pass


@cache
def build(code, options):
    names = re.findall(r'extern "C" __global__ void (?:__launch_bounds__\(.*\)\s+)?(\w+)\(', code)
    text = SHIM.read_text() + code + "".join(f"\nEXPORT({name})" for name in names)
    flags = [*(flag for flag in FLAGS if os.uname().machine == "x86_64" or "cf-protection" not in flag), *options]
    library = BUILT / f"{hashlib.sha256(repr((text, flags)).encode()).hexdigest()[:20]}.so"
    if not library.exists():
        BUILT.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILT) as folder:
            command = ["g++", *flags, "-x", "c++", "-", "-o", f"{folder}/built.so"]
            compiled = subprocess.run(command, input=text, capture_output=True, text=True)
            if compiled.returncode:
                raise CompileError(compiled.stderr)
            os.replace(f"{folder}/built.so", library)
    return ctypes.CDLL(str(library))


class RawModule:
    def __init__(self, machine, **given):
        check_call("RawModule", 0, tuple(given))
        assert type(given["code"]) is str and type(given["options"]) is tuple
        self.machine, self.code, self.options = machine, machine.edit(given["code"]), given["options"]

    @checked("RawModule.get_function")
    def get_function(self, name):
        return RawKernel(self.machine, build(self.code, self.options), name)


class RawKernel:
    __slots__ = ("card", "launch", "machine", "max_dynamic_shared_size_bytes", "name", "parameters")
    shared_size_bytes, num_regs = 0, 112

    def __init__(self, machine, library, name):
        for attribute in ("shared_size_bytes", "num_regs", "max_dynamic_shared_size_bytes"):
            check_name(f"RawKernel.{attribute}")
        self.machine, self.name, self.card = machine, name, machine.current
        self.launch, parameters = library[f"launch_{name}"], library[f"parameters_of_{name}"]
        self.launch.restype = parameters.restype = ctypes.c_char_p
        self.parameters = parameters().decode().split()
        self.max_dynamic_shared_size_bytes = UNASKED_SHARED

    @checked("RawKernel.__call__")
    def __call__(self, grid, block, args, *, shared_mem=0):
        """Refuses what a driver would, and what it would let through to corrupt memory."""
        machine, ((blocks,), (threads,)) = self.machine, (grid, block)
        assert type(grid) is type(block) is type(args) is tuple
        assert self.card is machine.current, "the limit on shared memory was raised on another card"
        assert 0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= machine.limits.block_shared
        cells = [self._cell(given, wanted) for given, wanted in zip(args, self.parameters, strict=True)]
        pointers = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
        machine.launches.append((self.name, blocks, threads, shared_mem))
        machine.stream.is_busy = True
        with _one_block:
            fault = self.launch(pointers, int(blocks), int(threads), int(shared_mem), machine.backwards)
        if fault:
            raise RuntimeError(f"{self.name}: {fault.decode()}")

    def _cell(self, given, wanted):
        """The argument's bytes. CuPy passes them on with no idea of what the kernel declared."""
        if isinstance(given, np.ndarray):
            raise MixedError(f"{self.name} was given a host array")
        if isinstance(given, DeviceArray):
            data = self.machine.data_of(given)
            assert data.flags.c_contiguous, f"{self.name} was given a view with strides"
            found, cell = f"*{data.dtype}", np.array(data.ctypes.data, np.uintp)
        else:
            found, cell = str(np.array(given).dtype), np.array(given)
        assert found == wanted, f"{self.name} takes {wanted} but was given {found}"
        return cell
