"""How the loops are compiled, and kept on disk."""

import hashlib
import sys
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import event

# Code that allocates nothing needs no reference counts, and NumPy's error model needs no test before a division.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}
_NOT_CALLED_FROM_PYTHON = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

_SOLVER_FILES = sorted(Path(__file__).parents[2].rglob("*.py"))
_SOURCE_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in _SOLVER_FILES)).hexdigest()[:12]

_unannounced: set[Any] = set()

inlined = njit(forceinline=True, **_OPTIONS, **_NOT_CALLED_FROM_PYTHON)
compiled = njit(**_OPTIONS, **_NOT_CALLED_FROM_PYTHON)


def entry_point(function: Any) -> Any:
    """Compile a function that Python calls, and cache it.

    Numba notices changes only to the function's own file. So the cache's name has a hash of all the solvers' files,
    which hold the functions that it calls and the constants that it uses.
    """
    function.__qualname__ += f"_{_SOURCE_HASH}"
    dispatcher = njit(cache=True, **_OPTIONS)(function)
    _unannounced.add(dispatcher)
    return dispatcher


class _CompilationNotice(event.Listener):
    """Says once why a first job is slow to start. Numba reports a compilation only when its cache has no code."""

    def on_start(self, compilation: Any) -> None:
        if compilation.data["dispatcher"] in _unannounced:
            _unannounced.clear()
            notice = "dsink: compiling a solver for this CPU; that takes some seconds, and is kept"
            print(notice, file=sys.stderr, flush=True)

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompilationNotice())
