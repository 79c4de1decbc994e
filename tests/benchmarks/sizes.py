"""The time and peak memory of whole processes: small jobs, and jobs with very many bins.

python -m tests.benchmarks.sizes [NAME ...] [--data DIR]
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage, sparse

from tests.benchmarks import workloads
from tests.processes import command


def saved(**arrays):
    for name, array in arrays.items():
        sparse.save_npz(name, array) if sparse.issparse(array) else np.save(name, array)


def smooth(*shape):
    saved(x=np.exp(20 * ndimage.gaussian_filter(np.random.default_rng(0).random(shape), (0, *[3] * len(shape[1:])))))
    return f"run x.npy --grid {'x'.join(map(str, shape[1:]))} --metric sqeuclidean"


def vocabulary(data):
    rng = np.random.default_rng(0)
    saved(x=sparse.random_array((64, 200_000), density=5e-4, rng=rng), p=rng.standard_normal((200_000, 300), "f"))
    return "run x.npz --points p.npy"


def digits(data):
    saved(x=workloads.digit_images(data)[:100])
    return "run x.npy"


JOBS = {
    "help": lambda data: "--help",
    "compile": digits,
    "100-digits": digits,
    "images": lambda data: smooth(24, 256, 256),
    "volumes": lambda data: smooth(24, 32, 32, 32),
    "vocabulary": vocabulary,
}


class Measured(NamedTuple):
    seconds: float
    megabytes: float


def measured(words, **variables):
    """Run a dsink command, which must succeed."""
    began, peak = time.perf_counter(), 0
    with (
        open("log", "w") as log,
        subprocess.Popen(command(*words.split()), env=os.environ | variables, stdout=log, stderr=log) as process,
    ):
        while process.poll() is None:
            peak = max(peak, resident_peak(process.pid))
            time.sleep(0.01)
    assert process.returncode == 0, Path("log").read_text()
    return Measured(time.perf_counter() - began, peak * 1024 / 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--data", type=lambda path: Path(path).absolute())
    arguments = parser.parse_args()
    for name in arguments.names or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            words = JOBS[name](arguments.data) + " -o out.zarr --no-progress" * (name != "help")
            seconds, megabytes = measured(words, **({"NUMBA_CACHE_DIR": folder} if name == "compile" else {}))
            print(f"{name}: {seconds:.2f} s, {megabytes:,.0f} MB", flush=True)


def resident_peak(pid):
    """In kB. `getrusage` would also count what the parent held when it forked."""
    try:
        status = Path("/proc", str(pid), "status").read_text()
        return int(status.split("VmHWM:")[1].split()[0])
    except (OSError, IndexError):
        return 0


if __name__ == "__main__":
    main()
