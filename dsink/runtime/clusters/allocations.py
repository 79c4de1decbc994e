"""As many Slurm jobs as the work that is left can keep busy.

Dask's own adaptive scaling never replaces a job that ends before its worker connects, nor one of several
processes, so the jobs are counted here from Slurm's queue.
"""

import math
import os
import subprocess
import time
from typing import NamedTuple

import psutil
from distributed import Client

from dsink.errors import JobError
from dsink.problem.cluster_tables import Slurm
from dsink.runtime.clusters.dask_tasks import DaskTasks
from dsink.runtime.driver.tasks import Demand

POLL_SECONDS = 10.0  # Between looks at the queue, which a whole site shares.
MAX_FAILED_POLLS = 3  # That find a job ended before its worker connected, with no worker in between.


class JobId(NamedTuple):
    """A job's number means nothing without its cluster, which is None for the one that Slurm's commands default to."""

    number: str | None
    cluster: str | None


class SlurmTasks(DaskTasks):
    """The tasks of one run, and its Slurm jobs. Each job is known by the name that dask-jobqueue gave it."""

    def __init__(self, client: Client, spec: Slurm) -> None:
        super().__init__(client)
        self.cluster = client.cluster
        self.spec = spec
        self._ever_connected: set[str] = set()  # The jobs that a worker has come from.
        self._failed_polls = 0
        self._next_poll = 0.0
        self._refusal = ""  # Why sbatch last refused a job, until the next poll.
        self.waiting_for = "Slurm to start a job"

    def show_demand(self, demand: Demand) -> str | None:
        """Ask for jobs and give them back, to suit the work that is left."""
        spec = self.spec
        tiles = demand.waiting_tiles + demand.running_tiles
        thread_seconds = tiles * demand.tile_seconds
        threads = 1 if spec.gpu else spec.cores
        useful = min(math.ceil(tiles / threads), math.ceil(thread_seconds / threads / spec.seconds_per_job))
        wanted = min(max(useful, spec.min_jobs, 1), spec.max_jobs)
        jobs, connected, busy = self.cluster.sync(self._job_states)
        if connected - self._ever_connected:
            self._ever_connected = (self._ever_connected | connected) & jobs.keys()
            self._failed_polls = 0

        trouble = None
        ended: set[str] = set()
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + POLL_SECONDS
            self._refusal = ""
            ended = self._poll({name: job for name, job in jobs.items() if name not in connected})
            if ended - self._ever_connected:
                trouble = f"a Slurm job ended before its worker connected; see the logs in {spec.logs}"
                if not connected:
                    self._failed_polls += 1
        elif self._refusal:
            return self._refusal  # A cause such as a limit on a user's jobs is worth trying again only later.
        if self._failed_polls >= MAX_FAILED_POLLS:
            raise JobError(f"Slurm jobs keep ending before their workers connect; see the logs in {spec.logs}")

        # Jobs that still wait in the queue are given back first, and one that is solving never is.
        idle = sorted(jobs.keys() - ended - busy, key=lambda name: name in connected)
        surplus = max(0, len(jobs) - len(ended) - wanted)
        # A worker that has only just arrived, or is between two tasks, is kept while there are tiles for it.
        needs_every_worker = tiles > threads * (len(connected) - 1)
        spare = [name for name in idle[:surplus] if not (name in connected and needs_every_worker)]
        if ended or spare or wanted > len(jobs):
            self._refusal = self.cluster.sync(self._rescale, [*ended, *spare], wanted)
        return self._refusal or trouble

    def _poll(self, jobs: dict[str, JobId]) -> set[str]:
        """Note what these jobs are waiting for, and return the names of those that have left the queue."""
        queue: dict[JobId, str] = {}
        try:
            for cluster in {job.cluster for job in jobs.values()}:
                queue |= _queue(cluster)
        except subprocess.CalledProcessError as error:
            self.waiting_for = f"Slurm, which does not answer ({' '.join(error.stderr.split())})"
            return set()
        states = (f"Slurm job {job.number}, which is {queue[job]}" for job in jobs.values() if job in queue)
        self.waiting_for = next(states, "Slurm to start a job")
        return {name for name, job in jobs.items() if job not in queue}

    async def _job_states(self) -> tuple[dict[str, JobId], set[str], set[str]]:
        """Each job's id by its name, the jobs that have a worker, and those that have a task."""
        cluster = self.cluster
        jobs = {name: JobId(None, None) for name in cluster.worker_spec}
        jobs |= {name: JobId(job.job_id, job.slurm_cluster) for name, job in cluster.workers.items() if name in jobs}
        job_of = {
            name + suffix: name for name, spec in cluster.worker_spec.items() for suffix in spec.get("group", [""])
        }
        workers = [worker for worker in cluster.scheduler.workers.values() if worker.name in job_of]
        connected = {job_of[worker.name] for worker in workers}
        busy = {job_of[worker.name] for worker in workers if worker.processing}
        return jobs, connected, busy

    async def _rescale(self, unwanted: list[str], wanted: int) -> str:
        """Cancel the `unwanted` jobs, and submit more until there are `wanted`. Returns sbatch's complaint, if any."""
        cluster = self.cluster
        try:
            await cluster.scale_down(unwanted)
            while len(cluster.worker_spec) < wanted:
                cluster.worker_spec.update(cluster.new_worker_spec())
            await cluster
        except RuntimeError as error:
            await cluster.scale_down([name for name, job in cluster.workers.items() if job.job_id is None])
            return f"Slurm refused a job: {' '.join(str(error).rpartition('stderr:')[2].split())}"
        return ""


def _queue(cluster: str | None) -> dict[JobId, str]:
    """The state of each of the user's jobs on a cluster, with Slurm's reason for it."""
    query = ["squeue", "--noheader", "--all", "--format=%i|%T|%r", f"--user={psutil.Process().username()}"]
    if cluster:
        query.append(f"--clusters={cluster}")
    # A filter in a variable such as SQUEUE_STATES would hide jobs, which would then be taken for ended.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    listing = subprocess.run(query, capture_output=True, text=True, check=True, env=environment).stdout
    jobs = (line.split("|", 2) for line in listing.splitlines() if "|" in line)  # Not the line that names a cluster.
    return {
        JobId(number, cluster): state.lower() if reason == "None" else f"{state.lower()} ({reason})"
        for number, state, reason in jobs
    }
