"""The errors and the warning that dsink raises."""

import inspect
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

MAX_MESSAGE_CHARACTERS = 4000
# What a terminal would obey, or XML would refuse: control characters other than a new line, those that reorder or
# break a line, and the surrogates that stand for the bytes of a file's name that are not UTF-8.
UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# A path that was made from a URL has lost one of its two slashes.
URL_LOGIN = re.compile(r"(?<=\w\w:/)(/?)(?:[^\s/:]*:\S*|[^\s/]*)@")
URL_QUERY = re.compile(r"(?<=\w\w:/)([^\s?]*\?)[^\s\"']*[^\s\"'.,;:)]")

_is_quiet = ContextVar("is_quiet", default=False)
_filters_lock = threading.RLock()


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

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(without_secrets(each) if isinstance(each, str) else each for each in arguments))

    def __str__(self) -> str:
        return printable(super().__str__())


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


def printable(text: str) -> str:
    """Text that may quote a user's file, made safe to show. Escapes replace what is not, and a flood is cut short."""
    text = without_secrets(text)
    if len(text) > MAX_MESSAGE_CHARACTERS:
        text = f"{text[: MAX_MESSAGE_CHARACTERS // 2]}...{text[-MAX_MESSAGE_CHARACTERS // 4 :]}"
    return UNPRINTABLE.sub(lambda match: escaped(match[0]), text)


def without_secrets(text: str) -> str:
    """The text with stars for the login and the query of any URL, which may hold a password or a signature."""
    return URL_QUERY.sub(r"\1***", URL_LOGIN.sub(r"\1***@", text)) if ":/" in text else text


def escaped(character: str) -> str:
    """A character as Python writes it in a string. One that stands for an undecodable byte is shown as that byte."""
    return f"\\x{ord(character) - 0xDC00:02x}" if "\udc80" <= character <= "\udcff" else ascii(character)[1:-1]


@contextmanager
def without_warnings() -> Iterator[None]:
    """Within the block, and on this thread alone, dsink gives no warning."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


@contextmanager
def ignoring(category: type[Warning]) -> Iterator[None]:
    """Ignore a library's warnings. Two threads that changed Python's filters at once would leave them changed."""
    with _filters_lock, warnings.catch_warnings(action="ignore", category=category):
        yield


def warn(message: str) -> None:
    """Give a DsinkWarning that points at the line which called dsink, however deep in dsink it arises."""
    if _is_quiet.get():
        return
    frame = inspect.currentframe()
    stacklevel = 1
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("dsink", "contextlib"):  # A context manager of dsink's is entered through contextlib.
            break
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(printable(message), DsinkWarning, stacklevel=stacklevel)
