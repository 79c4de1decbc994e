"""Keeping one broken TLS connection from ending the others, while a run lasts.

OpenSSL has a queue of errors for each thread. With newer releases of it, Python leaves a broken pipe in that queue, and
then reports it again on the thread's next connection. Dask has all of a process's connections on one thread, so a
worker that left could cut the driver off from a healthy scheduler.
"""

import ssl
import threading
from contextlib import suppress

from tornado.iostream import IOStream, SSLIOStream

_lock = threading.Lock()
_holders: set[str] = set()  # The runs for which this process is guarded.


def is_encrypted(address: str) -> bool:
    return address.startswith(("tls://", "wss://", "gateway://"))


def guard(holder: str) -> None:
    """Until `release`, empty the queue whenever Tornado closes a TLS connection, as it does after any error."""

    def close_and_clear(stream: SSLIOStream) -> None:
        IOStream.close_fd(stream)
        # Python empties the queue when it raises an SSLError, and an empty list of ciphers makes it raise one.
        with suppress(ssl.SSLError):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("")

    with _lock:
        _holders.add(holder)
        SSLIOStream.close_fd = close_and_clear  # type: ignore[method-assign, assignment]


def release(holder: str) -> None:
    """Leave Tornado as it was, unless another run still needs the guard."""
    with _lock:
        if _holders == {holder}:
            del SSLIOStream.close_fd  # It inherits the method again.
        _holders.discard(holder)
