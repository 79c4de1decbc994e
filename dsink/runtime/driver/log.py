"""The log of a detached driver, which has no terminal: all that its process prints goes to a file in the store."""

import faulthandler
import logging
import os
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from dsink.storage.files import Files
from dsink.storage.progress import LOGS

STDOUT = 1
STDERR = 2


@contextmanager
def output_to_log(files: Files) -> Iterator[str]:
    """Send this process's output, and the `dsink` logger's from INFO up, to a new log. Yields the log's key.

    Standard error must be a file, and what it holds so far is copied to the log. The descriptors themselves are
    redirected, so that the output of compiled libraries and of a crash is kept too.
    """
    # Each run has a log of its own, so that a driver which has lost its lease cannot overwrite its successor's.
    key = f"{LOGS}/{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:6]}.log"
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("dsink")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    faulthandler.enable()

    with files.appending(key) as log, open(os.dup(STDERR), "rb") as earlier_output:
        earlier_output.seek(0)
        log.write(earlier_output.read())
        _redirect_output(log.fileno())
        try:
            yield key
        except Exception:
            traceback.print_exc()  # Python would print it only after the log is closed.
            raise
        finally:
            _redirect_output(earlier_output.fileno())


def _redirect_output(descriptor: int) -> None:
    os.dup2(descriptor, STDOUT)
    os.dup2(descriptor, STDERR)
