"""Keeping compiled loops on disk.

Numba's own cache numbers its files and lists them in an index, so two processes that compile at once, for two
kinds of CPU or two signatures, can each be left with the other's code. It also fails on a damaged file, and where no
folder can be written. Here a file is named after all that its code depends on, and begins with a checksum.
"""

import hashlib
import os
import pickle
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import config, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.misc.appdirs import user_cache_dir

from dsink.devices.forks import hold_over_forks

_SUFFIX = ".nbc"
_CHECKSUM_BYTES = hashlib.sha256().digest_size

hold_over_forks(global_compiler_lock._lock)  # Another thread may be compiling.


def cached(dispatcher: Any, version: str = "") -> Any:
    """Keep a Numba function's code on disk. Its `version` must change whenever its code would."""
    dispatcher._cache = _CodeCache(dispatcher.py_func, version)
    return dispatcher


def folders() -> list[Path]:
    """Where compiled code is looked for: `NUMBA_CACHE_DIR`, or else the package's folder and the user's cache."""
    if config.CACHE_DIR:
        return [Path(config.CACHE_DIR, "dsink")]
    in_package = Path(__file__).parents[1] / "__pycache__"
    in_home = Path(user_cache_dir("numba", appauthor=False), "dsink")
    return [in_package, in_home] if in_home.is_absolute() else [in_package]  # With no home, "~" stays as it is.


def writable_folder() -> Path | None:
    """Where newly compiled code is kept, if anywhere."""
    for folder in folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            # `TemporaryFile` would go on trying other names, on Windows, in a folder that it may not write to.
            probe = folder / uuid.uuid4().hex
            probe.touch()
            probe.unlink()
            return folder
    return None


def damaged_files() -> list[Path]:
    """The files of compiled code that cannot be used. Each is compiled again when it is needed."""
    paths = [path for folder in folders() if os.path.isdir(folder) for path in sorted(folder.glob(f"*{_SUFFIX}"))]
    return [path for path in paths if _read(path) is None]


class _CodeCache(NullCache):
    def __init__(self, function: Any, version: str) -> None:
        self._function = function
        self._version = version

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        target_context.refresh()
        name = self._file_name(signature, target_context.codegen())
        for folder in folders():
            if (content := _read(folder / name)) is not None:
                compiled_for, code, calls = pickle.loads(content)
                if compiled_for == signature:  # Two classes can have one name.
                    return CompileResult._rebuild(target_context, *code)._replace(metadata={"calls": calls})
        _announce_compilation()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        folder = writable_folder()
        if folder is not None and not compiled.library.has_dynamic_globals:
            content = serialize.dumps((signature, compiled._reduce(), compiled.metadata.get("calls")))
            _write(folder / self._file_name(signature, compiled.codegen), content)

    def _file_name(self, signature: Any, codegen: Any) -> str:
        system_and_cpu = codegen.magic_tuple()
        versions = (sys.implementation.cache_tag, getattr(sys, "abiflags", ""), numba.__version__, self._version)
        key = repr((self._function.__module__, self._function.__qualname__, signature, system_and_cpu, versions))
        name = self._function.__qualname__.rpartition(".")[2]
        return f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:20]}{_SUFFIX}"


def _checksum(path: Path, content: bytes) -> bytes:
    """It covers the name too, so that code is never taken from a file that was made for something else."""
    return hashlib.sha256(path.name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[_CHECKSUM_BYTES:]
    return content if stored[:_CHECKSUM_BYTES] == _checksum(path, content) else None


def _write(path: Path, content: bytes) -> None:
    """A full disk or quota costs the next process a compilation, and is no reason to fail this one."""
    partial = path.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.write_bytes(_checksum(path, content) + content)
        partial.replace(path)
    except OSError:
        with suppress(OSError):
            partial.unlink()


@cache
def _announce_compilation() -> None:
    """Say once why a first job is slow to start."""
    kept = "is kept" if writable_folder() else "is kept only if you set NUMBA_CACHE_DIR to a folder that you can write"
    print(f"dsink: compiling a solver for this CPU; that takes some seconds, and {kept}", file=sys.stderr, flush=True)
