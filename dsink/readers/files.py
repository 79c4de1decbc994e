"""What the readers share: opening a file, naming its faults, and picking an array from a container."""

import gzip
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from dsink.devices.memory import describe_exhaustion, require_memory
from dsink.errors import InputError, warn
from dsink.labels import listed, shortened
from dsink.samples.source import RowSource

FAULTS: tuple[type[Exception], ...] = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)
MAX_LISTED_CHOICES = 12
BYTES_PER_LINE = 20  # Of memory, for each row or bin, even if the values stay in their file.
SYSTEM_FILES = ("thumbs.db", "desktop.ini")  # Windows leaves these in folders.


@contextmanager
def parsing(origin: object, kind: str, *faults: type[Exception]) -> Iterator[None]:
    """Turn a library's complaint about a file into a short message that names the file."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{origin} is too large to read as {kind}: {describe_exhaustion(error)}") from None
    except FAULTS + faults as error:
        raise InputError(f"cannot read {origin} as {kind}: {shortened(str(error), 300)}") from None


def require_shape(shape: Sequence[int], origin: object, is_held: bool = False) -> None:
    """Refuse a table by the shape that it declares, which may be far larger than its file."""
    if shape and math.isfinite(math.prod(shape)):  # Dask may not know a length.
        size = 16 * math.prod(shape) if is_held else BYTES_PER_LINE * max(shape[0], math.prod(shape[1:]))
        require_memory(size, f"{origin}, of {' x '.join(f'{length:,}' for length in shape)},", "give a smaller one")


def checked_source(origin: object, source: RowSource) -> RowSource:
    """A file's sparse rows, checked as they are read. SciPy would crash on indices that are out of range."""

    @parsing(origin, "a sparse matrix", IndexError, RuntimeError)
    def read(start: int, stop: int) -> Any:
        block = source[start:stop]
        block.check_format()
        return block

    return replace(source, read=read)


def format_suffix(path: Path) -> str:
    """The suffix that names a file's format, which comes before any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def files_below(folder: Path) -> Iterator[str]:
    """The paths within `folder` of its files at any depth, apart from those that are hidden or are the system's."""
    for path in folder.rglob("*"):
        within = path.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in within.parts) or path.name.lower() in SYSTEM_FILES
        if path.is_file() and not is_hidden:
            yield within.as_posix()


def open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path, encoding: str | None = None) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding=encoding or "utf-8-sig", newline="")


def pick(path: Path, name: str | None, names: Sequence[str], noun: str = "array") -> str:
    """Which of a container's arrays is meant: the one named, or else the only one."""
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    if not names:
        raise InputError(f"{path} holds no {noun} of numbers")
    fault = f"has no {noun} {name!r}" if name is not None else f"holds {len(names):,} {noun}s"
    choices = ", ".join(shortened(choice) for choice in names[:MAX_LISTED_CHOICES])
    if len(names) > MAX_LISTED_CHOICES:
        choices += f" and {len(names) - MAX_LISTED_CHOICES:,} more"
    raise InputError(f"{path} {fault}; pick one as {path.name}:NAME, from: {choices}")


def refuse_name(path: Path, name: str | None) -> None:
    if name is not None:
        raise InputError(f"{path} holds a single array; leave out :{name}")


def note_left_out(source: object, what: str, names: Iterable[Any]) -> None:
    if names := [*names]:
        warn(f"{source}: left out {what}: {listed(names)}")
