"""A job that runs elsewhere, followed through its store alone."""

import math
import time
from contextlib import suppress
from typing import Any

from dsink.api import store as stores
from dsink.api.final_warning import warn_of_unusual_values
from dsink.api.options import DeviceName, Place
from dsink.api.progress import showing_progress
from dsink.errors import BusyError, JobError
from dsink.kinds import TILES, open_store
from dsink.storage.files import files_at
from dsink.storage.lease import EXPIRY_SECONDS, ask_to_stop, lease, live_holder
from dsink.storage.manifest import read_manifest
from dsink.storage.progress import Status
from dsink.storage.retries import OutageError, retrying_for

CANCEL_TIMEOUT_SECONDS = EXPIRY_SECONDS + 15  # Long enough for the lease of a driver that has died to end.
MAX_POLL_SECONDS = 2.0
MIN_STORE_WAIT_SECONDS = 1.0  # Even `wait(0)` repeats a read that has failed, for this long.


class StillRunningError(JobError, TimeoutError):
    """A job did not stop in the time allowed."""


class Job:
    """A handle on the job in a store. `submit` returns one, and any machine that sees the store can make another.

    Parameters
    ----------
    store
        The store's path or URL.

    Raises
    ------
    InputError
        There is no dsink store at `store`, or it needs a later dsink.

    Examples
    --------
    >>> import dsink
    >>> _ = dsink.submit([[1, 0], [0, 1]], cost=[[0, 3], [3, 0]], out="submitted.zarr", workers=1)
    >>> job = dsink.Job("submitted.zarr")
    >>> job.wait().state
    'complete'
    >>> job.result().shape
    (2, 2)
    """

    def __init__(self, store: Place) -> None:
        self._files = files_at(store)
        read_manifest(self._files, TILES)  # Refuses what is not a store.

    @property
    def path(self) -> str:
        """The store's absolute path, or its URL."""
        return self._files.url

    def __repr__(self) -> str:
        return f"<dsink.Job at {self.path}>"

    def status(self) -> Status:
        """Say how far the job is, without waiting.

        Returns
        -------
        Status
            As from `dsink.status`.
        """
        return stores.status_of(self._files)

    def wait(self, timeout: float | None = None, *, progress: bool | None = False) -> Status:
        """Wait until the job no longer runs, however it ends.

        Parameters
        ----------
        timeout
            The most seconds to wait. Without it, there is no limit.
        progress
            Whether to show progress on standard error. With None, it appears after a few seconds.

        Returns
        -------
        Status
            Its `state` says how the job ended.

        Raises
        ------
        TimeoutError
            The job is still running after `timeout` seconds, or its store is down then. It goes on.
        StoreError
            The store has been down for ten minutes.
        """
        began = time.monotonic()
        deadline = math.inf if timeout is None else began + timeout
        with showing_progress(progress) as show:
            while (status := self._status_by(deadline)).state == "running":
                show(status)
                now = time.monotonic()
                if now >= deadline:
                    raise StillRunningError(f"the job in {self.path} is still running after {timeout:g} s")
                time.sleep(min(0.1 + (now - began) / 10, MAX_POLL_SECONDS, deadline - now))
            if status.state == "complete":
                show(status)
        return status

    def _status_by(self, deadline: float) -> Status:
        """The status, without waiting for a store that is down beyond the deadline."""
        try:
            with retrying_for(max(deadline - time.monotonic(), MIN_STORE_WAIT_SECONDS)):
                return self.status()
        except OutageError as error:
            if time.monotonic() < deadline:
                raise
            raise StillRunningError(f"the job may still be running: {error}") from None

    def result(self, timeout: float | None = None, *, progress: bool | None = None) -> Any:
        """Wait until the job is complete, and open its result.

        Parameters
        ----------
        timeout, progress
            As for `wait`.

        Returns
        -------
        Result, Neighbors, Pairs or PermutationTest
            As from `dsink.open`.

        Raises
        ------
        JobError
            The job ended unfinished. The message gives the cause.
        TimeoutError
            The job is still running after `timeout` seconds. It goes on.
        """
        status = self.wait(timeout, progress=progress)
        if status.state != "complete":
            cause = status.error or f"continue it with `dsink resume {self.path}`"
            log = f". Its log is {status.log}" if status.log else ""
            raise JobError(
                f"the job in {self.path} is {status.state}, with {status.tiles_done:,} of {status.tiles_total:,} "
                f"tiles: {cause}{log}"
            )
        warn_of_unusual_values(status)
        return stores.open(self.path)

    def cancel(self) -> Status:
        """Stop the job, and wait until it has stopped. Its finished tiles are kept, and `resume` continues it.

        Returns
        -------
        Status
            Its `state` is `cancelled`, or `complete` if the job had finished.

        Raises
        ------
        TimeoutError
            The job has not stopped after 75 seconds. The request to stop still stands.
        """
        self._stop_run()
        if self.status().state in ("incomplete", "failed") and read_manifest(self._files):
            # No driver was running, so none has recorded the cancellation.
            with suppress(BusyError), lease(self._files):
                progress = open_store(self._files).tile_progress()
                progress.activity.state = "cancelled"
                progress.save()
        return self.status()

    def _stop_run(self) -> None:
        """Ask whichever run holds the store to stop, until none does."""
        deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
        asked = None
        while holder := live_holder(self._files):
            if holder.token != asked:
                ask_to_stop(self._files, holder.token)
                asked = holder.token
            if time.monotonic() > deadline:
                raise StillRunningError(
                    f"process {holder.pid} on {holder.host} has not stopped yet, perhaps because it is copying the "
                    "inputs or is suspended; it will stop before it hands out more tiles"
                )
            time.sleep(0.2)

    def resume(
        self,
        *,
        max_iter: int | None = None,
        cluster: Any = None,
        workers: int | None = None,
        device: DeviceName = "auto",
        progress: bool | None = None,
    ) -> "Job":
        """Start a stopped job again, in the background.

        Parameters
        ----------
        max_iter, cluster, workers, device
            As for `dsink.resume`. They need not be what the job started with.
        progress
            Has no effect, since this does not wait. Give it to `wait` or `result`.

        Returns
        -------
        Job
            This job.

        Raises
        ------
        BusyError
            The job is running.
        """
        arguments = locals()
        from dsink.api.run import running  # Not at the top: following a job needs neither Dask nor the solvers.

        open_store(self._files)  # Refuses a store with no job in it, before a lease is written there.
        with running(arguments) as runner, lease(self._files) as token:
            runner.start(open_store(self._files), token)
        return self


def cancel(store: Place) -> Status:
    """Stop the job in a store, from any machine that sees it. Its finished tiles are kept, and `resume` continues it.

    Parameters
    ----------
    store
        The store's path or URL.

    Returns
    -------
    Status
        Its `state` is `cancelled`, or `complete` if the job had finished.

    Raises
    ------
    InputError
        There is no dsink store at `store`.
    TimeoutError
        The job has not stopped after 75 seconds. The request to stop still stands.

    Examples
    --------
    >>> import dsink
    >>> result = dsink.pairwise([[1, 0], [0, 1]], cost=[[0, 3], [3, 0]], workers=1)
    >>> dsink.cancel(result.path).state
    'complete'
    """
    return Job(store).cancel()
