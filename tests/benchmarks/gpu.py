"""`make test-gpu`: all that only a real card can show, in one table and within 8 minutes.

    python -m tests.benchmarks.gpu [--data mnist.npz] [--rehearse]

Each stage is a process with a deadline, so that a crash or a hang costs only its own row. `--rehearse` runs the same
stages at a tiny size on an emulated card, to test this script; its figures mean nothing.
"""

import argparse
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

import dsink
from dsink.devices import cards_for
from tests import processes, reference
from tests.benchmarks.gpu_rates import COST, REG, converged, images
from tests.emulation.machine import environment

ROOT = Path(__file__).parents[2]
SECONDS = 465  # for all the stages, which leaves time to start and to print
TARGET_RATE, TARGET_LEAD = 5e6, 3


class Row(NamedTuple):
    check: str
    result: str
    detail: str


class StageError(Exception):
    pass


class Trial:
    def __init__(self, data, rehearse, folder):
        self.data, self.rehearse, self.folder, self.rates = data, rehearse, Path(folder), {}
        self.deadline = time.monotonic() + (10 * SECONDS if rehearse else SECONDS)
        self.env = environment(1) if rehearse else dict(os.environ)
        self.env |= {"DSINK_TEST_DEVICES": "gpu", "OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}

    def start(self, *arguments):
        """In a process group of its own, so that a deadline ends its children too."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [sys.executable, "-m", *map(str, arguments)]
        return subprocess.Popen(command, cwd=ROOT, env=self.env, start_new_session=True, **pipes)

    def allowed(self, seconds):
        return max(min(seconds * (10 if self.rehearse else 1), self.deadline - time.monotonic()), 0)

    def output(self, seconds, *arguments):
        """What a command prints. If it fails, that goes to the terminal."""
        process, seconds = self.start(*arguments), self.allowed(seconds)
        try:
            printed = process.communicate(timeout=seconds)[0]
            fault = process.returncode and (printed.strip().splitlines() or [f"exit code {process.returncode}"])[-1]
        except subprocess.TimeoutExpired:
            printed, fault = end(process), f"not finished after {seconds:.0f} s"
        finally:
            end(process)
        if fault:
            print(printed[-6000:], file=sys.stderr)
            raise StageError(fault.strip())
        return printed

    def self_test(self):
        report = self.output(120, "dsink", "doctor", "--device", "gpu")
        return "pass", re.search(r"gpu 0: (.*)", report)[1]

    def solver_tests(self):
        spread = ["-n", str(min(os.cpu_count(), 6))] * (not self.rehearse)
        chosen = "gpu and one_bin_rows_have" if self.rehearse else "gpu"
        printed = self.output(SECONDS, "pytest", "-q", "--tb=short", "tests/solvers", "-k", chosen, *spread)
        return "pass", printed.strip().splitlines()[-1]

    def kill_and_resume(self):
        rows, tile = (images(8, self.data), 1) if self.rehearse else (images(3000, self.data), 64)
        source, store = self.folder / "digits.npy", self.folder / "killed.zarr"
        np.save(source, rows)
        process = self.start("dsink", "run", source, "-o", store, "--reg", REG, "--tile", tile, "--device", "gpu")
        try:
            processes.wait_until(lambda: process.poll() is not None or len(finished(store)) >= 3, self.allowed(45))
        finally:
            printed = end(process)
        if process.returncode != -signal.SIGKILL:
            raise StageError(f"the job ended with code {process.returncode} before it was killed: {printed[-300:]}")
        kept, total = finished(store), dsink.status(store).tiles_total
        self.output(45, "dsink", "resume", store, "--device", "gpu")
        flat, found = reference.normalise(rows), dsink.open(store).to_numpy()
        columns = np.linspace(0, len(rows) - 1, 32).astype(int)
        true = np.array([converged(flat[row], flat[columns]) for row in columns[::8]])
        if not (
            reference.within_promise(found[np.ix_(columns[::8], columns)], true, COST).all()
            and np.isfinite(found).all()
        ):
            raise StageError("the resumed matrix is wrong")
        if not kept.items() <= finished(store).items():
            raise StageError("a finished tile was solved again")
        return "pass", f"killed with {len(kept):,} of {total:,} tiles finished, and none was solved again"

    def rate(self, name, seconds, unit="pairs/s", size=1):
        options = ["--rehearse"] * self.rehearse + ["--data", self.data] * bool(self.data)
        printed = self.output(seconds, "tests.benchmarks.gpu_rates", name, *options)
        found = json.loads(re.search(r'^\{"rate".*', printed, re.MULTILINE)[0])
        if found["rate"] is None:
            return "skipped", found["note"]
        self.rates[name] = found["rate"]
        return f"{found['rate'] / size:,.0f} {unit}", found["note"]

    def targets(self):
        peers = [self.rates[name] for name in ("pot", "ott") if name in self.rates]
        if "dsink" in self.rates:
            yield Row(
                "share of the target rate", f"{self.rates['dsink'] / TARGET_RATE:.0%}", "5 million pairs/s on an H100"
            )
        if "dsink" in self.rates and peers:
            detail = f"of {len(peers)} measured; the target is {TARGET_LEAD}x"
            yield Row("over the fastest peer", f"{self.rates['dsink'] / max(peers):.1f}x", detail)

    def rows(self):
        stages = {
            "self-test": self.self_test,
            "kill and resume": self.kill_and_resume,
            "dsink, end to end": lambda: self.rate("dsink", 70),
            "POT on CuPy": lambda: self.rate("pot", 40),
            "OTT-JAX": lambda: self.rate("ott", 100),
            "matrix-product peak": lambda: self.rate("peak", 20, "GFLOP/s", 1e9),
            "dsink, batched path only": lambda: self.rate("batched", 40),
            "solver tests": self.solver_tests,  # last, so that they have all the time that is left
        }
        for check, stage in stages.items():
            print(f"{check}...", file=sys.stderr)
            try:
                yield Row(check, *stage())
            except (StageError, TimeoutError, dsink.DsinkError) as error:
                yield Row(check, "FAILED", str(error))
        yield from self.targets()


def finished(store):
    """When each completion record was written. One still being written may vanish under a running job."""
    return {path.name: path.stat().st_mtime_ns for path in store.glob("work/tiles/*") if path.suffix != ".partial"}


def end(process):
    """Kill a process that `Trial.start` began, with its children, and return what it printed."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.communicate()[0] if not process.stdout.closed else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=os.path.abspath, help="an .npz whose `images` are 28 x 28, such as MNIST")
    parser.add_argument("--rehearse", action="store_true")
    given = parser.parse_args()
    if missing := [name for name in ("xdist", "ot") if not importlib.util.find_spec(name)]:
        print(f"{' and '.join(missing)} cannot be imported; run `pip install pytest-xdist pot`", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(given.data, given.rehearse, folder)
        if not given.rehearse:
            try:
                cards_for("gpu")
            except dsink.DsinkError as error:
                print(error.__context__, file=sys.stderr)
                return 2
        rows = [Row("check", "result", "a rehearsal, with no GPU" if given.rehearse else "detail"), *trial.rows()]
    for row in rows:
        print(f"{row.check:<26}{row.result:>20}   {row.detail}")
    return int(any(row.result == "FAILED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
