"""Keeping compiled loops on disk.

Numba's own cache numbers its files and lists them in an index, so two processes that compile at once, for two
kinds of CPU or two signatures, can each be left with the other's code. It also fails on a damaged file, and where no
folder can be written. Here a file is named after all that its code depends on, and begins with a checksum.

Of the processes that need the same file at once, one compiles it, and the others wait for it.
"""

import hashlib
import os
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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

MAX_WAIT_SECONDS = 20.0  # A process that holds a file's lock for longer has probably been suspended.
POLL_SECONDS = 0.02

_SUFFIX = ".nbc"
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_awaited: list[str] = []  # The files that this process is compiling, or waiting for.

hold_over_forks(global_compiler_lock._lock)  # Another thread may be compiling.


def cached(dispatcher: Any, version: str = "") -> Any:
    """Keep a Numba function's code on disk. Its `version` must change whenever its code would."""
    dispatcher._cache = _CodeCache(dispatcher.py_func, version, dispatcher.compile)
    dispatcher.compile = dispatcher._cache.compile
    return dispatcher


def is_compiling() -> bool:
    """Whether some thread of this process waits for code that was not on the disk."""
    return bool(_awaited)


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
    def __init__(self, function: Any, version: str, load_or_compile: Callable[[Any], Any]) -> None:
        self._function = function
        self._version = version
        self._load_or_compile = load_or_compile
        self._until_saved = ExitStack()

    def compile(self, signature: Any) -> Any:
        """Numba calls `load_overload`, and if that finds nothing it compiles and calls `save_overload`."""
        with global_compiler_lock, self._until_saved:
            return self._load_or_compile(signature)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        target_context.refresh()
        name = self._file_name(signature, target_context.codegen())
        if (compiled := _load(name, signature, target_context)) is not None:
            return compiled
        _announce_compilation()
        self._until_saved.enter_context(_turn_to_compile(name))
        return _load(name, signature, target_context)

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


def _load(name: str, signature: Any, target_context: Any) -> Any:
    for folder in folders():
        if (content := _read(folder / name)) is not None:
            compiled_for, code, calls = pickle.loads(content)
            if compiled_for == signature:  # Two classes can have one name.
                return CompileResult._rebuild(target_context, *code)._replace(metadata={"calls": calls})
    return None


@contextmanager
def _turn_to_compile(name: str) -> Iterator[None]:
    """Wait until no other process is compiling this file. Where files cannot be locked, each process compiles."""
    with ExitStack() as stack:
        _awaited.append(name)
        stack.callback(_awaited.remove, name)
        if folder := writable_folder():
            path = (folder / name).with_suffix(".lock")
            stack.callback(_remove, path)
            with suppress(OSError):
                _lock(stack.enter_context(path.open("ab")).fileno())
        yield


def _lock(descriptor: int) -> None:
    """The system frees the lock when the file is closed, even if its holder was killed."""
    if sys.platform == "win32":
        return
    import fcntl

    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(POLL_SECONDS)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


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
        _remove(partial)


@cache
def _announce_compilation() -> None:
    """Say once why a first job is slow to start."""
    kept = "is kept" if writable_folder() else "is kept only if you set NUMBA_CACHE_DIR to a folder that you can write"
    print(f"dsink: compiling a solver for this CPU; that takes some seconds, and {kept}", file=sys.stderr, flush=True)
