"""A store's files, by key. A write is atomic, and has reached the disk when it returns."""

import errno
import hashlib
import math
import os
import random
import re
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from dsink.access import PUBLIC, Access
from dsink.errors import InputError, StoreError
from dsink.storage.disk import sync, when_not_in_use
from dsink.storage.retries import OutageError, Retries, retried

# Files are written here and then renamed. Anywhere else, Zarr would warn of those that a kill leaves behind.
PARTIAL = "work/partial"
CREATE_TRIES = 50
# What a shared file system says of a file that another machine has just replaced, or while its server is away.
PASSING_ERRORS = {errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH}

# Finder and Explorer leave these in any folder, and macOS keeps a file's attributes in "._NAME" on exFAT and SMB.
_SYSTEM_FILE = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")


class Batch(ABC):
    """Changes to several files that reach the disk together, in any order. Each is atomic."""

    @abstractmethod
    def write(self, key: str, *parts: bytes | memoryview) -> None:
        """Write a file whose contents are `parts`, one after another."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove a file, if it is there."""


class Files(ABC):
    """The files under one folder or S3 prefix. A key is a path below it, with "/" between the parts."""

    url: str
    is_remote = False  # Whether each request crosses a network, so that a long listing is slow.

    @cached_property
    def retries(self) -> Retries:
        """How a request is repeated if it fails in a way that may pass. A local batch is left to its caller."""
        return Retries(self.url)

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """A file's contents, or None if there is no such file."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def batch(self) -> AbstractContextManager[Batch]:
        """Changes that have all reached the disk when the block ends. If it raises, any of them may have."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write unless the file exists. Of several callers, at most one gets True.

        A caller whose write had to be repeated may find its own file, and get False.
        """

    @abstractmethod
    def appending(self, key: str) -> AbstractContextManager[IO[bytes]]:
        """A new file with a real descriptor, for a log. Readers of `key` see what is written to it within seconds."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove a file, if it is there."""

    def delete_folder(self, folder: str) -> None:
        """Remove all that is below `folder`, if it is there."""
        self.delete(folder)

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The names of the files and folders directly in `folder`."""

    @abstractmethod
    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        """The key below `folder`, and the size in bytes, of each file there at any depth."""

    @abstractmethod
    def is_blank(self) -> bool:
        """Whether there is nothing here, apart from partial writes."""

    def write_unsynced(self, key: str, data: bytes) -> None:
        """A faster `write`, whose file is safe only after `sync`."""
        self.write(key, data)

    @abstractmethod
    def sync(self) -> None:
        """Wait until all that was written has reached the disk."""

    @abstractmethod
    def room(self, replacing: bool) -> float:
        """The bytes that can still be written, counting those of the present files if `replacing` them."""

    def access(self) -> Access:
        """Who may read the files, as far as their modes say. A bucket has a policy of its own."""
        return PUBLIC

    def restrict(self, access: Access) -> None:  # noqa: B027
        """Keep the files from all but these readers, where files have modes."""

    @contextmanager
    def reporting(self, action: str) -> Iterator[None]:
        """Turn the system's errors, such as a full disk, into ones that name the store."""
        try:
            yield
        except OSError as error:
            error_type = OutageError if error.errno in PASSING_ERRORS else StoreError
            raise error_type(f"cannot {action} {self.url}: {error.strerror or error}") from error


