"""How the loops are compiled, and kept on disk."""

import hashlib
import inspect
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from numba import njit, types
from numba.extending import overload_method

from dsink.devices.code_cache import cached

# Code that allocates nothing needs no reference counts, and NumPy's error model needs no test before a division.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}
_NOT_CALLED_FROM_PYTHON = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# Compiled code holds functions, named tuples and constants from these two packages, and from no other.
_PACKAGE = Path(__file__).parents[3]
_SOURCES = sorted(path for name in ("solvers", "search") for path in (_PACKAGE / name).rglob("*.py"))
_SOURCE_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

Interface = TypeVar("Interface", bound=type)

inlined = njit(forceinline=True, **_OPTIONS, **_NOT_CALLED_FROM_PYTHON)
compiled = njit(**_OPTIONS, **_NOT_CALLED_FROM_PYTHON)


def entry_point(function: Any) -> Any:
    """Compile a function that Python calls, and cache it.

    Its name in the cache has a hash of all the files that hold it, the functions that it calls and their constants.
    """
    function.__qualname__ += f"_{_SOURCE_HASH}"
    return cached(njit(**_OPTIONS)(function))


def compiled_methods(protocol: Interface) -> Interface:
    """Let compiled code call the methods of a protocol on any named tuple that has them."""
    for name, method in vars(protocol).items():
        if not name.startswith("_") and inspect.isfunction(method):
            overload_method(types.BaseNamedTuple, name, strict=False, jit_options=_OPTIONS)(_method_finder(method))
    return protocol


def _method_finder(method: Any) -> Any:
    """A function with the method's signature, which Numba calls with the arguments' types to find its code."""
    return wraps(method)(lambda self, *arguments: getattr(self.instance_class, method.__name__))
