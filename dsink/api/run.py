"""Claiming a store, and solving what is left in it, in this process or in the background.

A *job* is all the work of one store. A *run* is one spell of working on it, so a job that is resumed has several.
A run may write a store only while it holds the store's *lease*, a lock that expires if the run dies. The lease's
token identifies the run to its workers. Nothing here depends on the kind of job.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from dsink.api.final_warning import warn_of_unusual_values
from dsink.api.new_jobs import Arguments, KindReader, read_job
from dsink.api.options import Execution, Place
from dsink.api.progress import showing_progress
from dsink.api.results.base import StoredResult
from dsink.devices.memory import describe_exhaustion, workers_elsewhere
from dsink.errors import InputError, JobError, warn
from dsink.runtime.clusters.connect import (
    ClusterChoice,
    can_write,
    connect,
    ends_with_this_process,
    is_on_this_machine,
    open_cluster,
)
from dsink.runtime.clusters.gpus import device_for
from dsink.runtime.driver.detached import detach
from dsink.runtime.driver.loop import Driver, resume_advice
from dsink.runtime.task import TaskSpec
from dsink.storage.claiming import claim
from dsink.storage.files import files_at
from dsink.storage.manifest import FORMAT
from dsink.storage.mending import mend
from dsink.storage.progress import TileProgress
from dsink.storage.space import require_room
from dsink.storage.store import Store
from dsink.storage.temporary import TemporaryFolder

logger = logging.getLogger(__name__)

ResultType = TypeVar("ResultType", bound=StoredResult)


class UnsharedFolderError(InputError):
    """The cluster's workers cannot write to this machine's temporary folder."""


def compute(result_type: type[ResultType], read_kind: KindReader, arguments: Arguments) -> ResultType:
    """Run a job to its end. Without `out`, its store is a temporary folder that lasts as long as the result."""
    out = arguments["out"]
    with running(arguments) as runner:
        folder = None
        if out is None:
            folder = TemporaryFolder()
            out = folder.path
            if not can_write(runner.cluster, out):
                raise UnsharedFolderError("a job on this cluster needs out=, a place that every worker can reach")
        with _claim_store(read_kind, arguments, out) as (store, token):
            try:
                return result_type(runner.finish(store, token), keep_alive=folder)
            except JobError as error:
                if folder is None:
                    raise
                advice = "Give out= to keep the finished tiles of a job that stops"
                raise type(error)(str(error).replace(resume_advice(store.files.url), advice)) from None


def launch(read_kind: KindReader, arguments: Arguments) -> Place:
    """Start a job in the background, and return where its store is."""
    out = arguments["out"]
    if out is None:
        raise InputError("submit needs out=, the store in which you will find the result")
    with running(arguments) as runner, _claim_store(read_kind, arguments, out) as (store, token):
        runner.start(store, token)
    return out


def _claim_store(read_kind: KindReader, arguments: Arguments, out: Place) -> AbstractContextManager[tuple[Store, str]]:
    """Create the job's store, or open it if it holds the same job, and hold its lease.

    Reading the inputs can take minutes, so the cluster and the form of `out` are checked before this.
    """
    files = files_at(out)
    logger.debug("reading and checking the inputs")
    job = read_job(read_kind, arguments, files)
    logger.debug("claiming %s for %d x %d pairs, with %s", files.url, *job.tiling.shape, job.manifest.settings)
    return claim(job.store_at(files), job.inputs, arguments["overwrite"])


@contextmanager
def running(arguments: Arguments) -> Iterator["Runner"]:
    """Check the options and connect to their cluster, before any store is touched."""
    execution = Execution.among(arguments)
    with (
        connect(execution.cluster, execution.workers, execution.device) as cluster,
        workers_elsewhere(not is_on_this_machine(cluster)),
    ):
        try:
            yield Runner(cluster, execution)
        except MemoryError as error:
            raise JobError(describe_exhaustion(error)) from error


@dataclass(frozen=True)
class Runner:
    """Runs jobs on one cluster. `finish` and `start` take a store whose lease the caller holds, and its token."""

    cluster: ClusterChoice
    execution: Execution

    def finish(self, store: Store, token: str) -> Store:
        """Solve the unfinished tiles, with the driver in this process."""
        store, progress, task = self._prepare(store, token)
        if task is not None:
            with open_cluster(self.cluster, task.device) as tasks, showing_progress(self.execution.progress) as show:
                Driver(progress, task, tasks, show).run()
        warn_of_unusual_values(progress.status(running=False))
        return store

    def start(self, store: Store, token: str) -> None:
        """Hand the lease on to a driver that needs nothing more from this process."""
        _, _, task = self._prepare(store, token)
        if task is None:
            return
        detach(task, self.cluster)
        if ends_with_this_process(self.cluster):
            warn("the cluster's scheduler lives in this process, so the job stops if this process ends first")

    def _prepare(self, store: Store, token: str) -> tuple[Store, TileProgress, TaskSpec | None]:
        """Make the store ready for its workers. The task is None if nothing is left to solve."""
        store = mend(store.with_max_iter(self.execution.max_iter))
        manifest = store.manifest
        progress = store.tile_progress()
        pending = progress.pending(manifest.max_iter)
        if not pending.any():
            progress.save()
            return store, progress, None
        tiling = store.tiles.tiling
        unfinished_share = 1 - progress.done.sum() / tiling.tile_count
        require_room(store.files, store.subject, store.tiles.disk_bytes() * unfinished_share)
        if manifest.format < FORMAT:  # The new tiles will be written in the newest format.
            store = store.published(manifest.replace())
        core_seconds = (manifest.pair_seconds or math.inf) * tiling.count_pairs(pending)
        device = device_for(manifest.settings, self.execution.device, core_seconds)
        return store, progress, TaskSpec(store.files.url, manifest.job_id, token, device)
