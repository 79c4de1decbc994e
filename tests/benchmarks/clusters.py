"""The figures in docs/performance.md, on real scheduler and worker processes. Linux only.

python -m tests.benchmarks.clusters scaling | task | workers | inputs | fill STORE | restart STORE
"""

import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import zarr
from distributed import Client

import dsink
from dsink.kinds import open_store
from dsink.runtime.driver import tile_queue
from dsink.storage.files import files_at
from dsink.storage.lease import live_holder
from dsink.tiling import Tile
from tests.processes import DIGITS, run, started
from tests.services import DaskProcesses, no_driver_left, wait_until

digits = np.load(DIGITS)["images"]

# A worker writes every chunk and record, and skips the arithmetic, which only it would see.
WITHOUT_ARITHMETIC = (
    "import numpy as np; from dsink.outcomes import PairValues; "
    "yield tile, PairValues.unflagged(np.ones((2, 2))), {}; continue"
)


def peak_mb(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def cpu_seconds(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def add_worker(cluster, client, core):
    """A worker that is held to one core, and has loaded the solver."""
    before = set(client.nthreads())
    worker = cluster.worker(preexec_fn=lambda: os.sched_setaffinity(0, {core}))
    joined = wait_until(lambda: set(client.nthreads()) - before)
    client.submit(dsink.distance, digits[0], digits[1], workers=[*joined], pure=False).result()
    return worker


def scaling(folder):
    """The rate of one one-core worker and of two, timed over the whole call, in the order 1, 2, 2, 1."""
    cores, rates, rows = sorted(os.sched_getaffinity(0)), {1: [], 2: []}, np.resize(digits, (2700, 8, 8))
    with DaskProcesses(folder) as cluster, Client(cluster.address) as client:
        pool = []
        for turn, count in enumerate((1, 2, 2, 1)):
            if count > len(pool):
                pool.append(add_worker(cluster, client, cores[len(pool)]))
                dsink.pairwise(digits[:64], tile=16, out=folder / f"warm{turn}.zarr", cluster=client)
            elif count < len(pool):
                pool.pop().kill()
                wait_until(lambda: len(client.nthreads()) == 1)
            pids = [cluster.scheduler.pid, os.getpid(), *(worker.pid for worker in pool)]
            began, before = time.perf_counter(), np.array([*map(cpu_seconds, pids)])
            result = dsink.pairwise(rows, out=folder / f"{turn}.zarr", cluster=client, progress=False)
            seconds, used = time.perf_counter() - began, [*map(cpu_seconds, pids)] - before
            rates[count].append(result.status().pairs_total / seconds)
            print(f"{count}: {seconds:.1f} s, {rates[count][-1]:,.0f} pairs/s", end="; ")
            print(f"CPU seconds of the scheduler, the driver and each worker: {used.round(1)}", flush=True)
    print(f"ratio {statistics.mean(rates[2]) / statistics.mean(rates[1]):.2f}")


def task(folder):
    """What one task costs the scheduler and the driver, which here is this process, with a tile in each task."""
    tile_queue.MAX_TASK_TILES = 1
    with DaskProcesses(folder) as cluster, Client(cluster.address) as client:
        for core in sorted(os.sched_getaffinity(0))[:2]:
            add_worker(cluster, client, core)
        dsink.pairwise(digits[:16], out=folder / "warm.zarr", cluster=client)
        pids = {"scheduler": cluster.scheduler.pid, "driver": os.getpid()}
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        result = dsink.pairwise(digits[:62], tile=2, out=folder / "out.zarr", cluster=client, progress=False)
        tasks = result.status().tiles_total
        for name, pid in pids.items():
            print(f"{name}: {(cpu_seconds(pid) - before[name]) / tasks * 1e3:.2f} ms a task, over {tasks:,} tasks")


def images(path, count):
    """A file of 28 x 28 images with about 150 filled pixels, written in parts."""
    rng, stack = np.random.default_rng(0), np.lib.format.open_memmap(path, "w+", np.float32, (count, 28, 28))
    for start in range(0, count, 10_000):
        noise = rng.random(stack[start : start + 10_000].shape, np.float32)
        stack[start : start + 10_000] = np.maximum(noise - 0.81, 0)
    return stack


def workers(folder):
    """A fresh worker's peak memory, for N rows and for 10 N."""
    stack = images(folder / "x.npy", 100_000)
    jobs = {
        "digits against themselves": [(np.resize(digits, (count, 8, 8)), None, None) for count in (300, 3000)],
        "28 x 28 against 2 rows": [(stack[:count], stack[:2], 256) for count in (10_000, 100_000)],
    }
    with DaskProcesses(folder / "dask") as cluster, Client(cluster.address) as client:
        for name, sizes in jobs.items():
            for x, y, tile in sizes:
                worker = cluster.worker()
                dsink.pairwise(x, y, tile=tile, out=folder / "out.zarr", overwrite=True, cluster=client, progress=False)
                print(f"{name}, N = {len(x):,}: {peak_mb(worker.pid):.0f} MB", flush=True)
                worker.kill()


SUBMIT = """
import os, sys, dask.array, dsink
from tests.benchmarks.clusters import peak_mb
kind, path, out, address = sys.argv[1:]
source = dask.array.from_zarr(path) * 2 if kind == "Dask" else path
dsink.submit(source, [[[1] * 28] * 28], out=out, overwrite=True, cluster=address).cancel()
print(f"{peak_mb(os.getpid()):.0f} MB")
"""


def inputs(folder):
    """The peak memory of a process that submits N rows, and 10 N."""
    with no_driver_left(folder / "out.zarr"), DaskProcesses(folder / "dask") as cluster:
        for count in (20_000, 200_000):
            stack = images(folder / f"{count}.npy", count)
            stored = zarr.create_array(folder / f"{count}.zarr", shape=stack.shape, chunks=(2000, 28, 28), dtype="f4")
            for start in range(0, count, 10_000):
                stored[start : start + 10_000] = stack[start : start + 10_000]
            for kind, suffix in (("memory-mapped", "npy"), ("Zarr", "zarr"), ("Dask", "zarr")):
                arguments = kind, folder / f"{count}.{suffix}", folder / "out.zarr", cluster.address
                peak = subprocess.check_output([sys.executable, "-c", SUBMIT, *arguments], text=True).strip()
                print(f"{kind}, {stack.nbytes / 1e6:,.0f} MB: {peak}", flush=True)


def fill(folder, store, tiles=100_000):
    """The peak memory of the driver and the scheduler, over a job of 101,475 tiles that is killed after `tiles`."""
    with no_driver_left(store), DaskProcesses(folder) as cluster:
        job = dsink.submit(digits[:900], tile=2, out=store, cluster=cluster.address)
        driver = live_holder(files_at(store)).pid
        for _ in range(2):
            cluster.worker(WITHOUT_ARITHMETIC)
        while (status := job.status()).tiles_done < int(tiles):
            if status.state == "failed":
                raise SystemExit(str(status))
            time.sleep(0.25)
        print(f"driver {peak_mb(driver):.0f} MB, scheduler {peak_mb(cluster.scheduler.pid):.0f} MB")


def restart(folder, store):
    """The time of `dsink status` on what `fill` left, and of `dsink resume` until it finishes a new tile."""
    dsink.pairwise(digits[:4], workers=1)  # so that the solver is compiled
    opened = open_store(files_at(store))
    records = Path(store) / "work/tiles"
    for _ in range(3):
        for tile in np.ndindex(1, 300):
            opened.tiles.revoke(Tile(*tile))
        opened.tile_progress().save()  # A kill loses no record, so the recount that this causes is not timed.
        began = time.perf_counter()
        print(run("status", store).stdout.strip(), f"[{time.perf_counter() - began:.2f} s]")
        began = time.perf_counter()
        with started("resume", store) as process:
            wait_until(lambda: (records / "0.0").exists() or (records / "0.1").exists())
            print(f"resume finished its first tile after {time.perf_counter() - began:.2f} s")
            process.send_signal(signal.SIGKILL)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks = {function.__name__: function for function in (scaling, task, workers, inputs, fill, restart)}
        benchmarks[sys.argv[1]](Path(scratch), *sys.argv[2:])
