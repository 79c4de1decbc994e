"""A job's status in words, and its progress on standard error: a bar on a terminal or in a notebook, else lines."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from dsink.errors import printable
from dsink.problem.settings import DEFAULT_MAX_ITER

if TYPE_CHECKING:
    from dsink.storage.progress import Status

QUIET_SECONDS = 3.0  # A job that ends sooner shows nothing unless asked.
MIN_LINE_SECONDS = 5.0
MAX_LINE_SECONDS = 600.0
# Pairs that fell back to a solver are worth a mention if they are this share of all pairs, or if that solver took
# this share of the time.
MANY_PAIRS_SHARE = 0.01
MUCH_TIME_SHARE = 0.25

# A bar replaces `sys.stderr` while it is drawn, and two could leave it replaced. Jobs in other threads print lines.
_one_bar = threading.Lock()


def describe(status: "Status", is_compiling: bool = False) -> str:
    """The counts, the rate and the workers, in one line."""
    parts = [f"{status.pairs_done:,} of {status.pairs_total:,} pairs"]
    if status.rate:
        parts.append(f"{status.rate:,.0f} pairs/s")
    if status.seconds_left and not status.waiting_for:
        parts.append(f"{timedelta(seconds=round(status.seconds_left))} left")
    if status.pairs_failed:
        parts.append(f"{status.pairs_failed:,} flagged")
    if status.waiting_for:
        parts.append(f"waiting for {status.waiting_for}")
    elif is_compiling:
        parts.append("waiting for the compiler")
    elif status.workers == 1:
        parts.append("1 worker")
    elif status.workers:
        parts.append(f"{status.workers:,} workers")
    elif status.state == "running":
        parts.append("waiting for workers" if status.pairs_total else "copying the inputs")
    if status.workers_refused:
        parts.append(f"{status.workers_refused:,} refused")
    return ", ".join(parts)


def describe_fallbacks(status: "Status") -> list[str]:
    """A line for each slow solver that had to take over many pairs from a faster one, with advice."""
    pairs = sum(work["pairs"] for work in status.solvers.values())
    seconds = sum(work["seconds"] for work in status.solvers.values())
    lines = []
    for name, work in status.solvers.items():
        if not work["fallbacks"]:
            continue
        pairs_share = work["fallbacks"] / pairs
        time_share = work["seconds"] / seconds if seconds else 0.0
        if pairs_share >= MANY_PAIRS_SHARE or time_share >= MUCH_TIME_SHARE:
            lines.append(
                f"{work['fallbacks']:,} pairs ({pairs_share:.1%}) fell back to the slower solver {name}, "
                f"which took {time_share:.0%} of the solving time; {_fallback_advice(status.settings)}"
            )
    return lines


def _fallback_advice(settings: dict[str, Any]) -> str:
    """The changes to this job's settings that would make its pairs easier."""
    changes = []
    if settings["alpha"] is not None:
        changes.append("a smaller alpha")
    elif settings["lam"] is not None:
        changes.append("a smaller lam")
    elif settings["reg"] is not None:
        changes.append("a larger reg")
    if settings["tol"] is not None:
        changes.append("a larger tol")
    if settings["max_iter"] < DEFAULT_MAX_ITER:
        changes.append("a larger max_iter")
    return f"{' or '.join(changes or ['fewer bins'])} would leave fewer to it"


class _ProgressDisplay:
    """Shows each new status. `wanted` is None to show progress only once the job has taken a few seconds."""

    def __init__(self, wanted: bool | None) -> None:
        self._wanted = wanted
        self._console = Console(stderr=True)
        columns = BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, redirect_stdout=False)
        self._task = self._bar.add_task("")
        self._began = time.monotonic()
        self._next_show = self._began if wanted else self._began + QUIET_SECONDS
        self._last_shown: Status | None = None
        self._last_error: str | None = None

    def show(self, status: "Status") -> None:
        if self._wanted is False:
            return
        if status.error and status.error != self._last_error:
            self._last_error = status.error
            self._console.out(f"last error: {printable(status.error)}", highlight=False)
        last = self._last_shown
        has_just_finished = last is not None and last.pairs_done < status.pairs_done == status.pairs_total
        if time.monotonic() < self._next_show and not has_just_finished:
            return
        self._last_shown = status
        from dsink.devices.code_cache import is_compiling  # It loads Numba, which `describe` does not need.

        text = describe(status, is_compiling())
        can_draw = self._console.is_interactive or self._console.is_jupyter
        if self._bar.live.is_started or (can_draw and _one_bar.acquire(blocking=False)):
            self._bar.update(self._task, total=status.pairs_total, completed=status.pairs_done, description=text)
            self._bar.start()
        else:
            percent = 100 * status.pairs_done // max(status.pairs_total, 1)
            print(f"{percent:3d}%  {text}", file=sys.stderr, flush=True)
            # Lines come ever more rarely, so that the output of a job of days stays short.
            now = time.monotonic()
            self._next_show = now + min(max(MIN_LINE_SECONDS, (now - self._began) / 5), MAX_LINE_SECONDS)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
            _one_bar.release()


@contextmanager
def showing_progress(wanted: bool | None) -> Iterator[Callable[["Status"], None]]:
    """Yields the function to call with each new status."""
    with closing(_ProgressDisplay(wanted)) as display:
        yield display.show
