"""What a process has to solve with, asked here or of each worker in a cluster."""

import platform
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

from dask.system import CPU_COUNT
from distributed import Client
from rich import filesize

from dsink.devices import CudaDevice, NoGpuError, code_cache, visible_cards
from dsink.devices.memory import memory_limit
from dsink.labels import listed
from dsink.runtime.clusters.connect import connect
from dsink.runtime.driver.worker_pool import VERSION_QUERY, describe, version_fault
from dsink.version import __version__

PACKAGES = ("numpy", "scipy", "numba", "dask", "distributed", "zarr")
ANSWER_TIMEOUT_SECONDS = 600.0  # A worker may have to finish a task, and then compile its kernels.


class GpuReport(NamedTuple):
    """One GPU, and what its self-test found."""

    description: str
    usable: bool
    faults: dict[str, str | None]  # For each part of the self-test, None if it passed.
    warnings: tuple[str, ...]


class Diagnosis(NamedTuple):
    """The packages and the devices of one process."""

    versions: dict[str, str]
    cpu: str
    compiled_code: str
    gpus: list[GpuReport]
    why_no_gpu: str | None


def diagnose(every_gpu: bool = True, compiles: bool = False) -> Diagnosis:
    """Examine this process. If it `compiles`, the CPU's solvers are compiled first.

    A worker is not asked for `every_gpu`: it uses only its first, and testing the others would take memory from
    their own workers.
    """
    versions = {"dsink": __version__, "python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    cpu = f"{CPU_COUNT} cores ({platform.machine()}), and {memory_limit()} of memory"
    compiled_code = _describe_code_cache()
    if compiles:
        from dsink.runtime.precompile import compile_solvers

        compile_solvers()
        compiled_code = f"all compiled, and {_describe_code_cache()}"
    try:
        gpus = visible_cards()
    except NoGpuError as error:
        return Diagnosis(versions, cpu, compiled_code, [], str(error))
    tested = gpus if every_gpu else gpus[:1]
    return Diagnosis(versions | gpus[0].versions(), cpu, compiled_code, [_report(gpu) for gpu in tested], None)


def _describe_code_cache() -> str:
    folder = code_cache.writable_folder()
    if folder is None:
        tried = " or ".join(map(str, code_cache.folders()))
        state = f"not kept, since {tried} cannot be written; set NUMBA_CACHE_DIR, or each process will compile again"
    else:
        state = f"kept in {folder}"
    if damaged := code_cache.damaged_files():
        state += f". Damaged, and compiled again when needed: {listed([path.name for path in damaged])}"
    return state


def _report(gpu: CudaDevice) -> GpuReport:
    from dsink.solvers.selftest import self_test

    result = self_test(gpu)
    description = (
        f"gpu {gpu.index}: {gpu.model}, compute capability {gpu.capability}, {filesize.decimal(gpu.memory)}, "
        f"{gpu.limits.block_shared // 1024} KiB of shared memory a block"
    )
    return GpuReport(description, result.device is not None, result.faults, result.warnings)


def diagnose_cluster(cluster: Any, compiles: bool = False) -> dict[str, Diagnosis | str]:
    """For each worker's address, its diagnosis or why it gave none."""
    with connect(cluster, None, "auto") as client:
        assert isinstance(client, Client)
        versions = dict(_ask(client, client.nthreads(), *VERSION_QUERY))
        faults = {worker: version_fault(answer) for worker, answer in versions.items()}
        usable = [worker for worker, fault in faults.items() if not fault]
        answers = faults | dict(_ask(client, usable, diagnose, False, compiles))
    found: dict[str, Any] = {}
    for worker, answer in sorted(answers.items()):
        found[worker] = describe(answer) if isinstance(answer, Exception) else answer
    return found


def _ask(client: Client, workers: Any, function: Callable[..., Any], *arguments: Any) -> Iterator[tuple[str, Any]]:
    """Each worker's answer or error. These are tasks, since `Client.run` would stop a worker's heartbeat meanwhile."""
    futures = {
        worker: client.submit(function, *arguments, workers=[worker], pure=False, priority=1) for worker in workers
    }
    deadline = time.monotonic() + ANSWER_TIMEOUT_SECONDS
    for worker, future in futures.items():
        try:
            yield worker, future.result(max(deadline - time.monotonic(), 1))
        except Exception as error:  # noqa: BLE001 - Whatever is wrong with a worker is what the user asked for.
            yield worker, error
