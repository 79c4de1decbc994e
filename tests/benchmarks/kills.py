"""Kill jobs of every kind at random moments until they finish, and compare each store with an undisturbed run's.

python -m tests.benchmarks.kills [KILLS [KIND...]]
"""

import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np

import dsink
from dsink.kinds import open_store
from dsink.storage.files import files_at
from dsink.tiling import tiles_in
from tests.processes import DIGITS, assert_totals_match_records, records

# Forking from a process that has done the imports puts the kills in dsink's own work.
PRELOADED = [f"dsink.api.{name}" for name in ("continuing", "index", "neighbors", "paired", "pairwise")]
PRELOADED += ["dsink.kinds.matrix.solve", "tests.processes"]
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(PRELOADED)
# Starting a process reads the exit codes of those that have ended. If two threads read one at once, it becomes 255.
READING_EXIT_CODES = threading.Lock()
DELAY_SECONDS = (1e-4, 0.3)  # From within one write to across several tiles.


def jobs(rows):
    """Each kind's commands. Only the last is killed, so any before it make the store that it extends."""
    images, rng = np.load(DIGITS)["images"][:rows], np.random.default_rng(0)
    flat = images.reshape(rows, -1)
    shapes = [rng.normal(number % 3, 1, (size, 3)) for number, size in enumerate(rng.choice([10, 200], rows // 10))]
    pairs = rng.integers(rows, size=(rows**2 // 8, 2))
    tile, half, few = rows // 6, rows // 2, len(shapes) // 2
    return {
        "matrix": [{"x": images, "tile": tile}],
        "rectangle": [{"x": images, "y": images[::3], "value": "divergence", "lam": 40, "tile": tile}],
        "float64": [{"x": flat[::2], "cost": rng.random((64, 64)), "dtype": "float64", "tile": tile // 2}],
        "large images": [{"x": rng.random((rows // 10, 22, 22)), "tile": rows // 50}],
        "nearest": [{"x": images, "k": 5, "tile": tile // 2}],
        "radius": [{"x": images, "radius": 0.3, "tile": tile // 2}],
        "pair list": [{"x": images, "pairs": pairs, "value": "divergence", "tile": 2 * rows}],
        "clouds": [{"x": dsink.Clouds(shapes), "value": "divergence", "tile": 4}],
        "extension": [{"x": images[: half + 1], "tile": tile}, {"new": images[half + 1 :]}],
        "extended graph": [{"x": images[: half + 1], "k": 5, "tile": tile // 2}, {"new": images[half + 1 :]}],
        "joined tiles": [{"x": images[: rows // 5]}, {"new": images[rows // 5 :]}],
        "extended clouds": [{"x": dsink.Clouds(shapes[:few]), "tile": 4}, {"new": dsink.Clouds(shapes[few:])}],
    }


def work(job, store, resuming, sync, tell):
    """Run a command. As it is about to sync for the `sync`-th time, it kills itself, or else says so through `tell`."""
    counter, fsync = itertools.count(), os.fsync

    def counted_fsync(file):
        if next(counter) == sync:
            os.kill(os.getpid(), signal.SIGKILL) if tell is None else tell.send(None)
        fsync(file)

    os.fsync = counted_fsync
    if resuming:
        dsink.resume(store, workers=job.get("workers"), progress=False)
    elif "pairs" in job:
        dsink.paired(**job, out=store, progress=False)
    elif "added" in job:
        dsink.Index.open(store).add(job["added"])
    elif "new" in job:
        dsink.extend(store, **job, progress=False)
    else:
        compute = dsink.neighbors if {"k", "radius"} & job.keys() else dsink.pairwise
        compute(**job, out=store, progress=False)
    if tell and sync is None:
        tell.send(next(counter))


def start(*arguments):
    process = PROCESSES.Process(target=work, args=arguments)
    with READING_EXIT_CODES:
        process.start()
    return process


def wait_for_exit_code(process):
    wait([process.sentinel])
    with READING_EXIT_CODES:
        process.join()
    return process.exitcode


def attempt(job, store, resuming=False, sync=None, delay=None):
    """Whether the process was killed before it finished: at its `sync`-th sync, or `delay` seconds after that."""
    hear, tell = PROCESSES.Pipe(duplex=False)
    process = start(job, store, resuming, sync, None if delay is None else tell)
    wait([hear, process.sentinel])
    wait([process.sentinel], delay)
    process.kill()
    exit_code = wait_for_exit_code(process)
    assert exit_code in (0, -signal.SIGKILL), f"the run failed with {exit_code}"
    return exit_code != 0


def run_undisturbed(job, store):
    """Run a command to its end, and return how many times it synced."""
    hear, tell = PROCESSES.Pipe(duplex=False)
    assert wait_for_exit_code(start(job, store, False, None, tell)) == 0
    return hear.recv()


def phase(store, shape):
    """How far a stopped job had come, if its result is to have this shape."""
    try:
        status = dsink.status(store)
    except dsink.InputError:
        return "creating"
    assert status.state in ("incomplete", "complete") and "lost" not in (status.error or "")
    if not status.tiles_total:
        return "creating"
    if (store / "work/staging").exists():
        return "joining tiles"
    if dsink.open(store).shape != shape:
        return "adding rows"
    return "solving" if status.state == "incomplete" else "closing"


def finished_records(store):
    """Those of whole tiles. A tile on the old edge of an extension is rightly written again."""
    names = {f"{tile.row}.{tile.column}" for tile in tiles_in(open_store(files_at(store)).tile_progress().done)}
    return {name: identity for name, identity in records(store).items() if name in names}


def contents(store):
    """Every file of the values, the ids and the inputs."""
    paths = (path for path in store.glob("*/**/*") if path.is_file() and not path.is_relative_to(store / "work"))
    return {path.relative_to(store): path.read_bytes() for path in paths}


def kill_one_kind(commands, kills, folder, seed):
    """How many kills fell in each phase, and how many stores were finished and compared."""
    rng, tally, compared = np.random.default_rng(seed), Counter(), 0
    *earlier, job = commands
    base, calm, store = (Path(folder, f"{name}.zarr") for name in ("base", "calm", "killed"))
    base.mkdir(parents=True)
    for command in earlier:
        run_undisturbed(command, base)
    syncs = run_undisturbed(job, shutil.copytree(base, calm))
    result = dsink.open(calm)
    old = dsink.open(base).to_numpy() if earlier and isinstance(result, dsink.Result) else None
    while tally.total() < kills:
        shutil.copytree(base, store)
        now, killed = "creating", True
        while killed:
            has_job = now in ("solving", "closing")
            finished = finished_records(store) if has_job else {}
            share_left = 1 - len(finished) / result.status().tiles_total
            # A sync marks the place, so that the kills follow the work however busy the machine is.
            sync = rng.integers(1 + int(0.6 * share_left * syncs)) if tally.total() < kills else None
            delay = None if sync is None else np.exp(rng.uniform(*np.log(DELAY_SECONDS)))
            workers = {"workers": int(rng.integers(1, 4))}
            killed = attempt(job | workers, store, has_job and rng.random() < 0.5, sync, delay)
            assert finished.items() <= records(store).items(), "a finished tile was solved again"
            if old is not None:
                np.testing.assert_array_equal(dsink.open(store)[: old.shape[0], : old.shape[1]], old)
            now = phase(store, result.shape)
            tally[now] += killed
            killed = killed and now != "closing"
        if (store / "work/staging").exists() or contents(store) != contents(calm):
            raise AssertionError(f"{store} differs from an undisturbed run")
        assert dsink.verify(store, sample=0).ok
        if isinstance(result, dsink.Result):
            assert_totals_match_records(store)
        shutil.rmtree(store)
        compared += 1
    return +tally, compared


def campaign(kills, folder, kinds=(), rows=240, seed=0, at_once=1):
    """For each kind of job, what `kill_one_kind` returns. The kinds share the kills evenly."""
    plan = {kind: commands for kind, commands in jobs(rows).items() if kind in kinds or not kinds}
    with ThreadPoolExecutor(at_once) as pool:
        outcomes = {
            kind: pool.submit(kill_one_kind, plan[kind], share, Path(folder, kind), [seed, turn])
            for turn, kind in enumerate(plan)
            if (share := len(range(turn, kills, len(plan))))
        }
    return {kind: outcome.result() for kind, outcome in outcomes.items()}


if __name__ == "__main__":
    PROCESSES.set_forkserver_preload([*PRELOADED, "tests.benchmarks.loaded_solvers"])
    count, *chosen = sys.argv[1:] or [300]
    with tempfile.TemporaryDirectory() as scratch:
        found = campaign(int(count), scratch, chosen, at_once=os.cpu_count() + 1)  # A run often waits for the disk.
    for kind, (phases, stores) in found.items():
        print(f"{kind}: {phases.total()} kills {dict(phases)}, {stores} stores")
    phases = sum((phases for phases, _ in found.values()), Counter())
    stores = sum(stores for _, stores in found.values())
    print(f"{phases.total()} kills {dict(phases)}; all {stores} stores are bit-identical to undisturbed runs")
