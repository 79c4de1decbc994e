"""What `--verbose` does: it shows the records of the `dsink` logger."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class StderrHandler(logging.StreamHandler):
    """Writes to whatever `sys.stderr` is at the time.

    While the progress bar is shown it replaces `sys.stderr`, so as to print each line above itself. An ordinary
    handler would keep the old stream, and write through the bar.
    """

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Show every record of the `dsink` logger, with its time, until the block ends."""
    handler = StderrHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s.%(msecs)03d %(levelname)s %(name)s: %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("dsink")
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)
