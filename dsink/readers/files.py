"""What the readers share: opening a file, naming its faults, and picking an array from a container."""

import gzip
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from dsink.errors import InputError, warn
from dsink.labels import listed

FAULTS: tuple[type[Exception], ...] = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


@contextmanager
def parsing(path: Path, kind: str, *faults: type[Exception]) -> Iterator[None]:
    """Turn a library's complaint about a file into a message that names the file."""
    try:
        yield
    except InputError:
        raise
    except FAULTS + faults as error:
        raise InputError(f"cannot read {path} as {kind}: {error}") from None


def open_text(path: Path, encoding: str | None = None) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding=encoding or "utf-8-sig", newline="")


def pick(path: Path, name: str | None, names: Sequence[str]) -> str:
    """The array meant in a container."""
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    if not names:
        raise InputError(f"{path} holds no array of numbers")
    fault = f"has no array {name!r}" if name is not None else f"holds {len(names)} arrays"
    raise InputError(f"{path} {fault}; pick one as {path.name}:NAME, from: {', '.join(names)}")


def refuse_name(path: Path, name: str | None) -> None:
    if name is not None:
        raise InputError(f"{path} holds a single array; leave out :{name}")


def note_left_out(source: object, what: str, names: Iterable[Any]) -> None:
    if names := [*names]:
        warn(f"{source}: left out {what}: {listed(names)}")
