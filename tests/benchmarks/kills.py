"""Kill jobs at random moments until they finish, and compare each matrix with an undisturbed run's.

python -m tests.benchmarks.kills [KILLS]
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import dsink
from tests.processes import DIGITS, assert_totals_match_records, chunks, records

# Forking from a process that has done the imports puts the kills in dsink's own work.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["dsink.api.index", "dsink.api.paired", "dsink.api.pairwise", "dsink.runtime.worker.context"]
)


def jobs(rows):
    images, rng = np.load(DIGITS)["images"][:rows], np.random.default_rng(0)
    flat = images.reshape(rows, -1)
    return [
        {"x": images, "tile": rows // 6},
        {"x": images, "y": images[::2], "value": "divergence", "lam": 40, "tile": rows // 5},
        {"x": flat[::2], "cost": rng.random((64, 64)), "dtype": "float64", "tile": rows // 9},
        {"x": rng.random((rows // 6, 22, 22)), "tile": rows // 30},
        {"x": images, "pairs": rng.integers(rows, size=(rows**2 // 8, 2)), "value": "divergence", "tile": 2 * rows},
    ]


def work(job, store, resuming=False, die_at_sync=None):
    """With `die_at_sync`, the process kills itself as it is about to sync for that many-th time."""
    if die_at_sync is not None:
        counter, fsync = iter(range(10**9)), os.fsync
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(counter) == die_at_sync else fsync(file)
    if resuming:
        dsink.resume(store, progress=False)
    elif "pairs" in job:
        dsink.paired(**job, out=store, progress=False)
    elif "added" in job:
        dsink.Index.open(store).add(job["added"])
    elif "new" in job:
        dsink.extend(store, **job, progress=False)
    else:
        dsink.pairwise(**job, out=store, progress=False)


def attempt(*arguments, seconds=None):
    """Whether the process was killed before it finished."""
    process = PROCESSES.Process(target=work, args=arguments)
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"the run failed with {process.exitcode}"
    return process.exitcode != 0


def phase(store):
    try:
        status = dsink.status(store)
    except dsink.InputError:
        return "before the store"
    assert status.state in ("incomplete", "complete")
    return "creating" if not status.tiles_total else "solving" if status.state == "incomplete" else "closing"


def campaign(kills, folder, rows=480, seed=0):
    """How many kills fell in each phase, and how many matrices were finished and compared."""
    rng, tally, plan = np.random.default_rng(seed), Counter(), jobs(rows)
    expected, seconds, matrices = {}, {}, 0
    while tally.total() < kills:
        kind, store = matrices % len(plan), Path(folder, f"{matrices}.zarr")
        if kind not in expected:
            calm = Path(folder, f"calm-{kind}.zarr")
            work(plan[kind], calm)  # fills the cache of compiled code
            began = time.monotonic()
            attempt(plan[kind] | {"overwrite": True}, calm)
            expected[kind], seconds[kind] = chunks(calm), time.monotonic() - began
        while True:
            finished, resuming = records(store), phase(store) in ("solving", "closing") and rng.random() < 0.5
            job = plan[kind] | {"workers": int(rng.integers(1, 4))}
            delay = seconds[kind] * rng.uniform(0.15, 0.9) if tally.total() < kills else None
            killed = attempt(job, store, resuming, seconds=delay)
            assert finished.items() <= records(store).items(), "a finished tile was solved again"
            if not killed:
                break
            tally[phase(store)] += 1
        assert chunks(store) == expected[kind], f"{store} differs from an undisturbed run"
        assert dsink.verify(store, sample=0).ok
        assert_totals_match_records(store)
        matrices += 1
    return tally, matrices


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        phases, compared = campaign(int(sys.argv[1]) if len(sys.argv) > 1 else 100, scratch)
    print(f"{phases.total()} kills {dict(phases)}; all {compared} matrices are bit-identical to undisturbed runs")
