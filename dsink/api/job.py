"""A job that runs elsewhere, followed through its store alone."""

import time
from contextlib import suppress
from typing import Any

from dsink.api import store as stores
from dsink.api.findings import warn_of_findings
from dsink.api.options import Execution, Place
from dsink.api.progress import showing_progress
from dsink.errors import BusyError, JobError
from dsink.storage.files import files_at
from dsink.storage.lease import EXPIRY_SECONDS, ask_to_stop, lease, live_holder
from dsink.storage.manifest import read_manifest
from dsink.storage.progress import Status
from dsink.storage.store import Store

CANCEL_SECONDS = EXPIRY_SECONDS + 15  # long enough for the lease of a driver that has died to end


class StillRunningError(JobError, TimeoutError):
    pass


class Job:
    """The job in a store, from `submit`, or from `Job(store)` on any machine that sees the store."""

    def __init__(self, store: Place) -> None:
        self._files = files_at(store)
        read_manifest(self._files)  # refuses what is not a store

    @property
    def path(self) -> str:
        return self._files.url

    def __repr__(self) -> str:
        return f"<dsink.Job at {self.path}>"

    def status(self) -> Status:
        return stores.status(self.path)

    def wait(self, timeout: float | None = None, *, progress: bool | None = False) -> Status:
        """The status once the job no longer runs, however it ended. After `timeout` seconds, a TimeoutError."""
        began = time.monotonic()
        with showing_progress(progress) as show:
            while (status := self.status()).state == "running":
                show(status)
                waited = time.monotonic() - began
                if timeout is not None and waited >= timeout:
                    raise StillRunningError(f"the job in {self.path} is still running after {timeout:g} s")
                pause = min(0.1 + waited / 10, 2.0)
                time.sleep(pause if timeout is None else min(pause, timeout - waited))
            if status.state == "complete":
                show(status)
        return status

    def result(self, timeout: float | None = None, *, progress: bool | None = None) -> Any:
        """Wait, and return what `open` does. A JobError if the job ended unfinished."""
        status = self.wait(timeout, progress=progress)
        if status.state != "complete":
            cause = status.error or f"continue it with `dsink resume {self.path}`"
            raise JobError(
                f"the job in {self.path} is {status.state}, with {status.tiles_done:,} of {status.tiles_total:,} "
                f"tiles: {cause}"
            )
        warn_of_findings(status)
        return stores.open(self.path)

    def cancel(self) -> Status:
        """Stop the job, and wait until it has stopped. Its finished tiles are kept, and `resume` continues it."""
        files, deadline, asked = self._files, time.monotonic() + CANCEL_SECONDS, None
        while holder := live_holder(files):
            if holder.token != asked:
                ask_to_stop(files, asked := holder.token)
            if time.monotonic() > deadline:
                raise StillRunningError(
                    f"process {holder.pid} on {holder.host} has not stopped yet, perhaps because it is copying the "
                    "inputs or is suspended; it will stop before it hands out more tiles"
                )
            time.sleep(0.2)
        if self.status().state in ("incomplete", "failed") and read_manifest(files):  # no driver was there to say so
            with suppress(BusyError), lease(files):
                ledger = Store.open(files).tile_progress()
                ledger.activity.state = "cancelled"
                ledger.save()
        return self.status()

    def resume(self, **options: Any) -> "Job":
        """Start a stopped job again in the background. The options are those of `dsink.resume`."""
        from dsink.api.run import running  # following a job needs neither Dask nor the solvers

        Store.open(self._files)
        with running(Execution(**options)) as runner, lease(self._files) as token:
            runner.start(Store.open(self._files), token)
        return self


def cancel(store: Place) -> Status:
    """Stop the job in a store, from any machine that sees it. Its finished tiles are kept."""
    return Job(store).cancel()
