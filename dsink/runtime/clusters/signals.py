"""Cleaning up when a run is told to end, as by `kill`, a batch system or a terminal that closes."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Windows has no SIGHUP.
ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Within the block, a signal that would end the process on the spot raises `SystemExit`.

    A signal that the program handles or ignores is left alone. Python lets only the main thread do this.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    taken = [number for number in ENDING_SIGNALS if is_main_thread and signal.getsignal(number) == signal.SIG_DFL]
    is_exiting = False

    def exit_once(number: int, _: object) -> None:
        nonlocal is_exiting
        if not is_exiting:  # A closing terminal signals twice, and the second must not cut the cleaning short.
            is_exiting = True
            sys.exit(128 + number)

    for number in taken:
        signal.signal(number, exit_once)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
