"""The driver: keeps each worker's threads supplied with tasks until every tile is finished.

It places each task itself, so it knows which tiles a dead worker held, and can tell a bad tile from a bad worker.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress

from distributed import KilledWorker

from dsink.errors import BusyError, DamagedStoreError, DsinkError, JobError, StoreError, warn
from dsink.runtime.clusters.connect import ClusterHandle
from dsink.runtime.driver.client import Outcome, SchedulerGoneError, TaskClient
from dsink.runtime.driver.tile_queue import TileQueue
from dsink.runtime.driver.worker_pool import Assignment, WorkerPool, WorkerState, describe
from dsink.runtime.worker.task import Report, TaskSpec, end_run, solve_tiles
from dsink.storage.lease import holds, is_asked_to_stop
from dsink.storage.progress import Activity, Status, TileProgress

TASKS_PER_SLOT = 2  # one running, and one waiting so that the slot never idles
REPORT_SECONDS = 0.5
RATE_SECONDS = 120.0  # the span over which a running job's rate is taken
HOPELESS_TILES = 16  # this many abandoned in a row, and two rows of tiles, means that the fault is not in the tiles
HOPELESS_GENERATIONS = 20  # of workers that die one after another with no tile finished
STRIKES = 3  # failed tasks in a row, after which a worker is set aside if others succeed
# How long a run waits while every worker is refused: if someone is watching, and if better workers may come.
SHORT_PATIENCE_SECONDS, LONG_PATIENCE_SECONDS = 5.0, 600.0
DEMAND_PER_SLOT, MOST_DEMAND = 10, 2000  # to Dask's default policy, ten waiting tasks are worth one more thread


class CancelledJobError(JobError):
    pass


class Driver:
    def __init__(
        self,
        ledger: TileProgress,
        order: TaskSpec,
        venue: ClusterHandle,
        watch: Callable[[Status], None],
        attended: bool = True,
    ) -> None:
        self.ledger, self.order, self.venue, self.watch = ledger, order, venue, watch
        self.files, self.link = ledger.tiles.files, TaskClient(venue.client)
        self.roster = WorkerPool(self.link, order, trusted=venue.embedded)
        self.backlog = TileQueue(ledger.pending(ledger.tiles.manifest.max_iter))
        self.holders: dict[str, WorkerState] = {}  # of the tasks in flight, by key
        self.patience = SHORT_PATIENCE_SECONDS if attended else LONG_PATIENCE_SECONDS
        self.slots, self.pairs, self.next_report = 1, 0, 0.0
        self.began: float | None = None  # when the first task went out
        self.history: deque[tuple[float, int]] = deque()  # the time, and the pairs finished by then
        self.tiles_solved, self.seconds_solving = 0, 0.0
        self.warned: set[str] = set()
        # Each since the last finished tile:
        self.generation, self.abandoned_before = 0, 0
        self.stuck_since: float | None = None

    def run(self) -> None:
        """Finish the tiles, or raise. Either way the summary says what happened."""
        activity = self.ledger.activity = Activity(state="running")
        try:
            self._feed()
            activity.state = "complete"
        except CancelledJobError:
            activity.state, activity.error = "cancelled", None
            raise
        except Exception as error:
            activity.state, activity.error = "failed", describe(error)
            raise
        finally:
            if activity.state == "running":
                activity.state = "incomplete"
            if self.began and self.pairs:
                activity.rate = self.pairs / (time.monotonic() - self.began)
            with suppress(StoreError):  # on a full disk the records still say what is finished
                if holds(self.files, self.order.token):
                    self.ledger.save()
            self.link.close([member.address for member in self.roster.ready], end_run, self.order.token)

    @property
    def _advice(self) -> str:
        return f"The finished tiles are kept; continue with `dsink resume {self.files.url}`"

    def _feed(self) -> None:
        hopeless, abandoned = max(HOPELESS_TILES, 2 * self.ledger.tiling.grid[1]), self.backlog.abandoned
        try:
            while (self.backlog or self.holders) and len(abandoned) - self.abandoned_before < hopeless:
                if time.monotonic() >= self.next_report:
                    self._report()
                self._hand_out()
                outcome = self.link.next_outcome(REPORT_SECONDS)
                self.link.require_scheduler()
                if outcome and not self.roster.take_check(outcome):
                    self._collect(outcome)
        except SchedulerGoneError:
            raise JobError(f"the Dask scheduler is gone. {self._advice}") from None
        self._note_activity()
        self.watch(self.ledger.status(running=True))
        if abandoned:
            tile, cause = next(iter(abandoned.items()))
            rows, columns = self.ledger.tiling.extent(tile)
            raise JobError(
                f"{len(abandoned):,} tiles kept failing, such as tile {tuple(tile)} (rows {rows.start}:{rows.stop}, "
                f"columns {columns.start}:{columns.stop}): {cause}. {self._advice}"
            )

    def _hand_out(self) -> None:
        ready = self.roster.ready
        self.slots = max(1, sum(member.threads for member in ready))
        least_doubt = min((member.doubt for member in ready), default=None) if self.backlog.suspects else None
        for depth in range(1, TASKS_PER_SLOT + 1):
            for member in ready:
                # Near the end no task waits behind another, because some other worker will be free sooner.
                while len(member.errands) < depth * member.threads and (depth == 1 or len(self.backlog) > self.slots):
                    errand = self._errand_for(member, may_retry=member.doubt == least_doubt)
                    if errand is None:
                        break
                    key = self.link.start(member.address, solve_tiles, self.order, errand.tiles)
                    member.errands[key], self.holders[key] = errand, member
                    self.began = self.began or time.monotonic()

    def _errand_for(self, member: WorkerState, may_retry: bool) -> Assignment | None:
        backlog = self.backlog
        if any(errand.alone for errand in member.errands.values()):
            return None
        if backlog.suspects and may_retry:
            return Assignment([backlog.suspects.popleft()], retry=True)
        if backlog.ordinary:
            return Assignment(backlog.take(member.rate, self.slots))
        if backlog.hazards and not member.errands:
            return Assignment([backlog.hazards.popleft()], retry=True, alone=True)
        return None

    def _collect(self, outcome: Outcome) -> None:
        member, error = self.holders.pop(outcome.key), outcome.error
        errand = member.errands.pop(outcome.key)
        if error is None:
            self._enter(member, errand, outcome.value)
        elif isinstance(error, CancelledError):  # as when the cluster is restarted
            self.backlog.give_back(errand.tiles)
        elif isinstance(error, KilledWorker):
            self.backlog.note_death(errand.tiles)
        elif isinstance(error, DamagedStoreError) or (isinstance(error, DsinkError) and self.venue.embedded):
            raise error  # every other tile would meet it, on every worker
        elif isinstance(error, DsinkError):  # about its view of the store or its device, and not about the tile
            self.backlog.give_back(errand.tiles)
            member.ban(error)
        else:
            self.ledger.activity.error = f"tile {tuple(errand.tiles[0])} on {member.address}: {describe(error)}"
            self.backlog.note_failure(errand.tiles, describe(error))
            member.strikes += not errand.retry
            if member.strikes >= STRIKES and any(other.doubt == (0, False) for other in self.roster.ready):
                member.ban(error)

    def _enter(self, member: WorkerState, errand: Assignment, report: Report) -> None:
        for warning in sorted(set(report.warnings) - self.warned):
            self.warned.add(warning)
            self.ledger.activity.error = f"worker {member.address}: {warning}"  # for a job that nobody is watching
            warn(self.ledger.activity.error)
        self.backlog.give_back([tile for tile in errand.tiles if tile not in report.finished])
        if not report.finished:
            self._check_lease()
            member.ban(StoreError(f"it does not see this run's lease in {self.files.url}"))
            return
        for tile, findings in report.finished.items():
            self.ledger.enter(tile, findings)
            self.pairs += self.ledger.tiling.pairs_in(tile)
        if report.solved:
            member.rate, member.proven, member.strikes = report.solved / max(report.seconds, 1e-6), True, 0
            member.fault = None if member.ready else member.fault
            self.tiles_solved += report.solved
            self.seconds_solving += report.seconds
        if self.generation:
            for other in self.roster.members.values():
                other.generation = 0
        self.generation, self.abandoned_before, self.stuck_since = 0, len(self.backlog.abandoned), None

    def _take_back(self, member: WorkerState, died: bool) -> None:
        for place, (key, errand) in enumerate(member.errands.items()):
            self.link.drop(key)
            del self.holders[key]
            if died and place < member.threads:  # the later ones had not started
                self.backlog.note_death(errand.tiles)
            else:
                self.backlog.give_back(errand.tiles)
        if member.ready:
            self.patience = LONG_PATIENCE_SECONDS
        if died and member.errands:
            self.ledger.activity.error = f"worker {member.address} was lost, and its tiles go to the others"
            self.generation = max(self.generation, member.generation + 1)
        if self.generation >= HOPELESS_GENERATIONS:
            raise JobError(
                f"{self.generation} workers in a row died before finishing a tile; look at their logs, and give "
                f"them more memory or time. {self._advice}"
            )

    def _check_lease(self) -> None:
        if not holds(self.files, self.order.token):
            raise BusyError(f"another run took over {self.files.url}")

    def _check_refusals(self) -> None:
        refused = self.roster.refused
        self.ledger.activity.workers_refused = len(refused)
        if not any(member.fault for member in self.roster.members.values()):
            self.stuck_since = None
        if refused and (fault := refused[0].fault):
            self.ledger.activity.error = str(fault)
            if len(refused) == len(self.roster.members):
                self.stuck_since = self.stuck_since or time.monotonic()
                if time.monotonic() - self.stuck_since > self.patience:
                    raise type(fault)(f"no worker can run the job: {fault}")

    def _ask_for_workers(self) -> None:
        tiles = len(self.backlog) + sum(len(member.errands[key].tiles) for key, member in self.holders.items())
        if self.venue.allocations:
            seconds = tiles * self.seconds_solving / self.tiles_solved if self.tiles_solved else 0.0
            if trouble := self.venue.allocations.tend(tiles, seconds):
                self.ledger.activity.error = trouble
        elif not self.venue.embedded:
            self.link.show_demand(min(len(self.backlog), DEMAND_PER_SLOT * (self.slots + 1), MOST_DEMAND))

    def _recent_rate(self) -> float | None:
        """Pairs a second of late, so that the time left follows the workers that come and go."""
        now, history = time.monotonic(), self.history
        if self.began is None:
            return None
        if not history:
            history.append((self.began, 0))
        if self.pairs > history[-1][1]:
            history.append((now, self.pairs))
        while len(history) > 16 and now - history[1][0] > RATE_SECONDS:
            history.popleft()
        return (self.pairs - history[0][1]) / (now - history[0][0]) or None

    def _note_activity(self) -> None:
        self.ledger.activity.workers, self.ledger.activity.rate = len(self.roster.ready), self._recent_rate()

    def _report(self) -> None:
        self._check_lease()
        if is_asked_to_stop(self.files, self.order.token):
            raise CancelledJobError(f"the job was cancelled. {self._advice}")
        for member, died in self.roster.refresh(self.generation):
            self._take_back(member, died)
        self._check_refusals()
        self._ask_for_workers()
        began = time.monotonic()
        self._note_activity()
        self.ledger.save()
        self.watch(self.ledger.status(running=True))
        # With very many tiles, or on S3, a report takes a while, and must not crowd out the work.
        self.next_report = time.monotonic() + min(max(REPORT_SECONDS, 20 * (time.monotonic() - began)), 10.0)
