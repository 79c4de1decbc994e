"""Claiming a store, and solving what is left in it, in this process or in the background.

A *job* is all the work of one store. A *run* is one spell of working on it, so a job that is resumed has several.
A run may write a store only while it holds the store's *lease*, a lock that expires if the run dies. The lease's
token identifies the run to its workers. Nothing here depends on the kind of job.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from dsink.api.final_warning import warn_of_unusual_values
from dsink.api.options import Execution, Place, Storing
from dsink.api.progress import showing_progress
from dsink.api.results.base import StoredResult
from dsink.devices.memory import describe_exhaustion, workers_elsewhere
from dsink.errors import InputError, JobError, warn
from dsink.problem.limits import storing_at
from dsink.problem.problem import Problem
from dsink.problem.settings import DEFAULT_MAX_ITER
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
from dsink.runtime.worker.task import TaskSpec
from dsink.storage.claiming import claim
from dsink.storage.files import files_at
from dsink.storage.manifest import Manifest
from dsink.storage.mending import mend
from dsink.storage.progress import TileProgress
from dsink.storage.space import disk_bytes, require_room, room_for
from dsink.storage.store import Store
from dsink.storage.temporary import TemporaryFolder

logger = logging.getLogger(__name__)

ResultType = TypeVar("ResultType", bound=StoredResult)

# Reading the inputs can take minutes, so it is put off until the cluster and the form of `out` have been checked.
ProblemReader = Callable[[], Problem]


class UnsharedFolderError(InputError):
    """The cluster's workers cannot write to this machine's temporary folder."""


def compute(
    result_type: type[ResultType],
    read_problem: ProblemReader,
    out: Place | None,
    storing: Storing,
    execution: Execution,
) -> ResultType:
    """Run a job to its end. Without `out`, its store is a temporary folder that lasts as long as the result."""
    with running(execution) as runner:
        folder = None
        if out is None:
            folder = TemporaryFolder()
            out = folder.path
            if not can_write(runner.cluster, out):
                raise UnsharedFolderError("a job on this cluster needs out=, a place that every worker can reach")
        with runner.claim_store(read_problem, out, storing) as (store, token):
            try:
                return result_type(runner.finish(store, token), keep_alive=folder)
            except JobError as error:
                if folder is None:
                    raise
                advice = "Give out= to keep the finished tiles of a job that stops"
                raise type(error)(str(error).replace(resume_advice(store.files.url), advice)) from None


def launch(read_problem: ProblemReader, out: Place | None, storing: Storing, execution: Execution) -> Place:
    """Start a job in the background, and return where its store is."""
    if out is None:
        raise InputError("submit needs out=, the store in which you will find the result")
    with running(execution) as runner, runner.claim_store(read_problem, out, storing) as (store, token):
        runner.start(store, token)
    return out


@contextmanager
def running(execution: Execution) -> Iterator["Runner"]:
    """Check the options and connect to their cluster, before any store is touched."""
    execution = execution.checked()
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

    def claim_store(
        self, read_problem: ProblemReader, out: Place, storing: Storing
    ) -> AbstractContextManager[tuple[Store, str]]:
        """Create the problem's store, or open it if it holds the same job, and hold its lease."""
        files = files_at(out)
        logger.debug("reading and checking the inputs")
        with storing_at(files.url, partial(room_for, files)):
            problem = read_problem()
        rows, columns = problem.tiling.shape
        logger.debug("claiming %s for %d x %d pairs, with %s", files.url, rows, columns, problem.spec.settings)
        manifest = Manifest.of(problem, self.execution.max_iter or DEFAULT_MAX_ITER, storing.tile is not None)
        return claim(files, problem, manifest, storing.overwrite)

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
        unfinished_share = 1 - progress.done.sum() / manifest.tiling.tile_count
        require_room(store.files, manifest, disk_bytes(manifest) * unfinished_share)
        core_seconds = (manifest.pair_seconds or math.inf) * manifest.tiling.count_pairs(pending)
        device = device_for(manifest.settings, self.execution.device, core_seconds)
        return store, progress, TaskSpec(store.files.url, manifest.job_id, token, device)
