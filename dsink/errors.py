"""The errors and the warning that dsink raises."""

import inspect
import warnings


class DsinkError(Exception):
    """The base of every error that dsink raises on purpose."""


class InputError(DsinkError, ValueError):
    """An input, an argument or a store that cannot be used as given. No work was started."""


class ConvergenceError(DsinkError):
    """A single pair could not be solved to the promised accuracy."""


class StoreError(DsinkError):
    """A store could not be read or written."""


class DamagedStoreError(StoreError):
    """Something in a store is missing, or fails its checksum."""


class IncompleteError(StoreError):
    """The values asked for have not been solved yet."""


class BusyError(StoreError):
    """Another run holds the store."""


class JobError(DsinkError):
    """A job stopped before its last tile. What it finished is in the store."""


class DsinkWarning(UserWarning):
    """Something about a job that changes how its result should be read."""


def warn(message: str) -> None:
    """Give a DsinkWarning that points at the line which called dsink, however deep in dsink it arises."""
    frame = inspect.currentframe()
    stacklevel = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("dsink", "contextlib"):
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(message, DsinkWarning, stacklevel=stacklevel)
