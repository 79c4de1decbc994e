"""Standard output and standard error, which may close before a command ends, as they do in a pipe to `head`."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from dsink.errors import StoreError

CLOSED_PIPE = (errno.EPIPE, errno.EINVAL)  # The second is how Windows says it.


class _Stream:
    """Drops whatever is written after a write has failed, so that a job goes on and ends with its own exit code."""

    def __init__(self, stream: TextIO, holds_results: bool) -> None:
        self._stream = stream
        self._holds_results = holds_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._guarding():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guarding():
            self._stream.flush()

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # What is still in the buffer must go somewhere, or Python would report the error again as it exits.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._holds_results and error.errno not in CLOSED_PIPE:
                raise StoreError(f"cannot write to standard output: {error.strerror}") from None


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Only a failure to write standard output for someone who is still reading is an error."""
    stdout: Any = sys.stdout and _Stream(sys.stdout, holds_results=True)
    stderr: Any = sys.stderr and _Stream(sys.stderr, holds_results=False)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield
