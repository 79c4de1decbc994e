"""Keeping one broken TLS connection from ending the others.

OpenSSL has a queue of errors for each thread. With newer releases of it, Python leaves a broken pipe in that queue, and
then reports it again on the thread's next connection. Dask has all of a process's connections on one thread, so a
worker that left could cut the driver off from a healthy scheduler.
"""

import ssl
from contextlib import suppress
from functools import cache

from tornado.iostream import SSLIOStream


@cache
def clear_errors_on_close() -> None:
    """From now on, empty the queue whenever Tornado closes a TLS connection, as it does after any error."""
    close = SSLIOStream.close_fd

    def close_and_clear(self: SSLIOStream) -> None:
        close(self)
        # Python empties the queue when it raises an SSLError, and an empty list of ciphers makes it raise one.
        with suppress(ssl.SSLError):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("")

    SSLIOStream.close_fd = close_and_clear  # type: ignore[method-assign, assignment]
