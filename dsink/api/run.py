"""Solving what is left in a store, here or in the background. It serves any store with tiles and records."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dsink.api.findings import warn_of_findings
from dsink.api.options import Execution
from dsink.api.progress import showing_progress
from dsink.errors import warn
from dsink.runtime.clusters.connect import (
    ClusterChoice,
    connect,
    ends_with_this_process,
    is_on_this_machine,
    open_cluster,
)
from dsink.runtime.clusters.gpus import device_for
from dsink.runtime.driver.detached import detach
from dsink.runtime.driver.loop import Driver
from dsink.runtime.worker.task import TaskSpec
from dsink.storage.progress import TileProgress
from dsink.storage.store import Store, disk_bytes, fit_arrays, require_room


@dataclass(frozen=True)
class Runner:
    """Both methods take a store whose lease the caller holds, and that lease's token."""

    cluster: ClusterChoice
    execution: Execution

    @property
    def sees_temporary_folders(self) -> bool:
        return is_on_this_machine(self.cluster)

    def finish(self, store: Store, token: str) -> Store:
        store, ledger, order = self._prepare(store, token)
        if order:
            with open_cluster(self.cluster, order.device) as venue, showing_progress(self.execution.progress) as watch:
                Driver(ledger, order, venue, watch).run()
        warn_of_findings(ledger.status(running=False))
        return store

    def start(self, store: Store, token: str) -> None:
        """Hand the lease on to a driver that needs nothing more from this process."""
        order = self._prepare(store, token)[2]
        if order:
            detach(order, self.cluster)
            if ends_with_this_process(self.cluster):
                notice = "the cluster's scheduler lives in this process, so the job stops if this process ends first"
                warn(notice)

    def _prepare(self, store: Store, token: str) -> tuple[Store, TileProgress, TaskSpec | None]:
        """There is no order if nothing is left to solve."""
        store = store.with_max_iter(self.execution.max_iter)
        fit_arrays(store)
        ledger, manifest = store.tile_progress(), store.manifest
        if not ledger.pending(manifest.max_iter).any():
            ledger.save()
            return store, ledger, None
        require_room(store.files, manifest, disk_bytes(manifest) * (1 - ledger.done.sum() / manifest.tiling.tile_count))
        device = device_for(manifest.settings, self.execution.device)
        return store, ledger, TaskSpec(store.files.url, manifest.job_id, token, device)


@contextmanager
def running(request: Any) -> Iterator[Runner]:
    """Check the `Execution` options among a request's attributes, and reach its cluster, before a store is touched."""
    execution = Execution.within(request)
    with connect(execution.cluster, execution.workers, execution.device) as cluster:
        yield Runner(cluster, execution)
