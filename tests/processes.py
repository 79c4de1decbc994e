"""Running dsink as its users do: in real processes, which can be killed."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import dsink

DIGITS = Path(dsink.__file__).parent / "data" / "digits.npz"
LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}


def command(*arguments):
    return [sys.executable, "-m", "dsink", *map(str, arguments)]


def run(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300, **options)


def python(program):
    """What a program prints in a new process, in which it must succeed."""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@contextmanager
def started(*arguments, **options):
    """A dsink process that does not outlive the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(*arguments), **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(dsink.DsinkError):
            if found := condition():
                return found
        time.sleep(0.01)
    raise TimeoutError(f"still false after {seconds} s")


def records(store):
    """Each completion record's identity on disk, which changes if its tile is written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(store).glob("work/tiles/*")}


def read_records(store):
    """Each completion record as plain JSON, by its file's name."""
    return {path.name: json.loads(path.read_bytes()) for path in Path(store).glob("work/tiles/*")}


def assert_totals_match_records(store, retried_pairs=0):
    """The status of a matrix counts each finished pair once, and its totals are the sums over the records."""
    totals = {}
    for record in read_records(store).values():
        for name, work in record["solvers"].items():
            total = totals.setdefault(name, dict.fromkeys(("pairs", "iterations", "fallbacks", "seconds"), 0))
            for key, amount in work.items():
                total[key] += amount
    status = dsink.status(store)
    assert status.solvers == {name: pytest.approx(total) for name, total in totals.items()}
    assert sum(total["pairs"] for total in totals.values()) == status.pairs_done + retried_pairs


def chunks(store):
    return {
        str(path.relative_to(store)): path.read_bytes()
        for path in Path(store).glob("distances/c/**/*")
        if path.is_file()
    }
