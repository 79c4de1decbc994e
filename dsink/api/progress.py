"""Progress on standard error: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

if TYPE_CHECKING:
    from dsink.storage.progress import Status

QUIET_SECONDS = 3.0  # a job that ends sooner shows nothing unless asked


def describe(status: "Status") -> str:
    parts = [f"{status.pairs_done:,} of {status.pairs_total:,} pairs"]
    if status.rate:
        parts.append(f"{status.rate:,.0f} pairs/s")
    if status.seconds_left:
        parts.append(f"{timedelta(seconds=round(status.seconds_left))} left")
    if status.pairs_failed:
        parts.append(f"{status.pairs_failed:,} flagged")
    if status.workers:
        parts.append(f"{status.workers:,} worker{'s' * (status.workers > 1)}")
    elif status.state == "running":
        parts.append("waiting for workers" if status.pairs_total else "copying the inputs")
    if status.workers_refused:
        parts.append(f"{status.workers_refused:,} refused")
    return ", ".join(parts)


@contextmanager
def showing_progress(wanted: bool | None) -> Iterator[Callable[["Status"], None]]:
    """Yields the function to call with each new status."""
    console, began = Console(stderr=True), time.monotonic()
    bar = Progress(BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}"), console=console)
    task, due = bar.add_task(""), began + (0 if wanted else QUIET_SECONDS)
    shown: Status | None = None
    told: str | None = None

    def show(status: "Status") -> None:
        nonlocal due, shown, told
        if wanted is not False and status.error not in (None, told):
            console.out(f"last error: {(told := status.error)}", highlight=False)
        finishing = shown is not None and shown.pairs_done < status.pairs_done == status.pairs_total
        if wanted is False or (time.monotonic() < due and not finishing):
            return
        shown = status
        if console.is_interactive or console.is_jupyter:
            bar.update(task, total=status.pairs_total, completed=status.pairs_done, description=describe(status))
            bar.start()
        else:
            print(
                f"{100 * status.pairs_done // max(status.pairs_total, 1):3d}%  {describe(status)}",
                file=sys.stderr,
                flush=True,
            )
            # Ever rarer, so that the log of a job of days stays short.
            due = time.monotonic() + min(max(5.0, (time.monotonic() - began) / 5), 600.0)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
