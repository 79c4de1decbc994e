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

from dsink.errors import BusyError, StoreError, warn
from dsink.storage.files import PARTIAL, Files
from dsink.storage.retries import OutageError, retrying_for

FOLDER = "work/lease"
CANCEL = "work/cancel"  # Holds the token of the run that is asked to stop.
HEARTBEAT_SECONDS = 5.0
EXPIRY_SECONDS = 60.0
# How long a run waits for its lease to be deleted: after its last tile, and after an error or Ctrl-C.
RELEASE_SECONDS = 30.0
HASTY_RELEASE_SECONDS = 1.0
RIVAL_WRITE_SECONDS = 2.0  # By then a run that saw the store free at the same moment has written its lease too.

_released: set[str] = set()  # The tokens of this process's leases that have ended, and are not deleted yet.


class Holder(msgspec.Struct, frozen=True):
    """The process that holds a lease. The fields are keys on disk."""

    token: str
    host: str
    namespace: str  # Of process ids, since two machines or containers may share a name.
    pid: int
    started: float  # Seconds after boot, which tells this process from a later one with its id.
    heartbeat: float
    booted: float = 0.0  # By the wall clock. It tells two machines apart on a system that names no namespace.

    @classmethod
    def this_process(cls) -> "Holder":
        return cls(
            uuid.uuid4().hex,
            socket.gethostname(),
            _namespace(),
            os.getpid(),
            _started(psutil.Process()),
            time.time(),
            psutil.boot_time(),
        )

    @property
    def is_local(self) -> bool:
        """Whether its process id means the same here."""
        here = Holder.this_process()
        is_same_boot = bool(here.namespace) or abs(self.booted - here.booted) < 2
        return (self.host, self.namespace) == (here.host, here.namespace) and is_same_boot

    def process_status(self) -> str | None:
        """As psutil names it, such as "stopped" or "dead". None if this process cannot tell."""
        if not self.is_local:
            return None
        if self.pid == os.getpid() and self.token in _released:
            return psutil.STATUS_DEAD
        try:
            process = psutil.Process(self.pid)
            return process.status() if abs(_started(process) - self.started) < 2 else psutil.STATUS_DEAD
        except psutil.AccessDenied:
            return None
        except psutil.NoSuchProcess:
            return None if _is_hidden(self.pid) else psutil.STATUS_DEAD

    @property
    def is_suspended(self) -> bool:
        return self.process_status() == psutil.STATUS_STOPPED

    def is_alive(self, files: Files) -> bool:
        """A process that cannot be looked up is judged by its heartbeat."""
        status = self.process_status()
        if status is not None:
            return status not in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)
        # While the store was down, no heartbeat could be written.
        silent_seconds = time.time() - self.heartbeat - files.retries.outage_seconds_since(self.heartbeat)
        return silent_seconds < EXPIRY_SECONDS


def _namespace() -> str:
    """On Linux, the ids of the kernel's boot and of the namespace. The second is the same on every bare machine."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return ""


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _is_hidden(pid: int) -> bool:
    """Whether a process that cannot be looked up exists even so, as another user's does under `hidepid`."""
    if os.name != "posix":
        return False
    try:
        os.kill(pid, 0)  # This sends no signal.
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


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
    return holder if holder and holder.is_alive(files) else None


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
    if not handed and holder and holder.is_alive(files):
        wait = "" if holder.process_status() else f"; if it has died, its lease ends within {EXPIRY_SECONDS:.0f} s"
        raise BusyError(
            f"{files.url} is in use by process {holder.pid} on {holder.host}; wait for that run or stop it{wait}"
        )
    mine = _Lease(files, number + 1, handed)
    unguarded = files.retries.guard
    release_seconds = HASTY_RELEASE_SECONDS
    try:
        mine.take()
        files.retries.guard = mine.check
        for older in _numbers(files):
            if older <= number:
                files.delete(f"{FOLDER}/{older}")
        for name in files.names(PARTIAL):
            files.delete(f"{PARTIAL}/{name}")
        yield mine.holder.token
        release_seconds = RELEASE_SECONDS
    finally:
        files.retries.guard = unguarded
        mine.release(release_seconds)


class _Lease:
    """One lease of this process. A thread renews it and, once it is released, deletes it, however long that takes."""

    def __init__(self, files: Files, number: int, token: str | None) -> None:
        holder = Holder.this_process()
        self.holder = msgspec.structs.replace(holder, token=token or holder.token)
        self._files = files
        self._number = number
        self._key = f"{FOLDER}/{number}"
        self._is_released = threading.Event()
        self._thread = threading.Thread(target=self._renew_and_delete, name="dsink-heartbeat", daemon=True)
        self._thread.start()

    def take(self) -> None:
        files = self._files
        data = msgspec.json.encode(self.holder)
        # A write that was applied, and then answered with an error, is refused when it is repeated. So the file's
        # contents say who has won, and the answer does not.
        is_created = files.create(self._key, data)
        if is_created and files.is_remote and files.create(self._key, data):
            warn(
                f"the service that holds {files.url} ignores If-None-Match, so it may not keep apart two runs that "
                "start at the same moment; start only one at a time"
            )
            time.sleep(RIVAL_WRITE_SECONDS)
        if not self._is_held():
            raise BusyError(f"another run has just taken {files.url}; wait for it or stop it")

    def check(self) -> None:
        """Raise unless the run may still write."""
        if self._is_released.is_set() or not holds(self._files, self.holder.token):
            raise BusyError(f"another run took over {self._files.url}")

    def release(self, seconds: float) -> None:
        """End the lease, and wait at most this long for its file to be deleted."""
        _released.add(self.holder.token)
        self._is_released.set()
        self._thread.join(seconds)

    def _is_held(self) -> bool:
        number, holder = _latest(self._files)
        return number == self._number and holder is not None and holder.token == self.holder.token

    def _renew_and_delete(self) -> None:
        with retrying_for(0):  # Each try must look at the lease afresh.
            while not self._is_released.wait(HEARTBEAT_SECONDS):
                with suppress(StoreError):  # The run's own writes will report a lasting fault.
                    if self._is_held():
                        renewed = msgspec.structs.replace(self.holder, heartbeat=time.time())
                        self._files.write(self._key, msgspec.json.encode(renewed))
            with suppress(StoreError):
                while not self._delete():
                    time.sleep(HEARTBEAT_SECONDS)
                _released.discard(self.holder.token)

    def _delete(self) -> bool:
        """False if the store is down."""
        with suppress(OutageError):
            last = _holder(self._files, self._key)
            if last and last.token == self.holder.token:
                self._files.delete(self._key)
            return True
        return False
