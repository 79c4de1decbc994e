"""Waiting out a fault that passes, such as a 503 from S3 or a stale handle on NFS, by repeating the request."""

import asyncio
import functools
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from dsink.errors import StoreError, warn

logger = logging.getLogger(__name__)

OUTAGE_SECONDS = 600.0
FIRST_CONTACT_SECONDS = 10.0  # A store that has never answered is more likely misnamed than down.
FIRST_PAUSE_SECONDS = 0.05
MAX_PAUSE_SECONDS = 2.0
QUIET_SECONDS = 3.0  # A shorter wait is not worth a warning.
WARNING_INTERVAL_SECONDS = 60.0

Answer = TypeVar("Answer")
Method = TypeVar("Method", bound=Callable[..., Any])

_thread_limit: ContextVar[float] = ContextVar("limit", default=math.inf)
_last_warned: dict[str, float] = {}  # By the store's URL, since all of a process's threads meet the same outage.


class OutageError(StoreError):
    """A request failed in a way that may pass."""


class Retries:
    """How the requests to one store are repeated."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.limit = math.inf  # The most seconds that a request may wait, where `OUTAGE_SECONDS` is too long.
        # Called before each repeat. It raises if the request must no longer be made, as when the lease is lost.
        self.guard: Callable[[], None] = lambda: None
        self.has_answered = False
        self.last_outage = (0.0, 0.0)  # When it began and ended, by the wall clock.

    def call(self, request: Callable[[], Answer]) -> Answer:
        """Make a request, again and again while it raises `OutageError` and there is time."""
        wait = _Wait(self)
        while True:
            try:
                wait.check_guard()
                answer = request()
            except OutageError as error:
                pause = wait.next_pause(error)
            else:
                wait.end()
                return answer
            time.sleep(pause)

    async def call_async(self, request: Callable[[], Awaitable[Answer]]) -> Answer:
        """As `call`, for Zarr's event loop."""
        wait = _Wait(self)
        while True:
            try:
                if wait.has_begun:
                    await asyncio.to_thread(wait.check_guard)
                answer = await request()
            except OutageError as error:
                pause = wait.next_pause(error)
            else:
                wait.end()
                return answer
            await asyncio.sleep(pause)

    def outage_seconds_since(self, moment: float) -> float:
        """For how long after `moment`, by the wall clock, this process saw the store down."""
        began, ended = self.last_outage
        return max(0.0, ended - max(began, moment))


class _Wait:
    """The repeats of one request. The wait begins at its first failure."""

    def __init__(self, retries: Retries) -> None:
        self._retries = retries
        self._guard = retries.guard  # A request that outlives its lease must still be stopped by that lease.
        self._began = 0.0
        self.has_begun = False

    def check_guard(self) -> None:
        if self.has_begun:
            with retrying_for(0):
                self._guard()

    def next_pause(self, error: OutageError) -> float:
        """The seconds until the next try. Raises the error if there is no time for one."""
        retries = self._retries
        now = time.monotonic()
        if not self.has_begun:
            self.has_begun = True
            self._began = now
        waited = now - self._began
        usual_limit = OUTAGE_SECONDS if retries.has_answered else FIRST_CONTACT_SECONDS
        limit = min(usual_limit, retries.limit, _thread_limit.get())
        if waited >= limit:
            raise OutageError(f"{error}, for {waited:.0f} s" if waited >= 1 else str(error)) from None
        if waited > QUIET_SECONDS and now > _last_warned.get(retries.url, -math.inf) + WARNING_INTERVAL_SECONDS:
            _last_warned[retries.url] = now
            warn(f"waiting for the store, for {waited:.0f} s so far: {error}")
        # Pauses grow with the wait, and are random so that a cluster's workers do not all return at once.
        pause = min(FIRST_PAUSE_SECONDS + waited, MAX_PAUSE_SECONDS) * random.uniform(0.5, 1)
        return min(pause, limit - waited)

    def end(self) -> None:
        retries = self._retries
        retries.has_answered = True
        waited = time.monotonic() - self._began if self.has_begun else 0.0
        if waited > QUIET_SECONDS:
            retries.last_outage = (time.time() - waited, time.time())
            if _last_warned.pop(retries.url, None):
                logger.info("%s answers again, after %.0f s", retries.url, waited)


@contextmanager
def retrying_for(seconds: float) -> Iterator[None]:
    """Within the block, a request of this thread waits no longer than `seconds`."""
    token = _thread_limit.set(seconds)
    try:
        yield
    finally:
        _thread_limit.reset(token)


def retried(method: Method) -> Method:
    """Decorates a method of `Files` that is harmless to repeat."""

    @functools.wraps(method)
    def repeating(files: Any, *arguments: Any, **options: Any) -> Any:
        return files.retries.call(lambda: method(files, *arguments, **options))

    return cast(Method, repeating)
