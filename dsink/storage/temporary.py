"""The folder of a result that was given no `out`."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from dsink.devices.forks import before_fork

_folders: weakref.WeakSet["TemporaryFolder"] = weakref.WeakSet()
_lent: set["TemporaryFolder"] = set()


class TemporaryFolder:
    """A folder that its process removes when nothing refers to it. A pickle has its files, and makes another."""

    def __init__(self, contents: dict[str, bytes] | None = None) -> None:
        self.path = tempfile.mkdtemp(prefix="dsink-")
        weakref.finalize(self, _remove, self.path, os.getpid())
        _folders.add(self)
        for name, content in (contents or {}).items():
            file = Path(self.path, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)

    def __reduce__(self) -> Any:
        files = (file for file in Path(self.path).rglob("*") if file.is_file())
        return TemporaryFolder, ({file.relative_to(self.path).as_posix(): file.read_bytes() for file in files},)


class Borrowed:
    """Keeps a folder in this process, and is left out of a pickle, whose reader must find the folder where it is."""

    def __init__(self, folder: Any) -> None:
        self._folder = folder

    def __reduce__(self) -> Any:
        return Borrowed, (None,)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


@before_fork
def _lend_folders() -> None:
    """A child may go on reading a folder that its parent has let go, so that folder stays until the parent ends."""
    _lent.update(_folders)
