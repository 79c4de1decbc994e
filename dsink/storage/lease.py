"""The lease: the right to write to a store, which one run holds at a time.

Leases are numbered files, and the highest number holds the store. A run takes over by creating the next
number, which only one run can do, so no file is ever contested.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from dsink.errors import BusyError, StoreError
from dsink.storage.files import PARTIAL, Files

FOLDER = "work/lease"
CANCEL = "work/cancel"  # Holds the token of the run that is asked to stop.
HEARTBEAT_SECONDS = 5.0
EXPIRY_SECONDS = 60.0


class Holder(msgspec.Struct, frozen=True):
    """The process that holds a lease. The fields are keys on disk."""

    token: str
    host: str
    namespace: str  # Of process ids: two containers may share a host name and still not see each other.
    pid: int
    started: float  # Seconds after boot, which tells this process from a later one with its id.
    heartbeat: float

    @classmethod
    def this_process(cls) -> "Holder":
        link = Path("/proc/self/ns/pid")
        namespace = os.readlink(link) if link.is_symlink() else ""
        return cls(
            uuid.uuid4().hex,
            socket.gethostname(),
            namespace,
            os.getpid(),
            _started(psutil.Process()),
            time.time(),
        )

    @property
    def is_local(self) -> bool:
        here = Holder.this_process()
        return (self.host, self.namespace) == (here.host, here.namespace)

    def is_alive(self) -> bool:
        """A process on this machine is looked up. One on another is judged by its heartbeat."""
        if not self.is_local:
            return time.time() - self.heartbeat < EXPIRY_SECONDS
        try:
            process = psutil.Process(self.pid)
            return process.status() != psutil.STATUS_ZOMBIE and abs(_started(process) - self.started) < 2
        except psutil.NoSuchProcess:
            return False


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _latest(files: Files) -> tuple[int, Holder | None]:
    """The highest lease's number and its holder. The number is 0 if there is no lease."""
    tried = 0
    while True:
        number = max(_numbers(files), default=0)
        if number == tried:
            return number, None
        holder = _holder(files, f"{FOLDER}/{number}")
        if holder:
            return number, holder
        tried = number  # A lease that vanished after the listing may have been handed on, so list them again.


def _numbers(files: Files) -> list[int]:
    return [int(name) for name in files.names(FOLDER) if name.isdecimal()]


def _holder(files: Files, key: str) -> Holder | None:
    try:
        return msgspec.json.decode(files.read(key) or b"", type=Holder)
    except msgspec.DecodeError:
        return None


def live_holder(files: Files) -> Holder | None:
    """The process that is writing to the store, if there is one."""
    holder = _latest(files)[1]
    return holder if holder and holder.is_alive() else None


def holds(files: Files, token: str) -> bool:
    """Whether the run with this token still has the lease."""
    holder = _latest(files)[1]
    return holder is not None and holder.token == token


def ask_to_stop(files: Files, token: str) -> None:
    files.write(CANCEL, token.encode())


def is_asked_to_stop(files: Files, token: str) -> bool:
    return files.read(CANCEL) == token.encode()


@contextmanager
def lease(files: Files, handed: str | None = None) -> Iterator[str]:
    """Hold the store, and yield the token that tasks check before they write.

    A process that is `handed` the holder's token takes its place, so that the store is never free in between.
    """
    number, holder = _latest(files)
    if handed and not (holder and holder.token == handed):
        raise StoreError(f"{files.url} is not the same store on {socket.gethostname()}, or its run has ended")
    if not handed and holder and holder.is_alive():
        wait = "" if holder.is_local else f"; if it has died, its lease ends within {EXPIRY_SECONDS:.0f} s"
        raise BusyError(
            f"{files.url} is in use by process {holder.pid} on {holder.host}; wait for that run or stop it{wait}"
        )
    key = f"{FOLDER}/{number + 1}"
    me = Holder.this_process()
    me = msgspec.structs.replace(me, token=handed or me.token)
    if not files.create(key, msgspec.json.encode(me)):
        raise BusyError(f"another run has just taken {files.url}; wait for it or stop it")
    released = threading.Event()

    def renew() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(StoreError):  # The run's own writes will report a lasting fault.
                if holds(files, me.token):
                    files.write(key, msgspec.json.encode(msgspec.structs.replace(me, heartbeat=time.time())))

    heartbeat = threading.Thread(target=renew, name="dsink-heartbeat", daemon=True)
    try:
        if not holds(files, me.token):
            raise BusyError(f"another run has just taken {files.url}; wait for it or stop it")
        for older in _numbers(files):
            if older <= number:
                files.delete(f"{FOLDER}/{older}")
        for name in files.names(PARTIAL):
            files.delete(f"{PARTIAL}/{name}")
        heartbeat.start()
        yield me.token
    finally:
        released.set()
        if heartbeat.is_alive():
            heartbeat.join()
        with suppress(StoreError):
            last = _holder(files, key)
            if last and last.token == me.token:
                files.delete(key)
