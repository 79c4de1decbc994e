"""The driver's only contact with Dask. No call here waits for a worker, so a dead one cannot stall a job."""

import asyncio
import concurrent.futures
import queue
import uuid
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from distributed import Client, Future

SCHEDULER_TIMEOUT_SECONDS = 600.0  # After this long, a scheduler that does not answer counts as gone.
SLOW_ANSWER_SECONDS = 3.0
POLL_SECONDS = 0.1
CLEANUP_TIMEOUT_SECONDS = 2.0


class SchedulerGoneError(Exception):
    """The Dask scheduler has closed, or does not answer."""


class Outcome(NamedTuple):
    """How a task ended: with a value, or with an error."""

    key: str
    value: Any
    error: BaseException | None


class WorkerDetails(NamedTuple):
    """What the scheduler knows of a worker."""

    is_paused: bool
    memory: int
    memory_limit: int
    packages: dict[str, str | None]  # Their versions.


def _details_on_scheduler(addresses: list[str], dask_scheduler: Any) -> dict[str, WorkerDetails]:
    workers = (dask_scheduler.workers[address] for address in addresses if address in dask_scheduler.workers)
    return {
        worker.address: WorkerDetails(
            worker.status.name == "paused",
            worker.memory.process,
            worker.memory_limit or 0,
            worker.versions.get("packages", {}),
        )
        for worker in workers
    }


class TaskClient:
    """Runs tasks on chosen workers, and reports their outcomes in the order in which they end."""

    def __init__(self, client: Client, while_waiting: Callable[[], None]) -> None:
        """`while_waiting` is called again and again while the scheduler is slow to answer."""
        self.client = client
        self._while_waiting = while_waiting
        self._futures: dict[str, Future] = {}
        self._ended: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._demand: list[Future] = []

    def start(self, worker: str, function: Callable[..., Any], *arguments: Any, urgent: bool = False) -> str:
        """Run a task on that worker alone. Returns the key that its outcome will have."""
        self.require_scheduler()
        key = f"dsink-{function.__name__}-{uuid.uuid4().hex}"
        # With a `fifo_timeout` of zero, a worker runs tasks strictly in the order in which they were submitted.
        future = self.client.submit(
            function, *arguments, key=key, workers=[worker], priority=int(urgent), fifo_timeout="0 ms"
        )
        self._futures[key] = future

        async def fetch() -> None:
            try:
                self._ended.put(Outcome(key, await self.client.gather(future, asynchronous=True), None))
            except BaseException as error:  # noqa: BLE001 - The driver judges it, even a worker's SystemExit.
                self._ended.put(Outcome(key, None, error))

        self.client.loop.add_callback(fetch)
        return key

    def drop(self, key: str) -> None:
        """Withdraw a task, whose outcome is then never reported."""
        self._futures.pop(key).release()

    def next_outcome(self, seconds: float) -> Outcome | None:
        """The outcome of the next task to end, or None if none does within `seconds`."""
        with suppress(queue.Empty):
            outcome = self._ended.get(timeout=seconds)
            if outcome.key in self._futures:
                self.drop(outcome.key)
                return outcome
        return None

    def workers(self, active_only: bool) -> dict[str, int]:
        """Each worker's number of threads, by address. One that has paused, or is being retired, is not active."""
        return self._ask(lambda scheduler: scheduler.ncores_running() if active_only else scheduler.ncores())

    def details(self, workers: Iterable[str]) -> dict[str, WorkerDetails]:
        """By address, for those of the workers that are still there. The scheduler logs each such request."""
        return self._ask(lambda _: self.client.run_on_scheduler(_details_on_scheduler, [*workers], asynchronous=True))

    def scheduler_packages(self) -> dict[str, str | None]:
        return self._ask(lambda scheduler: scheduler.versions())["packages"]

    def _ask(self, request: Callable[[Any], Awaitable[Any]]) -> Any:
        """The answer to a request, which is given the scheduler to make it of."""
        self.require_scheduler()

        async def ask() -> Any:
            return await request(self.client.scheduler)

        answer = asyncio.run_coroutine_threadsafe(ask(), self.client.loop.asyncio_loop)
        waited = 0.0  # Counted, and not read from a clock, which runs on while this process is suspended.
        try:
            while not concurrent.futures.wait([answer], POLL_SECONDS).done and waited < SCHEDULER_TIMEOUT_SECONDS:
                self.require_scheduler()
                waited += POLL_SECONDS
                if waited > SLOW_ANSWER_SECONDS:
                    self._while_waiting()
            return answer.result(0)
        except (OSError, RuntimeError):
            raise SchedulerGoneError from None
        finally:
            answer.cancel()

    def require_scheduler(self) -> None:
        if self.client.status != "running":
            raise SchedulerGoneError

    def show_demand(self, count: int) -> None:
        """Keep `count` tasks on the scheduler that no worker can take.

        An adaptive cluster sizes itself by the tasks that wait, and would otherwise see only the few in flight.
        """
        while len(self._demand) > count:
            self._demand.pop().release()
        missing = count - len(self._demand)
        if missing:
            self.require_scheduler()
            keys = [f"dsink-demand-{uuid.uuid4().hex}" for _ in range(missing)]
            self._demand += self.client.map(int, range(missing), key=keys, resources={"dsink-demand": 1})

    def close(self, workers: list[str], cleanup: Callable[..., None], *arguments: Any) -> None:
        """Withdraw every task, and call `cleanup` on those of the workers that answer soon."""
        for key in [*self._futures]:
            self.drop(key)
        self.show_demand(0)
        if workers and self.client.status == "running":
            with suppress(OSError):
                self.client.run(
                    cleanup, *arguments, workers=workers, on_error="ignore", callback_timeout=CLEANUP_TIMEOUT_SECONDS
                )
