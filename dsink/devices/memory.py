"""Refusing work that cannot fit in the host's memory."""

from rich import filesize

from dsink.errors import InputError

UNCHECKED_BYTES = 2**27  # Any process has room for this much, so a small call need not wait for Dask to load.


def require_memory(size: float, what: str, fix: str) -> None:
    """Refuse `what` if its `size` in bytes is more than the machine, or its container, allows this process."""
    if size <= UNCHECKED_BYTES:
        return
    from distributed.system import MEMORY_LIMIT

    if size > MEMORY_LIMIT:
        raise InputError(
            f"{what} needs {filesize.decimal(int(size))} of memory, and this machine has "
            f"{filesize.decimal(MEMORY_LIMIT)}; {fix}"
        )
