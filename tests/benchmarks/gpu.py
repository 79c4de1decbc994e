"""`make test-gpu`: all that only a real card can show, in one table and within 9 minutes.

    python -m tests.benchmarks.gpu [WORD...] [--data DIR] [--rehearse]

Each stage is a process with a deadline, so that a crash or a hang costs only its own row. `--rehearse` runs the same
stages at a tiny size on an emulated card, to test this script; its figures mean nothing. With words, such as
`digits` or `dsink`, only the stages whose names contain one of them are run.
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
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import dsink
from dsink.devices import cards_for
from tests import reference
from tests.benchmarks import peers, workloads
from tests.benchmarks.gpu_rates import METHODS, SIZES
from tests.emulation.machine import environment
from tests.processes import records

ROOT = Path(__file__).parents[2]
SECONDS = 525  # for all the stages, which leaves time to start and to print
TARGET_RATE = 15e6  # for digits on an H100
TARGET_LEADS = {"digits": 5, "cells": 2, "photos": 5, "flow": 4}
PEERS = ("pot", "ott")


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

    def output(self, seconds, *arguments, code=0):
        """What a command prints. If it does not end with `code`, that goes to the terminal."""
        process, seconds = self.start(*arguments), self.allowed(seconds)
        try:
            printed = process.communicate(timeout=seconds)[0]
            last_line = printed.strip().rpartition("\n")[2] or f"exit code {process.returncode}"
            fault = last_line if process.returncode != code else None
        except subprocess.TimeoutExpired:
            printed, fault = end(process), f"not finished after {seconds:.0f} s"
        finally:
            end(process)
        if fault:
            print(printed[-6000:], file=sys.stderr)
            raise StageError(fault.strip())
        return printed

    def self_test(self):
        report = self.output(180, "dsink", "doctor", "--device", "gpu")
        return "pass", re.search(r"gpu 0: (.*)", report)[1]

    def solver_tests(self):
        spread = ["-n", str(min(os.cpu_count(), 6))] * (not self.rehearse)
        chosen = "gpu and one_bin_rows_have" if self.rehearse else "gpu"
        printed = self.output(SECONDS, "pytest", "-q", "--tb=short", "tests/solvers", "-k", chosen, *spread)
        return "pass", printed.strip().splitlines()[-1]

    def kill_and_resume(self):
        count, tile = (8, 2) if self.rehearse else (1024, 128)
        work = workloads.digits(self.data, count)
        source, store = self.folder / "digits.npy", self.folder / "killed.zarr"
        np.save(source, work.rows.reshape(count, *work.cost.shape))
        job = ["run", source, "-o", store, "--reg", work.reg, "--tile", tile, "--device", "gpu"]
        self.output(45, "tests.benchmarks.killed_run", *job, code=-signal.SIGKILL)
        kept, total = records(store), dsink.status(store).tiles_total
        self.output(45, "dsink", "resume", store, "--device", "gpu")
        work = replace(work, matrix=work.make_matrix())
        flat, found = reference.normalise(work.rows), dsink.open(store).to_numpy()
        columns = np.linspace(0, count - 1, 32).astype(int)
        true = np.array([peers.converged(work, flat[row], flat[columns]) for row in columns[::8]])
        is_right = reference.within_promise(found[np.ix_(columns[::8], columns)], true, work.matrix).all()
        if not (is_right and np.isfinite(found).all()):
            raise StageError("the resumed matrix is wrong")
        if not kept.items() < records(store).items():
            raise StageError("a finished tile was solved again, or none was left to solve")
        return "pass", f"killed with {len(kept):,} of {total:,} tiles finished, and none was solved again"

    def rate(self, name, workload, seconds, unit="pairs/s", size=1):
        options = ["--rehearse"] * self.rehearse + ["--data", self.data] * bool(self.data)
        printed = self.output(seconds, "tests.benchmarks.gpu_rates", name, workload, *options)
        found = json.loads(re.search(r'^\{"rate".*', printed, re.MULTILINE)[0])
        if found["rate"] is None:
            return "skipped", found["note"]
        self.rates[name, workload] = found["rate"]
        return f"{found['rate'] / size:,.0f} {unit}", found["note"]

    def stages(self):
        """What matters most comes first, in case the time runs out."""
        stages = {}
        for turn in range(3):  # The newest method of every workload goes first.
            for workload, methods in METHODS.items():
                for method in methods[turn : turn + 1]:
                    stages[f"{workload}: only {method}"] = partial(self.rate, method, workload, 45)
        for workload in SIZES:
            stages[f"{workload}: dsink"] = partial(self.rate, "dsink", workload, 60)
            stages[f"{workload}: OTT-JAX"] = partial(self.rate, "ott", workload, 70)
        for workload in "digits", "cells", "photos", "text":
            stages[f"{workload}: dsink's divergence"] = partial(self.rate, "divergence", workload, 60)
        return stages | {
            "self-test": self.self_test,
            "kill and resume": self.kill_and_resume,
            **{f"{workload}: POT on CuPy": partial(self.rate, "pot", workload, 40) for workload in SIZES},
            "matrix-product peak": partial(self.rate, "peak", "digits", 20, "GFLOP/s", 1e9),
            "solver tests": self.solver_tests,  # They have all the time that is left.
        }

    def comparisons(self):
        for workload in SIZES:
            rate = self.rates.get(("dsink", workload))
            others = [self.rates[name, workload] for name in PEERS if (name, workload) in self.rates]
            if rate and others:
                aim = f"; the aim is {TARGET_LEADS[workload]}x" if workload in TARGET_LEADS else ""
                detail = f"of {len(others)} measured{aim}"
                yield Row(f"{workload}: over the fastest peer", f"{rate / max(others):.1f}x", detail)
        if rate := self.rates.get(("dsink", "digits")):
            yield Row("digits: share of the aim", f"{rate / TARGET_RATE:.0%}", f"{TARGET_RATE:,.0f} pairs/s on an H100")

    def rows(self, words=()):
        for check, stage in self.stages().items():
            if not words or any(word.lower() in check.lower() for word in words):
                if not self.allowed(1):
                    yield Row(check, "not run", "the time ran out; name this stage to run it alone")
                    continue
                try:
                    yield Row(check, *stage())
                except (StageError, dsink.DsinkError) as error:
                    yield Row(check, "FAILED", str(error))
        yield from self.comparisons()


def show(row):
    print(f"{row.check:<32}{row.result:>20}   {row.detail}", flush=True)


def end(process):
    """Kill a process that `Trial.start` began, with its children, and return what it printed."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.communicate()[0] if not process.stdout.closed else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--data", type=os.path.abspath, help="a folder of real data, as workloads.py describes it")
    parser.add_argument("--rehearse", action="store_true")
    given = parser.parse_args()
    if missing := [name for name in ("xdist", "ot") if not importlib.util.find_spec(name)]:
        print(f"{' and '.join(missing)} cannot be imported; run `pip install pytest-xdist pot`", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(given.data, given.rehearse, folder)
        for word in given.words:
            if not any(word.lower() in check.lower() for check in trial.stages()):
                parser.error(f"no stage's name contains {word!r}; they are {', '.join(map(repr, trial.stages()))}")
        if not given.rehearse:
            try:
                cards_for("gpu")
            except dsink.DsinkError as error:
                print(error.__context__, file=sys.stderr)
                return 2
        show(Row("check", "result", "a rehearsal, with no GPU" if given.rehearse else "detail"))
        has_failed = False
        for row in trial.rows(given.words):
            show(row)
            has_failed |= row.result in ("FAILED", "not run")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
