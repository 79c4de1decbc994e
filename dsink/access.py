"""Who may read a user's file, so that a copy of it can be kept from everyone else."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple


class Access(NamedTuple):
    """The readers of a file besides its owner: everyone, the members of one group, or nobody."""

    is_public: bool = True
    group: int | None = None

    @classmethod
    def of(cls, *paths: str | os.PathLike[str]) -> "Access":
        """Those who may read every one of these files, and enter every one of these folders."""
        return cls.shared(cls._of_status(os.stat(path)) for path in paths)

    @classmethod
    def _of_status(cls, status: os.stat_result) -> "Access":
        others = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
        if status.st_mode & others:
            return cls()
        return cls(False, status.st_gid if status.st_mode & (others << 3) else None)

    @classmethod
    def shared(cls, parts: Iterable["Access"]) -> "Access":
        """Those who are among the readers of every part."""
        groups = {part.group for part in parts if not part.is_public}
        return cls(not groups, groups.pop() if len(groups) == 1 else None)

    def restrict(self, path: str | os.PathLike[str]) -> None:
        """Take every right to `path` from all but these readers and its owner."""
        if self.is_public:
            return
        status = os.stat(path)
        withdrawn = stat.S_IRWXO if status.st_gid == self.group else stat.S_IRWXO | stat.S_IRWXG
        if status.st_mode & withdrawn:
            with suppress(PermissionError):  # Some file systems, such as exFAT, have no modes to change.
                os.chmod(path, stat.S_IMODE(status.st_mode) & ~withdrawn)


PUBLIC = Access()
