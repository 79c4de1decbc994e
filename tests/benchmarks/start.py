"""What a first job on a GPU compiles, through the real CuPy with no driver and an empty cache.

    python -m tests.benchmarks.start [digits|text|flow] [--data DIR]

No kernel runs, so every value is 0, and each self-test passes whatever it finds. It needs `make install-nvrtc`.
"""

import argparse
import os
import tempfile
import time
from unittest import mock

import numpy as np

from tests.benchmarks import workloads
from tests.emulation import driverless

ROWS = 64


def first_job(name, data):
    """The CPU-seconds of each compilation, and the job's solvers."""
    driverless.install()
    import cupy

    import dsink

    if name == "flow":
        problem = {"x": dsink.Clouds(workloads.cloud_samples(name, data))}
    else:
        work = workloads.WORKLOADS[name](data)
        problem = {"x": work.rows[:ROWS], "cost": work.cost, "reg": work.reg}

    seconds = []
    program = cupy.cuda.compiler._NVRTCProgram

    def timed(*given, compile_program=program.compile, **options):
        began = time.thread_time()
        compiled = compile_program(*given, **options)
        seconds.append(time.thread_time() - began)
        return compiled

    with (
        mock.patch.object(program, "compile", timed),
        mock.patch("dsink.devices.gpu.load_cupy", lambda: cupy),
        mock.patch("dsink.solvers.checks.tolerance", lambda *_: np.inf),
        mock.patch("numpy.allclose", lambda *_, **__: True),
    ):
        return seconds, dsink.pairwise(**problem, device="gpu", workers=1, progress=False).status().solvers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", nargs="?", default="digits", choices=["digits", "text", "flow"])
    parser.add_argument("--data", help="a folder of the real data sets; without it, stand-ins are used")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["CUPY_CACHE_DIR"]:
        seconds, solvers = first_job(arguments.name, arguments.data)
    print(f"{len(seconds)} programs in {sum(seconds):.1f} CPU-seconds, for {', '.join(solvers)}", flush=True)
    os._exit(0)  # At a normal exit, CuPy would free its memory through callbacks that Python has already destroyed.


if __name__ == "__main__":
    main()
