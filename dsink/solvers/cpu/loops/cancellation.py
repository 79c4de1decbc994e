"""Calling `check_cancelled` from compiled code, so that even one large pair can be abandoned."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dsink.solvers.base import CheckCancelled
from dsink.solvers.cpu.loops.jit import inlined

WORK_BETWEEN_CHECKS = 2**29  # In entries of a kernel, which is about a twentieth of a second.


class Cancellation(NamedTuple):
    address: int  # Of `check_cancelled`, which the caller must keep alive.
    work: np.ndarray  # Its one number is the work since the last check.

    @classmethod
    def of(cls, check_cancelled: CheckCancelled) -> "Cancellation":
        return cls(id(check_cancelled), np.zeros(1, np.int64))


@inlined
def count_work(cancellation: Cancellation, work: int) -> None:
    """Call `check_cancelled` if enough work has been done since the last call."""
    cancellation.work[0] += work
    if cancellation.work[0] >= WORK_BETWEEN_CHECKS:
        cancellation.work[0] = 0
        call_python(cancellation.address)


@intrinsic
def call_python(typer: Any, address: Any) -> Any:
    """Take the GIL, and call the function at this address. What it raises, Ctrl-C included, leaves the compiled code.

    A ctypes callback would print the exception and go on.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        python = context.get_python_api(builder)
        gil = python.gil_ensure()
        result = python.call_function_objargs(builder.inttoptr(values[0], python.pyobj), ())
        python.decref(result)
        python.gil_release(gil)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            context.call_conv.return_exc(builder)

    return types.void(types.intp), emit
