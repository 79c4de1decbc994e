"""The calls on files that differ between Linux, macOS and Windows, and between file systems."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import IO, Any, TypeVar

IN_USE_SECONDS = 10.0  # How long another program, such as a virus scanner, may keep a file from us on Windows.

# What a file system answers when it has no way to sync a folder or to reach a drive, as some SMB and FUSE mounts.
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)

Value = TypeVar("Value")


def when_not_in_use(call: Callable[..., Value], *arguments: Any) -> Value:
    """Make a call on a file. Windows denies it while another thread or process has the file open, so there it waits."""
    deadline = time.monotonic() + IN_USE_SECONDS
    pause = 0.001
    while True:
        try:
            return call(*arguments)
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.05)


def sync(paths: Iterable[str], skipping: tuple[type[OSError], ...] = ()) -> None:
    """Wait until these files' contents and these folders' entries have reached the disk.

    On macOS, `fsync` leaves the data in the drive's cache. Emptying that is slow, and covers all that was synced
    before, so it is done once, with the last path.
    """
    paths = list(paths)
    for path in paths:
        with suppress(*skipping):
            _on_descriptor(os.fsync, path)
    if sys.platform == "darwin" and paths:
        import fcntl

        _on_descriptor(lambda descriptor: fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC), paths[-1])


def _on_descriptor(flush: Callable[[int], object], path: str) -> None:
    flags = os.O_RDONLY
    if sys.platform == "win32":
        if os.path.isdir(path):
            return  # Windows opens no folder for this. NTFS journals the changes to folders in order.
        # It syncs only a file that is open for writing. In text mode, opening one so removes a last byte of Ctrl-Z.
        flags = os.O_RDWR | os.O_BINARY
    descriptor = when_not_in_use(os.open, path, flags)
    try:
        flush(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def contents(file: IO[bytes]) -> bytes:
    """All that a `TemporaryFile` holds, read without moving the position at which others are writing."""
    if sys.platform == "win32":
        with open(file.name, "rb", opener=lambda name, flags: os.open(name, flags | os.O_TEMPORARY)) as second:
            return second.read()
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)
