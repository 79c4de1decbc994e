"""What the host spends on a whole job, with Dask and Zarr, if the card's solve is free.

    python -m tests.benchmarks.host [--data DIR] [--rows N]

A card that solves more pairs a second than the host serves in a CPU-second would wait for it. The last line is a job
on the CPU whose solve is two matrix products, beside those products alone.
"""

import argparse
import tempfile
import time
from itertools import product
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

import dsink
from tests.benchmarks import workloads
from tests.emulation.free import FreeMachine


class Spent(NamedTuple):
    cpu_seconds: float
    pairs: int
    tiles: int
    launches: int = 0  # Of dsink's kernels, of cuBLAS and of CuPy's array operations.
    synchronisations: int = 0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0


def whole_job(images, **settings):
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        result = dsink.pairwise(images, out=f"{folder}/out.zarr", workers=1, progress=False, **settings)
        seconds = time.process_time() - began
        status = result.status()
    assert status.pairs_done == len(images) * (len(images) + 1) // 2 and not status.pairs_failed
    return Spent(seconds, status.pairs_done, status.tiles_total)


def with_free_solve(images, solver="block_per_pair", **settings):
    with FreeMachine(f"cuda.{solver}/float32").installed() as machine:
        spent = whole_job(images, device="gpu", **settings)
    return spent._replace(
        launches=len(machine.launches) + len(machine.products) + machine.operations,
        synchronisations=machine.reads,
        uploaded_bytes=sum(machine.uploads),
        downloaded_bytes=machine.downloaded,
    )


def independence_by_numpy(images):
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        began = time.process_time()
        rows = images.reshape(len(images), -1).astype(float)
        rows /= rows.sum(axis=1, keepdims=True)
        cost = dsink.Grid(images.shape[1:]).block(*[np.arange(rows.shape[1])] * 2)
        np.save(f"{folder}/out.npy", (rows @ cost @ rows.T).astype(np.float32))
        return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a folder with mnist.npz")
    parser.add_argument("--rows", type=int, default=10_000)
    arguments = parser.parse_args()
    images = workloads.digit_images(arguments.data)
    images = np.resize(images, (arguments.rows, *images.shape[1:]))

    with_free_solve(images[:100])  # This leaves out the imports.
    print("| Solver | Value | CPU-seconds | Million pairs a CPU-second | Tiles | Launches | Waits | MB up | MB down |")
    print("|---|---|---|---|---|---|---|---|---|")
    for solver, value in product(("block_per_pair", "fused_tf32"), ("sinkhorn", "divergence")):
        _, spent, _ = sorted(with_free_solve(images, solver, value=value) for _ in range(3))
        rate = spent.pairs / spent.cpu_seconds / 1e6
        counts = f"{spent.tiles} | {spent.launches} | {spent.synchronisations}"
        traffic = f"{spent.uploaded_bytes / 1e6:.0f} | {spent.downloaded_bytes / 1e6:.0f}"
        print(f"| `cuda.{solver}` | {value} | {spent.cpu_seconds:.2f} | {rate:.1f} | {counts} | {traffic} |")
    job = np.median([whole_job(images, value="independence", device="cpu").cpu_seconds for _ in range(3)])
    products = np.median([independence_by_numpy(images) for _ in range(3)])
    print(f"\nindependence on the CPU: {job:.1f} CPU-seconds, and {products:.1f} by NumPy")


if __name__ == "__main__":
    main()
