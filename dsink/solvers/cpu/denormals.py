"""Flushing denormal numbers to zero in the CPU. Intel's take about a hundred times as long over one as over any other.

`stopping.underflow_bound` covers the mass that is lost. The mode belongs to a thread, which may be the user's own.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dsink.solvers.cpu.loops.jit import entry_point
from dsink.solvers.cpu.loops.simd import call_named

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")

# On x86 these are the bits flush-to-zero and denormals-are-zero of MXCSR. On ARM it is the bit FZ of FPCR.
FLUSH_BITS = 0x8040 if _IS_X86 else 1 << 24


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Flush denormals on this thread, and then restore its mode. On other kinds of CPU it does nothing."""
    previous = set_flush_bits(FLUSH_BITS)
    try:
        yield
    finally:
        set_flush_bits(previous)


@entry_point
def set_flush_bits(bits: int) -> int:
    """Set the flush bits of the floating-point control register to these, and return what they were."""
    control = _read_control()
    _write_control(control & ~FLUSH_BITS | bits)
    return control & FLUSH_BITS


@intrinsic
def _read_control(typer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if _IS_ARM:
            return call_named(builder, "llvm.aarch64.get.fpcr", ir.IntType(64))
        place = cgutils.alloca_once_value(builder, ir.IntType(32)(0))
        if _IS_X86:
            call_named(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(place, cgutils.voidptr_t))
        return builder.zext(builder.load(place), ir.IntType(64))

    return types.int64(), emit


@intrinsic
def _write_control(typer: Any, control: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if _IS_ARM:
            call_named(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), values[0])
        elif _IS_X86:
            place = cgutils.alloca_once_value(builder, builder.trunc(values[0], ir.IntType(32)))
            call_named(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(place, cgutils.voidptr_t))

    return types.void(types.int64), emit
