"""The errors and the warning that dsink raises."""

import inspect
import warnings


class DsinkError(Exception):
    """The base of every error that dsink raises on purpose. Its message gives the cause and the fix.

    Examples
    --------
    >>> import dsink
    >>> try:
    ...     dsink.distance([1, 0], [0, 1], cost=dsink.Grid(2), lam=-1)
    ... except dsink.DsinkError as error:
    ...     print(error)
    lam must be a positive, finite number, not -1
    """


class InputError(DsinkError, ValueError):
    """An input, an argument or a store cannot be used as given. No work was started. The command exits with 2."""


class ConvergenceError(DsinkError):
    """`distance` or `transport_plan` could not solve its pair to the promised accuracy.

    A job does not raise this. It flags such a pair, stores NaN for it, and goes on.
    """


class StoreError(DsinkError):
    """A store, or a file exported from one, could not be read or written. The command exits with 1."""


class DamagedStoreError(StoreError):
    """Something in a store is missing, or fails its checksum. `verify` marks damaged tiles for `resume` to repair."""


class IncompleteError(StoreError):
    """The values asked for are not solved yet. `resume` solves them, and `open(partial=True)` reads them as NaN."""


class BusyError(StoreError):
    """Another run is writing the store. Wait for it to end, or `cancel` it."""


class JobError(DsinkError):
    """A job stopped before its last tile. Its finished tiles are kept for `resume`. The command exits with 1."""


class DsinkWarning(UserWarning):
    """Something about a job changes how its result should be read, such as pairs that are flagged."""


def warn(message: str) -> None:
    """Give a DsinkWarning that points at the line which called dsink, however deep in dsink it arises."""
    frame = inspect.currentframe()
    stacklevel = 1
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("dsink", "contextlib"):  # A context manager of dsink's is entered through contextlib.
            break
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(message, DsinkWarning, stacklevel=stacklevel)
