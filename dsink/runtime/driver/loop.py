"""The driver: keeps each worker's threads supplied with tasks until every tile is finished.

It places each task itself, so it knows which tiles a dead worker held, and can tell a bad tile from a bad worker.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress

from distributed import KilledWorker

from dsink.errors import BusyError, DamagedStoreError, DsinkError, JobError, StoreError, warn
from dsink.runtime.driver.rate import RateMeter
from dsink.runtime.driver.tasks import Demand, Outcome, SchedulerGoneError, Tasks
from dsink.runtime.driver.tile_queue import TileQueue
from dsink.runtime.driver.worker_pool import Assignment, WorkerPool, WorkerState, describe
from dsink.runtime.task import Report, TaskSpec, end_run, solve_tiles
from dsink.storage.lease import holds, is_asked_to_stop
from dsink.storage.progress import Activity, Status, TileProgress
from dsink.storage.retries import OUTAGE_SECONDS, OutageError, retrying_for
from dsink.version import __version__

logger = logging.getLogger(__name__)

TASKS_PER_THREAD = 2  # One runs, and one waits so that the thread never idles.
UPDATE_SECONDS = 0.5  # Between looks at the lease and the workers, and writes of the summary.
MAX_UPDATE_SECONDS = 10.0
MAX_ABANDONED_IN_A_ROW = 16  # Or two rows of tiles, if that is more. The fault is then not in the tiles.
MAX_DEATHS_IN_A_ROW = 20  # Of workers that die one after another with no tile finished.
MAX_WORKER_FAILURES = 3  # After this many failed tasks in a row, a worker is refused if others succeed.
# How long a run waits while every worker is refused. The wait is short only if a user is watching, and no worker
# has been lost, so that there is no reason to expect better ones.
SHORT_WAIT_SECONDS = 5.0
LONG_WAIT_SECONDS = OUTAGE_SECONDS
LAST_REPORT_SECONDS = 0.5  # How long a run that has stopped early waits for the store, to say so there.


class CancelledJobError(JobError):
    """A user asked the job to stop."""


def resume_advice(url: str) -> str:
    """The last sentence of the error of a job that stopped early."""
    return f"The finished tiles are kept; continue with `dsink resume {url}`"


class Driver:
    """One run of a job, whose lease the caller holds."""

    def __init__(
        self,
        progress: TileProgress,
        spec: TaskSpec,
        tasks: Tasks,
        watch: Callable[[Status], None],
        log: str | None = None,
    ) -> None:
        """`watch` is called with each new status. A detached driver, which no user watches, gives its `log`'s key."""
        self.progress = progress
        self.spec = spec
        self.tasks = tasks
        self.watch = watch
        self.files = progress.tiles.files
        self.activity = Activity(state="running", log=log)
        progress.activity = self.activity

        tasks.while_waiting = self._wait_for_scheduler
        self.scheduler_mismatch = ""  # How its Python or Dask differs from ours, to end a message about a failure.
        self.pool = WorkerPool(tasks, spec)
        pending = progress.pending(progress.tiles.manifest.max_iter)
        self.queue = TileQueue(pending, progress.tiles.relative_work())
        self.in_flight: dict[str, WorkerState] = {}  # The worker that has each task, by the task's key.
        self.threads = 1  # Of all the ready workers, and never 0.
        self.wait_seconds = LONG_WAIT_SECONDS if log else SHORT_WAIT_SECONDS
        self.warned: set[str] = set()

        self.began = time.monotonic()
        self.earlier_runs_seconds = progress.elapsed_seconds or 0.0
        self.next_update = 0.0
        self.next_stop_check = 0.0
        self.rate = RateMeter()
        self.tiles_solved = 0
        self.thread_seconds = 0.0  # What those tiles took.

        # These three are reset whenever a tile is finished.
        self.deaths_in_a_row = 0
        self.abandoned_before = 0
        self.all_refused_since: float | None = None

    def run(self) -> None:
        """Finish the tiles, or raise. Either way the summary says what happened."""
        activity = self.activity
        self._log_start()
        try:
            self._solve_all()
            activity.state = "complete"
        except CancelledJobError:
            activity.state = "cancelled"
            activity.error = None
            raise
        except Exception as error:
            activity.state = "failed"
            activity.error = describe(error)
            raise
        finally:
            if activity.state == "running":  # It was interrupted, as by Ctrl-C.
                activity.state = "incomplete"
            activity.rate = self.rate.overall()
            self._log_end()
            seconds = OUTAGE_SECONDS if activity.state == "complete" else LAST_REPORT_SECONDS
            with suppress(StoreError), retrying_for(seconds):  # Without a summary, the records say what is finished.
                if holds(self.files, self.spec.token):
                    self._save_summary()
            self.tasks.close([worker.address for worker in self.pool.ready], end_run, self.spec.token)

    def _solve_all(self) -> None:
        abandoned = self.queue.abandoned
        max_abandoned = max(MAX_ABANDONED_IN_A_ROW, 2 * self.progress.tiling.grid[1])
        try:
            self.scheduler_mismatch = self.tasks.begin()
            while (self.queue or self.in_flight) and len(abandoned) - self.abandoned_before < max_abandoned:
                if time.monotonic() >= self.next_stop_check:
                    self._check_stop_request()
                if time.monotonic() >= self.next_update:
                    self._update()
                self._hand_out()
                outcome = self.tasks.next_outcome(UPDATE_SECONDS)
                if outcome is None:
                    continue
                if outcome.key in self.in_flight:
                    self._collect(outcome)
                else:
                    self.pool.finish_check(outcome)
        except SchedulerGoneError:
            fault = f"dropped the connection{self.scheduler_mismatch}" if self.scheduler_mismatch else "is gone"
            raise JobError(f"the Dask scheduler {fault}. {self._advice}") from None
        except OutageError as error:
            raise OutageError(f"{error}. {self._advice}") from None
        self._note_activity()
        self.watch(self.progress.status(running=True))
        if abandoned:
            tile, cause = next(iter(abandoned.items()))
            raise JobError(
                f"{len(abandoned):,} tiles kept failing, such as tile {tuple(tile)} "
                f"({self.progress.tiles.describe(tile)}): {cause}. {self._advice}"
            )

    @property
    def _advice(self) -> str:
        return resume_advice(self.files.url)

    # Handing out tiles.

    def _hand_out(self) -> None:
        """Give every thread a task to run, and then one to have waiting."""
        ready = self.pool.ready
        self.threads = max(1, sum(worker.threads for worker in ready))
        most_reliable = min((worker.unreliability for worker in ready), default=None) if self.queue.retries else None
        for depth in range(1, TASKS_PER_THREAD + 1):
            for worker in ready:
                while len(worker.assignments) < depth * worker.threads:
                    if depth > 1 and len(self.queue) <= self.threads:
                        return  # Near the end no task waits behind another, since some worker will be free sooner.
                    assignment = self._next_assignment(worker, may_retry=worker.unreliability == most_reliable)
                    if assignment is None:
                        break
                    key = self.tasks.start(worker.address, solve_tiles, self.spec, assignment.tiles, not worker.rate)
                    worker.assignments[key] = assignment
                    self.in_flight[key] = worker
                    self.rate.start()

    def _next_assignment(self, worker: WorkerState, may_retry: bool) -> Assignment | None:
        if any(assignment.alone for assignment in worker.assignments.values()):
            return None
        if self.queue.retries and may_retry:
            tile = self.queue.retries.popleft()
            logger.info("retrying tile %s on worker %s", tuple(tile), worker.address)
            return Assignment([tile], has_failed=True)
        if self.queue.ordinary:
            return Assignment(self.queue.take(worker.rate, self.threads))
        if self.queue.quarantined and not worker.assignments:
            tile = self.queue.quarantined.popleft()
            logger.info("retrying tile %s alone on worker %s, since workers died on it", tuple(tile), worker.address)
            return Assignment([tile], has_failed=True, alone=True)
        return None

    # Taking in what became of them.

    def _collect(self, outcome: Outcome) -> None:
        """Act on a task that has ended, blaming any error on the job, the worker or the tiles."""
        worker = self.in_flight.pop(outcome.key)
        assignment = worker.assignments.pop(outcome.key)
        error = outcome.error
        if error is None:
            self._accept(worker, assignment, outcome.value)
        elif isinstance(error, CancelledError):  # This happens when the cluster is restarted.
            self.queue.give_back(assignment.tiles)
        elif isinstance(error, KilledWorker):
            self.queue.note_death(assignment.tiles)
        elif self._blames_worker(error, worker):
            self.queue.give_back(assignment.tiles)
            worker.refuse(error)
        elif isinstance(error, DsinkError):
            raise error  # Every other tile would meet it, on every worker.
        else:
            self._note_trouble(f"tile {tuple(assignment.tiles[0])} on {worker.address}: {describe(error)}", error)
            self.queue.note_failure(assignment.tiles, describe(error))
            if not assignment.has_failed:
                worker.failures += 1
            others_succeed = any(other.has_solved and not other.failures for other in self.pool.ready)
            if worker.failures >= MAX_WORKER_FAILURES and others_succeed:
                worker.refuse(error)

    def _blames_worker(self, error: BaseException, worker: WorkerState) -> bool:
        """Whether another worker may well succeed where this one failed, so that the tiles are not at fault."""
        if isinstance(error, OutageError):  # Other workers may still reach the store, and this one may again.
            return True
        if self.tasks.embedded or isinstance(error, DamagedStoreError):  # Every worker would meet the same.
            return False
        if isinstance(error, MemoryError) and not worker.has_solved:  # Its card may be full, and another's not.
            return any(not other.fault for other in self.pool.workers.values() if other is not worker)
        return isinstance(error, DsinkError)  # It concerns the worker's device or its view of the store.

    def _accept(self, worker: WorkerState, assignment: Assignment, report: Report) -> None:
        """Enter the tiles that a task finished, and queue the rest of its tiles again."""
        for warning in sorted(set(report.warnings) - self.warned):
            self.warned.add(warning)
            self.activity.error = f"worker {worker.address}: {warning}"  # For a job that nobody is watching.
            warn(self.activity.error)
        self.queue.give_back([tile for tile in assignment.tiles if tile not in report.finished])
        if not report.finished:  # The task found that this run's lease was gone, and stopped.
            self._check_lease()
            worker.refuse(StoreError(f"it does not see this run's lease in {self.files.url}"))
            return

        for tile, record in report.finished.items():
            pairs = {name: stats.pairs for name, stats in record.solvers.items()}
            logger.debug("tile %s took %.3f s on %s; pairs: %s", tuple(tile), record.seconds, record.worker, pairs)
            self.progress.enter(tile, record)
            self.rate.pairs += self.progress.tiling.pairs_in(tile)
        if report.solved:
            work = self.queue.work_in(report.finished) * report.solved / len(report.finished)
            worker.rate = work / max(report.seconds, 1e-6)
            worker.has_solved = True
            worker.failures = 0
            worker.refusals = 0
            if worker.ready:
                worker.fault = None
            self.tiles_solved += report.solved
            self.thread_seconds += report.seconds
        if self.deaths_in_a_row:
            for other in self.pool.workers.values():
                other.deaths_before = 0
        self.deaths_in_a_row = 0
        self.abandoned_before = len(self.queue.abandoned)
        self.all_refused_since = None

    def _take_back(self, worker: WorkerState, died: bool) -> None:
        """Queue again the tiles of a worker that has died, paused or retired."""
        for place, (key, assignment) in enumerate(worker.assignments.items()):
            self.tasks.drop(key)
            del self.in_flight[key]
            if died and place < worker.threads:  # The later tasks had not started.
                self.queue.note_death(assignment.tiles)
            else:
                self.queue.give_back(assignment.tiles)
        if worker.ready:
            self.wait_seconds = LONG_WAIT_SECONDS
        if died and worker.assignments:
            self._note_trouble(f"worker {worker.address} was lost, and its tiles go to the others{worker.mismatch}")
            self.deaths_in_a_row = max(self.deaths_in_a_row, worker.deaths_before + 1)
        elif died and not worker.ready and not worker.fault:
            self._note_trouble(f"worker {worker.address} ended before it had passed its checks{worker.mismatch}")
        else:
            logger.info("worker %s left", worker.address)
        if self.deaths_in_a_row >= MAX_DEATHS_IN_A_ROW:
            raise JobError(
                f"{self.deaths_in_a_row} workers in a row died before finishing a tile; look at their logs, and give "
                f"them more memory or time. {self._advice}"
            )

    # What is done at intervals.

    def _check_stop_request(self) -> None:
        """This is one small read, so it stays frequent when updates are slow and rare."""
        if is_asked_to_stop(self.files, self.spec.token):
            raise CancelledJobError(f"the job was cancelled. {self._advice}")
        self.next_stop_check = time.monotonic() + UPDATE_SECONDS

    def _update(self) -> None:
        """Look at the lease and for changes in the cluster, and then report the job's progress."""
        self._check_lease()
        for worker, died in self.pool.refresh(self.deaths_in_a_row):
            self._take_back(worker, died)
        if self.pool.paused:
            self._note_trouble(next(iter(self.pool.paused.values())))
        self._check_refusals()
        self._ask_for_workers()
        self._note_activity()
        self._report()

    def _wait_for_scheduler(self) -> None:
        """While the scheduler is silent, say so, and still obey a request to stop."""
        if time.monotonic() >= self.next_update:
            self._check_lease()
            self._check_stop_request()
            self.activity.waiting_for = "the Dask scheduler, which does not answer"
            self._report()

    def _report(self) -> None:
        began = time.monotonic()
        self._save_summary()
        self.watch(self.progress.status(running=True))
        # With very many tiles, or on S3, reporting takes a while, and must not crowd out the work.
        now = time.monotonic()
        self.next_update = now + min(max(UPDATE_SECONDS, 20 * (now - began)), MAX_UPDATE_SECONDS)

    def _check_lease(self) -> None:
        if not holds(self.files, self.spec.token):
            raise BusyError(f"another run took over {self.files.url}")

    def _check_refusals(self) -> None:
        """Report why workers are refused, and fail if all of them have been for too long."""
        refused = self.pool.refused
        self.activity.workers_refused = len(refused)
        if not any(worker.fault for worker in self.pool.workers.values()):
            self.all_refused_since = None
        fault = refused[0].fault if refused else None
        if fault is None:
            return
        cause = str(fault)
        if self.scheduler_mismatch and isinstance(fault, JobError):  # The error is none of dsink's own.
            cause += f". The fault may be the scheduler's{self.scheduler_mismatch}"
        self.activity.error = cause
        if any(isinstance(worker.fault, OutageError) for worker in refused):
            self.wait_seconds = LONG_WAIT_SECONDS
        if len(refused) == len(self.pool.workers) and not self.pool.paused:
            self.all_refused_since = self.all_refused_since or time.monotonic()
            if time.monotonic() - self.all_refused_since > self.wait_seconds:
                raise type(fault)(f"no worker can run the job: {cause}")

    def _ask_for_workers(self) -> None:
        """Tell a cluster that can grow or shrink how much work is left."""
        handed_out = sum(len(worker.assignments[key].tiles) for key, worker in self.in_flight.items())
        tile_seconds = self.thread_seconds / self.tiles_solved if self.tiles_solved else 0.0
        if trouble := self.tasks.show_demand(Demand(len(self.queue), handed_out, tile_seconds, self.threads)):
            self._note_trouble(trouble)

    # Reporting.

    def _note_activity(self) -> None:
        self.activity.workers = len(self.pool.ready)
        self.activity.rate = self.rate.recent()
        self.activity.waiting_for = self._waiting_for()

    def _waiting_for(self) -> str | None:
        pool = self.pool
        if pool.ready:
            return None
        if any(isinstance(worker.fault, OutageError) for worker in pool.refused):
            return "the workers to reach the store"
        if len(pool.workers) > len(pool.refused):
            return "workers to pass their checks"
        if pool.paused:
            return "workers that are paused for lack of memory"
        if pool.refused:
            return "a worker that can run the job"
        return self.tasks.waiting_for

    def _save_summary(self) -> None:
        self.progress.elapsed_seconds = self.earlier_runs_seconds + time.monotonic() - self.began
        self.progress.save()

    def _note_trouble(self, message: str, error: BaseException | None = None) -> None:
        """Put a trouble that the job survives in its status, and in the log with the error's traceback."""
        if message != self.activity.error:
            logger.info("%s", message, exc_info=error)
        self.activity.error = message

    def _log_start(self) -> None:
        tiling = self.progress.tiling
        logger.info(
            f"dsink {__version__} starts on {self.files.url}: {tiling.shape[0]:,} x {tiling.shape[1]:,} pairs, "
            f"with {len(self.queue):,} of {tiling.tile_count:,} tiles to solve"
        )
        max_iter = self.progress.tiles.manifest.max_iter
        retried = sum(stats.worth_retrying(max_iter) for stats in self.progress.stats.values())
        if retried:
            logger.info(f"retrying the pairs that did not converge in {retried:,} finished tiles")

    def _log_end(self) -> None:
        cause = f": {self.activity.error}" if self.activity.state == "failed" else ""
        logger.info(
            f"the job is {self.activity.state} after {time.monotonic() - self.began:,.1f} s, "
            f"with {self.progress.done.sum():,} of {self.progress.tiling.tile_count:,} tiles finished{cause}"
        )
