"""Lists of pairs: a whole job on a very long one, and the rate on digits in two orders.

python -m tests.benchmarks.lists mnist.npz [LENGTH]

The long list has rows of 4 bins and the value "independence", so it shows what a job costs apart from solving.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import dsink

TIMED_PAIRS = 100_000
WRITTEN_PAIRS = 2**20  # At a time.


def main(file, length=100_000_000):
    images = np.load(file)["images"]
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pairs.npy")
        with path.open("wb") as output:
            header = {"descr": "<i4", "fortran_order": False, "shape": (length, 2)}
            np.lib.format.write_array_header_1_0(output, header)
            for start in range(0, length, WRITTEN_PAIRS):
                output.write(rng.integers(len(images), size=(min(WRITTEN_PAIRS, length - start), 2), dtype="<i4").data)
        began = time.process_time()
        status = dsink.paired(
            rng.random((len(images), 2, 2)), pairs=path, value="independence", progress=False
        ).status()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(
            f"{status.pairs_done:,} pairs in {status.tiles_done:,} tiles: {time.process_time() - began:.0f} s of CPU, "
            f"{peak / 1e6:.0f} MB at the peak",
            flush=True,
        )

    scattered = rng.integers(len(images), size=(TIMED_PAIRS, 2))
    grouped = np.column_stack([np.arange(TIMED_PAIRS) // 100, scattered[:, 1]])
    dsink.paired(images[:100], images[100:200], progress=False)  # This loads the solver.
    for name, pairs in (("at random", scattered), ("sorted, with 100 for each first row", grouped)):
        began = time.process_time()
        dsink.paired(images, pairs=pairs, progress=False)
        print(f"{TIMED_PAIRS:,} pairs {name}: {TIMED_PAIRS / (time.process_time() - began):,.0f} a second of CPU")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
