"""Writing a user's file so that it is either whole or absent, and replaces another only on request."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsink.errors import InputError, StoreError


def checked_path(file: str | os.PathLike[str], overwrite: bool) -> Path:
    """The path to write. Raises `InputError` if it has no folder, or if it is taken and may not be overwritten."""
    path = Path(file).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of the file to write")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}; create it, or write elsewhere")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; give another name, or replace it with --overwrite (overwrite=True)")
    return path


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A temporary path to write. It is renamed to `path` if the block raises nothing, and is removed otherwise."""
    try:
        with tempfile.TemporaryDirectory(prefix=".dsink-", dir=path.parent) as folder:
            yield Path(folder, path.name)
            Path(folder, path.name).replace(path)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror or error}") from error
