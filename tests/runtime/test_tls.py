"""A broken TLS connection leaves no error behind for the next one on its thread."""

import _ssl
import asyncio
import ctypes
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from tornado.iostream import SSLIOStream

from dsink.runtime.clusters import tls
from tests.services import certificates

SYSTEM_LIBRARY, BROKEN_PIPE = 2, 32


def connected(folder):
    """The server's end and the caller's. The caller's first read finishes the handshake, which empties the queue."""
    serving, calling = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    serving.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    calling.check_hostname = False
    calling.load_verify_locations(folder / "ca.crt")
    near, far = socket.socketpair()
    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(serving.wrap_socket, far, server_side=True)
        caller = calling.wrap_socket(near)
        return served.result(), caller


def leave_an_error():
    """What a failed write leaves with newer releases of OpenSSL, so that the test means the same with older ones."""
    openssl = ctypes.CDLL(getattr(_ssl, "__file__", None))
    openssl.ERR_new()
    openssl.ERR_set_error(SYSTEM_LIBRARY, BROKEN_PIPE, None)


def test_a_healthy_connection_outlives_a_broken_one(tmp_path):
    certificates(tmp_path)
    (broken, gone), (healthy, its_peer) = connected(tmp_path), connected(tmp_path)

    async def write_to_nobody():
        stream = SSLIOStream(broken)
        gone.close()
        with pytest.raises(OSError):
            broken.send(b"x")
        leave_an_error()
        stream.close()

    unguarded = dict(vars(SSLIOStream))
    tls.guard("a run")
    tls.guard("another")
    tls.release("a run")
    asyncio.run(write_to_nobody())
    tls.release("another")
    assert vars(SSLIOStream) == unguarded
    with closing(healthy), closing(its_peer):
        healthy.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)
