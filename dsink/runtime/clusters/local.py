"""dsink's own workers on the CPU or on one card, which are threads of this process.

The solvers release the GIL, so threads lose nothing. They start at once, need no `__main__` guard, and listen nowhere.
A Dask scheduler would let any user of the machine run code in this process, and would not survive a fork.
"""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from dsink.errors import JobError
from dsink.runtime.current import WorkerFacts, become_worker
from dsink.runtime.driver.tasks import Outcome, Tasks

# A stopped job waits this long for its tasks. One in a long library call is left to end at its solver's next check.
TASK_END_SECONDS = 1.0


class LocalTasks(Tasks):
    """Threads start when they are needed."""

    embedded = True

    def __init__(self, workers: list[WorkerFacts], threads_each: int) -> None:
        super().__init__()
        self._threads_each = threads_each
        self._workers = {facts.address: _Worker(facts) for facts in workers}

    @classmethod
    def of(cls, count: int, threads_each: int) -> "LocalTasks":
        """This many workers, which share their cores."""
        return cls([WorkerFacts(f"local-{at}", count * threads_each) for at in range(count)], threads_each)

    def start(
        self, worker: str, function: Callable[..., Any], *arguments: Any, urgent: bool = False, key: str | None = None
    ) -> str:
        chosen = self._workers[worker]
        if len(chosen.threads) < self._threads_each:
            # A daemon does not keep the process alive after Ctrl-C.
            thread = threading.Thread(target=self._serve, args=[chosen], name=f"dsink-{worker}", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                raise JobError(f"the system allows no more threads ({error}); give fewer workers") from None
            chosen.threads.append(thread)
        key = key or next(self._keys)
        self._wanted[key] = partial(function, *arguments)
        chosen.waiting.put(key)
        return key

    def _serve(self, worker: "_Worker") -> None:
        become_worker(worker.facts)
        while (key := worker.waiting.get()) is not None:
            if call := self._wanted.get(key):
                try:
                    self._ended.put(Outcome(key, call(), None))
                except BaseException as error:  # noqa: BLE001 - The driver judges it.
                    self._ended.put(Outcome(key, None, error))

    def workers(self, active_only: bool) -> dict[str, int]:
        return dict.fromkeys(self._workers, self._threads_each)

    def close(self, workers: list[str], cleanup: Callable[..., None], *arguments: Any) -> None:
        self._wanted.clear()
        threads = [(worker, thread) for worker in self._workers.values() for thread in worker.threads]
        for worker, _ in threads:
            worker.waiting.put(None)
        cleanup(*arguments)
        deadline = time.monotonic() + TASK_END_SECONDS
        for _, thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))


class _Worker:
    """The threads that share a device, and the keys of the tasks that wait for them. None ends a thread."""

    def __init__(self, facts: WorkerFacts) -> None:
        self.facts = facts
        self.threads: list[threading.Thread] = []
        self.waiting: queue.SimpleQueue[str | None] = queue.SimpleQueue()
