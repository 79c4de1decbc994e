"""dsink's own workers on several cards: a process for each, since one interpreter cannot feed them all.

A process runs this module and not the user's script, which therefore needs no `__main__` guard. It hears from its
parent through a pipe, and listens nowhere.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, NoReturn

from dask.system import CPU_COUNT

from dsink.devices import cards_for
from dsink.devices.gpu import THREADS_PER_GPU
from dsink.errors import JobError
from dsink.runtime.clusters.children import child_environment
from dsink.runtime.clusters.gpus import worker_device
from dsink.runtime.clusters.local import TASK_END_SECONDS, LocalTasks
from dsink.runtime.current import WorkerFacts
from dsink.runtime.driver.tasks import Outcome, Tasks

MAX_FAILED_STARTS = 3  # After this many in a row, a card is left alone.
PARENT_CHECK_SECONDS = 0.2


class CardProcesses(Tasks):
    """One worker for each of the first `count` visible cards. A process that dies is replaced, under a new address."""

    embedded = False

    def __init__(self, count: int) -> None:
        super().__init__()
        self._cores = max(CPU_COUNT // count, 1)
        self._of_card: list[list[_Process]] = [[] for _ in range(count)]  # Only the last of a card's may be alive.
        self._by_address: dict[str, _Process] = {}

    def start(self, worker: str, function: Callable[..., Any], *arguments: Any, urgent: bool = False) -> str:
        key = next(self._keys)
        self._wanted[key] = worker
        self._by_address[worker].send(key, function, arguments)
        return key

    def workers(self, active_only: bool) -> dict[str, int]:
        for card, processes in enumerate(self._of_card):
            if not (processes and processes[-1].is_alive) and not _keeps_failing(processes):
                address = f"local-{card}.{len(processes)}" if processes else f"local-{card}"
                processes.append(_Process(address, card, self._cores, self._ended))
                self._by_address[address] = processes[-1]
        if all(map(_keeps_failing, self._of_card)):
            raise JobError("every card's process ended as it started; look at what they printed, or give one worker")
        return {address: process.threads for address, process in self._by_address.items() if process.is_alive}

    def close(self, workers: list[str], cleanup: Callable[..., None], *arguments: Any) -> None:
        self._wanted.clear()
        for address in workers:
            self._by_address[address].send(None, cleanup, arguments)
        deadline = time.monotonic() + 2 * TASK_END_SECONDS
        for address in workers:
            with suppress(subprocess.TimeoutExpired):
                self._by_address[address].child.wait(max(deadline - time.monotonic(), 0))

    def __enter__(self) -> "CardProcesses":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._by_address.values():
            process.child.kill()
        for process in self._by_address.values():
            process.reader.join(TASK_END_SECONDS)


class _Process:
    """The parent's end of one worker. A request is a key, a function and its arguments, and the last has no key."""

    def __init__(self, address: str, card: int, cores: int, ended: queue.SimpleQueue[Outcome]) -> None:
        self.threads = THREADS_PER_GPU
        self.has_started = False
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        answers, their_end = os.pipe()
        try:
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, address, *map(str, (card, cores, os.getpid(), their_end))],
                stdin=subprocess.PIPE,
                pass_fds=[their_end],
                env=child_environment() | {"CUDA_VISIBLE_DEVICES": visible.split(",")[card] if visible else str(card)},
                start_new_session=True,  # Ctrl-C reaches only the parent, which lets the solved tiles be written.
            )
        except OSError as error:
            os.close(answers)
            raise JobError(f"the system starts no process for gpu {card} ({error}); give one worker") from None
        finally:
            os.close(their_end)
        self.reader = threading.Thread(target=self._read, args=[answers, ended], name=f"dsink-{address}", daemon=True)
        self.reader.start()

    @property
    def is_alive(self) -> bool:
        return self.child.poll() is None

    def send(self, *request: Any) -> None:
        assert self.child.stdin
        with suppress(OSError, ValueError):  # The process has died, and the driver will take its tasks back.
            _send(request, self.child.stdin)

    def _read(self, descriptor: int, ended: queue.SimpleQueue[Outcome]) -> None:
        assert self.child.stdin
        with suppress(EOFError, pickle.UnpicklingError, OSError), self.child.stdin, open(descriptor, "rb") as answers:
            try:
                self.threads = pickle.load(answers)
                self.has_started = True
                while True:
                    ended.put(pickle.load(answers))
            finally:
                self.child.kill()
                self.child.wait()


def _keeps_failing(processes: list[_Process]) -> bool:
    latest = processes[-MAX_FAILED_STARTS:]
    return sum(not (process.has_started or process.is_alive) for process in latest) == MAX_FAILED_STARTS


def _send(message: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _portable(outcome: Outcome) -> Outcome:
    """The outcome with an error that the parent can unpickle, and that has its traceback as a note."""
    if outcome.error is None:
        return outcome
    try:
        error = pickle.loads(pickle.dumps(outcome.error))
    except Exception:  # noqa: BLE001 - A library's error may fail at either step, in any way.
        error = RuntimeError(f"{type(outcome.error).__name__}: {outcome.error}")
    error.add_note("".join(traceback.format_tb(outcome.error.__traceback__)))
    return outcome._replace(error=error)


def _end_with(parent: int) -> NoReturn:
    """The pipe would not show that the parent has died while this process is busy, or while a fork holds it open."""
    while os.getppid() == parent:
        time.sleep(PARENT_CHECK_SECONDS)
    os._exit(1)


def serve(address: str, card: int, cores: int, parent: int, descriptor: int) -> NoReturn:
    """A card's process. It first says how many threads it has, and then gives each task's outcome."""
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    import dsink.solvers.evaluator  # noqa: F401 - A crash in a library then counts as a failed start.

    for own in cards_for("auto"):
        own.number = card
    threads = cores if worker_device("auto")[0].is_host else THREADS_PER_GPU
    tasks = LocalTasks([WorkerFacts(address, max(cores, threads))], threads)
    answers = open(descriptor, "wb")  # noqa: SIM115 - It stays open until the process ends.

    def answer() -> None:
        with suppress(BrokenPipeError):
            _send(threads, answers)
            while True:
                if outcome := tasks.next_outcome(None):
                    _send(_portable(outcome), answers)

    threading.Thread(target=answer, daemon=True).start()
    with suppress(EOFError, pickle.UnpicklingError):
        key, function, arguments = pickle.load(sys.stdin.buffer)
        while key is not None:
            tasks.start(address, function, *arguments, key=key)
            key, function, arguments = pickle.load(sys.stdin.buffer)
        tasks.close([address], function, *arguments)
    os._exit(0)  # A normal exit would wait for any write that is stuck.


if __name__ == "__main__":
    serve(sys.argv[1], *map(int, sys.argv[2:]))