class LocalFiles(Files):
    """A store in a folder, on a disk or a shared file system."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.url = str(root)

    def __reduce__(self) -> Any:
        return type(self), (self.root,)

    @retried
    def read(self, key: str) -> bytes | None:
        with self.reporting("read"), suppress(FileNotFoundError, NotADirectoryError):
            return when_not_in_use(_contents, f"{self.url}/{key}")
        return None

    @retried
    def write(self, key: str, data: bytes) -> None:
        with self.batch() as batch:
            batch.write(key, data)

    @contextmanager
    def batch(self) -> Iterator["_LocalBatch"]:
        with self.reporting("write to"), closing(_LocalBatch(self.url)) as batch:
            yield batch
            batch.publish(os.replace)

    @retried
    def create(self, key: str, data: bytes) -> bool:
        with self.reporting("write to"):
            for _ in range(CREATE_TRIES):
                with closing(_LocalBatch(self.url)) as batch:
                    batch.write(key, data)
                    try:
                        batch.publish(_move_unless_taken)
                        return True
                    except FileExistsError:
                        return False
                    except FileNotFoundError:  # Two rivals may each have deleted the other's partial file.
                        time.sleep(random.uniform(0, 0.05))
        return False

    def appending(self, key: str) -> AbstractContextManager[IO[bytes]]:
        path = self.root / key
        with self.reporting("write to"):
            path.parent.mkdir(parents=True, exist_ok=True)
            return path.open("ab", buffering=0)

    @retried
    def delete(self, key: str) -> None:
        path = self.root / key
        with self.reporting("write to"), suppress(FileNotFoundError):
            if path.is_dir() and not path.is_symlink():
                when_not_in_use(shutil.rmtree, path)
            else:
                when_not_in_use(path.unlink)
            sync([str(path.parent)])

    @retried
    def names(self, folder: str) -> list[str]:
        with self.reporting("read"), suppress(FileNotFoundError, NotADirectoryError):
            return [name for name in os.listdir(self.root / folder) if not _SYSTEM_FILE.fullmatch(name)]
        return []

    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        for name, size in self._entries(folder).items():
            if size is None:
                yield from ((f"{name}/{key}", size) for key, size in self.sizes(f"{folder}/{name}"))
            else:
                yield name, size

    @retried
    def _entries(self, folder: str) -> dict[str, int | None]:
        """The size of each file directly in `folder`, and None for each folder."""
        entries: dict[str, int | None] = {}
        with self.reporting("read"), suppress(FileNotFoundError, NotADirectoryError):
            for entry in [*os.scandir(f"{self.url}/{folder}")]:
                with suppress(FileNotFoundError):  # It has just been deleted, or is a link to nothing.
                    entries[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return entries

    def access(self) -> Access:
        with self.reporting("read"):
            return Access.of(self.root)

    def restrict(self, access: Access) -> None:
        with self.reporting("write to"):
            access.restrict(self.root)

    def is_blank(self) -> bool:
        return not self.root.is_file() and self.names("") in ([], ["work"]) and self.names("work") in ([], ["partial"])

    @retried
    def write_unsynced(self, key: str, data: bytes) -> None:
        with self.reporting("write to"), closing(_LocalBatch(self.url)) as batch:
            batch.write(key, data)
            batch.name(os.replace)

    def sync(self) -> None:
        with self.reporting("write to"):
            # A heartbeat's partial file may vanish, and the store's parent folder may be unreadable.
            paths = (self.root.parent, *self.root.rglob("*"), self.root)
            sync(map(str, paths), skipping=(FileNotFoundError, PermissionError))

    def room(self, replacing: bool) -> float:
        existing = next(path for path in (self.root, *self.root.parents) if path.exists())
        held = 0
        for path in self.root.rglob("*") if replacing else ():
            with suppress(FileNotFoundError):  # A heartbeat's partial file may vanish.
                held += path.stat().st_size
        usage = shutil.disk_usage(existing)
        return usage.free + held if usage.total else math.inf  # Some FUSE mounts give no sizes.


class _LocalBatch(Batch):
    """Files get temporary names, and are synced only after the last is written, which halves the cost of a sync."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._partials: dict[str, str] = {}  # The temporary file of each key.
        self._folders: set[str] = set()  # Those whose entries change.

    def write(self, key: str, *parts: bytes | memoryview) -> None:
        self._make_folder(PARTIAL)
        self._make_folder(os.path.dirname(key))
        key_hash = hashlib.sha256(key.encode()).hexdigest()[:12]  # By this, rival writers of a key find each other.
        self._partials[key] = f"{self._root}/{PARTIAL}/{key_hash}-{uuid.uuid4().hex[:20]}"
        with open(self._partials[key], "wb") as file:
            file.writelines(parts)

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            when_not_in_use(os.unlink, f"{self._root}/{key}")
            self._folders.add(os.path.dirname(key))

    def publish(self, move: Callable[[str, str], None]) -> None:
        """Sync the files, `move` each to its key, and sync the folders."""
        sync(self._partials.values())
        self.name(move)
        # Every level is synced each time, because another worker may have made a folder and not yet synced it.
        changed = [Path(folder) for folder in self._folders - {PARTIAL}]
        levels = {level for path in changed for level in (path, *path.parents)}
        sync(f"{self._root}/{level}" for level in levels)

    def name(self, move: Callable[[str, str], None]) -> None:
        for key, partial in self._partials.items():
            when_not_in_use(move, partial, f"{self._root}/{key}")

    def close(self) -> None:
        for partial in self._partials.values():
            with suppress(FileNotFoundError):
                when_not_in_use(os.unlink, partial)

    def _make_folder(self, folder: str) -> None:
        if folder not in self._folders:
            os.makedirs(f"{self._root}/{folder}", exist_ok=True)
            self._folders.add(folder)


def _contents(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _move_unless_taken(partial: str, path: str) -> None:
    """Give a partial file its name, or raise FileExistsError. FileNotFoundError means that a rival has deleted it.

    Without hard links, the caller first deletes its rivals' partial files, and then looks for `path`. Of any two
    callers, one lists the folder after the other has written its file. It either deletes that file, which can then
    never be renamed, or finds it renamed already. A killed caller so leaves no lock behind.
    """
    try:
        os.link(partial, path)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:  # Each file system without hard links has its own error. Any other fault recurs below.
        folder, own_name = os.path.split(partial)
        for name in os.listdir(folder):
            if name != own_name and name.partition("-")[0] == own_name.partition("-")[0]:
                with suppress(FileNotFoundError):
                    os.unlink(f"{folder}/{name}")
        if os.path.lexists(path):
            raise FileExistsError(path) from None
        os.rename(partial, path)


def files_at(place: str | os.PathLike[str]) -> Files:
    """The files of the store at a path or an s3:// URL, which need not exist yet."""
    if not isinstance(place, str | os.PathLike) or not os.fspath(place):
        raise InputError(f"a store must be given as a path or a URL, not {place!r}")
    url = re.sub(r"^file://(/(?=[A-Za-z]:))?", "", os.fspath(place))  # A Windows drive follows a third slash.
    if url.startswith("s3://"):
        try:
            from dsink.storage.s3 import S3Files
        except ImportError as error:
            raise InputError(f"a store on S3 needs {error.name}; install dsink's `s3` extra") from None
        return S3Files(url)
    if "://" in url:
        scheme = url.partition("://")[0]  # The rest may hold a password.
        raise InputError(f"dsink keeps no store at a {scheme}:// URL; give s3:// or a path that every worker can reach")
    return LocalFiles(Path(url).expanduser().absolute())
