"""Running the driver's tasks on a Dask cluster."""

import asyncio
import concurrent.futures
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from distributed import Client, Future

from dsink.runtime.clusters import tls
from dsink.runtime.clusters.versions import mismatch
from dsink.runtime.driver.tasks import Demand, Outcome, SchedulerGoneError, Tasks, WorkerDetails

SCHEDULER_TIMEOUT_SECONDS = 600.0  # After this long, a scheduler that does not answer counts as gone.
SLOW_ANSWER_SECONDS = 3.0
POLL_SECONDS = 0.1
CLEANUP_TIMEOUT_SECONDS = 2.0

DEMAND_PREFIX = "dsink-demand"
DEMAND_TASKS_PER_THREAD = 10  # Dask asks for no more threads than there are tasks, so a cluster grows in such steps.
MAX_DEMAND_TASKS = 2000
DEMAND_TOLERANCE = 1.5  # The scheduler logs each new duration, so it hears only of a change by this factor.


def _details_on_scheduler(addresses: set[str], dask_scheduler: Any) -> dict[str, WorkerDetails]:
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


def _time_demand_on_scheduler(seconds: float, dask_scheduler: Any) -> bool:
    """Say how long each of the tasks that show demand would take. False if none has arrived yet."""
    prefix = dask_scheduler.task_prefixes.get(DEMAND_PREFIX)
    if prefix is not None:
        prefix.duration_average = seconds
    return prefix is not None


class DaskTasks(Tasks):
    """The tasks of one run, on the workers of a client's cluster."""

    embedded = False

    def __init__(self, client: Client) -> None:
        super().__init__()
        self.client = client
        self._demand: list[Future] = []
        self._demand_seconds = 0.0  # What the scheduler believes that each of those tasks would take.
        self._tls_holder: str | None = None  # Names this run to the processes that guard their TLS for it.

    def start(self, worker: str, function: Callable[..., Any], *arguments: Any, urgent: bool = False) -> str:
        self._require_scheduler()
        key = f"dsink-{function.__name__}-{uuid.uuid4().hex}"
        # With a `fifo_timeout` of zero, a worker runs tasks strictly in the order in which they were submitted.
        future = self.client.submit(
            function, *arguments, key=key, workers=[worker], priority=int(urgent), fifo_timeout="0 ms"
        )
        self._wanted[key] = future

        async def fetch() -> None:
            try:
                self._ended.put(Outcome(key, await self.client.gather(future, asynchronous=True), None))
            except BaseException as error:  # noqa: BLE001 - The driver judges it, even a worker's SystemExit.
                self._ended.put(Outcome(key, None, error))

        self.client.loop.add_callback(fetch)
        return key

    def drop(self, key: str) -> bool:
        future = self._wanted.pop(key, None)
        if future is not None:
            future.release()
        return future is not None

    def next_outcome(self, seconds: float | None) -> Outcome | None:
        outcome = super().next_outcome(seconds)
        self._require_scheduler()
        return outcome

    def workers(self, active_only: bool) -> dict[str, int]:
        return self._ask(lambda scheduler: scheduler.ncores_running() if active_only else scheduler.ncores())

    def details(self, workers: set[str]) -> dict[str, WorkerDetails]:
        return self._run_on_scheduler(_details_on_scheduler, workers)

    def begin(self) -> str:
        found = mismatch(self._ask(lambda scheduler: scheduler.versions())["packages"])
        if tls.is_encrypted(self.client.scheduler.address):
            self._tls_holder = uuid.uuid4().hex
            tls.guard(self._tls_holder)
            self._run_on_scheduler(tls.guard, self._tls_holder)
        return found

    def show_demand(self, demand: Demand) -> str | None:
        """Keep tasks on the scheduler that no worker can take, and that together would last as long as the job.

        An adaptive cluster sizes itself by the tasks that wait, and would otherwise see only the few in flight.
        """
        count = min(demand.waiting_tiles, DEMAND_TASKS_PER_THREAD * (demand.threads + 1), MAX_DEMAND_TASKS)
        while len(self._demand) > count:
            self._demand.pop().release()
        if missing := count - len(self._demand):
            self._require_scheduler()
            keys = [f"{DEMAND_PREFIX}-{uuid.uuid4().int}" for _ in range(missing)]
            self._demand += self.client.map(int, range(missing), key=keys, resources={DEMAND_PREFIX: 1})
        each = demand.waiting_tiles * demand.tile_seconds / count if count else 0.0
        is_known = self._demand_seconds / DEMAND_TOLERANCE <= each <= self._demand_seconds * DEMAND_TOLERANCE
        if each and not is_known and self._run_on_scheduler(_time_demand_on_scheduler, each):
            self._demand_seconds = each
        return None

    def close(self, workers: list[str], cleanup: Callable[..., None], *arguments: Any) -> None:
        for future in [*self._wanted.values(), *self._demand]:
            future.release()
        self._wanted.clear()
        self._demand.clear()
        soon = {"callback_timeout": CLEANUP_TIMEOUT_SECONDS}
        if workers and self.client.status == "running":
            with suppress(OSError):
                self.client.run(cleanup, *arguments, workers=workers, on_error="ignore", **soon)
        if self._tls_holder:
            if self.client.status == "running":
                with suppress(OSError):
                    self.client.sync(self.client._run_on_scheduler, tls.release, self._tls_holder, **soon)
            tls.release(self._tls_holder)

    def _run_on_scheduler(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The scheduler logs each such request."""
        return self._ask(lambda _: self.client.run_on_scheduler(function, *arguments, asynchronous=True))

    def _ask(self, request: Callable[[Any], Awaitable[Any]]) -> Any:
        """The answer to a request, which is given the scheduler to make it of."""
        self._require_scheduler()

        async def ask() -> Any:
            return await request(self.client.scheduler)

        answer = asyncio.run_coroutine_threadsafe(ask(), self.client.loop.asyncio_loop)
        waited = 0.0  # Counted, and not read from a clock, which runs on while this process is suspended.
        try:
            while not concurrent.futures.wait([answer], POLL_SECONDS).done and waited < SCHEDULER_TIMEOUT_SECONDS:
                self._require_scheduler()
                waited += POLL_SECONDS
                if waited > SLOW_ANSWER_SECONDS:
                    self.while_waiting()
            return answer.result(0)
        except (OSError, RuntimeError):
            raise SchedulerGoneError from None
        finally:
            answer.cancel()

    def _require_scheduler(self) -> None:
        if self.client.status != "running":
            raise SchedulerGoneError
