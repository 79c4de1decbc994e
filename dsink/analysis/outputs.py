"""Writing a user's file so that it is either whole or absent, and replaces another only on request."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dsink.access import Access
from dsink.errors import InputError, StoreError
from dsink.storage.disk import sync, when_not_in_use
from dsink.storage.files import LocalFiles
from dsink.storage.lease import EXPIRY_SECONDS, lease, live_holder
from dsink.storage.lease import FOLDER as LEASES

PARTIAL_PREFIX = ".dsink-partial-"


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


def checked_export(
    file: str | os.PathLike[str], overwrite: bool, endings: Collection[str], contents: str | None = None
) -> tuple[Path, str]:
    """As `checked_path`, with which of the endings the name has. If it has none, the error names any `contents`."""
    path = checked_path(file, overwrite)
    for ending in endings:
        if path.name.lower().endswith(ending):
            return path, ending
    what = f"{contents} to {path.name}" if contents else path.name
    raise InputError(f"dsink does not write {what}; end the name with one of {', '.join(endings)}")


@contextmanager
def staged(path: Path, copied: str | os.PathLike[str] | None = None) -> Iterator[Path]:
    """A temporary path to write. It is renamed to `path` if the block raises nothing, and is removed otherwise.

    A kill leaves its folder behind. So the folder has a lease, by which the next export beside it sees that it is dead.
    A file that is replaced keeps its mode, and one that holds a `copied` file is no more readable than that.
    """
    try:
        for folder in path.parent.glob(f"{PARTIAL_PREFIX}*"):
            _remove_if_abandoned(folder)
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent, ignore_cleanup_errors=True) as name:
            temporary = Path(name, path.name)
            with lease(LocalFiles(temporary.parent)):
                yield temporary
                if path.exists():
                    _keep_mode(path, temporary)
                if copied is not None:
                    Access.of(Path(copied).expanduser()).restrict(temporary)
                sync([str(temporary)])
                when_not_in_use(temporary.replace, path)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror or error}") from error


def _keep_mode(old: Path, new: Path) -> None:
    with suppress(PermissionError):  # Some file systems have no modes, and only a member can give a file to a group.
        shutil.copymode(old, new)
        if sys.platform != "win32":
            os.chown(new, -1, old.stat().st_gid)
    Access.of(old).restrict(new)


def _remove_if_abandoned(folder: Path) -> None:
    files = LocalFiles(folder)
    with suppress(OSError, StoreError):  # It is another user's, or has just been removed.
        is_starting = not files.names(LEASES) and time.time() - folder.stat().st_mtime < EXPIRY_SECONDS
        if not is_starting and live_holder(files) is None:
            shutil.rmtree(folder)
