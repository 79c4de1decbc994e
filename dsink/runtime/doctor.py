"""What a process has to solve with, asked here or of each worker in a cluster."""

import platform
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

import psutil
from dask.system import CPU_COUNT
from distributed import Client
from rich import filesize

from dsink.devices import CudaDevice, NoGpuError, visible_cards
from dsink.runtime.clusters.connect import connect
from dsink.runtime.driver.worker_pool import VERSION_QUERY, describe, version_fault
from dsink.version import __version__

PACKAGES = ("numpy", "scipy", "numba", "dask", "distributed", "zarr")
PATIENCE_SECONDS = 600.0  # a worker may have to finish a task, and then compile its kernels


class CardReport(NamedTuple):
    description: str
    usable: bool
    faults: dict[str, str | None]  # of each path that was probed
    warnings: tuple[str, ...]


class Diagnosis(NamedTuple):
    versions: dict[str, str]
    cpu: str
    cards: list[CardReport]
    why_no_card: str | None


def diagnose(every_card: bool = True) -> Diagnosis:
    """A worker uses only its first card, and a probe of the others would take memory from their own workers."""
    versions = {"dsink": __version__, "python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    cpu = f"{CPU_COUNT} cores ({platform.machine()}), {filesize.decimal(psutil.virtual_memory().total)}"
    try:
        cards = visible_cards()
    except NoGpuError as error:
        return Diagnosis(versions, cpu, [], str(error))
    return Diagnosis(versions | cards[0].versions(), cpu, [*map(_report, cards if every_card else cards[:1])], None)


def _report(card: CudaDevice) -> CardReport:
    from dsink.solvers.selftest import self_test

    vetting = self_test(card)
    description = (
        f"gpu {card.index}: {card.model}, compute capability {card.capability}, {filesize.decimal(card.memory)}, "
        f"{card.limits.block_shared // 1024} KiB of shared memory a block"
    )
    return CardReport(description, vetting.device is not None, vetting.faults, vetting.warnings)


def diagnose_cluster(cluster: Any) -> dict[str, Diagnosis | str]:
    """For each worker's address, its diagnosis or why it gave none."""
    with connect(cluster, None, "auto") as client:
        assert isinstance(client, Client)
        faults = {worker: version_fault(found) for worker, found in _ask(client, client.nthreads(), *VERSION_QUERY)}
        answers = dict(_ask(client, [worker for worker, fault in faults.items() if not fault], diagnose, False))
    found: dict[str, Any] = {worker: answers.get(worker, fault) for worker, fault in sorted(faults.items())}
    return {worker: describe(answer) if isinstance(answer, Exception) else answer for worker, answer in found.items()}


def _ask(client: Client, workers: Any, function: Callable[..., Any], *arguments: Any) -> Iterator[tuple[str, Any]]:
    """Each worker's answer or error. These are tasks, since `Client.run` would stop a worker's heartbeat meanwhile."""
    futures = {
        worker: client.submit(function, *arguments, workers=[worker], pure=False, priority=1) for worker in workers
    }
    deadline = time.monotonic() + PATIENCE_SECONDS
    for worker, future in futures.items():
        try:
            yield worker, future.result(max(deadline - time.monotonic(), 1))
        except Exception as error:  # noqa: BLE001 - whatever is wrong with a worker is what is being asked
            yield worker, error
